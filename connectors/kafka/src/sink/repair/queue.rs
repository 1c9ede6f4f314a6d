//! One origin's changes and repairs, in order.
//!
//! **Invariant.** Each item has been sent, or waits in the backlog behind all earlier ones. Only the changes of keys that
//! no waiting repair concerns may pass it by, and only while it can hold no earlier change of such a key.
//!
//! **Crashes.** A checkpoint holds the backlog's extent and the repair, as of the records that it commits.

use std::sync::Arc;

use pipeline_api::journal::{Extent, Journal};
use pipeline_api::{Backlog, Result, RowSet, SinkFiles, TableId, now_micros};
use serde::{Deserialize, Serialize};

use super::baseline::{Offsets, Workshop};
use super::item::{Item, Kind};
use super::job::Goal;
use super::run::{Committed, Run, StoredRun};
use crate::sink::buffer::RecordBuffer;

/// With more than this waiting, the table's snapshot pauses.
const FULL_BYTES: u64 = 16 << 20;

/// What the writer must send before it takes its next call.
pub enum Outgoing {
    Records(RecordBuffer),
    TruncateRecord { time: i64 },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredQueue {
    backlog: Option<Extent>,
    run: Option<StoredRun>,
    waiting_starts: u64,
    #[serde(default)]
    holds_only_part: bool,
    behind_since: Option<i64>,
}

pub struct Queue {
    workshop: Arc<Workshop>,
    origin: TableId,
    backlog: Option<Journal>,
    run: Option<Run>,
    /// How many items of the backlog are [new starts](Item::is_new_start).
    waiting_starts: u64,
    /// No change of the backlog has come while there was no [part](Self::part), and so none is of a key outside it.
    holds_only_part: bool,
    /// When items began to wait. It is reset by the first checkpoint that covers them all.
    behind_since: Option<i64>,
    spent_files: Vec<String>,
    /// A TRUNCATE has deleted all that the topic had before these offsets. The owner takes them.
    pub emptied_at: Option<Offsets>,
}

impl Queue {
    pub fn new(workshop: Arc<Workshop>, origin: &TableId) -> Self {
        Self {
            workshop,
            origin: origin.clone(),
            backlog: None,
            run: None,
            waiting_starts: 0,
            holds_only_part: true,
            behind_since: None,
            spent_files: Vec::new(),
            emptied_at: None,
        }
    }

    pub fn restore(workshop: Arc<Workshop>, origin: &TableId, stored: StoredQueue) -> Result<Self> {
        Ok(Self {
            backlog: stored.backlog.map(|extent| Journal::open(&workshop.folder, &extent)).transpose()?,
            run: stored.run.map(|run| Run::restore(workshop.clone(), origin, run)).transpose()?,
            waiting_starts: stored.waiting_starts,
            holds_only_part: stored.holds_only_part,
            behind_since: stored.behind_since,
            ..Self::new(workshop, origin)
        })
    }

    /// Whether records need not come here.
    pub fn is_empty(&self) -> bool {
        self.backlog.is_none() && self.run.is_none()
    }

    pub fn is_waiting(&self) -> bool {
        self.backlog.is_some() || self.run.as_ref().is_some_and(Run::is_busy)
    }

    /// The only rows whose changes must come here, if those are not all.
    pub fn part(&self) -> Option<&RowSet> {
        let job = &self.run.as_ref()?.job;
        let may_pass_backlog = self.backlog.is_none() || (self.waiting_starts == 0 && self.holds_only_part);
        (may_pass_backlog && !job.rows.is_all() && job.rows.goes_by_key(&job.schema)).then_some(&job.rows)
    }

    pub fn report(&self) -> Option<Backlog> {
        Some(Backlog {
            origin: self.origin.clone(),
            since: self.behind_since?,
            is_full: self.backlog.as_ref().is_some_and(|backlog| backlog.bytes() > FULL_BYTES),
            needs_checkpoint: !self.is_waiting() || self.run.as_ref().is_some_and(Run::needs_checkpoint),
        })
    }

