//! Decides what starts afresh after an edit of the file, and refuses the edits that the user has not agreed to.

use std::collections::BTreeSet;

use pipeline_api::{Code, Problem, Result, Severity, SourceState, TableId, Warning};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{Edit, History, Knowledge, Renewal, Topology};
use pipeline_sources::Move;

use crate::checkpoint::{Checkpoint, Request};

/// What a run does about edits that cannot simply apply from now on.
#[derive(Debug, Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum OnEdit {
    /// Name them, and do nothing
    #[default]
    Stop,
    /// Copy the tables concerned again, and reset the state concerned
    Copy,
    /// Copy nothing: rows that were delivered stay as they are. State that cannot be kept is reset
    Continue,
}

/// What the user has asked for or allowed.
#[derive(Clone, Copy)]
pub struct Consent<'a> {
    pub request: &'a Request,
    pub on_edit: OnEdit,
}

/// What starts afresh. Each edit that calls for more than the user has allowed adds an error to `problems`.
pub fn renewal(
    pipeline: &Pipeline,
    previous: &History,
    saved: &SourceState,
    topology: &Topology,
    consent: Consent,
    losses: &[Edit],
    problems: &mut Vec<Problem>,
) -> Renewal {
    if pipeline.source.properties().is_stateless() && previous.knowledge() == Knowledge::Complete {
        return Renewal::of(pipeline, topology, topology.streams.keys().cloned());
    }

    let replays = consent.on_edit == OnEdit::Copy && pipeline.source.as_replay().is_some();
    let former_zones = previous.former_zones(pipeline);
    let fingerprints = previous.fingerprints_for(pipeline);
    let mut edits = fingerprints.edits(pipeline, topology, saved, replays);
    let widened = previous.widened_tables(pipeline, topology, saved);
    let source_tables = topology.streams.iter().filter(|(_, stream)| stream.origin.is_source()).map(|(id, _)| id);
    let moves =
        pipeline.sources.moves(saved, &previous.captured, |id| previous.has_delivered(id), source_tables).into_iter();
    let moves = Vec::from_iter(moves.map(|Move { table, place, message }| Edit {
        table,
        place: Some(place),
        message,
        resets_state: false,
    }));
    problems.extend(pipeline.sources.removals(saved).into_iter().map(|message| removal(message, consent.on_edit)));
    for loss in losses.iter().chain(&widened).chain(&moves).filter(|loss| topology.streams.contains_key(&loss.table)) {
        if edits.iter().all(|edit| edit.table != loss.table) {
            edits.push(loss.clone());
        }
    }

    let paused = consent.request.pauses_after(previous);
    let unpaused = |ids: &BTreeSet<TableId>| -> BTreeSet<TableId> {
        ids.iter().filter(|id| !paused.iter().any(|pause| pause.has(id))).cloned().collect()
    };
    let mut tables = unpaused(&consent.request.renewals);
    let mut requested = unpaused(&consent.request.tables);
    // Whoever gives up a log does not want it read again.
    let Request { skip_log, skipped_logs, .. } = consent.request;
    tables.extend(requested.extract_if(.., |id| *skip_log || skipped_logs.contains(&pipeline.sources.of(id).name)));
    // The windows and joins of a table that comes back have lost their state.
    let ended = previous.paused.iter().filter(|pause| !paused.contains(pause));
    tables.extend(ended.flat_map(|pause| &pause.derived).filter(|id| topology.streams.contains_key(id)).cloned());
    if consent.on_edit == OnEdit::Copy {
        requested.extend(edits.iter().map(|edit| edit.table.clone()));
    }
    let mut renewal = Renewal::of(pipeline, topology, tables);
    renewal.add(Renewal::requested(pipeline, topology, requested));
    renewal.restated = fingerprints.restated(pipeline, topology);

    for edit in edits {
        if renewal.covers(&edit) {
            continue;
        }
        let mut problem = Problem::error(&edit.message).with_code(Code::FileEdited);
        problem.place = edit.place;
        if consent.on_edit == OnEdit::Continue {
            if edit.resets_state {
                renewal.reset(pipeline, topology, &edit.table);
            }
            problem.severity = Severity::Note;
        } else if !edit.resets_state
            && !topology
                .sources_of(pipeline, &edit.table)
                .iter()
                .all(|source| source.properties.can_copy() || source.can_replay())
        {
            problem = problem.fix("this source cannot give them again; `--on-edit continue` goes on without them");
        } else {
            problem = problem.fix(resnapshot_advice(pipeline, previous, topology, &edit.table));
        }
        if let Some(zone) = former_zones.get(&edit.table) {
            problem.message += &format!(". The time zone was {zone}, and is now {}", pipeline.zone);
            problem.fix =
                problem.fix.map(|fix| format!("`pipeline.local-time-zone: {zone}` keeps the old one. Or {fix}"));
        }
        problems.push(problem);
    }
    renewal
}

