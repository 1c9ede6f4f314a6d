//! One table's snapshot: the stage that it is at, the method that reads it, and what a checkpoint stores of it.

use std::sync::Arc;

use pipeline_api::journal::Extent;
use pipeline_api::{ChangeBatch, Event, Output, Result, RowSet, TableSchema};
use serde::{Deserialize, Serialize};

use super::inserted::InsertedKeys;
use super::keyed::KeyedCopy;
use super::keyless::{KeylessCopy, StoredSpools};
use super::leftover::{Leftover, StoredLeftover};
use super::part::{SortedChanges, sort_changes};
use super::ranges::StoredRange;
use super::settings::Settings;
use super::table::{Job, Purpose, Table, UnverifiedTransactions};
use super::tasks::{Outcome, TaskId};
use crate::database::Database;

/// How far one table's snapshot has come, as a checkpoint stores it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    purpose: Purpose,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    part: Option<RowSet>,
    /// The sinks have yet to be told that a re-snapshot has started.
    unannounced: bool,
    /// A re-snapshot to start when this one ends.
    next: Option<Purpose>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next_part: Option<RowSet>,
    rows: u64,
    emitted: Vec<StoredRange>,
    spooled: Option<StoredSpools>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    inserted: Option<Extent>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) leftovers: Vec<StoredLeftover>,
}

impl Progress {
    /// The progress of a snapshot that has read nothing yet.
    pub(super) fn at_start(job: Job, next: Option<Job>) -> Self {
        Self {
            unannounced: job.purpose != Purpose::First,
            purpose: job.purpose,
            part: job.part,
            next: next.as_ref().map(|next| next.purpose),
            next_part: next.and_then(|next| next.part),
            ..Self::default()
        }
    }

    /// Whether it holds the view of a read, which means nothing on a server with other offsets.
    pub fn has_view(&self) -> bool {
        self.has_spools() || self.leftovers.iter().any(|leftover| leftover.emitted.is_some())
    }

    pub(super) fn has_spools(&self) -> bool {
        self.spooled.is_some()
    }
}

pub enum Method {
    Keyed(KeyedCopy),
    Keyless(KeylessCopy),
}

/// The stages in their order. Only a re-snapshot has the first two.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// A checkpoint must store the re-snapshot before the sinks hear of it.
    AwaitingCheckpoint,
    /// The next step begins by telling the sinks.
    Announcing,
    Queued,
    AwaitingWriters(TaskId),
    Reading,
}

pub struct TableCopy {
    pub table: Table,
    /// A re-snapshot to start when this one ends.
    pub next: Option<Job>,
    pub stage: Stage,
    pub method: Method,
}

impl TableCopy {
    pub fn resume(schema: Arc<TableSchema>, progress: Progress, settings: &Settings) -> Result<Self> {
        let method = if schema.key.is_empty() {
            Method::Keyless(KeylessCopy::resume(&settings.folder, progress.spooled)?)
        } else {
            let keeps_inserts = progress.purpose == Purpose::First && settings.options.is_append_only(&schema.id);
            let inserted =
                keeps_inserts.then(|| InsertedKeys::resume(&settings.folder, progress.inserted)).transpose()?;
            Method::Keyed(KeyedCopy::resume(progress.emitted, settings.range_size, inserted))
        };
        let stage = if progress.unannounced { Stage::AwaitingCheckpoint } else { Stage::Queued };
        let unverified = UnverifiedTransactions::default();
        let job = Job { purpose: progress.purpose, part: progress.part };
        let next = progress.next.map(|purpose| Job { purpose, part: progress.next_part });
        Ok(Self { table: Table { schema, job, rows: progress.rows, unverified }, next, stage, method })
    }

    pub fn progress(&mut self) -> Result<Progress> {
        let mut progress = Progress {
            unannounced: matches!(self.stage, Stage::AwaitingCheckpoint | Stage::Announcing),
            rows: self.table.rows,
            ..Progress::at_start(self.table.job.clone(), self.next.clone())
        };
        match &mut self.method {
            Method::Keyed(keyed) => {
                progress.emitted = keyed.checkpoint();
                progress.inserted = keyed.inserted.as_mut().map(InsertedKeys::checkpoint).transpose()?.flatten();
            }
            Method::Keyless(keyless) => progress.spooled = keyless.checkpoint()?,
        }
        Ok(progress)
    }