    pub fn push(&mut self, item: Item) -> Result<Option<Outgoing>> {
        let mut outgoing = None;
        if self.backlog.is_none() && self.can_take(&item) {
            outgoing = self.take(item)?;
        } else {
            self.holds_only_part |= self.backlog.is_none();
            self.holds_only_part &= !matches!(item.kind, Kind::Changes) || self.part().is_some();
            let backlog = match &mut self.backlog {
                Some(backlog) => backlog,
                absent => absent.insert(Journal::create(&self.workshop.folder)?),
            };
            backlog.append(&item.encode()?)?;
            self.waiting_starts += u64::from(item.is_new_start());
        }
        if self.is_waiting() {
            self.behind_since.get_or_insert_with(now_micros);
        }
        Ok(outgoing)
    }

    /// Returns the next thing to send, or `None` if nothing can be sent now. `kept` are the rows that the file keeps.
    pub fn advance(&mut self, kept: &RowSet) -> Result<Option<Outgoing>> {
        loop {
            if let Some(run) = &mut self.run {
                if let Some(deletes) = run.advance(kept)? {
                    return Ok(Some(Outgoing::Records(deletes)));
                }
                if let Some(ends) = run.outcome() {
                    if run.job.goal == Goal::Truncation && kept.is_empty() {
                        self.emptied_at.clone_from(ends);
                    }
                    self.end_run();
                } else if run.is_busy() {
                    return Ok(None);
                }
            }

            let Some(frame) = self.backlog.as_ref().map(Journal::peek).transpose()?.flatten() else { return Ok(None) };
            let item = Item::decode(&frame)?;
            if !self.can_take(&item) {
                return Ok(None);
            }
            self.waiting_starts -= u64::from(item.is_new_start());
            if let Some(backlog) = &mut self.backlog {
                backlog.pass(&frame);
            }
            self.spent_files
                .extend(self.backlog.take_if(|backlog| backlog.bytes() == 0).map(|used| used.name().to_owned()));
            if let Some(outgoing) = self.take(item)? {
                return Ok(Some(outgoing));
            }
        }
    }

    fn can_take(&mut self, item: &Item) -> bool {
        match (&mut self.run, &item.kind) {
            (None, _) => true,
            (Some(run), Kind::Reads { .. }) => run.is_ready_for_reads(),
            (Some(run), _) => !run.is_busy(),
        }
    }

    fn take(&mut self, item: Item) -> Result<Option<Outgoing>> {
        let Item { kind, mut records } = item;
        match (kind, &mut self.run) {
            (Kind::Changes, Some(run)) => run.note(&records)?,
            (Kind::Reads { columns }, Some(run)) => records = run.sift(records, &columns)?,
            (Kind::End, Some(run)) => run.has_all_rows = true,
            (Kind::Changes | Kind::Reads { .. } | Kind::End, None) => {}
            (Kind::Cancel, _) => self.end_run(),
            (Kind::Start(job), _) => {
                self.end_run();
                self.run = Some(Run::new(self.workshop.clone(), &self.origin, *job)?);
            }
            (Kind::TruncateRecord { time }, _) => {
                self.end_run();
                return Ok(Some(Outgoing::TruncateRecord { time }));
            }
        }
        let has_records = records.records().len() > 0;
        Ok(has_records.then_some(Outgoing::Records(records)))
    }

    fn end_run(&mut self) {
        self.spent_files.extend(self.run.take().and_then(|run| run.file().map(str::to_owned)));
    }

    /// Returns what a checkpoint stores, which is nothing once the queue is empty. Adds its files to `files`.
    pub fn checkpoint(
        &mut self,
        committed: &Committed,
        starts: &Offsets,
        files: &mut SinkFiles,
    ) -> Result<Option<StoredQueue>> {
        files.spent.append(&mut self.spent_files);
        if !self.is_waiting() {
            self.behind_since = None;
        }
        if self.is_empty() {
            return Ok(None);
        }

        if let Some(run) = &mut self.run {
            run.on_checkpoint(committed, starts)?;
            files.needed.extend(run.file().map(str::to_owned));
        }
        files.needed.extend(self.backlog.as_ref().map(|backlog| backlog.name().to_owned()));
        Ok(Some(StoredQueue {
            backlog: self.backlog.as_mut().map(Journal::seal).transpose()?,
            run: self.run.as_mut().map(Run::store).transpose()?,
            waiting_starts: self.waiting_starts,
            holds_only_part: self.holds_only_part,
            behind_since: self.behind_since,
        }))
    }
}
