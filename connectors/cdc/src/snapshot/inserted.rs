//! The keys that have been inserted into an append-only table ahead of its first snapshot.
//!
//! Such a row may be deleted before its range is read, so its insert is emitted at once and the read leaves it out.
//!
//! **Invariant.** A key is here exactly if its insert has been emitted before its range.
//!
//! **Crashes.** A checkpoint holds the length of the keys' file, and the log brings the later inserts again.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use arrow_array::{BooleanArray, RecordBatch};
use pipeline_api::journal::{Extent, Journal};
use pipeline_api::{ChangeBatch, Result, TableSchema, text};

/// This many digests take about 35 MB.
const MOST_KEYS: usize = 1_750_000;

pub struct InsertedKeys {
    folder: PathBuf,
    /// The file is made for the first key.
    journal: Option<Journal>,
    digests: HashSet<[u8; 16]>,
}

fn digest(schema: &TableSchema, rows: &RecordBatch, row: usize) -> [u8; 16] {
    xxhash_rust::xxh3::xxh3_128(text::key(schema, rows, row).join("\0").as_bytes()).to_le_bytes()
}

impl InsertedKeys {
    pub fn resume(folder: &Path, stored: Option<Extent>) -> Result<Self> {
        let journal = stored.map(|extent| Journal::open(folder, &extent)).transpose()?;
        let mut digests = HashSet::new();
        if let Some(mut reader) = journal.as_ref().map(Journal::reader).transpose()? {
            while let Some(frame) = reader.peek()? {
                digests.extend(frame.as_chunks().0);
                reader.pass(&frame);
            }
        }
        Ok(Self { folder: folder.to_owned(), journal, digests })
    }

    pub fn file_name(&self) -> Option<&str> {
        self.journal.as_ref().map(Journal::name)
    }

    pub fn is_full(&self) -> bool {
        self.digests.len() >= MOST_KEYS
    }

    pub fn add(&mut self, inserts: &ChangeBatch) -> Result<()> {
        if inserts.is_empty() {
            return Ok(());
        }
        let digests: Vec<_> =
            inserts.iter().map(|insert| digest(&inserts.schema, &inserts.rows, insert.key_row())).collect();
        let journal = match &mut self.journal {
            Some(journal) => journal,
            None => self.journal.insert(Journal::create(&self.folder)?),
        };
        journal.append(digests.as_flattened())?;
        self.digests.extend(digests);

        if self.is_full() {
            tracing::warn!(
                "{} has had {MOST_KEYS} inserts during its snapshot. Further ones arrive with the snapshot, so delete no \
                 new row until that has ended",
                inserts.schema.id
            );
        }
        Ok(())
    }

    pub fn leave_out(&self, schema: &TableSchema, rows: RecordBatch) -> Result<RecordBatch> {
        if self.digests.is_empty() {
            return Ok(rows);
        }
        let is_old = (0..rows.num_rows()).map(|row| Some(!self.digests.contains(&digest(schema, &rows, row))));
        Ok(arrow_select::filter::filter_record_batch(&rows, &BooleanArray::from_iter(is_old))?)
    }

    pub fn checkpoint(&mut self) -> Result<Option<Extent>> {
        self.journal.as_mut().map(Journal::seal).transpose()
    }
}
