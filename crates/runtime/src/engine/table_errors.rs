//! What a run does about an error of one table, and how a paused table comes back by itself.
//!
//! **Invariant.** A table is paused, or a state renewed, only through a request. The next session takes that up from the
//! last checkpoint, as it does a user's.
//!
//! **Crashes.** A request stays until a checkpoint holds its effect. One that was never left is left when its error recurs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use pipeline_api::{Error, Problem, Result, TableId, Warning};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{History, Pause, Renewal, Topology};

use crate::checkpoint::{self, Checkpoint, Request, Requests, Store};
use crate::monitor::Monitor;
use crate::recovery::{CANNOT_GO_ON, Consent, OnEdit, inspect, sink_keys};

const FIRST_CHECK_DELAY: Duration = Duration::from_secs(2);
const LONGEST_CHECK_DELAY: Duration = Duration::from_secs(60);

/// The newest checkpoint of a pipeline that has run, with the waiting requests.
struct Standing {
    checkpoint: Checkpoint,
    history: History,
    request: Request,
}

/// What the checks of a start find if a pause ends.
enum Finding {
    Fails(Box<Problem>),
    Passes,
    /// The tables have been dropped, or taken out of the file.
    Gone,
}

impl Standing {
    async fn read(pipeline: &Pipeline) -> Result<Option<Self>> {
        let request = Requests::read(&pipeline.state)?.merged;
        let Some(mut checkpoint) = checkpoint::newest(&pipeline.state)?.filter(Checkpoint::has_run) else {
            return Ok(None);
        };
        sink_keys::rekey(pipeline, &mut checkpoint).await?;
        let history = History::restore(&checkpoint.plan);
        Ok(Some(Self { checkpoint, history, request }))
    }

    /// The topology of the tables that the checkpoint has, and of those that the source has gained since.
    async fn topology(&self, pipeline: &Pipeline) -> Topology {
        let found = pipeline.source.inspect(None).await.tables.into_iter().map(|found| found.schema.id.clone());
        let ids: BTreeSet<TableId> = found.chain(self.history.captured.iter().cloned()).collect();
        Topology::partial(pipeline, &Vec::from_iter(ids), &mut Vec::new())
    }

    async fn check(&self, pipeline: &Pipeline, pause: &Pause) -> Result<Finding> {
        let request = Request { resumed: pause.tables.clone(), ..self.request.clone() };
        let consent = Consent { request: &request, on_edit: OnEdit::Stop };
        let inspected = inspect(pipeline, Some(&self.checkpoint), consent, &BTreeSet::new()).await?;

        let is_held_back = |problem: &Problem| {
            problem.id == Some(Warning::NotCaptured) && problem.scope().is_some_and(|id| pause.has(id))
        };
        let is_found = inspected.found.iter().any(|found| pause.has(&found.schema.id));
        Ok(match inspected.problems.into_iter().find(|problem| problem.is_error() || is_held_back(problem)) {
            Some(problem) => Finding::Fails(problem.into()),
            None if is_found => Finding::Passes,
            None => Finding::Gone,
        })
    }
}

/// Has the windows and joins around `operator` computed afresh, if that loses no result. Returns whether it has.
pub async fn renew(
    pipeline: &Pipeline,
    store: &Store,
    taken: &Request,
    operator: &TableId,
    error: &Error,
) -> Result<bool> {
    let Some(standing) = Standing::read(pipeline).await? else { return Ok(false) };
    let topology = standing.topology(pipeline).await;
    let renewal = Renewal::of(pipeline, &topology, [operator.clone()]);
    let mut renewed = pipeline.operators.iter().filter(|block| renewal.states.contains(&block.name));
    if !Renewal::tied_sources(pipeline, &topology, operator).iter().all(|source| source.properties.starts_whole())
        || (taken.renewals.contains(operator) && standing.request.renewals.contains(operator))
        || !renewed.all(|block| block.is_recomputable())
    {
        return Ok(false);
    }

    store.lease.check(&store.state)?;
    tracing::warn!("{}. It is computed afresh", error.message());
    Request { renewals: [operator.clone()].into(), ..Request::default() }.leave(&store.state)?;
    Ok(true)
}

/// Pauses the table that `error` is of, if the file allows that and nothing is lost by it. Returns whether it has.
pub async fn pause(
    pipeline: &Pipeline,
    store: &Store,
    taken: &Request,
    table: &TableId,
    error: &Error,
) -> Result<bool> {
    if !pipeline.pauses_tables {
        return Ok(false);
    }
    let Some(standing) = Standing::read(pipeline).await? else { return Ok(false) };
    let mut pause = match Pause::of(pipeline, &standing.topology(pipeline).await, table) {
        Ok(pause) => pause,
        Err(obstacle) => {
            tracing::warn!("{table} cannot be paused, since {obstacle}");
            return Ok(false);
        }
    };
    // A pause that has been asked for since, as by an attempt whose reply was lost, has not been tried yet.
    let mut paused = standing.request.pauses_after(&standing.history);
    paused.retain(|pause| taken.pauses.contains(pause) || !standing.request.pauses.contains(pause));
    pause.tables.retain(|id| !paused.iter().any(|earlier| earlier.has(id)));
    if pause.tables.is_empty() {
        return Ok(false);
    }

    pause.cause = error.message().trim_start_matches(CANNOT_GO_ON).to_owned();
    pause.fix = error.fix().map(str::to_owned);
    if let Finding::Fails(problem) = standing.check(pipeline, &pause).await?
        && problem.scope().is_some_and(|id| id == table || pause.has(id))
    {
        pause.is_checked = true;
        pause.fix = problem.fix.or(pause.fix);
    }

    store.lease.check(&store.state)?;
    Request { pauses: vec![pause], ..Request::default() }.leave(&store.state)?;
    Ok(true)
}

/// When the pauses are looked at.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// The file may have been edited, and a table with a spool has nothing to lose by another try.
    Start,
    Check,
}

/// Ends each pause whose cause is gone.
pub async fn resume_cured(pipeline: &Pipeline, occasion: Occasion) -> Result<()> {
    let has_pauses = checkpoint::newest(&pipeline.state)?.is_some_and(|newest| !newest.plan.paused().is_empty());
    if !has_pauses {
        return Ok(());
    }
    let Some(standing) = Standing::read(pipeline).await? else { return Ok(()) };
    for pause in standing.request.pauses_after(&standing.history) {
        let is_over = (pause.is_spooled && occasion == Occasion::Start)
            || match standing.check(pipeline, &pause).await? {
                Finding::Fails(_) => false,
                Finding::Passes => pause.ends_by_itself(),
                Finding::Gone => !pause.is_spooled,
            };
        if is_over {
            Request { resumed: pause.tables, ..Request::default() }.leave(&pipeline.state)?;
        }
    }
    Ok(())
}

/// Checks the paused tables again and again, less often the longer they stay. It never ends.
pub async fn watch_pauses(pipeline: Arc<Pipeline>, monitor: Arc<Monitor>) -> Error {
    let mut delay = FIRST_CHECK_DELAY;
    loop {
        tokio::time::sleep(delay).await;
        if monitor.figures().status.paused.is_empty() {
            delay = FIRST_CHECK_DELAY;
            continue;
        }
        if let Err(error) = resume_cured(&pipeline, Occasion::Check).await {
            tracing::debug!("the paused tables could not be checked: {error}");
        }
        delay = LONGEST_CHECK_DELAY.min(delay + FIRST_CHECK_DELAY);
    }
}