    pub fn keyed(&self) -> Option<&KeyedCopy> {
        match &self.method {
            Method::Keyed(keyed) => Some(keyed),
            Method::Keyless(_) => None,
        }
    }

    pub fn keyless(&self) -> Option<&KeylessCopy> {
        match &self.method {
            Method::Keyed(_) => None,
            Method::Keyless(keyless) => Some(keyless),
        }
    }

    /// Whether this is a re-snapshot, or one is to follow it.
    pub fn is_resnapshot(&self) -> bool {
        self.table.job.purpose != Purpose::First || self.next.is_some()
    }

    pub fn has_emitted(&self) -> bool {
        match &self.method {
            Method::Keyed(keyed) => keyed.has_emitted(),
            Method::Keyless(keyless) => keyless.is_emitting(),
        }
    }

    pub fn spool_name(&self) -> Option<&str> {
        match &self.method {
            Method::Keyed(keyed) => keyed.file_name(),
            Method::Keyless(keyless) => keyless.spool_name(),
        }
    }

    /// Takes a batch of the table's logged changes.
    pub async fn absorb(
        &mut self,
        mut batch: ChangeBatch,
        database: &dyn Database,
        output: &mut dyn Output,
    ) -> Result<()> {
        if let Some(part) = &self.table.job.part {
            let SortedChanges { inside, outside } = sort_changes(&batch, part)?;
            if !outside.is_empty() {
                output.emit(Event::Changes(outside)).await?;
            }
            if inside.is_empty() {
                return Ok(());
            }
            batch = inside;
        }

        // The wait for the writers takes care of the transactions before it.
        if matches!(self.stage, Stage::AwaitingWriters(_) | Stage::Reading) {
            self.table.unverified.extend(batch.iter().map(|change| change.transaction));
        }
        match &mut self.method {
            Method::Keyed(keyed) => keyed.absorb(&self.table, batch, database, output).await,
            Method::Keyless(keyless) => keyless.absorb(&self.table, batch, output).await,
        }
    }

    /// Takes the result of a task, unless that belongs to an earlier snapshot of the table.
    pub fn on_task_finished(&mut self, task: TaskId, outcome: Outcome) -> Option<Leftover> {
        if matches!(outcome, Outcome::Stale) {
            tracing::trace!("range {task} of {} could not be read now", self.table.schema.id);
        }
        match (outcome, &mut self.method) {
            (Outcome::WritersEnded, _) if self.stage == Stage::AwaitingWriters(task) => self.stage = Stage::Reading,
            (Outcome::Boundary(key), Method::Keyed(keyed)) => keyed.on_boundary(task, key),
            (Outcome::Range(read), Method::Keyed(keyed)) => keyed.on_read(&mut self.table, task, read),
            (Outcome::Stale, Method::Keyed(keyed)) => keyed.on_stale_read(task),
            (Outcome::Spooled(read), Method::Keyless(keyless)) => keyless.on_read(task, read),
            (Outcome::Stale, Method::Keyless(keyless)) if keyless.is_read_by(task) => return self.give_up_spools(),
            _ => {}
        }
        None
    }

    pub fn give_up_spools(&mut self) -> Option<Leftover> {
        match &mut self.method {
            Method::Keyed(_) => None,
            Method::Keyless(keyless) => keyless.give_up(&self.table),
        }
    }

    /// Emits rows of the reads whose end the log has reached. Returns whether the table is done.
    pub async fn emit(&mut self, position: u64, database: &dyn Database, output: &mut dyn Output) -> Result<bool> {
        match &mut self.method {
            Method::Keyed(keyed) => keyed.emit(&mut self.table, position, database, output).await,
            Method::Keyless(keyless) => keyless.emit(&mut self.table, position, database, output).await,
        }
    }
}
