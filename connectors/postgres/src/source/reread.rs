//! Reads again the rows whose last change has a placeholder, because the log ahead was too long to look through.
//!
//! **Invariant.** A key stays listed until a later change of it is taken, or the log has passed its mark. A row that then
//! still has the writer that it had is the one that its last change left, and goes out whole as an update.
//!
//! **Crashes.** The list is part of the checkpoint, so a read that was not committed is made again.

use std::collections::BTreeMap;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use pipeline_api::{Change, ChangeBatch, Event, Op, Output, Result, now_micros};
use pipeline_cdc::{Key, Purpose};
use serde::{Deserialize, Serialize};

use crate::lsn::Lsn;
use crate::source::capture::Capture;
use crate::toast;

/// A table with more such keys is copied again, since each checkpoint would have to hold them.
const MOST_KEYS: usize = 20_000;
const KEYS_READ_AT_ONCE: usize = 256;

/// By the table's oid.
pub type PendingRereads = BTreeMap<u32, TableRereads>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TableRereads {
    /// By [`crate::source::changes::key_digest`].
    pub rows: BTreeMap<u64, Reread>,
    /// The mark of the last row that there was no room for.
    overflow: Option<Lsn>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reread {
    pub key: Key,
    /// The row's `xmin` when it was read.
    pub writer: u32,
    /// Of its last change.
    pub transaction: u32,
    /// The change that `writer` made comes before this position.
    pub mark: Lsn,
}

impl TableRereads {
    pub fn add(&mut self, digest: u64, row: Reread) {
        if self.rows.len() < MOST_KEYS {
            self.rows.insert(digest, row);
        } else {
            self.overflow = Some(row.mark);
        }
    }
}

impl Capture {
    /// Replaces each placeholder that has turned out to be its key's last change, now that the log is at `position`.
    pub async fn repair_placeholders(&mut self, position: Lsn, output: &mut dyn Output) -> Result<()> {
        for (oid, mut unproven) in std::mem::take(&mut self.rereads) {
            let Some(collector) = self.tables.get(&oid) else { continue };
            let schema = collector.table.schema.clone();
            let due = unproven.rows.extract_if(.., |_, row| row.mark <= position).map(|(_, row)| row);
            let due: Vec<Reread> = due.collect();
            if unproven.overflow.is_some_and(|mark| mark <= position)
                || !self.read_again(oid, &due, position, output).await?
            {
                let reason = "many large values that the log left out could not be matched with their changes. \
                              REPLICA IDENTITY FULL avoids this";
                self.snapshot.recopy(schema, Purpose::Repair, reason)?;
            } else if !unproven.rows.is_empty() || unproven.overflow.is_some() {
                self.rereads.insert(oid, unproven);
            }
        }
        Ok(())
    }

    /// Returns `false` if the table has been altered so that its rows cannot be read.
    async fn read_again(
        &mut self,
        oid: u32,
        mut due: &[Reread],
        position: Lsn,
        output: &mut dyn Output,
    ) -> Result<bool> {
        let table = self.tables[&oid].table.clone();
        let columns = Vec::from_iter(0..table.schema.columns.len());
        while !due.is_empty() {
            let wanted = due.iter().take(KEYS_READ_AT_ONCE).map(|row| (&row.key, row.transaction));
            let Some(fetched) = toast::fetch(&self.reads, &table, &columns, wanted.collect()).await? else {
                return Ok(false);
            };
            let writers = fetched.column(columns.len()).as_primitive::<Int64Type>();
            let read;
            (read, due) = due.split_at(fetched.num_rows());
            // A row with another writer has a later change, which the log will bring.
            let is_unchanged = |(index, row): &(usize, &Reread)| {
                writers.is_valid(*index) && writers.value(*index) == i64::from(row.writer)
            };
            let update = |(index, row): (usize, &Reread)| Change {
                op: Op::Update,
                new: Some(index as u32),
                position: position.0,
                transaction: row.transaction.into(),
                time: now_micros(),
                ..Change::default()
            };
            let updates = read.iter().enumerate().filter(is_unchanged).map(update);
            let batch = ChangeBatch::gather(&table.schema, &fetched.project(&columns)?, updates)?;
            if !batch.is_empty() {
                self.snapshot.absorb(Event::Changes(batch), output).await?;
            }
        }
        Ok(true)
    }
}
