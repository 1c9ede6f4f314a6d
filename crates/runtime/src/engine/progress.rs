//! Tells the monitor how a session stands.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use pipeline_api::Step;

use super::stream::Stream;
use pipeline_plan::config::Pipeline;
use crate::monitor::{self, Copy, Monitor, Phase, Table};
use pipeline_plan::plan::Plan;

/// A source that is further behind than this, and gives nothing, is stuck and not idle.
const IDLE_LAG: Duration = Duration::from_secs(2);

/// The time up to which the log has been read, if a step tells it.
pub fn read_until(step: &Step) -> Option<f64> {
    (step.caught_up || step.copying || !step.lag.is_zero()).then(|| monitor::now() - step.lag.as_secs_f64())
}

pub fn show_plan(monitor: &Monitor, pipeline: &Pipeline, plan: &Plan) {
    let tables = &mut monitor.figures().status.tables;
    let earlier = std::mem::take(tables);
    for (id, stream) in &plan.topology.streams {
        let (id, mut sinks) = (id.to_string(), BTreeMap::<_, Vec<_>>::new());
        for target in &stream.targets {
            for &sink in &plan.topology.targets[target].sinks {
                sinks.entry(pipeline.sinks[sink].key.clone()).or_default().push(target.to_string());
            }
        }
        let readers = stream.readers.iter().map(|(reader, _)| pipeline.operators[*reader].name.to_string()).collect();
        let changes = earlier.get(&id).map_or(0, |table| table.changes);
        tables.insert(id, Table { changes, readers, sinks });
    }
}

/// `is_delivered` if nothing that has been read waits for a commit.
pub fn show(monitor: &Monitor, stream: &mut Stream, step: &Step, is_delivered: bool) {
    let mut figures = monitor.figures();
    let flow = &mut stream.outlet.flow;
    let status = &mut figures.status;
    let copy = |copy: pipeline_api::CopyProgress| Copy {
        table: copy.table.to_string(),
        rows: copy.rows,
        estimated_rows: copy.estimated_rows.max(copy.rows),
    };
    status.copies = stream.source.copies().into_iter().map(copy).collect();
    status.phase = if status.copies.is_empty() { Phase::Streaming } else { Phase::Copying };
    let held_back = stream.source.held_back().into_iter().chain(flow.plan.held_back());
    status.held_back = held_back.map(monitor::HeldBackTable::from).collect();
    (status.watermarks, status.late_rows) = flow.operators.figures();
    let counts = std::mem::take(&mut flow.counts);
    let mut has_moved = false;
    for (id, count) in counts {
        status.changes += if flow.plan.captured.contains(&id) { count } else { 0 };
        status.tables.entry(id.to_string()).or_default().changes += count;
        has_moved = true;
    }
    has_moved |= step.offset > std::mem::replace(&mut stream.shown_offset, step.offset);
    if let Some(obstacle) = stream.source.obstacle() {
        figures.status.error = Some(obstacle);
    } else if is_delivered && step.caught_up && !step.inside_transaction && (has_moved || step.lag < IDLE_LAG) {
        figures.delivered(step.offset, read_until(step));
    } else if has_moved && figures.status.error.is_none() {
        // After an error the same changes may come again and again, and only their commit is progress.
        figures.progressed_at = Instant::now();
    }
}
