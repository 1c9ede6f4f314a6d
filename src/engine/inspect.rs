//! The checks that `validate --connect` prints and that `run` starts with, so that the two cannot disagree.

use pipeline_api::{Problem, Result, SourceState};

use crate::checkpoint::{Checkpoint, Request};
use crate::config::Pipeline;
use crate::plan::Plan;

/// The state that the source is to be opened with.
pub fn source_state(pipeline: &Pipeline, checkpoint: &Checkpoint, request: &Request) -> Result<SourceState> {
    if request.skip_log { pipeline.source.abandon_log(&checkpoint.source) } else { Ok(checkpoint.source.clone()) }
}

/// Changes nothing anywhere.
pub async fn inspect(pipeline: &Pipeline, newest: Option<&Checkpoint>, request: &Request) -> Result<Vec<Problem>> {
    if let Some(other) = newest.map(|checkpoint| &checkpoint.pipeline).filter(|name| **name != pipeline.name) {
        let problem =
            Problem::error(format!("the state in {} belongs to pipeline {other}", pipeline.state_dir.display()));
        return Ok(vec![problem.fix(format!("set `pipeline.name: {other}`, or choose another `state.dir`"))]);
    }
    let saved = newest.map(|checkpoint| source_state(pipeline, checkpoint, request)).transpose()?;
    let inspection = pipeline.source.inspect(saved.as_ref()).await;
    let mut problems = inspection.problems;
    let plan = newest.map(|checkpoint| Plan::restore(&checkpoint.plan)).unwrap_or_default();
    problems.extend(plan.problems(pipeline, &inspection.tables, &request.tables));
    for sink in &pipeline.sinks {
        let tables: Vec<_> = inspection.tables.iter().filter(|table| sink.takes(&table.id)).cloned().collect();
        problems.extend(sink.config.inspect(&tables, newest.map(|checkpoint| checkpoint.lineage)).await);
    }
    Ok(problems)
}
