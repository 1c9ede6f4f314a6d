//! Reads a row again whose last change went out with a placeholder, because the log ahead was too long to look through.
//!
//! **Invariant.** A key stays listed until the log brings a later change of it, or passes its mark. If the row then still
//! has the `xmin` that it had, it is what its last change left, and it goes out whole as an update.
//!
//! **Crashes.** The list is part of the checkpoint, so a re-read that was not committed is made again.

use pipeline_api::{Change, ChangeBatch, Event, Op, Output, Result, now_micros};
use pipeline_cdc::Purpose;

use super::capture::Capture;
use super::tracker::TableTracker;
use crate::catalog::Table;
use crate::state::Reread;
use crate::toast::{self, WantedRow};

const KEYS_PER_FETCH: usize = 256;

const RESNAPSHOT_REASON: &str = "many large values that the log left out could not be matched with their changes. REPLICA IDENTITY FULL avoids this";

impl TableTracker {
    /// Replaces each placeholder that has turned out to be in its key's last change, as of the log's position.
    pub async fn repair_placeholders(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<()> {
        let position = capture.position.lsn;
        for (oid, mut pending) in std::mem::take(&mut self.rereads) {
            let Some(table) = capture.table(&oid).cloned() else { continue };
            let due: Vec<Reread> =
                pending.rows.extract_if(.., |_, row| row.mark <= position).map(|(_, row)| row).collect();

            let has_overflowed = pending.overflow.is_some_and(|mark| mark <= position);
            let is_repaired = !has_overflowed && self.reread(&table, &due, capture, output).await?;
            if !is_repaired {
                capture.snapshot.recopy(table.schema.clone(), Purpose::Repair, RESNAPSHOT_REASON)?;
            } else if !pending.is_empty() {
                self.rereads.insert(oid, pending);
            }
        }
        Ok(())
    }

    /// Returns `false` if the table has been altered, so that its rows cannot be read.
    async fn reread(
        &self,
        table: &Table,
        mut due: &[Reread],
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<bool> {
        let columns = table.all_columns();
        while !due.is_empty() {
            let wanted: Vec<WantedRow> = due
                .iter()
                .take(KEYS_PER_FETCH)
                .map(|row| WantedRow { key: &row.key, transaction: row.transaction })
                .collect();
            let Some(fetched) = toast::fetch(&self.reads, table, &columns, &wanted).await? else { return Ok(false) };
            let (read, rest) = due.split_at(fetched.rows.num_rows());
            due = rest;

            // A row with another writer has a later change, which the log will bring.
            let unchanged = read.iter().enumerate().filter(|(index, row)| fetched.writer(*index) == Some(row.writer));
            let updates = unchanged.map(|(index, row)| Change {
                op: Op::Update,
                new: Some(index as u32),
                position: capture.position.lsn.0,
                transaction: row.transaction.into(),
                time: now_micros(),
                ..Change::default()
            });
            let batch = ChangeBatch::gather(&table.schema, &fetched.rows.project(&columns)?, updates)?;
            if !batch.is_empty() {
                capture.snapshot.absorb(Event::Changes(batch), output).await?;
            }
        }
        Ok(true)
    }
}
