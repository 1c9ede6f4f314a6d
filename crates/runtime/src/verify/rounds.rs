//! Reads the source and the sinks, round after round, until no key is in doubt.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_api::{ChangeBatch, Code, Error, Result, SinkRow, SourceScan, counted};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{History, Plan};
use pipeline_state::StateConfig;

use super::comparison::{Comparison, Plans, Verdict};
use super::expected::ExpectedRows;
use super::ledger::{Activity, Finding, Ledger, Side};
use super::repair::request_for;
use crate::checkpoint::{Checkpoint, Request};
use crate::monitor::StatusFile;

const MOST_ROUNDS: usize = 5;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);

/// Lets a long step say now and then how far it is. A short one says nothing.
struct ProgressLog {
    logged_at: Instant,
}

impl ProgressLog {
    fn start() -> Self {
        Self { logged_at: Instant::now() }
    }

    fn log_if_due(&mut self, line: impl FnOnce() -> String) {
        if self.logged_at.elapsed() >= PROGRESS_INTERVAL {
            self.logged_at = Instant::now();
            tracing::info!("{}", line());
        }
    }
}

pub struct Verification {
    pub verdicts: Vec<Verdict>,
    /// This delivers every row that differs in a sink.
    pub repair: Request,
}

/// `plan` is for the tables as they are now.
pub async fn verify(pipeline: &Arc<Pipeline>, plan: Plan, newest: &Checkpoint) -> Result<Verification> {
    let delivered = &History::restore(&newest.plan);
    let Some(source) = pipeline.source.as_scannable() else {
        return Err(Error::new(Code::Unsupported, "this source has no current rows to compare the sinks with"));
    };
    let status = StatusFile::last_status(&pipeline.state)?;
    let rebuilt = status.tables.into_iter().filter(|(_, table)| table.rebuilt_since.is_some()).map(|(id, _)| id);
    let copying: Vec<String> = status.copies.into_iter().map(|copy| copy.table).chain(rebuilt).collect();
    let plans = Plans { current: &plan, delivered, copying: &copying };
    let mut comparisons = Vec::new();
    for (id, target) in &plan.topology.targets {
        comparisons.extend(target.sinks.iter().filter_map(|&sink| Comparison::new(pipeline, &plans, sink, id)));
    }

    let scratch = tempfile::tempdir().map_err(|cause| Error::io("create a folder in", &std::env::temp_dir(), cause))?;
    let mut verifier = Verifier {
        pipeline,
        source,
        newest,
        plan: &plan,
        ledger: Ledger::new(StateConfig::within(scratch.path(), pipeline.budget).without_checkpoints())?,
        comparisons,
        progress: ProgressLog::start(),
    };
    let activity = if StatusFile::is_running(&pipeline.state)? { Activity::Running } else { Activity::Stopped };
    for round in 1..=MOST_ROUNDS {
        verifier.read_source().await?;
        if activity == Activity::Running {
            verifier.await_delivery().await?;
        }
        verifier.read_sinks().await?;
        match verifier.end_round(round, activity)? {
            0 => break,
            suspects => tracing::info!("keys that differ or were being written: {suspects}. Looking at them again"),
        }
    }
    let repair = request_for(pipeline, &plan, &verifier.comparisons);
    let verdicts = verifier.comparisons.into_iter().map(|comparison| comparison.verdict).collect();
    Ok(Verification { verdicts, repair })
}

struct Verifier<'a> {
    pipeline: &'a Arc<Pipeline>,
    source: &'a dyn SourceScan,
    newest: &'a Checkpoint,
    plan: &'a Plan,
    ledger: Ledger,
    comparisons: Vec<Comparison>,
    progress: ProgressLog,
}

impl Verifier<'_> {
    async fn read_source(&mut self) -> Result<()> {
        let mut expected =
            ExpectedRows::start(self.pipeline, self.plan.clone(), &mut self.comparisons, &mut self.ledger)?;
        let tables = expected.tables.clone();
        let mut rows = 0;
        let mut visit = |batch: ChangeBatch| {
            rows += batch.len();
            self.progress
                .log_if_due(|| format!("reading {} from the source: {} so far", batch.schema.id, counted(rows, "row")));
            expected.add(batch)
        };
        self.source.scan(&tables, &self.newest.source, &mut visit).await?;
        expected.finish()
    }

    /// Waits until the running pipeline has delivered everything that the read of the source could see.
    async fn await_delivery(&mut self) -> Result<()> {
        let head = if self.pipeline.sources.is_list() {
            let heads = self.pipeline.sources.heads().await?;
            let has_read = |file: &StatusFile, name: &str| file.status.sources.get(name).map(|source| source.offset);
            let file =
                self.await_status(|file| heads.iter().all(|(name, head)| has_read(file, name) >= Some(*head))).await?;
            file.status.sources.values().map(|source| source.offset).fold(0, u64::saturating_add)
        } else {
            self.source.head().await?
        };
        self.await_status(|file| file.delivered_offset >= head).await.map(drop)
    }

    async fn await_status(&mut self, is_awaited: impl Fn(&StatusFile) -> bool) -> Result<StatusFile> {
        let state = &self.pipeline.state;
        let mut last_offset = 0;
        let mut moved_at = Instant::now();
        loop {
            let offset = match StatusFile::read(state)? {
                Some(file) if is_awaited(&file) => return Ok(file),
                file => file.map_or(0, |file| file.delivered_offset),
            };
            if offset != last_offset {
                last_offset = offset;
                moved_at = Instant::now();
            }
            if !StatusFile::is_running(state)? || moved_at.elapsed() > self.pipeline.stall_timeout {
                return Err(Error::new(
                    Code::InvalidRequest,
                    "the pipeline has stopped delivering, so nothing can be compared. See `pipeline status FILE`",
                ));
            }
            self.progress.log_if_due(|| "waiting for the pipeline to deliver what has been read".to_owned());
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn read_sinks(&mut self) -> Result<()> {
        for (index, comparison) in self.comparisons.iter_mut().enumerate() {
            if !comparison.is_open() {
                continue;
            }
            let Comparison { sink, table, columns, verdict, .. } = comparison;
            let Some(sink) = self.pipeline.sinks[*sink].config.as_verifiable() else {
                verdict.skipped = Some("this sink cannot be read".to_owned());
                continue;
            };
            let saved = self.newest.sinks.get(&verdict.sink).unwrap_or(&serde_json::Value::Null);
            let mut rows = 0_u64;
            let mut visit = |row: SinkRow| {
                rows += 1;
                self.progress.log_if_due(|| {
                    format!("reading {} from {}: {} so far", table.schema.id, verdict.sink, counted(rows, "row"))
                });
                if columns.key.iter().any(|&column| row.cells[column].is_none()) {
                    verdict.skipped = Some("its older records have other key columns than it has now".to_owned());
                }
                self.ledger.enter(index, columns, Side::Sink, &row)
            };
            sink.read_back(table, saved, &mut visit).await?;
        }
        Ok(())
    }

    /// Returns how many keys are still in doubt.
    fn end_round(&mut self, round: usize, activity: Activity) -> Result<u64> {
        for (index, Comparison { columns, verdict, suspects, .. }) in self.comparisons.iter_mut().enumerate() {
            *suspects = 0;
            self.ledger.judge(index, columns, activity, |finding| match finding {
                _ if verdict.skipped.is_some() => {}
                Finding::Suspect if round < MOST_ROUNDS => *suspects += 1,
                finding => verdict.count(finding),
            })?;
        }
        self.ledger.next_round();
        Ok(self.comparisons.iter().map(|comparison| comparison.suspects).sum())
    }
}
