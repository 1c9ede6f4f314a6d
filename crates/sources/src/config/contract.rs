//! A list of sources as one [`SourceConfig`].

use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use pipeline_api::{
    Change, Declared, Error, FoundTable, Inspection, LogRetention, Outage, Output, Problem, Rereading, Result, Source,
    SourceConfig, SourceContext, SourceFlinkExport, SourceLag, SourceProperties, SourceReplay, SourceScan, SourceState,
    TableId, TableProperties, lock,
};

use super::Sources;
use crate::SourceBlock;
use crate::open::{OpenSources, Relay, Translation, passing_error};
use crate::state::{ListState, position_of};

/// The other sources wait this long for one that has just failed, and not for its whole timeout.
const PATIENCE_AFTER_OUTAGE: Duration = Duration::from_secs(2);

impl Sources {
    /// The source of a table, with that source's id of it.
    pub(super) fn inner(&self, table: &TableId) -> (&SourceBlock, TableId) {
        let block = self.of(table);
        (block, block.prefix.inner(table).unwrap_or_else(|| table.clone()))
    }

    fn if_any(&self, has_ability: impl Fn(&SourceBlock) -> bool) -> Option<&Self> {
        self.blocks.iter().any(has_ability).then_some(self)
    }

    fn add_inspection(&self, all: &mut Inspection, block: &SourceBlock, own: Inspection, was_alone: bool) {
        for found in own.tables {
            let schema = block.prefix.outer_schema(&found.schema);
            match self.clash(block, &schema.id) {
                Some(problem) => all.problems.push(problem),
                None => all.tables.push(FoundTable { schema, ..found }),
            }
        }
        all.identities.extend(block.outer_identities(own.identities, was_alone));
        all.notes.extend(block.prefix.outer_keys(own.notes));
        all.problems.extend(own.problems.into_iter().map(|problem| block.outer_problem(problem)));
        all.actions.extend(own.actions.iter().map(|action| block.within(action)));
    }

    /// Gives each source the state that `change` makes of its own.
    pub(super) fn with_states(
        &self,
        saved: &SourceState,
        change: impl Fn(&SourceBlock, &SourceState) -> Result<SourceState>,
    ) -> Result<SourceState> {
        if saved.position.is_null() {
            return Ok(saved.clone());
        }
        let mut state = ListState::load(saved, &self.blocks)?;
        for block in self.blocks.iter() {
            if let Some(entry) = state.entries.get_mut(&block.name) {
                entry.set_state(change(block, &entry.state()).map_err(|error| block.outer_error(error))?);
            }
        }
        Ok(SourceState { paused: saved.paused.clone(), ..state.store()? })
    }
}

#[async_trait]
impl SourceConfig for Sources {
    /// These hold for every table. [`SourceBlock::properties`] may allow more for some.
    fn properties(&self) -> SourceProperties {
        let first = self.first().properties;
        let all = |has: &dyn Fn(&SourceProperties) -> bool| self.blocks.iter().all(|block| has(&block.properties));
        let rereading = match all(&SourceProperties::can_copy) {
            true if first.is_stateless() => Rereading::EveryRun,
            true => Rereading::Snapshots { is_automatic: all(&SourceProperties::starts_whole) },
            false => Rereading::Never,
        };
        SourceProperties {
            product: if all(&|own| own.product == first.product) { first.product } else { "" },
            rereading,
            has_one_log: false,
            has_partitions: all(&|own| own.has_partitions),
            is_bounded: all(&|own| own.is_bounded),
        }
    }

    fn identity(&self) -> String {
        Vec::from_iter(self.blocks.iter().map(|block| block.within(&block.config.identity()))).join("; ")
    }

