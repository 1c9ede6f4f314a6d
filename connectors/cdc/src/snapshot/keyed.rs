//! Takes the snapshot of a table that has a key, in ranges.
//!
//! | A logged change whose key is in a range that is | is |
//! |---|---|
//! | not started | dropped, since the read must see its transaction |
//! | open, from before its read begins until the log passes the read's end | buffered, and folded into the rows |
//! | emitted | emitted |
//!
//! In a re-snapshot the sinks hold every key already, so each change is emitted as well.
//!
//! **Crashes.** An open range can go back to not started at any time, which is what a crash does to it.

use pipeline_api::{ChangeBatch, Changes, Event, Op, Output, Result, TableSchema, now_micros, text};

use super::fold::fold;
use super::inserted::InsertedKeys;
use super::ranges::{self, OpenRange, RangeState, Ranges, StoredRange};
use super::settings::RangeSize;
use super::table::{Purpose, Table};
use super::tasks::{RangeRead, TaskId, Tasks};
use crate::database::{Database, Key, KeyRange};

/// The size of a range before the width of the rows is known.
const FIRST_RANGE_ROWS: u64 = 8192;

pub struct KeyedCopy {
    ranges: Ranges,
    /// How many rows the next range aims at.
    range_rows: u64,
    max_size: RangeSize,
    /// The key is one integer with few gaps, so a range can be split by adding to it, with no query.
    is_dense: bool,
    /// One of the table's rows takes more than a whole range should.
    has_large_rows: bool,
    /// The last call of [`Self::emit`] has left a range that it could have emitted.
    has_passed_range: bool,
    /// Only the first snapshot of an append-only table has this.
    pub inserted: Option<InsertedKeys>,
}

impl KeyedCopy {
    pub fn resume(stored: Vec<StoredRange>, max_size: RangeSize, inserted: Option<InsertedKeys>) -> Self {
        Self {
            ranges: Ranges::restore(stored),
            range_rows: max_size.rows.min(FIRST_RANGE_ROWS),
            max_size,
            is_dense: false,
            has_large_rows: false,
            has_passed_range: false,
            inserted,
        }
    }

    pub fn checkpoint(&self) -> Vec<StoredRange> {
        self.ranges.store()
    }

    pub fn has_emitted(&self) -> bool {
        self.ranges.states().any(RangeState::is_emitted) || self.file_name().is_some()
    }

    pub fn file_name(&self) -> Option<&str> {
        self.inserted.as_ref()?.file_name()
    }

    pub fn has_large_rows(&self) -> bool {
        self.has_large_rows
    }

    pub fn has_passed_range(&self) -> bool {
        self.has_passed_range
    }

    pub fn open_ranges(&self) -> usize {
        self.ranges.states().filter(|state| matches!(state, RangeState::Open(_))).count()
    }

    /// Drops, buffers or emits each logged change, by the state of its range.
    pub async fn absorb(
        &mut self,
        table: &Table,
        batch: ChangeBatch,
        database: &dyn Database,
        output: &mut dyn Output,
    ) -> Result<()> {
        let range_indexes = ranges::locate(database, &self.ranges.boundaries(), &batch).await?;
        let to_emit = if let Some(inserted) = self.inserted.as_mut().filter(|inserted| !inserted.is_full()) {
            let is_insert: Vec<bool> =
                batch.iter().map(|change| change.op == Op::Insert && !change.moves_key).collect();
            let is_ahead = |change: usize| !self.ranges.state(range_indexes[change]).is_emitted();
            inserted.add(&batch.filter(|change| is_insert[change] && is_ahead(change))?)?;
            batch
        } else {
            let to_emit = self.changes_to_emit(table.job.purpose, &batch, &range_indexes)?;
            self.buffer_changes(&batch, &range_indexes)?;
            self.drop_overfull_ranges(table);
            to_emit
        };

        if !to_emit.is_empty() {
            output.emit(Event::Changes(to_emit)).await?;
        }
        Ok(())
    }

    fn changes_to_emit(&self, purpose: Purpose, batch: &ChangeBatch, range_indexes: &[usize]) -> Result<ChangeBatch> {
        let follows_read = |change: usize| self.ranges.state(range_indexes[change]).is_emitted();
        let mut to_emit = batch.filter(|change| purpose != Purpose::First || follows_read(change))?;
        if purpose >= Purpose::Repair
            && let Changes::Logged(changes) = &mut to_emit.changes
        {
            for (index, change) in changes.iter_mut().enumerate() {
                change.precedes_read = !follows_read(index);
            }
        }
        Ok(to_emit)
    }

