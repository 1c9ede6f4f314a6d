//! The checks that `validate --connect` and a dry run print and that `run` starts with, so that they cannot disagree.

use std::collections::BTreeSet;
use std::sync::Arc;

use pipeline_api::{Code, FoundTable, Outage, Problem, Result, SourceState, TableId, TableSchema, WrittenTables};
use pipeline_plan::config::{Pipeline, SinkBlock};
use pipeline_plan::plan::{Edit, History, Knowledge, Pause, Plan, PlanInputs, Renewal, ScreenInputs, Topology};
use pipeline_plan::shard;

use super::edits::{Consent, OnEdit, check_replay, find_losses, renewal};
use super::sinks::stateless_lineage;
use super::{renamed, sink_keys};
use crate::checkpoint::{self, Checkpoint, Request, Requests, ShardCount};

/// What the source and the sinks have shown, and the plan that follows from it.
#[derive(Default)]
pub struct Inspected {
    /// The state that the source was inspected with.
    pub saved: Option<SourceState>,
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
    /// The sources that a run would start without.
    pub outages: Vec<Outage>,
}

impl Inspected {
    pub fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.found.iter().map(|table| table.schema.clone()).collect()
    }

    /// How far the list of tables can be trusted to be whole.
    fn knowledge(&self, newest: Option<&Checkpoint>, previous: &History) -> Knowledge {
        if self.problems.iter().any(|problem| problem.is_error() && !problem.is_about_writing) {
            Knowledge::Doubtful
        } else if newest.is_some_and(|newest| !newest.elsewhere.is_empty()) {
            Knowledge::Running
        } else {
            previous.knowledge()
        }
    }

    /// Adds an error for each table that an edit would move to or from this shard.
    fn refuse_moves(&mut self, ids: &[TableId], newest: Option<&Checkpoint>, previous: &History) {
        let arrivals = ids.iter().filter(|id| newest.is_some_and(|newest| newest.elsewhere.contains(id)));
        let departures = previous.captured.intersection(&self.elsewhere);
        self.problems.extend(arrivals.chain(departures).map(shard::moved));
    }

    async fn inspect_sinks(&mut self, pipeline: &Pipeline, newest: Option<&Checkpoint>, absent: &BTreeSet<String>) {
        let lineage = newest.map(|checkpoint| checkpoint.lineage).or(stateless_lineage(pipeline));
        for sink in pipeline.sinks.iter().filter(|sink| !absent.contains(&sink.key)) {
            let mut found = sink.config.inspect(&self.plan.sink_tables(sink), lineage).await;
            pipeline.require_acknowledgements(&mut found.problems);
            self.problems.extend(found.problems);
            self.actions.extend(found.actions);
            if let Some(written) = &found.written {
                self.problems.extend(find_loop(pipeline, sink, written).await);
            }
            if newest.is_some_and(|newest| newest.decided_by.as_ref() == Some(&sink.key)) {
                self.unmarked = found.unmarked;
            }
        }
    }
}

/// The problem of a pipeline that would capture what this sink writes.
async fn find_loop(pipeline: &Pipeline, sink: &SinkBlock, written: &WrittenTables) -> Option<Problem> {
    for source in pipeline.sources.blocks() {
        let table = match source.config.first_captured(written).await {
            Ok(Some(table)) => table,
            Ok(None) => continue,
            // A source of a list that is down is asked again before it is read.
            Err(error) if error.is_transient() && pipeline.sources.is_list() => continue,
            Err(error) => return Some(error.into()),
        };
        let message = format!(
            "the {} sink writes {table}, which the source captures, so each change would go round for ever",
            sink.key
        );
        let fix = "point the sink at another database; or `route` the tables to names that the source's `tables` does not match";
        return Some(Problem::error(message).at(sink.place).fix(fix));
    }
    None
}

/// The state that the source is to be opened with.
pub fn source_state(pipeline: &Pipeline, checkpoint: &Checkpoint, request: &Request) -> Result<SourceState> {
    let state = pipeline.sources.with_claims(&checkpoint.source, &request.new_sources)?;
    let state = match request.skip_log {
        true => pipeline.source.abandon_log(&state)?,
        false => pipeline.sources.abandon_logs(&state, &request.skipped_logs)?,
    };
    let pauses = request.pauses_after(&History::restore(&checkpoint.plan));
    let left_out = pauses.into_iter().filter(|pause| !pause.is_spooled).flat_map(|pause| pause.tables);
    Ok(SourceState { paused: left_out.collect(), ..state })
}