    /// These are only the tables of the sources that declare theirs.
    fn declared(&self) -> Declared<'_> {
        Declared::Tables(self.blocks.iter().filter_map(SourceBlock::declared_tables).flatten().collect())
    }

    fn table_properties(&self, table: &TableId) -> TableProperties {
        let (block, id) = self.inner(table);
        block.config.table_properties(&id)
    }

    fn locate(&self, table: &TableId, change: &Change) -> String {
        let (block, id) = self.inner(table);
        if !block.selects(table) {
            return format!("position {} of one of its sources", change.position);
        }
        format!("{} of source {}", block.config.locate(&id, change), block.name)
    }

    fn describe_position(&self, position: &serde_json::Value) -> String {
        let describe = |block: &SourceBlock| match position_of(position, &self.blocks, &block.name) {
            serde_json::Value::Null => format!("the start of {}", block.name),
            own => format!("{} in {}", block.config.describe_position(own), block.name),
        };
        Vec::from_iter(self.blocks.iter().map(describe)).join(" and ")
    }

    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection {
        let mut all = Inspection::default();
        let state = match saved.map(|saved| ListState::load(saved, &self.blocks)).transpose() {
            Ok(state) => state.zip(saved),
            Err(error) => return all.conclude(Err(error), self.first().place),
        };
        let inspect = async |block: &SourceBlock| {
            let own = state.as_ref().and_then(|(state, whole)| state.state_of(block, whole));
            let inspection = block.config.inspect(own.as_ref());
            let can_be_left_out =
                |_: &Error| state.as_ref().is_some_and(|(state, whole)| state.stand_in_for(block, whole).is_some());
            let Some(outage) = lock(&block.last_outage).clone().filter(can_be_left_out) else {
                return inspection.await;
            };
            let timed = tokio::time::timeout(PATIENCE_AFTER_OUTAGE, inspection).await;
            timed.unwrap_or_else(|_| Inspection::default().conclude(Err(outage), block.place))
        };
        let inspections = join_all(Vec::from_iter(self.blocks.iter().map(inspect))).await;

        let has_live_source = inspections.iter().any(|own| passing_error(own).is_none());
        // With no source to go on, each gets its whole timeout at the next try.
        for block in self.blocks.iter().filter(|_| saved.is_some()) {
            *lock(&block.last_outage) = None;
        }
        for (block, own) in self.blocks.iter().zip(inspections) {
            let was_alone = state.as_ref().is_some_and(|(state, _)| state.was_alone(block));
            let outage = passing_error(&own).filter(|_| has_live_source);
            let stand_in =
                |error| Some((error, state.as_ref().and_then(|(state, whole)| state.stand_in_for(block, whole))?));
            match outage.and_then(stand_in) {
                Some((error, known)) => {
                    *lock(&block.last_outage) = Some(error.clone());
                    all.outages.push(Outage { source: block.name.clone(), error: block.outer_error(error) });
                    self.add_inspection(&mut all, block, known.inspection(), was_alone);
                }
                None => self.add_inspection(&mut all, block, own, was_alone),
            }
        }
        if !all.problems.iter().any(Problem::is_error) {
            all.tables.sort_by(|left, right| left.schema.id.cmp(&right.schema.id));
        }
        all
    }

    async fn sample(
        &self,
        tables: &[TableId],
        saved: Option<&SourceState>,
        rows: usize,
        output: &mut dyn Output,
    ) -> Result<()> {
        let state = saved.map(|saved| ListState::load(saved, &self.blocks)).transpose()?.zip(saved);
        for block in self.blocks.iter() {
            let own = state.as_ref().and_then(|(state, whole)| state.state_of(block, whole));
            let mut translation = Translation::default();
            let mut relay = Relay::new(block, &mut translation, output);
            let outcome = block.config.sample(&Vec::from_iter(block.own(tables)), own.as_ref(), rows, &mut relay).await;
            relay.conclude(outcome)?;
        }
        Ok(())
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        Ok(Box::new(OpenSources::open(self.clone(), context).await.map_err(Error::of_source)?))
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        self.with_states(saved, |block, own| block.config.abandon_log(own))
    }

    fn as_replay(&self) -> Option<&dyn SourceReplay> {
        Some(self.if_any(SourceBlock::can_replay)?)
    }

    fn as_scannable(&self) -> Option<&dyn SourceScan> {
        Some(self.if_any(|block| block.config.as_scannable().is_some())?)
    }

    fn as_lag(&self) -> Option<&dyn SourceLag> {
        Some(self.if_any(|block| block.config.as_lag().is_some())?)
    }

    fn as_log_retention(&self) -> Option<&dyn LogRetention> {
        Some(self.if_any(|block| block.config.as_log_retention().is_some())?)
    }

    fn as_flink_export(&self) -> Option<&dyn SourceFlinkExport> {
        Some(self.if_any(|block| block.config.as_flink_export().is_some())?)
    }
}
