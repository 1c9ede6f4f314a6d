//! Several open sources as one. Each step is a step of one of them.
//!
//! **Invariant.** Between two steps every source is between two of its own, so one checkpoint holds all of them as of
//! the same events.
//!
//! **Crashes.** An error of any source ends the session, since its events are mixed with the others' by then. The next
//! session opens every source from the last checkpoint, and has a stand-in for one that is down.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use futures::future::join_all;
use pipeline_api::{
    CopyProgress, HeldBack, Identities, Lookup, Notes, Output, Partition, Resnapshot, Result, Source, SourceCondition,
    SourceContext, SourceProgress, SourceState, Step, TableId, TableSchema,
};

use super::folders;
use super::member::Member;
use super::turns::{Dependency, Turns};
use crate::Sources;
use crate::state::{ListState, position_of};

pub struct OpenSources {
    pub(super) sources: Sources,
    /// They are in the order of the file.
    pub(super) members: Vec<Member>,
    turns: Turns,
    /// The index of each table's source, as of the last plan.
    owners: HashMap<TableId, usize>,
    /// The first entry is of no table. The changes of the sources that have no partitions refer to it.
    partitions: Vec<Partition>,
    /// The folders of the sources that have been taken out of the file.
    unused_folders: Vec<PathBuf>,
}

impl OpenSources {
    pub async fn open(sources: Sources, context: SourceContext<'_>) -> Result<Self> {
        let blocks = sources.blocks();
        let state = ListState::load(context.saved, blocks)?;
        let budget = context.budget.shared_by(blocks.len());
        let opening = Vec::from_iter(blocks.iter().map(|block| Member::open(block, &state, &context, budget)));
        let members: Vec<Member> = join_all(opening).await.into_iter().collect::<Result<_>>()?;
        if let Some(absences) = members.iter().map(|member| member.absence.as_ref()).collect::<Option<Vec<_>>>() {
            return Err(absences[0].error.clone());
        }

        let mut unused_folders = Vec::new();
        for (name, entry) in state.entries.iter().filter(|(name, _)| sources.named(name).is_none()) {
            let name = (!entry.was_alone).then_some(name.as_str());
            unused_folders.extend([context.folder, context.store_folder].map(|plain| folders::path(plain, name)));
        }
        let mut open = Self {
            sources,
            members,
            turns: Turns::default(),
            owners: HashMap::new(),
            partitions: vec![Partition::default()],
            unused_folders,
        };
        (0..open.members.len()).for_each(|index| open.copy_partitions(index));
        Ok(open)
    }

    /// Takes in how a source's partitions stand.
    fn copy_partitions(&mut self, index: usize) {
        let Member { source, translation, block, .. } = &mut self.members[index];
        translation.next_partition = translation.next_partition.max(self.partitions.len() as u32);
        for (own_index, own) in (0..).zip(source.partitions()) {
            match self.partitions.get_mut(translation.partition(own_index) as usize) {
                Some(known) => {
                    (known.has_backlog, known.has_ended, known.looked_at) =
                        (own.has_backlog, own.has_ended, own.looked_at);
                }
                None => self.partitions.push(Partition { table: block.prefix.outer(&own.table), ..own.clone() }),
            }
        }
    }

    /// How the list stands. A source that is down leaves the lag alone, so that the others keep their pace of commits.
    fn standing(&self, replan: bool) -> Step {
        let mut all = Step { caught_up: !replan, finished: !replan, replan, ..Step::default() };
        for (index, member) in self.members.iter().enumerate() {
            let own = member.last_step.unwrap_or_default();
            all.inside_transaction |= own.inside_transaction;
            all.is_resuming |= own.is_resuming;
            all.offset = all.offset.saturating_add(own.offset);
            all.copying |= own.copying;
            all.caught_up &= own.caught_up;
            all.finished &= own.finished;
            all.restart |= member.absence.as_ref().is_some_and(|absence| absence.watch.has_ended());
            all.is_partial |= member.last_step.is_none() || self.turns.is_held(&self.members, index);
            if !member.has_finished() && !self.has_waiting_tables(index) {
                all.lag = all.lag.max(own.lag);
            }
        }
        all.is_partial |= self.turns.unmet(&self.members).next().is_some();
        all
    }

    fn has_waiting_tables(&self, member: usize) -> bool {
        self.turns.unmet(&self.members).any(|unmet| unmet.member == member)
    }

    /// The partitions that must wait. A log that several tables share waits for all of them.
    fn waiting_partitions(&self, member: usize) -> Vec<u32> {
        let Member { source, block, .. } = &self.members[member];
        let unmet = self.turns.unmet(&self.members).filter(|unmet| unmet.member == member);
        let tables = BTreeSet::from_iter(unmet.filter_map(|unmet| block.prefix.inner(&unmet.table)));
        let partitions = source.partitions();
        let logs = partitions.iter().filter(|partition| tables.contains(&partition.table));
        let logs = BTreeSet::from_iter(logs.map(|partition| &partition.name));
        (0..).zip(partitions).filter(|(_, partition)| logs.contains(&partition.name)).map(|(index, _)| index).collect()
    }
}