    fn buffer_changes(&mut self, batch: &ChangeBatch, range_indexes: &[usize]) -> Result<()> {
        for (index, state) in self.ranges.states_mut().enumerate() {
            let RangeState::Open(open) = state else { continue };
            if !range_indexes.contains(&index) {
                continue;
            }
            let changes = batch.filter(|change| range_indexes[change] == index)?;
            // A placeholder must not be folded into a row, so its range counts as overfull and is read again.
            let has_placeholder = changes.iter().any(|change| change.unknown_columns != 0);
            let bytes = if has_placeholder { usize::MAX } else { changes.size() };
            open.changes_bytes = open.changes_bytes.saturating_add(bytes);
            open.changes.push(changes);
        }
        Ok(())
    }

    /// Gives up each open range that has buffered too many changes. It is read again later, in smaller parts.
    fn drop_overfull_ranges(&mut self, table: &Table) {
        let max_bytes = self.max_size.bytes / 5 * 8;
        let is_overfull =
            |state: &RangeState| matches!(state, RangeState::Open(open) if open.changes_bytes > max_bytes);
        while let Some(index) = self.ranges.find(is_overfull) {
            if let RangeState::Open(open) = self.ranges.state(index) {
                tracing::trace!(
                    "range {} of {} has changed too much, and will be read again",
                    open.task,
                    table.schema.id
                );
            }
            self.ranges.set(index, RangeState::Pending);
            self.range_rows = self.range_rows.div_ceil(2);
        }
    }

    /// Opens at most `max_ranges` ranges, and returns how many it has opened.
    pub fn start_reads(&mut self, table: &Table, tasks: &mut Tasks, max_ranges: usize) -> usize {
        let mut opened = 0;
        while tasks.may_start_query() && opened < max_ranges {
            if let Some(index) = self.ranges.find(|state| matches!(state, RangeState::Ready)) {
                self.open_range(index, table, tasks);
                opened += 1;
            } else if let Some(index) = self.ranges.find(|state| matches!(state, RangeState::Pending)) {
                self.split_range(index, table, tasks);
            } else {
                break;
            }
        }
        opened
    }

    fn open_range(&mut self, index: usize, table: &Table, tasks: &mut Tasks) {
        let task = tasks.read_range(table, self.ranges.bounds(index));
        tracing::trace!("reading range {task} of {}", table.schema.id);
        let open = OpenRange { task, changes: Vec::new(), changes_bytes: 0, read: None };
        self.ranges.set(index, RangeState::Open(open));
    }

    fn split_range(&mut self, index: usize, table: &Table, tasks: &mut Tasks) {
        let bounds = self.ranges.bounds(index);
        let rows = self.range_rows.min(tasks.most_range_rows());
        if let Some(boundary) = self.dense_boundary(&table.schema, &bounds, rows) {
            self.ranges.set_through(index, RangeState::Ready, Some(boundary));
        } else {
            let task = tasks.find_boundary(table, bounds, rows);
            self.ranges.set(index, RangeState::Splitting(task));
        }
    }

    /// The key at which to split a range of dense integers, if that lies inside it.
    fn dense_boundary(&self, schema: &TableSchema, bounds: &KeyRange, rows: u64) -> Option<Key> {
        if !self.is_dense {
            return None;
        }
        let key_bytes = schema.key_columns().next()?.ty.arrow().primitive_width()?;
        let end = match &bounds.through {
            Some(through) => parse_integer(through)?,
            None => i64::MAX >> (64 - 8 * key_bytes),
        };
        let start = parse_integer(bounds.after.as_ref()?)?;
        let boundary = start.checked_add_unsigned(rows)?;
        (boundary < end).then(|| vec![boundary.to_string()])
    }

    pub fn on_boundary(&mut self, task: TaskId, boundary: Option<Key>) {
        if let Some(index) = self.ranges.find(|state| matches!(state, RangeState::Splitting(own) if *own == task)) {
            self.ranges.set_through(index, RangeState::Ready, boundary);
        }
    }

    pub fn on_stale_read(&mut self, task: TaskId) {
        if let Some(index) = self.find_open(task) {
            self.ranges.set(index, RangeState::Pending);
        }
    }

