//! Tells the monitor how a session stands.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use pipeline_api::{CopyProgress, SourceProgress, Step};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{Origin, Plan};

use super::stream::Stream;
use crate::monitor::{self, HeldBackTable, LogPoint, Monitor, Phase, SnapshotStatus, SourceStatus, TableStatus};

/// A source that is further behind than this, and gives nothing, is stuck and not idle.
const IDLE_LAG: Duration = Duration::from_secs(2);

/// Whether anything that has been read still waits for its commit.
#[derive(Clone, Copy, PartialEq)]
pub enum Backlog {
    Uncommitted,
    Empty,
}

/// How far the log has been read after a step.
pub fn log_point(step: &Step) -> LogPoint {
    let tells_time = !step.is_partial && (step.caught_up || step.copying || !step.lag.is_zero());
    LogPoint { offset: step.offset, time: tells_time.then(|| monitor::now() - step.lag.as_secs_f64()) }
}

pub fn show_plan(monitor: &Monitor, pipeline: &Pipeline, plan: &Plan) {
    let mut figures = monitor.figures();
    figures.status.paused = HeldBackTable::of_pauses(&plan.history.paused);
    figures.held_back_by_plan = plan.held_back();
    let tables = figures.tables_mut();
    let mut earlier = std::mem::take(tables);
    for (id, stream) in &plan.topology.streams {
        let mut sinks = BTreeMap::<String, Vec<String>>::new();
        for target in &stream.targets {
            for &sink in &plan.topology.targets[target].sinks {
                sinks.entry(pipeline.sinks[sink].key.clone()).or_default().push(target.to_string());
            }
        }
        let readers = stream.reading_steps().map(|step| step.name(pipeline).to_string()).collect();
        let mut table = TableStatus { readers, sinks, ..earlier.remove(&id.to_string()).unwrap_or_default() };
        let sources = plan.topology.sources_of(pipeline, id).into_iter().filter(|_| pipeline.sources.is_list());
        table.sources = sources.map(|source| source.name.clone()).collect();
        table.rebuilt_since = plan.rebuilt_since(id).map(monitor::seconds);
        table.origin = match stream.origin {
            Origin::Source { .. } => "source",
            Origin::Branch { .. } => "transform",
            Origin::Results { operator } => pipeline.operators[operator].type_key,
            Origin::Late { operator, .. } => {
                table.late_in = Some(pipeline.operators[operator].name.to_string());
                "late rows"
            }
            Origin::DeadLetters => "dead letters",
        }
        .to_owned();
        tables.insert(id.to_string(), table);
    }
}

pub fn show(monitor: &Monitor, stream: &mut Stream, step: &Step, backlog: Backlog) {
    let mut figures = monitor.figures();
    let flow = &mut stream.outlet.flow;

    figures.status.copies = stream.source.copies().into_iter().map(snapshot_status).collect();
    figures.status.phase = if figures.status.copies.is_empty() { Phase::Streaming } else { Phase::Copying };
    let held_back = stream.source.held_back().into_iter().chain(figures.held_back_by_plan.clone());
    figures.status.held_back = held_back.map(HeldBackTable::from).collect();
    let backlogs = stream.outlet.sinks.backlogs();
    for id in stream.shown_backlogs.iter().chain(backlogs.iter().map(|backlog| &backlog.origin)) {
        let waiting = backlogs.iter().filter(|backlog| backlog.origin == *id).map(|backlog| backlog.since);
        if figures.status.tables.contains_key(&id.to_string()) {
            figures.table_mut(id).rebuilt_since =
                waiting.chain(flow.plan.rebuilt_since(id)).min().map(monitor::seconds);
        }
    }
    stream.shown_backlogs = backlogs.into_iter().map(|backlog| backlog.origin).collect();
    let operators = flow.operator_status();
    figures.status.watermarks = operators.watermarks;
    figures.status.late_rows = operators.late_rows;
    figures.status.state_bytes = operators.state_bytes;

    let has_moved = !flow.counts.is_empty() || step.offset > stream.shown_offset;
    stream.shown_offset = step.offset;
    for (id, count) in std::mem::take(&mut flow.counts) {
        if flow.plan.history.captured.contains(&id) {
            figures.status.changes += count;
        }
        figures.table_mut(&id).changes += count;
    }

    for source in stream.source.progress() {
        show_source(figures.status.sources.entry(source.name.clone()).or_default(), source);
    }
    // A restart of the process would not bring back a source that is down, and would interrupt the others.
    if step.is_partial && backlog == Backlog::Empty {
        figures.progressed_at = Instant::now();
    }

    let is_current = step.caught_up && !step.inside_transaction && (has_moved || step.lag < IDLE_LAG);
    if let Some(obstacle) = stream.source.obstacle() {
        figures.status.error = Some(obstacle);
    } else if is_current && backlog == Backlog::Empty {
        figures.delivered(log_point(step));
    } else if has_moved && figures.status.error.is_none() {
        // After an error the same changes may come again and again, and only their commit is progress.
        figures.progressed_at = Instant::now();
    }
}

fn show_source(status: &mut SourceStatus, SourceProgress { step, outage, waits_for, .. }: SourceProgress) {
    let point = log_point(&step);
    status.read_until = point.time.filter(|_| waits_for.is_none()).or(status.read_until);
    status.offset = point.offset;
    status.error = outage.map(|error| error.report());
    status.waits_for = waits_for;
}

fn snapshot_status(copy: CopyProgress) -> SnapshotStatus {
    SnapshotStatus {
        table: copy.table.to_string(),
        rows: copy.rows,
        estimated_rows: copy.estimated_rows.max(copy.rows),
    }
}