/// Inspects with the state as it is stored. The pipeline may be running.
pub async fn inspect_as_stored(pipeline: &Pipeline, on_edit: OnEdit) -> Result<Inspected> {
    if pipeline.source.properties().is_stateless() {
        return inspect(pipeline, None, Consent { request: &Request::default(), on_edit }, &BTreeSet::new()).await;
    }
    ShardCount::check(pipeline)?;
    renamed::check(pipeline)?;

    let requests = Requests::read(&pipeline.state)?;
    let mut stored = checkpoint::stored(&pipeline.state)?;
    let has_committed_markers = !stored.is_empty() && stored.iter().all(|checkpoint| checkpoint.decided_by.is_some());
    if let Some(newest) = stored.last_mut() {
        sink_keys::rekey(pipeline, newest).await?;
    }

    let mut inspected =
        inspect(pipeline, stored.last(), Consent { request: &requests.merged, on_edit }, &BTreeSet::new()).await?;
    inspected.problems.extend(std::mem::take(&mut inspected.outages).into_iter().map(|outage| outage.error.into()));
    if let Some(holder) = &inspected.unmarked
        && has_committed_markers
        && on_edit == OnEdit::Stop
    {
        inspected.problems.push(checkpoint::lost_markers(holder));
    }
    Ok(inspected)
}

/// Looks at the source and the sinks, and plans from what they show. It changes nothing anywhere. The sinks whose keys
/// are `absent` are not asked.
pub async fn inspect(
    pipeline: &Pipeline,
    newest: Option<&Checkpoint>,
    consent: Consent<'_>,
    absent: &BTreeSet<String>,
) -> Result<Inspected> {
    if let Some(other) = newest.map(|checkpoint| &checkpoint.pipeline).filter(|name| **name != pipeline.name) {
        let problem = Problem::error(format!("the state in {} belongs to pipeline {other}", pipeline.state))
            .with_code(Code::StateMismatch)
            .fix(format!("set `pipeline.name: {other}`, or choose another `state.dir`"));
        return Ok(Inspected { problems: vec![problem], ..Inspected::default() });
    }

    if let Some(problem) = newest.and_then(|checkpoint| pipeline.sources.mismatch(&checkpoint.source)) {
        return Ok(Inspected { problems: vec![problem], ..Inspected::default() });
    }

    let saved = newest.map(|checkpoint| source_state(pipeline, checkpoint, consent.request)).transpose()?;
    let source = pipeline.source.inspect(saved.as_ref()).await;
    let mut inspected = Inspected {
        saved,
        problems: source.problems,
        found: source.tables,
        actions: source.actions,
        elsewhere: source.elsewhere,
        outages: source.outages,
        ..Inspected::default()
    };

    let previous = newest.map(|checkpoint| History::restore(&checkpoint.plan)).unwrap_or_default();
    let has_run = newest.is_some_and(Checkpoint::has_run);
    let paused = consent.request.pauses_after(&previous);
    let spooled = Pause::spooled(&paused);
    inspected.found.retain(|table| !spooled.contains(&table.schema.id));
    let catalog = inspected.tables();
    let screen_inputs = ScreenInputs {
        tables: &catalog,
        identities: &source.identities,
        notes: &source.notes,
        catalog: &catalog,
        has_run,
        is_inspection: true,
    };
    let masks = previous.screen(pipeline, &screen_inputs);
    inspected.found.retain(|table| !masks.holds_back(&table.schema.id));

    let tables = inspected.tables();
    let ids: Vec<TableId> = tables.iter().map(|table| table.id.clone()).collect();
    let knowledge = if paused.is_empty() { inspected.knowledge(newest, &previous) } else { Knowledge::Partial };
    if pipeline.is_sharded_by_table() {
        inspected.problems.extend(shard::check_tables(pipeline, &ids, &inspected.elsewhere, knowledge));
        inspected.refuse_moves(&ids, newest, &previous);
    }
    let topology = Topology::new(pipeline, &ids, knowledge, &mut inspected.problems);
    if let Some(newest) = newest {
        match find_losses(pipeline, newest, &topology, absent).await {
            Ok(losses) => inspected.losses = losses,
            Err(error) => inspected.problems.push(error.into()),
        }
    }

    let saved = newest.map(|newest| newest.source.clone()).unwrap_or_default();
    let inputs = PlanInputs {
        renewal: renewal(pipeline, &previous, &saved, &topology, consent, &inspected.losses, &mut inspected.problems),
        catalog: &[],
        coming: &[],
        is_catalog_current: false,
        is_inspection: true,
        notes: source.notes,
        masks,
        paused,
    };
    if has_run {
        let gaps = check_replay(pipeline, &topology, &inputs.renewal).await;
        inspected.problems.extend(gaps.unwrap_or_else(|error| vec![error.into()]));
    }
    inspected.plan = Plan::compile(pipeline, &previous, topology, &tables, &inputs, &mut inspected.problems);
    inspected.renewal = inputs.renewal;
    inspected.problems.extend(inspected.plan.check_old_rows(pipeline, &inspected.found));
    inspected.inspect_sinks(pipeline, newest, absent).await;
    Ok(inspected)
}
