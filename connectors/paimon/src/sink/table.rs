//! Turns one table's events into the files of its next commit.
//!
//! **Invariant.** Each row has a higher sequence number than all before it. The numbers follow the clock, and start
//! above those of the table's files.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take;
use pipeline_api::{
    Change, ChangeBatch, Changes, Code, Error, Event, Marker, Op, RejectedRow, Rejections, Result, Retention,
    SinkTable, Sweep, TableId, now_micros,
};
use pipeline_storage::blocking;
use pipeline_tables::TableAction;
use pipeline_tables::values::{self, DateReplacer};

use super::buffer::Buffer;
use super::layout::Layout;
use super::sweep::OldRows;
use crate::commit::{Commit, Committer};
use crate::format::data_file::{DELETE, INSERT, UPDATE_AFTER};
use crate::format::manifest::{Entry, NewFile};
use crate::format::types::PAIMON;
use crate::state::TableState;

/// The folder and the memory that a sweep may use.
#[derive(Clone, Copy)]
pub struct Scratch<'a> {
    pub folder: &'a Path,
    pub bytes: usize,
}

pub struct TableWriter {
    pub planned: SinkTable,
    pub committer: Committer,
    pub state: TableState,
    layout: Arc<Layout>,
    dates: DateReplacer,
    buffer: Buffer,
    /// The files of the next commit.
    files: Vec<NewFile>,
    /// The next commit first deletes all earlier files.
    truncates: bool,
}

impl TableWriter {
    pub fn new(planned: SinkTable, committer: Committer, layout: Layout, state: TableState) -> Self {
        Self {
            planned,
            committer,
            state,
            layout: Arc::new(layout),
            dates: DateReplacer::warning_once(PAIMON),
            buffer: Buffer::default(),
            files: Vec::new(),
            truncates: false,
        }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffer.bytes
    }

    /// The caller writes the rows, and hands their files to [`Self::add_files`].
    pub fn take_buffer(&mut self) -> (Arc<Layout>, Buffer) {
        (self.layout.clone(), std::mem::take(&mut self.buffer))
    }

    pub fn add_files(&mut self, files: Vec<NewFile>) {
        self.files.extend(files);
    }

    pub fn has_changes(&self) -> bool {
        self.truncates || !self.files.is_empty()
    }

    /// Puts the files into the state's commit. The last one must have been confirmed. It blocks.
    pub fn seal(&mut self, marker: &Marker) -> Result<Commit> {
        self.committer.schema()?;
        let commit = Commit {
            marker: marker.clone(),
            base: self.committer.latest_after(self.state.last.as_ref(), self.state.checkpoint)?,
            truncates: std::mem::take(&mut self.truncates),
            files: std::mem::take(&mut self.files),
        };
        for origin in self.state.origins.iter_mut().filter(|origin| origin.awaits_sweep()) {
            self.committer.check_not_renumbered(origin.mark_checked_to.as_ref())?;
            origin.mark_checked_to.clone_from(&commit.base);
        }
        self.state.checkpoint = marker.checkpoint;
        Ok(self.state.commit.insert(commit).clone())
    }

