//! Decides what starts afresh after an edit of the file, and refuses the edits that the user has not agreed to.

use std::collections::BTreeSet;

use pipeline_api::{Code, Problem, Result, Severity, TableId};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{Edit, History, Knowledge, Renewal, Topology};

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
    topology: &Topology,
    consent: Consent,
    losses: &[Edit],
    problems: &mut Vec<Problem>,
) -> Renewal {
    let source = pipeline.source.properties();
    if source.is_stateless() && previous.knowledge() == Knowledge::Complete {
        return Renewal::of(pipeline, topology, topology.streams.keys().cloned());
    }

    let mut edits = previous.fingerprints().edits(pipeline, topology);
    for loss in losses.iter().filter(|loss| topology.streams.contains_key(&loss.table)) {
        if edits.iter().all(|edit| edit.table != loss.table) {
            edits.push(loss.clone());
        }
    }

    let mut tables: BTreeSet<TableId> = consent.request.tables.union(&consent.request.renewals).cloned().collect();
    let paused = consent.request.pauses_after(previous);
    tables.retain(|id| !paused.iter().any(|pause| pause.has(id)));
    // The windows and joins of a table that comes back have lost their state.
    let ended = previous.paused.iter().filter(|pause| !paused.contains(pause));
    tables.extend(ended.flat_map(|pause| &pause.derived).filter(|id| topology.streams.contains_key(id)).cloned());
    if consent.on_edit == OnEdit::Copy {
        tables.extend(edits.iter().map(|edit| edit.table.clone()));
    }
    let mut renewal = Renewal::of(pipeline, topology, tables);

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
        } else if !source.can_copy() && !edit.resets_state {
            problem = problem.fix("this source cannot give them again; `--on-edit continue` goes on without them");
        } else {
            problem = problem.fix(resnapshot_advice(pipeline, previous, topology, &edit.table));
        }
        problems.push(problem);
    }
    renewal
}

fn resnapshot_advice(pipeline: &Pipeline, previous: &History, topology: &Topology, id: &TableId) -> String {
    let mut effect =
        if previous.captured.contains(id) { "copies it again, to every sink" } else { "starts it afresh" }.to_owned();
    let renewal = Renewal::of(pipeline, topology, [id.clone()]);
    let renewed = renewal.resnapshots(topology).chain(&renewal.states);
    let others: Vec<String> = renewed.filter(|other| *other != id).map(TableId::to_string).collect();
    if !others.is_empty() {
        effect += &format!(", along with {}", others.join(", "));
    }
    format!("`pipeline resnapshot FILE {id}` {effect}; or run with `--on-edit copy` or `--on-edit continue`")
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
            let is_accepted = loss.is_edit && !pipeline.source.properties().can_copy();
            if is_accepted || !target.sinks.contains(&index) {
                continue;
            }
            for origin in &target.origins {
                let message = loss.cause.clone();
                edits.push(Edit { table: origin.clone(), place: Some(sink.place), message, resets_state: false });
            }
        }
    }
    Ok(edits)
}