/// The problem of a source that has been taken out of the list.
fn removal(message: String, on_edit: OnEdit) -> Problem {
    match on_edit {
        OnEdit::Stop => Problem::error(message)
            .with_code(Code::FileEdited)
            .fix("give it its name back; or run with `--on-edit continue`, and what it has delivered stays"),
        OnEdit::Copy | OnEdit::Continue => Problem::note(message),
    }
}

fn resnapshot_advice(pipeline: &Pipeline, previous: &History, topology: &Topology, id: &TableId) -> String {
    let mut effect =
        if previous.captured.contains(id) { "copies it again, to every sink" } else { "starts it afresh" }.to_owned();
    let renewal = Renewal::requested(pipeline, topology, [id.clone()]);
    let renewed = renewal.resnapshots(topology).chain(&renewal.states);
    let others: Vec<String> = renewed.filter(|other| *other != id).map(TableId::to_string).collect();
    if !others.is_empty() {
        effect += &format!(", along with {}", others.join(", "));
    }
    format!("`pipeline resnapshot FILE {id}` {effect}; or run with `--on-edit copy` or `--on-edit continue`")
}

/// A problem for each log that is to be read again for this renewal, and that no longer has its first records. The sinks
/// would lose what those have made, so it is an error unless the file acknowledges it.
pub async fn check_replay(pipeline: &Pipeline, topology: &Topology, renewal: &Renewal) -> Result<Vec<Problem>> {
    let tables = BTreeSet::from_iter(renewal.resnapshots(topology).cloned());
    let Some(replay) = pipeline.source.as_replay().filter(|_| !tables.is_empty()) else { return Ok(Vec::new()) };
    let problem = |gap: String| {
        let message = format!("{gap}, so reading it again would give fewer rows than the sinks and windows have had");
        let fix = "to accept that, add `incomplete-replay` to `pipeline.acknowledge`; `--on-edit continue` reads nothing again";
        let mut problem = Problem::warning(Warning::IncompleteReplay, message).with_code(Code::InvalidRequest).fix(fix);
        if !pipeline.acknowledged.contains(&Warning::IncompleteReplay) {
            problem.severity = Severity::Error;
        }
        problem
    };
    Ok(replay.gaps(&tables).await?.into_iter().map(problem).collect())
}

/// What the sinks lack of the tables that they are still to be given. Each counts like an edit that needs a re-snapshot.
pub async fn find_losses(
    pipeline: &Pipeline,
    checkpoint: &Checkpoint,
    topology: &Topology,
    absent: &BTreeSet<String>,
) -> Result<Vec<Edit>> {
    let mut edits = Vec::new();
    for (index, sink) in pipeline.sinks.iter().enumerate().filter(|(_, sink)| !absent.contains(&sink.key)) {
        let Some(saved) = checkpoint.sinks.get(&sink.key) else { continue };
        let Some(identity) = sink.config.as_identifiable() else { continue };
        for loss in identity.losses(saved).await? {
            let Some(target) = topology.targets.get(&loss.table) else { continue };
            // Where nothing can be copied, an edit applies from now on.
            let is_accepted = |origin: &TableId| {
                loss.is_edit && !topology.sources_of(pipeline, origin).iter().any(|source| source.properties.can_copy())
            };
            for origin in target.origins.iter().filter(|origin| target.sinks.contains(&index) && !is_accepted(origin)) {
                let message = loss.cause.clone();
                edits.push(Edit { table: origin.clone(), place: Some(sink.place), message, resets_state: false });
            }
        }
    }
    Ok(edits)
}