    pub fn on_read(&mut self, table: &mut Table, task: TaskId, read: RangeRead) {
        let Some(index) = self.find_open(task) else { return };
        tracing::trace!("read range {task} of {}: {} rows, {} bytes", table.schema.id, read.rows(), read.bytes);
        table.unverified.mark_verified(read.verified_transactions);
        self.size_next_ranges(&table.schema, index, &read);
        if let RangeState::Open(open) = self.ranges.state_mut(index) {
            open.read = Some(read);
        }
    }

    fn find_open(&self, task: TaskId) -> Option<usize> {
        self.ranges.find(|state| matches!(state, RangeState::Open(open) if open.task == task))
    }

    /// Learns from a read how wide the rows are, and how dense the keys.
    fn size_next_ranges(&mut self, schema: &TableSchema, index: usize, read: &RangeRead) {
        self.is_dense = false;
        let Some(first_batch) = read.batches.first() else { return };

        let rows = read.rows();
        let rows_that_fit = self.max_size.bytes as u64 * rows / read.bytes.max(1) as u64;
        self.has_large_rows = read.bytes as u64 > self.max_size.bytes as u64 * rows;
        self.range_rows = rows_that_fit.clamp(1, self.max_size.rows);

        if let [key] = schema.key[..]
            && schema.columns[key].ty.is_integer()
            && let Some(last) = self.ranges.bounds(index).through.as_ref().and_then(parse_integer)
        {
            let first = ranges::integer(&schema.columns[key].ty, first_batch.column(key), 0);
            self.is_dense = last.abs_diff(first) / 2 < rows;
        }
    }

    /// Emits a range whose read ended at or before `position`. Returns whether the table is done.
    ///
    /// It takes one range at a time, since no checkpoint is taken until the operators have worked off a whole step.
    pub async fn emit(
        &mut self,
        table: &mut Table,
        position: u64,
        database: &dyn Database,
        output: &mut dyn Output,
    ) -> Result<bool> {
        let is_passed = |state: &RangeState| matches!(state, RangeState::Open(OpenRange { read: Some(read), .. }) if read.end <= position);
        if let Some(index) = self.ranges.find(is_passed)
            && let RangeState::Open(OpenRange { task, changes, read: Some(read), .. }) =
                std::mem::replace(self.ranges.state_mut(index), RangeState::Pending)
        {
            tracing::trace!("emitting range {task} of {}", table.schema.id);
            let last_key = emit_range(table, read, changes, self.inserted.as_ref(), database, output).await?;
            self.ranges.set_through(index, RangeState::Emitted, last_key);
        }
        self.has_passed_range = self.ranges.find(is_passed).is_some();
        Ok(self.ranges.states().all(RangeState::is_emitted))
    }
}

/// Emits a range's rows as they are after `changes`. If the read has stopped early, this returns its last key.
async fn emit_range(
    table: &mut Table,
    read: RangeRead,
    mut changes: Vec<ChangeBatch>,
    inserted: Option<&InsertedKeys>,
    database: &dyn Database,
    output: &mut dyn Output,
) -> Result<Option<Key>> {
    let last_key = match read.batches.last() {
        Some(rows) if read.overflowed => Some(text::key(&table.schema, rows, rows.num_rows() - 1)),
        _ => None,
    };
    if let Some(last_key) = &last_key {
        // The keys after it are read later, and that read will see their changes.
        for batch in &mut changes {
            let range_indexes = ranges::locate(database, &[last_key], batch).await?;
            *batch = batch.filter(|change| range_indexes[change] == 0)?;
        }
    }

    for row in read.rejected {
        output.reject(row).await?;
    }
    let as_read = Changes::Read { time: now_micros(), backfill: table.job.purpose == Purpose::Backfill };
    for mut rows in fold(&table.schema, read.batches, &changes)? {
        if let Some(inserted) = inserted {
            rows = inserted.leave_out(&table.schema, rows)?;
        }
        if rows.num_rows() == 0 {
            continue;
        }
        table.rows += rows.num_rows() as u64;
        let batch = ChangeBatch { schema: table.schema.clone(), rows, changes: as_read.clone() };
        output.emit(Event::Changes(batch)).await?;
    }
    Ok(last_key)
}

fn parse_integer(key: &Key) -> Option<i64> {
    key.first()?.parse().ok()
}