    /// For any event but changes, none of the table's buffers may be on its way into files.
    pub fn take_event(
        &mut self,
        event: &Event,
        origin: &TableId,
        scratch: Scratch,
        rejections: &mut Rejections,
    ) -> Result<()> {
        let unplanned = || Error::new(Code::Internal, format!("{origin} is not routed to it"));
        let index = self.state.origins.iter().position(|known| known.id == *origin).ok_or_else(unplanned)?;
        let next_sequence = self.next_sequence();
        let has_waited =
            self.has_changes() || self.buffer.bytes > 0 || self.state.commit.is_some() || self.state.last.is_some();
        let own = &mut self.state.origins[index];
        own.sweep.check_adds_no_kept_row(event, self.planned.retention)?;
        let starts_afresh = matches!(event, Event::Reset(_)) && std::mem::take(&mut own.keeps_nothing_yet);
        let retention = if starts_afresh { Retention::default() } else { self.planned.retention };
        if starts_afresh && has_waited && self.planned.retention.deleted_rows {
            tracing::warn!(
                "the new copy of {origin} replaces the changes that had waited. Any row of those that the source has \
                 deleted since is given up"
            );
        }

        match own.sweep.apply(event, retention) {
            TableAction::Write { batch, .. } => {
                own.is_emptied = false;
                self.push_changes(&self.without_overlong_partitions(batch, rejections)?)
            }
            TableAction::MarkOldRows => {
                own.mark = Some(next_sequence);
                own.mark_checked_to = blocking(|| self.committer.folder.latest_snapshot())?.as_ref().map(Into::into);
                Ok(())
            }
            TableAction::SweepOldRows(sweep) => match own.mark.take() {
                Some(mark) => {
                    let checked_to = own.mark_checked_to.take();
                    blocking(|| self.committer.check_not_renumbered(checked_to.as_ref()))?;
                    self.remove(sweep, origin, Some(mark), scratch)
                }
                None => Ok(()),
            },
            TableAction::Truncate(sweep) | TableAction::Remove(sweep) => {
                own.is_emptied |= sweep.takes_all();
                self.remove(sweep, origin, None, scratch)
            }
            TableAction::Drop => {
                own.is_emptied = true;
                self.remove(Sweep::all(), origin, None, scratch)
            }
            TableAction::Nothing => Ok(()),
        }
    }

    /// The number that the next row gets.
    fn next_sequence(&mut self) -> i64 {
        if self.buffer.kinds.is_empty() {
            self.state.next_sequence = self.state.next_sequence.max(now_micros() * 1000);
        }
        self.state.next_sequence
    }

    fn push(&mut self, rows: RecordBatch, kinds: impl IntoIterator<Item = i8>) {
        if self.buffer.kinds.is_empty() {
            self.buffer.first_sequence = self.next_sequence();
        }
        self.state.next_sequence += rows.num_rows() as i64;
        self.buffer.push(rows, kinds);
    }

    /// `screen` cannot find these rows, since it is not told how a table is partitioned.
    fn without_overlong_partitions(&self, batch: &ChangeBatch, rejections: &mut Rejections) -> Result<ChangeBatch> {
        let overlong = self.layout.overlong_partitions(&batch.rows);
        if overlong.is_empty() {
            return Ok(batch.clone());
        }
        let mut is_kept = Vec::new();
        for change in batch.iter() {
            let is_overlong = overlong.contains(&change.key_row());
            is_kept.push(!is_overlong);
            if is_overlong && change.new.is_some() {
                let cause = "its partition's folder would have a name of over 255 bytes".to_owned();
                rejections.push(RejectedRow::of_batch(
                    batch,
                    change.key_row(),
                    change.op,
                    "Paimon".to_owned(),
                    cause,
                ))?;
            }
        }
        batch.filter(|change| is_kept[change])
    }

    fn push_changes(&mut self, batch: &ChangeBatch) -> Result<()> {
        let key = &batch.schema.key;
        let mut rows = self.dates.replace(batch)?;
        if let Changes::Logged(changes) = &batch.changes
            && changes.iter().any(|change| change.old.is_some() || change.op == Op::Update)
        {
            if key.is_empty() {
                let error =
                    Error::new(Code::UnsupportedChange, "it has no key, and so cannot take an update or a delete");
                return Err(error.with_fix("give it `primary-keys`"));
            }
            // A delete keeps only its key. Its other values have not been screened, and may be those of a row to forget.
            let key_rows = UInt32Array::from_iter_values(changes.iter().map(|change| change.key_row() as u32));
            let new_rows = UInt32Array::from_iter(changes.iter().map(|change| change.new));
            let column = |(index, values)| take(values, if key.contains(&index) { &key_rows } else { &new_rows }, None);
            let columns = rows.columns().iter().map(AsRef::as_ref).enumerate().map(column).collect::<Result<_, _>>()?;
            rows = RecordBatch::try_new(rows.schema(), columns)?;
        }
        if rows.num_rows() != batch.len() {
            return Err(Error::new(Code::Internal, "a batch has rows that belong to no change"));
        }
        self.push(values::convert(&rows, &self.layout.columns)?, batch.iter().map(kind_of));
        Ok(())
    }

