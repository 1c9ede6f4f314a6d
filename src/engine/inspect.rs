//! The checks that `validate --connect` and a dry run print and that `run` starts with, so that they cannot disagree.

use std::collections::BTreeSet;
use std::sync::Arc;

use pipeline_api::{FoundTable, Problem, Result, SourceState, TableId, TableSchema};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::checkpoint::{self, Checkpoint, Request, Requests};
use crate::config::Pipeline;
use crate::plan::{Basis, Knowledge, Layout, Plan, Renewal};
use crate::shard::{self, Census};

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

#[derive(Default)]
pub struct Inspected {
    pub problems: Vec<Problem>,
    pub found: Vec<FoundTable>,
    /// The tables that other shards have.
    pub elsewhere: BTreeSet<TableId>,
    pub plan: Plan,
    pub renewal: Renewal,
    /// What a run would create or alter.
    pub actions: Vec<String>,
}

impl Inspected {
    pub fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.found.iter().map(|table| table.schema.clone()).collect()
    }
}

/// The state that the source is to be opened with.
pub fn source_state(pipeline: &Pipeline, checkpoint: &Checkpoint, request: &Request) -> Result<SourceState> {
    if request.skip_log { pipeline.source.abandon_log(&checkpoint.source) } else { Ok(checkpoint.source.clone()) }
}

/// A pipeline with no state owns what any earlier run of that name has written.
pub fn stateless_lineage(pipeline: &Pipeline) -> Option<Uuid> {
    Uuid::from_slice(&Sha256::digest(&pipeline.name)[..16]).ok().filter(|_| pipeline.source.is_stateless())
}

/// What starts afresh, with an error for each edit that calls for more than the user has allowed.
pub fn renewal(
    pipeline: &Pipeline,
    previous: &Plan,
    layout: &Layout,
    (request, on_edit): (&Request, OnEdit),
    problems: &mut Vec<Problem>,
) -> Renewal {
    if pipeline.source.is_stateless() && previous.knowledge() == Knowledge::Complete {
        return Renewal::of(pipeline, layout, layout.streams.keys().cloned());
    }
    let edits = previous.recipes().edits(pipeline, layout);
    let copied = edits.iter().filter(|_| on_edit == OnEdit::Copy).map(|edit| &edit.table);
    let mut renewal = Renewal::of(pipeline, layout, request.tables.iter().chain(copied).cloned());
    for edit in edits {
        if renewal.covers(&edit) {
            continue;
        }
        let (id, mut problem) = (&edit.table, Problem { place: edit.place, ..Problem::error(&edit.message) });
        if on_edit == OnEdit::Continue {
            if edit.is_of_state {
                renewal.reset(pipeline, layout, id);
            }
            problem.severity = pipeline_api::Severity::Note;
        } else {
            let way =
                if previous.captured.contains(id) { "copies it again, to every sink" } else { "starts it afresh" };
            let along = Renewal::of(pipeline, layout, [id.clone()]);
            let along: Vec<String> = along
                .copies(layout)
                .chain(&along.states)
                .filter(|other| *other != id)
                .map(TableId::to_string)
                .collect();
            let way = if along.is_empty() { way.to_owned() } else { format!("{way}, along with {}", along.join(", ")) };
            problem.fix = Some(format!(
                "`pipeline resnapshot FILE {id}` {way}; or run with `--on-edit copy` or `--on-edit continue`"
            ));
        }
        problems.push(problem);
    }
    renewal
}

/// The same as [`inspect`], with the state as it is on disk. The pipeline may be running.
pub async fn inspect_as_stored(pipeline: &Pipeline, on_edit: OnEdit) -> Result<Inspected> {
    if pipeline.source.is_stateless() {
        return inspect(pipeline, None, (&Request::default(), on_edit)).await;
    }
    Census::check(pipeline, false)?;
    let (newest, requests) = (checkpoint::newest(&pipeline.state)?, Requests::read(&pipeline.state)?);
    inspect(pipeline, newest.as_ref(), (&requests.merged, on_edit)).await
}

/// Changes nothing anywhere.
pub async fn inspect(
    pipeline: &Pipeline,
    newest: Option<&Checkpoint>,
    wishes: (&Request, OnEdit),
) -> Result<Inspected> {
    if let Some(other) = newest.map(|checkpoint| &checkpoint.pipeline).filter(|name| **name != pipeline.name) {
        let problem = Problem::error(format!("the state in {} belongs to pipeline {other}", pipeline.state));
        let problems = vec![problem.fix(format!("set `pipeline.name: {other}`, or choose another `state.dir`"))];
        return Ok(Inspected { problems, ..Inspected::default() });
    }
    let saved = newest.map(|checkpoint| source_state(pipeline, checkpoint, wishes.0)).transpose()?;
    let source = pipeline.source.inspect(saved.as_ref()).await;
    let mut inspected = Inspected {
        problems: source.problems,
        found: source.tables,
        actions: source.actions,
        elsewhere: source.elsewhere,
        ..Inspected::default()
    };
    let (previous, tables) =
        (newest.map(|checkpoint| Plan::restore(&checkpoint.plan)).unwrap_or_default(), inspected.tables());
    let Inspected { problems, found, plan, actions, elsewhere, .. } = &mut inspected;
    let is_doubtful = problems.iter().any(|problem| problem.is_error() && !problem.is_about_writing);
    let ids: Vec<TableId> = tables.iter().map(|table| table.id.clone()).collect();
    let knowledge = match newest {
        _ if is_doubtful => Knowledge::Doubtful,
        Some(newest) if !newest.elsewhere.is_empty() => Knowledge::Running,
        _ => previous.knowledge(),
    };
    if let Some(sharding) = pipeline.sharding.as_ref().filter(|_| pipeline.has_some_tables()) {
        problems.extend(sharding.check(pipeline, &ids, elsewhere, knowledge));
        let come = ids.iter().filter(|id| newest.is_some_and(|newest| newest.elsewhere.contains(id)));
        problems.extend(come.chain(previous.captured.intersection(elsewhere)).map(shard::moved));
    }
    let layout = Layout::new(pipeline, &ids, knowledge, problems);
    let basis = Basis {
        renewal: renewal(pipeline, &previous, &layout, wishes, problems),
        catalog: &[],
        is_inspection: true,
        has_run: newest.is_some_and(Checkpoint::has_run),
    };
    *plan = previous.next(pipeline, layout, &tables, &basis, problems);
    problems.extend(plan.check_old_rows(pipeline, found));
    let lineage = newest.map(|checkpoint| checkpoint.lineage).or(stateless_lineage(pipeline));
    for sink in &pipeline.sinks {
        let found = sink.config.inspect(&plan.sink_tables(sink), lineage).await;
        problems.extend(found.problems);
        actions.extend(found.actions);
    }
    Ok(Inspected { renewal: basis.renewal, ..inspected })
}
