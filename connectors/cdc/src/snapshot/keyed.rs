//! Copies a table that has a key, in ranges.
//!
//! | A logged change whose key is in a range that is | is |
//! |---|---|
//! | not started | dropped, since the read must see its transaction |
//! | open, from before its read begins until the log passes the read's end | kept, and folded into the rows |
//! | emitted | emitted |
//!
//! An open range can go back to not started at any time, which is what a crash does to it. When the table is copied
//! again, the sinks hold every key already, so each change is emitted as well.

use pipeline_api::{ChangeBatch, Changes, Event, Output, Result, TableSchema, now_micros, text};

use crate::fold::fold;
use crate::ranges::{self, OpenRange, Ranges, State, StoredRange};
use crate::tasks::{RangeRead, Tasks};
use crate::{Database, Key, KeyRange, Purpose, RangeSize, Table};

/// Before the width of the rows is known.
const FIRST_RANGE_ROWS: u64 = 8192;

pub struct KeyedCopy {
    ranges: Ranges,
    range_rows: u64,
    most: RangeSize,
    /// The key is one integer with few gaps, so a range can be cut by adding to it, with no query.
    is_dense: bool,
    /// One of its rows takes more than a whole range should.
    pub has_large_rows: bool,
}

impl KeyedCopy {
    pub fn resume(stored: Vec<StoredRange>, most: RangeSize) -> Self {
        let range_rows = most.rows.min(FIRST_RANGE_ROWS);
        Self { ranges: Ranges::restore(stored), range_rows, most, is_dense: false, has_large_rows: false }
    }

    pub fn emitted(&self) -> Vec<StoredRange> {
        self.ranges.store()
    }

    pub fn has_emitted(&self) -> bool {
        self.ranges.find(|state| matches!(state, State::Emitted)).is_some()
    }

    pub fn open_ranges(&self) -> usize {
        self.ranges.0.iter().filter(|range| matches!(range.state, State::Open(_))).count()
    }

    pub async fn absorb(
        &mut self,
        table: &Table,
        batch: ChangeBatch,
        database: &dyn Database,
        output: &mut dyn Output,
    ) -> Result<()> {
        let places = ranges::locate(database, &self.ranges.boundaries(), &batch).await?;
        let is_read = |change: usize| matches!(self.ranges.0[places[change]].state, State::Emitted);
        let mut emitted = batch.filter(|change| table.purpose != Purpose::First || is_read(change))?;
        if let (Purpose::Repair, Changes::Logged(changes)) = (table.purpose, &mut emitted.changes) {
            changes.iter_mut().enumerate().for_each(|(index, change)| change.precedes_read = !is_read(index));
        }
        for (index, range) in self.ranges.0.iter_mut().enumerate() {
            if let State::Open(open) = &mut range.state
                && places.contains(&index)
            {
                let kept = batch.filter(|change| places[change] == index)?;
                // A placeholder must not be folded into a row, so such a change makes the range be read again too.
                let is_whole = kept.iter().all(|change| change.unknown_columns == 0);
                open.kept_bytes = if is_whole { open.kept_bytes.saturating_add(kept.size()) } else { usize::MAX };
                open.kept.push(kept);
            }
        }
        // Such a range is read again later, in smaller parts.
        let most_kept = self.most.bytes / 5 * 8;
        let is_overrun = |state: &State| matches!(state, State::Open(open) if open.kept_bytes > most_kept);
        while let Some(index) = self.ranges.find(is_overrun) {
            self.ranges.set(index, State::Pending, None);
            self.range_rows = self.range_rows.div_ceil(2);
        }
        if emitted.is_empty() { Ok(()) } else { output.emit(Event::Changes(emitted)).await }
    }

    /// Opens at most `room` ranges, and takes them from it.
    pub fn start_reads(&mut self, table: &Table, tasks: &mut Tasks, room: &mut usize) {
        while tasks.has_room() && *room > 0 {
            if let Some(index) = self.ranges.find(|state| matches!(state, State::Ready)) {
                let ticket = tasks.read_range(table, self.ranges.bounds(index));
                let open = OpenRange { ticket, kept: Vec::new(), kept_bytes: 0, read: None };
                self.ranges.set(index, State::Open(open), None);
                *room -= 1;
            } else if let Some(index) = self.ranges.find(|state| matches!(state, State::Pending)) {
                let bounds = self.ranges.bounds(index);
                match self.cut_by_adding(&table.schema, &bounds) {
                    Some(cut) => self.ranges.set(index, State::Ready, Some(cut)),
                    None => {
                        self.ranges.set(index, State::Measuring(tasks.measure(table, bounds, self.range_rows)), None)
                    }
                }
            } else {
                break;
            }
        }
    }

