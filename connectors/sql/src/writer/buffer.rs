//! One table's changes in memory, each as a [line](crate::line).

use std::ops::Range;

use ahash::AHashMap;
use pipeline_api::RowError;
use pipeline_tables::{Matching, Removal, reduce};

use crate::line::{LineWriter, Part};
use crate::mapping::Mapping;
use crate::statements::Action;

#[derive(Default)]
pub struct Buffer {
    lines: Vec<u8>,
    entries: Vec<Entry>,
    /// The time of the first change, in microseconds since 1970.
    pub since: i64,
    pub has_reads: bool,
}

#[derive(Clone)]
pub struct Entry {
    line: Range<usize>,
    pub action: Action,
    pub seq: i64,
    log_order: u64,
}

/// A change that is about to be buffered.
pub struct NewEntry {
    pub row: usize,
    pub part: Part,
    pub action: Action,
    pub seq: i64,
    pub log_order: u64,
}

impl Buffer {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.lines.len() + size_of_val(&self.entries[..])
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn has_moves(&self) -> bool {
        self.entries.iter().any(|entry| entry.action == Action::MoveFrom)
    }

    pub fn has_only_inserts(&self) -> bool {
        self.entries.iter().all(|entry| entry.action == Action::Insert)
    }

    /// Returns the line without its newline.
    pub fn push(&mut self, writer: &LineWriter, entry: NewEntry) -> Result<&[u8], RowError> {
        let NewEntry { row, part, action, seq, log_order } = entry;
        let start = self.lines.len();
        writer.write(row, part, &mut self.lines).inspect_err(|_| self.lines.truncate(start))?;
        self.entries.push(Entry { line: start..self.lines.len(), action, seq, log_order });
        Ok(&self.lines[start..self.lines.len() - 1])
    }

    /// An entry's line without its newline.
    pub fn line(&self, entry: &Entry) -> &[u8] {
        &self.lines[entry.line.start..entry.line.end - 1]
    }

    /// The lines that a target takes.
    pub fn target_lines(&self, entries: &[Entry]) -> Vec<u8> {
        let mut lines = Vec::with_capacity(entries.iter().map(|entry| entry.line.len()).sum());
        for entry in entries {
            lines.extend_from_slice(&self.lines[entry.line.clone()]);
        }
        lines
    }

    /// The lines that a stage takes.
    pub fn stage_lines(&self, entries: &[Entry]) -> Vec<u8> {
        let mut lines = Vec::new();
        let mut number = itoa::Buffer::new();
        for entry in entries {
            lines.extend_from_slice(number.format(entry.seq).as_bytes());
            lines.extend_from_slice(&[b'\t', entry.action as u8, b'\t']);
            lines.extend_from_slice(number.format(entry.log_order as i64).as_bytes());
            lines.push(b'\t');
            lines.extend_from_slice(&self.lines[entry.line.clone()]);
        }
        lines
    }

    /// The changes that have the same effect as all, and of which no two concern one row.
    pub fn net(&self, mapping: &Mapping) -> Vec<Entry> {
        if self.has_only_inserts() {
            return self.entries.clone();
        }
        let mut identity_bytes = Vec::new();
        let mut ends = Vec::with_capacity(self.entries.len());
        let last_column = mapping.identity.iter().max().map_or(0, |last| last + 1);
        for entry in &self.entries {
            let cells = self.line(entry).split_inclusive(|byte| *byte == b'\t').take(last_column);
            for (_, cell) in cells.enumerate().filter(|(index, _)| mapping.identity.contains(index)) {
                identity_bytes.extend_from_slice(cell);
            }
            ends.push(identity_bytes.len());
        }
        let starts = [0].into_iter().chain(ends.iter().copied());
        let identities = starts.zip(&ends).map(|(start, end)| &identity_bytes[start..*end]);
        if mapping.key.is_empty() { self.net_by_row(identities) } else { self.net_by_key(identities) }
    }

    fn net_by_key<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> Vec<Entry> {
        struct Slot<'a> {
            key: &'a [u8],
            last: usize,
            is_new: bool,
        }
        let mut slots = Vec::new();
        let mut by_key = AHashMap::with_capacity(self.entries.len());
        for (index, key) in keys.enumerate() {
            let slot = *by_key.entry(key).or_insert_with(|| {
                slots.push(Slot { key, last: index, is_new: self.entries[index].action == Action::Insert });
                slots.len() - 1
            });
            slots[slot].last = index;
        }

        // In this order, which is that of their numbers, the keys visit each page of the target's index once.
        slots.sort_unstable_by_key(|slot| (slot.key.len(), slot.key));
        let mut net = Vec::with_capacity(slots.len());
        for Slot { last, is_new, .. } in slots {
            let entry = &self.entries[last];
            let action = match (entry.action.removes(), is_new) {
                (true, true) => continue,
                (true, false) => Action::Delete,
                (false, true) => Action::Insert,
                (false, false) => Action::Upsert,
            };
            net.push(Entry { action, ..entry.clone() });
        }
        net
    }

    fn net_by_row<'a>(&self, rows: impl Iterator<Item = &'a [u8]>) -> Vec<Entry> {
        let mut new_rows = Vec::new();
        let mut inserts = Vec::new();
        let mut removals = Vec::new();
        let mut deletes = AHashMap::<&[u8], Vec<&Entry>>::new();
        for (entry, row) in self.entries.iter().zip(rows) {
            if entry.action.removes() {
                removals.push(Removal { key: row, rows_before: new_rows.len() as u64 });
                deletes.entry(row).or_default().push(entry);
            } else {
                new_rows.push(row);
                inserts.push(entry);
            }
        }
        let reduction = reduce(&new_rows, &removals, Matching::ByRow);
        let removed = reduction.removed.iter().filter_map(|row| deletes.get_mut(row)?.pop());
        let kept =
            inserts.into_iter().enumerate().filter(|(index, _)| reduction.is_kept(*index)).map(|(_, entry)| entry);
        removed.chain(kept).cloned().collect()
    }
}