#[async_trait]
impl Source for OpenSources {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        let mut tables = Vec::new();
        for Member { source, block, .. } in &self.members {
            tables.extend(source.tables().iter().map(|table| block.prefix.outer_schema(table)));
        }
        tables.sort_by(|left, right| left.id.cmp(&right.id));
        tables
    }

    fn check_tables(&self) -> Result<()> {
        for Member { source, block, .. } in &self.members {
            let clash =
                source.tables().iter().find_map(|table| self.sources.clash(block, &block.prefix.outer(&table.id)));
            if let Some(problem) = clash {
                return Err(problem.into());
            }
        }
        Ok(())
    }

    fn planned(&mut self, lookups: &[Lookup]) -> Result<()> {
        self.owners.clear();
        for (index, member) in self.members.iter_mut().enumerate() {
            member.planned()?;
            self.owners
                .extend(member.source.tables().iter().map(|table| (member.block.prefix.outer(&table.id), index)));
        }
        let dependency = |Lookup { table, looked_up }: &Lookup| {
            let member = *self.owners.get(table)?;
            let needed = *self.owners.get(looked_up)?;
            (member != needed).then(|| Dependency { table: table.clone(), member, needed })
        };
        self.turns.dependencies = lookups.iter().filter_map(dependency).collect();
        Ok(())
    }

    async fn step(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<Step> {
        let Some(turn) = self.turns.next(&self.members) else {
            tokio::time::sleep_until(deadline.into()).await;
            return Ok(self.standing(false));
        };
        let deadline = turn.patience.map_or(deadline, |patience| deadline.min(Instant::now() + patience));
        let member = &mut self.members[turn.member];
        member.translation.next_partition = self.partitions.len() as u32;
        let step = member.step(output, deadline).await?;
        self.copy_partitions(turn.member);
        Ok(self.standing(step.replan))
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        let mut state = ListState::default();
        self.members.iter_mut().try_for_each(|member| member.checkpoint(&mut state))?;
        state.store()
    }

    fn confirm(&mut self) -> Result<()> {
        std::mem::take(&mut self.unused_folders).into_iter().try_for_each(folders::remove)?;
        let confirm =
            |Member { source, block, .. }: &mut Member| source.confirm().map_err(|error| block.outer_error(error));
        self.members.iter_mut().try_for_each(confirm)
    }

    fn release(&mut self, position: &serde_json::Value) -> Result<()> {
        for Member { source, block, .. } in &mut self.members {
            let own = position_of(position, self.sources.blocks(), &block.name);
            if !own.is_null() {
                source.release(own).map_err(|error| block.outer_error(error))?;
            }
        }
        Ok(())
    }

    async fn close(self: Box<Self>) -> Result<()> {
        let close = async |Member { source, block, .. }| source.close().await.map_err(|error| block.outer_error(error));
        join_all(Vec::from_iter(self.members.into_iter().map(close))).await.into_iter().collect()
    }

    fn as_resnapshot(&mut self) -> Option<&mut dyn Resnapshot> {
        Some(self)
    }

    fn copies(&self) -> Vec<CopyProgress> {
        let mut copies = Vec::new();
        for Member { source, block, .. } in &self.members {
            let outer = |copy: CopyProgress| CopyProgress { table: block.prefix.outer(&copy.table), ..copy };
            copies.extend(source.copies().into_iter().map(outer));
        }
        copies
    }

    fn unloaded_tables(&self) -> BTreeSet<TableId> {
        let mut tables = BTreeSet::new();
        for Member { source, block, .. } in &self.members {
            tables.extend(source.unloaded_tables().iter().map(|id| block.prefix.outer(id)));
        }
        tables
    }

    fn identities(&self) -> Identities {
        self.members
            .iter()
            .flat_map(|member| member.block.outer_identities(member.source.identities(), member.was_alone))
            .collect()
    }

    fn notes(&self) -> Notes {
        self.members.iter().flat_map(|member| member.block.prefix.outer_keys(member.source.notes())).collect()
    }

    fn held_back(&self) -> Vec<HeldBack> {
        let mut tables = Vec::new();
        for Member { source, block, .. } in &self.members {
            tables.extend(source.held_back().into_iter().map(|held_back| block.outer_held_back(held_back)));
        }
        tables
    }

    fn obstacle(&self) -> Option<String> {
        self.members.iter().find_map(|member| Some(member.block.within(&member.source.obstacle()?)))
    }

    fn partitions(&self) -> &[Partition] {
        &self.partitions
    }

    fn pause(&mut self, partitions: &[u32]) {
        for index in 0..self.members.len() {
            let mut paused = self.waiting_partitions(index);
            // A source that another waits for must catch up, however far ahead of that one its rows are.
            if !self.turns.unmet(&self.members).any(|unmet| unmet.needed == index) {
                let own = (0..).zip(&self.members[index].translation.partitions);
                paused.extend(own.filter(|(_, outer)| partitions.contains(outer)).map(|(own, _)| own));
            }
            self.members[index].source.pause(&paused);
        }
    }

    fn condition(&self, table: &TableId) -> SourceCondition {
        let Some(&index) = self.owners.get(table) else { return SourceCondition::Flowing };
        match self.members[index].condition() {
            SourceCondition::Flowing if self.turns.unmet(&self.members).any(|unmet| unmet.table == *table) => {
                SourceCondition::Behind
            }
            condition => condition,
        }
    }

    fn progress(&self) -> Vec<SourceProgress> {
        let progress = |(index, member): (usize, &Member)| {
            let awaited = self.turns.unmet(&self.members).find(|unmet| unmet.member == index);
            SourceProgress {
                name: member.block.name.clone(),
                step: member.last_step.unwrap_or_default(),
                outage: member.absence.as_ref().map(|absence| absence.error.clone()),
                waits_for: awaited.map(|unmet| self.members[unmet.needed].block.name.clone()),
            }
        };
        self.members.iter().enumerate().map(progress).collect()
    }
}