    fn cut_by_adding(&self, schema: &TableSchema, bounds: &KeyRange) -> Option<Key> {
        let width = schema.key_columns().next().filter(|_| self.is_dense)?.ty.arrow().primitive_width()?;
        let end = bounds.through.as_ref().map_or(Some(i64::MAX >> (64 - 8 * width)), number)?;
        let cut = number(bounds.after.as_ref()?)?.checked_add_unsigned(self.range_rows)?;
        (cut < end).then(|| vec![cut.to_string()])
    }

    pub fn measured(&mut self, ticket: u64, boundary: Option<Key>) {
        if let Some(index) = self.ranges.find(|state| matches!(state, State::Measuring(own) if *own == ticket)) {
            self.ranges.set(index, State::Ready, boundary);
        }
    }

    pub fn abandon(&mut self, ticket: u64) {
        if let Some(index) = self.find_open(ticket) {
            self.ranges.set(index, State::Pending, None);
        }
    }

    fn find_open(&self, ticket: u64) -> Option<usize> {
        self.ranges.find(|state| matches!(state, State::Open(open) if open.ticket == ticket))
    }

    pub fn read(&mut self, table: &mut Table, ticket: u64, read: RangeRead) {
        let Some(index) = self.find_open(ticket) else { return };
        table.unverified.verified(read.verified);
        self.size_next_ranges(&table.schema, index, &read);
        if let State::Open(open) = &mut self.ranges.0[index].state {
            open.read = Some(read);
        }
    }

    fn size_next_ranges(&mut self, schema: &TableSchema, index: usize, read: &RangeRead) {
        let rows: u64 = read.batches.iter().map(|batch| batch.num_rows() as u64).sum();
        self.is_dense = false;
        let Some(first) = read.batches.first() else { return };
        self.has_large_rows = read.bytes as u64 > self.most.bytes as u64 * rows;
        self.range_rows = (self.most.bytes as u64 * rows / read.bytes.max(1) as u64).clamp(1, self.most.rows);
        if let [key] = schema.key[..]
            && schema.columns[key].ty.is_integer()
            && let Some(last) = self.ranges.0[index].through.as_ref().and_then(number)
        {
            let first = ranges::integer(&schema.columns[key].ty, first.column(key), 0);
            self.is_dense = last.abs_diff(first) / 2 < rows;
        }
    }

    /// Emits the ranges whose read ended before `position`. Returns whether the table is done.
    pub async fn emit(
        &mut self,
        table: &mut Table,
        position: u64,
        database: &dyn Database,
        output: &mut dyn Output,
    ) -> Result<bool> {
        let is_passed =
            |state: &State| matches!(state, State::Open(OpenRange { read: Some(read), .. }) if read.end <= position);
        while let Some(index) = self.ranges.find(is_passed) {
            let state = std::mem::replace(&mut self.ranges.0[index].state, State::Pending);
            let State::Open(OpenRange { mut kept, read: Some(read), .. }) = state else { break };
            let last_batch = read.batches.last().filter(|_| read.overflowed);
            let cut = last_batch.map(|rows| text::key(&table.schema, rows, rows.num_rows() - 1));
            if let Some(cut) = &cut {
                for batch in &mut kept {
                    let places = ranges::locate(database, &[cut], batch).await?;
                    *batch = batch.filter(|change| places[change] == 0)?;
                }
            }
            for row in read.rejected {
                output.reject(row).await?;
            }
            let changes = Changes::Read { time: now_micros(), backfill: table.purpose == Purpose::Backfill };
            for rows in fold(&table.schema, read.batches, &kept)? {
                table.rows += rows.num_rows() as u64;
                let batch = ChangeBatch { schema: table.schema.clone(), rows, changes: changes.clone() };
                output.emit(Event::Changes(batch)).await?;
            }
            self.ranges.set(index, State::Emitted, cut);
        }
        Ok(self.ranges.find(|state| !matches!(state, State::Emitted)).is_none())
    }
}

fn number(key: &Key) -> Option<i64> {
    key.first()?.parse().ok()
}
