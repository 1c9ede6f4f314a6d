//! One repair while it is under way, with the reads of the topic that it waits for.
//!
//! **Invariant.** The topic is read only once every record so far is committed, and nothing of the job's rows is sent
//! until that read has ended. From then on the index follows each record that is sent.
//!
//! **Crashes.** A checkpoint holds the job, and the claims of every record up to it. The topic is then read again, and
//! shows which updates and deletes have been committed, so none of them comes twice.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::Shared;
use pipeline_api::journal::{Extent, Journal};
use pipeline_api::{Code, Error, Result, RowSet, Sweep, TableId, counted, now_micros};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use super::baseline::{Baseline, Offsets, Reading, Workshop};
use super::compare::Comparer;
use super::deletes::{Deleter, Gone};
use super::index::Claim;
use super::job::{Goal, Job};
use super::record::{Composer, RecordParser};
use crate::client::blocking;
use crate::sink::buffer::RecordBuffer;

/// Ends well once a checkpoint's records are committed.
pub type Committed = Shared<oneshot::Receiver<()>>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredRun {
    job: Job,
    claims: Option<Extent>,
    has_all_rows: bool,
}

pub struct Run {
    workshop: Arc<Workshop>,
    origin: TableId,
    pub job: Job,
    claims: Option<Journal>,
    /// Only the deletes are left to send.
    pub has_all_rows: bool,
    stage: Stage,
    parser: RecordParser,
}

enum Stage {
    /// No item has needed the topic so far.
    Unread,
    AwaitingCheckpoint,
    Loading(Task),
    /// The task gives the baseline back when it has made its last delete.
    Deleting {
        task: Task,
        deletes: mpsc::Receiver<RecordBuffer>,
        gone: Gone,
    },
    Loaded(Box<Baseline>),
    /// The user may not read the topic.
    Unreadable,
    /// These are the topic's ends before the deletes, unless it was unreadable.
    Done(Option<Offsets>),
}

/// A read of the topic, which ends when this is dropped.
struct Task {
    handle: AbortOnDropHandle<Result<Baseline>>,
    _cancel: DropGuard,
}

impl Task {
    fn take_outcome(&mut self) -> Option<Result<Baseline>> {
        let joined = (&mut self.handle).now_or_never()?;
        Some(joined.unwrap_or_else(|cause| Err(Error::new(Code::Internal, format!("a repair failed: {cause}")))))
    }
}

impl Run {
    pub fn new(workshop: Arc<Workshop>, origin: &TableId, job: Job) -> Result<Self> {
        let has_all_rows = job.goal == Goal::Truncation;
        Self::restore(workshop, origin, StoredRun { job, claims: None, has_all_rows })
    }

    pub fn restore(workshop: Arc<Workshop>, origin: &TableId, stored: StoredRun) -> Result<Self> {
        Ok(Self {
            claims: stored.claims.map(|extent| Journal::open(&workshop.folder, &extent)).transpose()?,
            parser: RecordParser::new(&workshop.config.records)?,
            workshop,
            origin: origin.clone(),
            job: stored.job,
            has_all_rows: stored.has_all_rows,
            stage: Stage::Unread,
        })
    }

    pub fn store(&mut self) -> Result<StoredRun> {
        let claims = self.claims.as_mut().map(Journal::seal).transpose()?;
        Ok(StoredRun { job: self.job.clone(), claims, has_all_rows: self.has_all_rows })
    }

    pub fn file(&self) -> Option<&str> {
        self.claims.as_ref().map(Journal::name)
    }

    /// Whether no record of the job's rows may be sent now.
    pub fn is_busy(&self) -> bool {
        self.has_all_rows || !matches!(self.stage, Stage::Unread | Stage::Loaded(_) | Stage::Unreadable)
    }

    pub fn needs_checkpoint(&self) -> bool {
        matches!(self.stage, Stage::AwaitingCheckpoint)
    }

    /// Once the repair has ended, this has what [`Stage::Done`] has.
    pub fn outcome(&self) -> Option<&Option<Offsets>> {
        if let Stage::Done(ends) = &self.stage { Some(ends) } else { None }
    }

    /// Takes records that are about to be sent as they are. The run must not be busy.
    pub fn note(&mut self, records: &RecordBuffer) -> Result<()> {
        let baseline = if let Stage::Loaded(baseline) = &mut self.stage { Some(&mut **baseline) } else { None };
        let mut comparer = Comparer { job: &self.job, parser: &mut self.parser, claims: Vec::new() };
        comparer.note(records, baseline)?;
        let claims = comparer.claims;
        self.add_claims(&claims)
    }

    /// Returns whether reads can be sifted now. If not, the topic is asked for.
    pub fn is_ready_for_reads(&mut self) -> bool {
        if matches!(self.stage, Stage::Unread) {
            self.stage = Stage::AwaitingCheckpoint;
        }
        !self.is_busy()
    }

    /// Returns those of the reads that the topic needs. `columns` are the names that they have.
    pub fn sift(&mut self, reads: RecordBuffer, columns: &[String]) -> Result<RecordBuffer> {
        // The index tells nothing of columns that have been added or renamed since the start.
        let can_compare = !self.job.has_key() || self.job.schema.names().eq(columns.iter().map(String::as_str));
        let (Stage::Loaded(baseline), true) = (&mut self.stage, can_compare) else {
            self.note(&reads)?;
            return Ok(reads);
        };

        let source = self.workshop.source_of(&self.origin);
        let composer =
            Composer::new(&self.workshop.config.records, &self.job.schema, &source, &self.origin, now_micros());
        let mut comparer = Comparer { job: &self.job, parser: &mut self.parser, claims: Vec::new() };
        let needed = comparer.sift(&reads, baseline, &composer)?;
        let claims = comparer.claims;
        self.add_claims(&claims)?;
        Ok(needed)
    }

