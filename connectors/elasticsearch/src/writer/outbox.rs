//! Gathers the steps of the next commit in a journal. Documents wait in memory first, where each id keeps only its last.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ahash::AHashMap;
use pipeline_api::journal::{Extent, Journal};
use pipeline_api::{ChangeBatch, Op, Result, TableId, TableSchema};

use crate::document::{self, SourceWriter};
use crate::step::{Action, Document, Step};

/// What an entry takes beside its source.
const ENTRY_BYTES: usize = 100;

pub struct Outbox {
    folder: PathBuf,
    journal: Option<Journal>,
    /// The last number that a step or a document has got.
    number: u64,
    last_step: u64,
    written: BTreeSet<TableId>,
    most_buffered_bytes: usize,
    most_document_bytes: usize,
    tables: Vec<Arc<TableSchema>>,
    sources: Vec<u8>,
    /// By a table's place in `tables`, and an id.
    entries: AHashMap<(usize, String), Entry>,
}

struct Entry {
    version: u64,
    /// It is empty for a delete.
    source: Range<usize>,
}

pub struct Sealed {
    pub journal: Extent,
    pub last_step: u64,
    /// The tables that it has documents of.
    pub tables: BTreeSet<TableId>,
}

impl Outbox {
    pub fn new(folder: &Path, number: u64, most_buffered_bytes: usize, most_document_bytes: usize) -> Self {
        Self {
            folder: folder.to_owned(),
            journal: None,
            number,
            last_step: 0,
            written: BTreeSet::new(),
            most_buffered_bytes,
            most_document_bytes,
            tables: Vec::new(),
            sources: Vec::new(),
            entries: AHashMap::new(),
        }
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn skip_to(&mut self, number: u64) {
        self.number = self.number.max(number);
    }

    pub fn bytes(&self) -> u64 {
        self.journal.as_ref().map_or(0, Journal::bytes)
    }

    /// Returns the rows that are too large, each with its operation.
    pub fn push_changes(&mut self, batch: &ChangeBatch) -> Result<Vec<(usize, Op)>> {
        let table = self.tables.iter().rposition(|known| known.id == batch.schema.id).unwrap_or_else(|| {
            self.tables.push(batch.schema.clone());
            self.tables.len() - 1
        });
        let writer = SourceWriter::new(batch);
        let mut too_large = Vec::new();
        for change in batch.iter() {
            self.number += 1;
            let start = self.sources.len();
            if let Some(row) = change.new {
                writer.write(row as usize, &mut self.sources);
            }
            if self.sources.len() - start > self.most_document_bytes {
                self.sources.truncate(start);
                too_large.push((change.key_row(), change.op));
                continue;
            }
            // A table with no key has only inserts, and each gets its version once.
            let id = if batch.schema.key.is_empty() {
                self.number.to_string()
            } else {
                document::id(batch, change.key_row())
            };
            self.entries.insert((table, id), Entry { version: self.number, source: start..self.sources.len() });
        }
        if self.sources.len() + ENTRY_BYTES * self.entries.len() >= self.most_buffered_bytes {
            self.flush()?;
        }
        Ok(too_large)
    }

    /// The step comes after every document so far.
    pub fn push_step(&mut self, schema: &Arc<TableSchema>, action: Action) -> Result<()> {
        self.flush()?;
        let frame = self.next_step(vec![schema.clone()], action).encode()?;
        self.append(&frame)
    }

    fn next_step(&mut self, tables: Vec<Arc<TableSchema>>, action: Action) -> Step {
        self.number += 1;
        self.last_step = self.number;
        Step { number: self.number, tables, action }
    }

    fn flush(&mut self) -> Result<()> {
        let tables = std::mem::take(&mut self.tables);
        if self.entries.is_empty() {
            return Ok(());
        }
        self.written.extend(tables.iter().map(|schema| schema.id.clone()));
        let mut frame = self.next_step(tables, Action::Write).encode()?;
        // An index takes ids that rise more quickly, and a snapshot's do.
        let mut entries = Vec::from_iter(self.entries.drain());
        entries.sort_unstable_by_key(|(_, entry)| entry.version);
        for ((table, id), Entry { version, source }) in entries {
            Document { table, version, id: &id, source: &self.sources[source] }.encode(&mut frame);
        }
        self.sources.clear();
        self.append(&frame)
    }

    fn append(&mut self, frame: &[u8]) -> Result<()> {
        match &mut self.journal {
            Some(journal) => journal.append(frame),
            None => self.journal.insert(Journal::create(&self.folder)?).append(frame),
        }
    }

    /// Makes the steps so far durable, and begins a new journal. Returns `None` if there are none.
    pub fn seal(&mut self) -> Result<Option<Sealed>> {
        self.flush()?;
        let Some(mut journal) = self.journal.take() else { return Ok(None) };
        Ok(Some(Sealed {
            journal: journal.seal()?,
            last_step: self.last_step,
            tables: std::mem::take(&mut self.written),
        }))
    }
}
