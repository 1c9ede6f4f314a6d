//! Compares what the sinks hold with the source after its transforms.
//!
//! A round reads the source, waits until a running pipeline has delivered all that the read could see, and then reads the
//! sinks. If no change to a key reached a sink between two rounds, the second read of the source must agree with it.

mod ledger;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_api::{Error, Event, Result, SinkRow, TableId, TableSchema};
use serde::Serialize;

use pipeline_plan::config::Pipeline;
use pipeline_flow::{Flow};
use crate::monitor::Claim;
use pipeline_plan::plan::{Origin, Plan};
use pipeline_state::StateConfig;
pub use ledger::Fault;
use ledger::{Columns, Finding, Ledger, Side};

const MOST_ROUNDS: usize = 5;
/// Of one table in one sink. The rest are counted.
const MOST_NAMED: usize = 100;

/// Of one table in one sink. `verify --format json` prints it.
#[derive(Debug, Default, Serialize)]
pub struct Verdict {
    pub sink: String,
    pub table: String,
    /// Why it was not compared.
    pub skipped: Option<String>,
    pub skipped_columns: Vec<String>,
    /// In the source.
    pub rows: u64,
    pub different: u64,
    /// Keys that were written while they were compared.
    pub changed: u64,
    pub differences: Vec<Difference>,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    pub key: String,
    #[serde(flatten)]
    pub fault: Fault,
}

struct Pair {
    sink: usize,
    schema: Arc<TableSchema>,
    origins: Vec<TableId>,
    columns: Columns,
    verdict: Verdict,
    /// A further round must look at it.
    suspects: u64,
}

/// `plan` is for the tables as they are now, and `delivered` is that of the last checkpoint.
pub async fn verify(pipeline: &Arc<Pipeline>, mut plan: Plan, delivered: &Plan) -> Result<Vec<Verdict>> {
    let copies: Vec<String> = Claim::read(&pipeline.state)?
        .into_iter()
        .flat_map(|claim| claim.status.copies)
        .map(|copy| copy.table)
        .collect();
    let mut pairs = Vec::new();
    for (id, target) in &plan.topology.targets {
        pairs.extend(target.sinks.iter().filter_map(|&sink| pair(pipeline, (&plan, delivered), &copies, sink, id)));
    }
    plan.topology.operators.clear();
    let scratch = tempfile::tempdir().map_err(|cause| Error::io("create a folder in", &std::env::temp_dir(), cause))?;
    let mut ledger = Ledger::new(StateConfig::within(scratch.path(), pipeline.budget))?;
    let mut flow = Flow::transient(pipeline.clone(), plan, !pipeline.source.is_stateless())?;
    let is_running = Claim::is_held(&pipeline.state)?;
    for round in 1..=MOST_ROUNDS {
        read_source(pipeline, &mut flow, &mut pairs, &mut ledger).await?;
        if is_running {
            await_delivery(pipeline).await?;
        }
        read_sinks(pipeline, &mut pairs, &mut ledger).await?;
        let mut tallies: Vec<_> =
            pairs.iter_mut().map(|pair| (&pair.columns, &mut pair.verdict, &mut pair.suspects)).collect();
        tallies.iter_mut().for_each(|(.., suspects)| **suspects = 0);
        let columns: Vec<&Columns> = tallies.iter().map(|(columns, ..)| *columns).collect();
        ledger.end_round(&columns, is_running, |pair, finding| match (finding, &mut tallies[pair]) {
            (_, (_, verdict, _)) if verdict.skipped.is_some() => {}
            (Finding::Suspect, (.., suspects)) if round < MOST_ROUNDS => **suspects += 1,
            (Finding::Suspect | Finding::Changed, (_, verdict, _)) => verdict.changed += 1,
            (Finding::Differs(key, fault), (_, verdict, _)) => {
                verdict.different += 1;
                verdict
                    .differences
                    .extend((verdict.differences.len() < MOST_NAMED).then_some(Difference { key, fault }));
            }
        })?;
        match pairs.iter().map(|pair| pair.suspects).sum::<u64>() {
            0 => break,
            suspects => tracing::info!("keys that differ or were being written: {suspects}. Looking at them again"),
        }
    }
    Ok(pairs.into_iter().map(|pair| pair.verdict).collect())
}