    fn add_claims(&mut self, claims: &[Claim]) -> Result<()> {
        let journal = match &mut self.claims {
            Some(journal) => journal,
            absent => absent.insert(Journal::create(&self.workshop.folder)?),
        };
        journal.append(&Claim::encode_all(claims))
    }

    /// A checkpoint is being taken. If the run has waited for one, it reads the topic from `starts` on after the commit.
    pub fn on_checkpoint(&mut self, committed: &Committed, starts: &Offsets) -> Result<()> {
        if self.needs_checkpoint() {
            let claims = self.claims.as_ref().map(Journal::reader).transpose()?;
            let starts = starts.clone();
            self.stage =
                Stage::Loading(self.spawn(Some(committed.clone()), move |reading| reading.load(&starts, claims)));
        }
        Ok(())
    }

    /// Moves on as far as it can without waiting, and returns some deletes if there are any. `kept` are the rows that
    /// the file keeps.
    pub fn advance(&mut self, kept: &RowSet) -> Result<Option<RecordBuffer>> {
        loop {
            self.stage = match std::mem::replace(&mut self.stage, Stage::Unread) {
                Stage::Unread if self.has_all_rows && kept.is_all() => Stage::Done(None),
                Stage::Unread if self.has_all_rows => Stage::AwaitingCheckpoint,
                Stage::Unreadable if self.has_all_rows => Stage::Done(None),
                Stage::Loaded(baseline) if self.has_all_rows => self.delete(*baseline, Gone::All, kept),
                Stage::Loading(mut task) => match task.take_outcome() {
                    Some(outcome) => self.on_loaded(outcome, kept)?,
                    None => return self.stay(Stage::Loading(task), None),
                },
                Stage::Deleting { mut task, mut deletes, gone } => match deletes.try_recv() {
                    Err(mpsc::error::TryRecvError::Disconnected) if task.handle.is_finished() => {
                        let Some(baseline) = task.take_outcome().transpose()? else {
                            return self.stay(Stage::Deleting { task, deletes, gone }, None);
                        };
                        let ends = baseline.offsets.iter().map(|(partition, offsets)| (*partition, offsets.end));
                        if gone == Gone::All {
                            Stage::Done(Some(ends.collect()))
                        } else {
                            Stage::Loaded(baseline.into())
                        }
                    }
                    next => return self.stay(Stage::Deleting { task, deletes, gone }, next.ok()),
                },
                stage => return self.stay(stage, None),
            };
        }
    }

    fn stay(&mut self, stage: Stage, deletes: Option<RecordBuffer>) -> Result<Option<RecordBuffer>> {
        self.stage = stage;
        Ok(deletes)
    }

    fn on_loaded(&mut self, outcome: Result<Baseline>, kept: &RowSet) -> Result<Stage> {
        let table = &self.job.schema.id;
        let topic = self.workshop.config.records.topic(table);
        let baseline = match outcome {
            Ok(baseline) => baseline,
            Err(error) if error.code() == Code::PermissionDenied => {
                tracing::warn!(
                    "topic {topic} may not be read, so it gets every row of {table} that is copied, and no delete for \
                     the rows that are gone. Grant Read on it, and then use `pipeline resnapshot FILE {}`",
                    self.origin
                );
                return Ok(Stage::Unreadable);
            }
            Err(error) => return Err(error.of_table(table)),
        };
        if baseline.has_expired {
            tracing::warn!(
                "retention has taken records of topic {topic}. The rows of {table} that it lacks are sent again, and \
                 those that it no longer names get no delete"
            );
        }
        if !baseline.has_outdated_keys || self.has_all_rows {
            return Ok(Stage::Loaded(baseline.into()));
        }
        // A consumer may take an outdated key's delete for that of a row which the topic also has under today's key.
        self.job.goal = Goal::EveryRow;
        Ok(self.delete(baseline, Gone::Outdated, kept))
    }

    fn delete(&self, mut baseline: Baseline, gone: Gone, kept: &RowSet) -> Stage {
        let (sender, deletes) = mpsc::channel(4);
        let origin = self.origin.clone();
        let sweep = Sweep { read: self.job.rows.clone(), kept: kept.clone() };
        let task = self.spawn(None, move |reading| {
            let table = reading.job.schema.id.clone();
            let count = Deleter { reading, origin, sweep, gone, deletes: sender }.run(&mut baseline)?;
            if count > 0 {
                tracing::info!(
                    "sending deletes for {} of {table} that the source no longer has",
                    counted(count, "row")
                );
            }
            Ok(baseline)
        });
        Stage::Deleting { task, deletes, gone }
    }

    fn spawn(&self, after: Option<Committed>, read: impl FnOnce(Reading) -> Result<Baseline> + Send + 'static) -> Task {
        let cancelled = CancellationToken::new();
        let reading = Reading { workshop: self.workshop.clone(), job: self.job.clone(), cancelled: cancelled.clone() };
        let readers = self.workshop.readers.clone();
        let handle = tokio::spawn(async move {
            if let Some(committed) = after
                && committed.await.is_err()
            {
                // The commit reports its own failure, and this sink is then dropped.
                std::future::pending::<()>().await;
            }
            let _permit = readers.acquire().await;
            blocking(move || read(reading)).await
        });
        Task { handle: AbortOnDropHandle::new(handle), _cancel: cancelled.drop_guard() }
    }
}