    /// Deletes the origin's rows that the sweep takes. With a mark, those are only the old ones.
    fn remove(&mut self, mut sweep: Sweep, origin: &TableId, mark: Option<i64>, scratch: Scratch) -> Result<()> {
        let is_merged = self.state.origins.len() > 1;
        let own_rows = self.planned.origin_rows.get(origin).filter(|_| is_merged);
        if let Some(conditions) = own_rows {
            sweep.read = sweep.read.and(conditions);
        }
        if sweep.takes_none() {
            return Ok(());
        }
        if mark.is_none() && sweep.takes_all() && !is_merged {
            return self.truncate();
        }
        let refuse = |obstacle: &str, fix: &str| {
            let message =
                format!("some of its rows must go, since {origin} has lost them or is read again, and {obstacle}");
            Err(Error::new(Code::UnsupportedChange, message).with_fix(format!("{fix}, and run with `--on-edit copy`")))
        };
        if self.planned.schema.key.is_empty() {
            return refuse("it has no key to delete them by", "give it `primary-keys` or a table of its own");
        }
        if is_merged && own_rows.is_none() {
            let fix = "add `__table_name__` to the projection and to `primary-keys`";
            return refuse("they cannot be told from those of its other tables", fix);
        }
        blocking(|| self.sweep(sweep, mark.unwrap_or(i64::MAX), scratch))
    }

    fn truncate(&mut self) -> Result<()> {
        self.buffer = Buffer::default();
        self.truncates = true;
        let remove =
            |file: NewFile| self.layout.folder.data_file(&self.layout.partitions, &Entry::adding(&file))?.remove();
        blocking(|| self.files.drain(..).try_for_each(remove))
    }

    fn flush(&mut self) -> Result<()> {
        let (layout, buffer) = self.take_buffer();
        self.files.extend(layout.write_files(&buffer)?);
        Ok(())
    }

    fn sweep(&mut self, sweep: Sweep, mark: i64, scratch: Scratch) -> Result<()> {
        self.flush()?;
        let layout = self.layout.clone();
        let planned = self.planned.schema.clone();
        OldRows { layout: &layout, planned: &planned, files: self.all_files()?, sweep, mark }.visit(scratch, |keys| {
            let deletes = std::iter::repeat_n(DELETE, keys.num_rows());
            self.push(keys, deletes);
            if self.buffer.bytes > scratch.bytes / 4 { self.flush() } else { Ok(()) }
        })
    }

    /// The files that the table has once all so far is committed. A row may be in two of them.
    fn all_files(&self) -> Result<Vec<Entry>> {
        let mut files: Vec<Entry> = self.files.iter().map(Entry::adding).collect();
        // The last commit may not have run yet, and must not be run from here, since its checkpoint may not be stored.
        let last = self.state.commit.as_ref().filter(|_| !self.truncates);
        files.extend(last.iter().flat_map(|commit| &commit.files).map(Entry::adding));
        if !self.truncates && !last.is_some_and(|commit| commit.truncates) {
            let folder = &self.layout.folder;
            let listed: HashSet<String> = files.iter().map(|entry| entry.name().to_owned()).collect();
            let live = folder.live_files(folder.latest_snapshot()?.as_ref())?;
            files.extend(live.into_iter().filter(|entry| !listed.contains(entry.name())));
        }
        Ok(files)
    }
}

fn kind_of(change: Change) -> i8 {
    match change.op {
        Op::Read | Op::Insert => INSERT,
        Op::Update => UPDATE_AFTER,
        Op::Delete => DELETE,
    }
}
