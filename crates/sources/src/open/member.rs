//! One source of an open list.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use pipeline_api::section::Section;
use pipeline_api::{
    Error, MemoryBudget, Output, Result, Source, SourceCondition, SourceContext, SourceState, Step, TableId,
};
use tracing::{Instrument, Span};

use super::folders;
use super::relay::{Relay, Translation};
use super::stand_in::{StandIn, Watch};
use crate::SourceBlock;
use crate::known::Known;
use crate::state::{Entry, ListState, Origin};

/// A log that is less than this behind counts as current.
const CURRENT_LAG: Duration = Duration::from_secs(3);
const FIRST_LOOK_DELAY: Duration = Duration::from_secs(1);
/// A source that passes its inspection and then fails to open would otherwise end a session every second.
const LOOK_DELAY_AFTER_OPENING: Duration = Duration::from_secs(10);

pub struct Member {
    pub block: SourceBlock,
    /// This is a [`StandIn`] while `absence` is set.
    pub source: Box<dyn Source>,
    pub absence: Option<Absence>,
    pub translation: Translation,
    /// This is `None` until its first step.
    pub last_step: Option<Step>,
    /// Its last step has emitted an event, or moved on in the log.
    pub is_active: bool,
    /// See [`Entry::is_planned`].
    is_planned: bool,
    /// Its [`Known`].
    known: Option<Section>,
    paused: BTreeSet<TableId>,
    /// See [`Entry::was_alone`].
    pub was_alone: bool,
}

pub struct Absence {
    pub error: Error,
    pub watch: Watch,
    /// See [`pipeline_api::Resnapshot::unfinished`].
    pub unfinished: BTreeSet<TableId>,
}

/// A connector's log lines have its own ids of the tables, so they must say which source they are from.
fn span(block: &SourceBlock) -> Span {
    tracing::info_span!("source", name = %block.name)
}

impl Member {
    /// Opens the source, or a stand-in for one that is down.
    pub async fn open(
        block: &SourceBlock,
        state: &ListState,
        context: &SourceContext<'_>,
        budget: MemoryBudget,
    ) -> Result<Self> {
        let saved = state.state_of(block, context.saved).unwrap_or_default();
        let was_alone = state.was_alone(block);
        let member = |source, absence, known| Self {
            block: block.clone(),
            source,
            absence,
            translation: Translation::default(),
            last_step: None,
            is_active: true,
            is_planned: true,
            known,
            paused: saved.paused.clone(),
            was_alone,
        };

        let (error, delay) = match context.outages.iter().find(|outage| outage.source == block.name) {
            Some(outage) => (outage.error.clone(), FIRST_LOOK_DELAY),
            None => {
                let name = (!was_alone).then_some(block.name.as_str());
                let own = SourceContext {
                    saved: &saved,
                    folder: &folders::create(context.folder, name)?,
                    store_folder: &folders::create(context.store_folder, name)?,
                    budget,
                    outages: &[],
                    ..*context
                };
                match block.config.open(own).instrument(span(block)).await {
                    Ok(source) => return Ok(member(source, None, None)),
                    Err(error) => (block.outer_error(error), LOOK_DELAY_AFTER_OPENING),
                }
            }
        };

        let Some(known) = state.stand_in_for(block, context.saved).filter(|_| error.is_transient()) else {
            return Err(error);
        };
        tracing::warn!("{}; the other sources go on, and this one follows when it is back", error.report());
        let watch = Watch::start(block.clone(), saved.clone(), delay);
        let absence = Absence { error, watch, unfinished: known.unfinished.clone() };
        let section = Section::new(&known)?;
        Ok(member(Box::new(StandIn::new(known, &saved)?), Some(absence), Some(section)))
    }

    pub async fn step(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<Step> {
        let mut relay = Relay::new(&self.block, &mut self.translation, output);
        let outcome = self.source.step(&mut relay, deadline).instrument(span(&self.block)).await;
        let has_emitted = relay.has_emitted;
        let step = relay.conclude(outcome)?;

        self.is_active = has_emitted || self.last_step.is_none_or(|last| last.offset != step.offset);
        self.is_planned &= !step.replan;
        self.last_step = Some(step);
        Ok(step)
    }

    pub fn has_finished(&self) -> bool {
        self.last_step.is_some_and(|step| step.finished && !step.replan)
    }

    /// Whether its tables are as current as the source can make them. A server that has fallen silent shows in the lag.
    pub fn is_ready(&self) -> bool {
        self.has_finished()
            || self.last_step.is_some_and(|step| (step.caught_up || step.copying) && step.lag < CURRENT_LAG)
    }

    pub fn condition(&self) -> SourceCondition {
        // A partition tells of its own backlog.
        let tells_backlog = self.block.properties.has_partitions && self.absence.is_none();
        match self.has_finished() {
            true => SourceCondition::Ended,
            false if self.is_ready() || tells_backlog => SourceCondition::Flowing,
            false => SourceCondition::Behind,
        }
    }

    /// Notes the tables that the engine has just made its plan from.
    pub fn planned(&mut self) -> Result<()> {
        if self.absence.is_none() {
            self.known = Some(Section::new(&Known::of(&mut *self.source, self.paused.clone()))?);
            self.is_planned = true;
        }
        Ok(())
    }

    pub fn checkpoint(&mut self, state: &mut ListState) -> Result<()> {
        let SourceState { position, details, sections, .. } =
            self.source.checkpoint().map_err(|error| self.block.outer_error(error))?;
        state.sections.extend(sections.into_iter().chain(self.known.clone()));
        let entry = Entry {
            position,
            details,
            origin: Some(Origin::of(&self.block)),
            known: self.known.as_ref().map(Section::reference).unwrap_or_default(),
            is_planned: self.is_planned,
            was_alone: self.was_alone,
        };
        state.entries.insert(self.block.name.clone(), entry);
        Ok(())
    }
}
