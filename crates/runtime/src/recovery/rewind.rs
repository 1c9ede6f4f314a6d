//! Brings the source and the sinks back to a checkpoint that they have passed.
//!
//! **Invariant.** Nothing goes back before [`check`] has passed and the checkpoint that asks for it is stored.
//!
//! **Crashes.** Every later session repeats [`apply`], until a new checkpoint has replaced that one.

use pipeline_api::{Code, Error, Problem, Result, SinkRewind};
use pipeline_plan::config::{Pipeline, SinkBlock};

use crate::checkpoint::{Checkpoint, Rewind};

fn rewindable(sink: &SinkBlock) -> Result<&dyn SinkRewind> {
    sink.config.as_rewindable().ok_or_else(|| {
        Error::new(Code::Unsupported, format!("the {} sink cannot go back to a savepoint", sink.key))
            .with_fix("run without `--rewind`")
            .of_sink(&sink.key)
    })
}

/// Fails if [`apply`] would. It changes nothing.
pub async fn check(pipeline: &Pipeline, checkpoint: &Checkpoint) -> Result<()> {
    let Some(Rewind { kept_log }) = &checkpoint.rewind else { return Ok(()) };
    if let Some(retention) = pipeline.source.as_log_retention() {
        retention.check_rewind(&checkpoint.source, kept_log.as_deref()).await?;
    } else {
        let inspection = pipeline.source.inspect(Some(&checkpoint.source)).await;
        if let Some(problem) = inspection.problems.into_iter().find(Problem::is_error) {
            return Err(problem.into());
        }
    }

    let all: Vec<_> = checkpoint.sinks.values().cloned().collect();
    for sink in &pipeline.sinks {
        let rewind = rewindable(sink)?;
        if let Some(saved) = checkpoint.sinks.get(&sink.key) {
            rewind.check_rewind(saved, &all, checkpoint.lineage).await?;
        }
    }
    Ok(())
}

/// Does the rewind that a checkpoint asks for, if it asks for one, and gives it the states that the sinks then have.
pub async fn apply(pipeline: &Pipeline, checkpoint: &mut Checkpoint) -> Result<()> {
    let Some(Rewind { kept_log }) = &checkpoint.rewind else { return Ok(()) };
    if let Some(retention) = pipeline.source.as_log_retention() {
        retention.rewind(&checkpoint.source, kept_log.as_deref()).await?;
    }

    let all: Vec<_> = checkpoint.sinks.values().cloned().collect();
    for sink in &pipeline.sinks {
        if let Some(saved) = checkpoint.sinks.get_mut(&sink.key) {
            *saved = rewindable(sink)?.rewind(saved, &all, checkpoint.lineage).await?;
        }
    }
    Ok(())
}
