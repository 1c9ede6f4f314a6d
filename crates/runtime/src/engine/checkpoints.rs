//! Begins the checkpoints of one session.

use std::sync::Arc;

use pipeline_api::section::Section;
use pipeline_api::{Marker, MarkerBasis, Result, SourceState};
use pipeline_flow::OperatorCheckpoint;
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{Plan, StoredPlan};
use tokio::time::Instant;

use super::cadence;
use super::commit::Commit;
use super::progress;
use super::spools::Sealed;
use super::stream::Stream;
use crate::checkpoint::{Boundary, Checkpoint, Ledger, Purpose, Turn};

/// It keeps what checkpoints have in common, so that each costs only what has changed.
pub struct Checkpoints {
    pub ledger: Ledger,
    earlier_dead_letters: u64,
    /// The stream's plan, and its JSON.
    plan: (Arc<StoredPlan>, Option<Section>),
    /// The last digest under this plan, with the state of the source that it is of.
    digest: Option<(SourceState, String)>,
    /// The position of the last checkpoint that has been begun.
    pub position: Option<serde_json::Value>,
}

impl Checkpoints {
    pub fn new(ledger: Ledger, recovered: &Checkpoint) -> Self {
        let earlier_dead_letters = recovered.dead_letters;
        Self { ledger, earlier_dead_letters, plan: Default::default(), digest: None, position: None }
    }

    pub fn set_plan(&mut self, plan: &Plan) -> Result<()> {
        let stored = plan.store();
        let section = Section::new(&stored)?;
        self.plan = (Arc::new(stored), Some(section));
        self.digest = None;
        Ok(())
    }

    fn digest(&mut self, checkpoint: &Checkpoint) -> Result<String> {
        let digest = match self.digest.take() {
            Some((source, digest)) if source.details == checkpoint.source.details => digest,
            _ => checkpoint.digest()?,
        };
        self.digest = Some((checkpoint.source.clone(), digest.clone()));
        Ok(digest)
    }
}

impl Stream {
    /// Takes the state of the source and the flow, and asks the sinks to prepare.
    pub async fn begin_checkpoint(&mut self, pipeline: &Pipeline, purpose: Purpose, turn: Turn) -> Result<Commit> {
        let started = Instant::now();
        self.outlet.send_rejected_rows(&turn.previous.rejected).await?;
        let OperatorCheckpoint { stored: operators, unsynced } = self.flow().checkpoint()?;
        let Sealed { extents: spools, spent_files } = self.outlet.spools.seal()?;
        let step = self.last_step;
        // A run can go on from a marker alone only if no operator's state, spool or snapshot's progress goes with it.
        let is_plain = !operators.is_needed() && spools.is_empty() && self.source.copies().is_empty();
        let is_loading = !step.caught_up && !self.source.unloaded_tables().is_empty();
        let is_copying = !self.has_stepped || step.copying || step.is_resuming || is_loading;
        let sinks = &mut self.outlet.sinks;
        if is_plain && !step.inside_transaction {
            sinks.ahead.retain(|_, until| step.offset < *until);
        }
        let checkpoint = Checkpoint {
            sink_files: spools.iter().map(|(_, extent)| extent.file.clone()).collect(),
            spools,
            operators,
            lineage: self.lineage,
            elsewhere: self.elsewhere.clone(),
            source: self.source.checkpoint()?,
            plan: self.checkpoints.plan.0.clone(),
            plan_section: self.checkpoints.plan.1.clone(),
            follows: Some(turn.previous.id),
            dead_letters: self.checkpoints.earlier_dead_letters + self.outlet.flow.dead_letters,
            ahead: sinks.ahead.clone(),
            ..Checkpoint::first(self.checkpoints.ledger.store.next_id(), &pipeline.name)
        };
        let is_first = self.checkpoints.position.replace(checkpoint.source.position.clone()).is_none();

        // Where the sinks commit apart, only an offset can say what each of them holds.
        let is_apart = !sinks.followers.is_empty();
        let has_offset = self.has_stepped && !step.inside_transaction && !step.is_resuming;
        let has_basis = is_plain && checkpoint.ahead.is_empty() && (has_offset || !is_apart);
        let boundary = Boundary {
            checkpoint: checkpoint.id,
            position: checkpoint.source.position.clone(),
            offset: step.offset,
            time: progress::log_point(&step).time,
            digest: has_basis.then(|| self.checkpoints.digest(&checkpoint)).transpose()?,
            is_behind: cadence::is_behind(&step),
            is_copying,
            splits_transaction: step.inside_transaction,
            purpose,
        };

        let written = sinks.take_written();
        let direct = pipeline.sinks.iter().zip(&written).filter(|(sink, _)| !sinks.followers.has(&sink.key));
        let direct: Vec<_> = direct.map(|(sink, tables)| (sink.config.properties(), *tables)).collect();
        let tables = direct.iter().filter(|(sink, _)| sink.marks_tables()).map(|(_, tables)| tables).sum();
        // Some sink must hold a position before the source lets go of the log up to it.
        let mark_idle = purpose == Purpose::Position || (tables == 0 && !direct.iter().any(|(sink, _)| sink.decides()));
        let offset = is_apart.then_some(step.offset);
        let basis = boundary.digest.clone().map(|plan| MarkerBasis { plan, tables, offset });

        Ok(Commit {
            prepared: sinks.prepare(&Marker { basis, ..checkpoint.marker() }, mark_idle, &boundary),
            // The checkpoint that a session starts with is no progress.
            reached: (!is_first).then(|| progress::log_point(&step)),
            followers: sinks.followers.clone(),
            checkpoint,
            turn,
            unsynced,
            spent_files,
            written,
            started,
        })
    }
}
