//! The checks that `validate --connect` and a dry run print and that `run` starts with, so that they cannot disagree.

use std::collections::BTreeSet;
use std::sync::Arc;

use pipeline_api::{FoundTable, Problem, Result, SourceState, TableId, TableSchema};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{renamed, sink_keys};
use crate::checkpoint::{self, Checkpoint, Request, Requests};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{PlanInputs, Edit, Knowledge, Topology, Plan, Renewal};
use crate::checkpoint::ShardCount;
use pipeline_plan::shard;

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
    /// Where the deciding sink keeps its markers, if it has none there.
    pub unmarked: Option<String>,
    /// What the sinks lack, by the tables before the routes.
    pub losses: Vec<Edit>,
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
    topology: &Topology,
    (request, on_edit): (&Request, OnEdit),
    losses: &[Edit],
    problems: &mut Vec<Problem>,
) -> Renewal {
    if pipeline.source.is_stateless() && previous.knowledge() == Knowledge::Complete {
        return Renewal::of(pipeline, topology, topology.streams.keys().cloned());
    }
    let mut edits = previous.recipes().edits(pipeline, topology);
    for loss in losses.iter().filter(|loss| topology.streams.contains_key(&loss.table)) {
        if edits.iter().all(|edit| edit.table != loss.table) {
            edits.push(loss.clone());
        }
    }
    let copied = edits.iter().filter(|_| on_edit == OnEdit::Copy).map(|edit| &edit.table);
    let mut renewal = Renewal::of(pipeline, topology, request.tables.iter().chain(copied).cloned());
    for edit in edits {
        if renewal.covers(&edit) {
            continue;
        }
        let id = &edit.table;
        let mut problem = Problem { place: edit.place, ..Problem::error(&edit.message) };
        if on_edit == OnEdit::Continue {
            if edit.is_of_state {
                renewal.reset(pipeline, topology, id);
            }
            problem.severity = pipeline_api::Severity::Note;
        } else if !pipeline.source.can_copy() && !edit.is_of_state {
            problem.fix =
                Some("this source cannot give them again; `--on-edit continue` goes on without them".to_owned());
        } else {
            let way =
                if previous.captured.contains(id) { "copies it again, to every sink" } else { "starts it afresh" };
            let along = Renewal::of(pipeline, topology, [id.clone()]);
            let along: Vec<String> = along
                .copies(topology)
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

/// What the sinks lack of the tables that they are still to be given. Each counts like an edit that needs a copy.
pub async fn find_losses(pipeline: &Pipeline, checkpoint: &Checkpoint, topology: &Topology) -> Result<Vec<Edit>> {
    let mut edits = Vec::new();
    for (index, sink) in pipeline.sinks.iter().enumerate() {
        let Some(saved) = checkpoint.sinks.get(&sink.key) else { continue };
        for loss in sink.config.losses(saved).await? {
            let Some(target) = topology.targets.get(&loss.table).filter(|target| target.sinks.contains(&index)) else {
                continue;
            };
            // Where nothing can be copied, an edit applies from now on.
            for origin in target.origins.iter().filter(|_| pipeline.source.can_copy() || !loss.is_edit) {
                let message = loss.cause.clone();
                edits.push(Edit { table: origin.clone(), place: Some(sink.place), message, is_of_state: false });
            }
        }
    }
    Ok(edits)
}

/// The same as [`inspect`], with the state as it is on disk. The pipeline may be running.
pub async fn inspect_as_stored(pipeline: &Pipeline, on_edit: OnEdit) -> Result<Inspected> {
    if pipeline.source.is_stateless() {
        return inspect(pipeline, None, (&Request::default(), on_edit)).await;
    }
    ShardCount::check(pipeline, false)?;
    renamed::check(pipeline)?;
    let mut stored = checkpoint::stored(&pipeline.state)?;
    let is_marked = !stored.is_empty() && stored.iter().all(|checkpoint| checkpoint.decided_by.is_some());
    if let Some(newest) = stored.last_mut() {
        sink_keys::rekey(pipeline, newest).await?;
    }
    let requests = Requests::read(&pipeline.state)?;
    let mut inspected = inspect(pipeline, stored.last(), (&requests.merged, on_edit)).await?;
    if let Some(holder) = inspected.unmarked.as_ref().filter(|_| is_marked && on_edit == OnEdit::Stop) {
        inspected.problems.push(checkpoint::lost_markers(holder));
    }
    Ok(inspected)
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
    let previous = newest.map(|checkpoint| Plan::restore(&checkpoint.plan)).unwrap_or_default();
    let has_run = newest.is_some_and(Checkpoint::has_run);
    let catalog = inspected.tables();
    let masks = previous.screen(pipeline, &catalog, &source.identities, &catalog, has_run, true);
    inspected.found.retain(|table| !masks.holds_back(&table.schema.id));
    let tables = inspected.tables();
    let Inspected { problems, found, plan, actions, elsewhere, losses, unmarked, .. } = &mut inspected;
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
    let topology = Topology::new(pipeline, &ids, knowledge, problems);
    if let Some(newest) = newest {
        match find_losses(pipeline, newest, &topology).await {
            Ok(found) => *losses = found,
            Err(error) => problems.push(error.into()),
        }
    }
    let basis = PlanInputs {
        renewal: renewal(pipeline, &previous, &topology, wishes, losses, problems),
        catalog: &[],
        is_catalog_current: false,
        is_inspection: true,
        masks,
    };
    *plan = previous.next(pipeline, topology, &tables, &basis, problems);
    problems.extend(plan.check_old_rows(pipeline, found));
    let lineage = newest.map(|checkpoint| checkpoint.lineage).or(stateless_lineage(pipeline));
    for sink in &pipeline.sinks {
        let found = sink.config.inspect(&plan.sink_tables(sink), lineage).await;
        problems.extend(found.problems);
        actions.extend(found.actions);
        *unmarked = unmarked.take().or(found.unmarked);
    }
    Ok(Inspected { renewal: basis.renewal, ..inspected })
}