fn pair(
    pipeline: &Pipeline,
    (plan, delivered): (&Plan, &Plan),
    copies: &[String],
    sink: usize,
    id: &TableId,
) -> Option<Pair> {
    let block = &pipeline.sinks[sink];
    let origins = plan.topology.targets[id].origins.clone();
    let schema = plan.shape(block, id)?.output.clone();
    let held = delivered.shape(block, id).map(|shape| &shape.output);
    let table_plans: Vec<_> = origins.iter().filter_map(|origin| plan.table_plans.get(origin)).collect();
    let transforms = || table_plans.iter().filter_map(|lane| lane.transform.as_ref());
    let is_compared = |index: &usize| {
        let column = &schema.columns[*index];
        let is_unstable = transforms()
            .any(|transform| transform.unstable.iter().any(|&at| transform.output.columns[at].name == column.name));
        !is_unstable
            && held.is_some_and(|held| held.position(&column.name).is_some_and(|at| held.columns[at].ty == column.ty))
    };
    let (compared, others): (Vec<usize>, Vec<usize>) = (0..schema.columns.len()).partition(is_compared);
    let skipped = [
        (
            origins.iter().any(|origin| !matches!(plan.topology.streams[origin].origin, Origin::Source { .. })),
            "the pipeline itself makes its rows",
        ),
        (held.is_none(), "it has not been delivered yet"),
        (origins.iter().any(|origin| copies.contains(&origin.to_string())), "it is still being copied"),
        (transforms().any(|transform| transform.is_soft_delete), "it keeps deleted rows"),
        (table_plans.iter().any(|lane| lane.is_provisional), "its rule names a column that is gone"),
        (compared.is_empty() || schema.key.iter().any(|column| others.contains(column)), "its key has changed"),
    ];
    let verdict = Verdict {
        sink: block.key.clone(),
        table: id.to_string(),
        skipped: skipped.into_iter().find_map(|(holds, reason)| holds.then(|| reason.to_owned())),
        skipped_columns: others.iter().map(|&index| schema.columns[index].name.clone()).collect(),
        ..Verdict::default()
    };
    let key = if schema.key.is_empty() { compared.clone() } else { schema.key.clone() };
    let columns = Columns { names: schema.names().map(str::to_owned).collect(), key, compared };
    Some(Pair { sink, schema, origins, columns, suspects: verdict.skipped.is_none().into(), verdict })
}

fn open_pairs(pairs: &mut [Pair]) -> impl Iterator<Item = (usize, &mut Pair)> {
    pairs.iter_mut().enumerate().filter(|(_, pair)| pair.suspects > 0)
}

async fn read_source(pipeline: &Pipeline, flow: &mut Flow, pairs: &mut [Pair], ledger: &mut Ledger) -> Result<()> {
    let mut open: HashMap<_, _> =
        open_pairs(pairs).map(|(index, pair)| ((pair.sink, pair.schema.id.clone()), (index, pair))).collect();
    open.values_mut().for_each(|(_, pair)| pair.verdict.rows = 0);
    let tables: BTreeSet<TableId> = open.values().flat_map(|(_, pair)| pair.origins.clone()).collect();
    let mut visit = |batch| {
        flow.accept(&Event::Changes(batch))?;
        for (sink, event) in flow.outbox.drain(..).flat_map(|delivery| delivery.events) {
            if let (Some((index, pair)), Event::Changes(batch)) =
                (open.get_mut(&(sink, event.schema().id.clone())), &event)
            {
                pair.verdict.rows += batch.len() as u64;
                pipeline.sinks[sink]
                    .config
                    .spell(batch, &mut |row| ledger.enter(*index, &pair.columns, Side::Source, &row))?;
            }
        }
        Ok(())
    };
    pipeline.source.scan(&Vec::from_iter(tables), &mut visit).await
}

async fn read_sinks(pipeline: &Pipeline, pairs: &mut [Pair], ledger: &mut Ledger) -> Result<()> {
    for (index, Pair { sink, schema, columns, verdict, .. }) in open_pairs(pairs) {
        let mut visit = |row: SinkRow| {
            if columns.key.iter().any(|&column| row.cells[column].is_none()) {
                verdict.skipped =
                    Some("it has records from before its key, or with no key its columns, changed".to_owned());
            }
            ledger.enter(index, columns, Side::Sink, &row)
        };
        if !pipeline.sinks[*sink].config.read_back(schema, &mut visit).await? {
            verdict.skipped = Some("this sink cannot be read".to_owned());
        }
    }
    Ok(())
}

async fn await_delivery(pipeline: &Pipeline) -> Result<()> {
    let head = pipeline.source.head().await?;
    let mut reached = 0;
    let mut moved_at = Instant::now();
    loop {
        let offset = Claim::read(&pipeline.state)?.map_or(0, |claim| claim.delivered_offset);
        if offset >= head {
            return Ok(());
        }
        if std::mem::replace(&mut reached, offset) != offset {
            moved_at = Instant::now();
        }
        if !Claim::is_held(&pipeline.state)? || moved_at.elapsed() > pipeline.stall_timeout {
            return Err(Error::fatal(
                "the pipeline has stopped delivering, so nothing can be compared. See `pipeline status FILE`",
            ));
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
