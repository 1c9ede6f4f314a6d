//! Reads a whole table with no regard to its log, for `verify`.

use std::sync::Arc;

use arrow_array::RecordBatch;
use pipeline_api::{ChangeBatch, Changes, Code, Error, Result, TableSchema, Visitor};

use crate::database::{Database, KeyRange, RowSink};

/// Hands each batch of a read to a visitor.
struct VisitorSink<'a, 'b> {
    schema: &'a Arc<TableSchema>,
    visit: &'a mut Visitor<'b, ChangeBatch>,
}

impl RowSink for VisitorSink<'_, '_> {
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        let changes = Changes::Read { time: 0, backfill: false };
        (self.visit)(ChangeBatch { schema: self.schema.clone(), rows, changes })?;
        Ok(true)
    }
}

/// Reads a range of keys at a time, or a table with no key in one read.
pub async fn scan(
    database: &dyn Database,
    schema: &Arc<TableSchema>,
    range_rows: u64,
    mut visit: Visitor<'_, ChangeBatch>,
) -> Result<()> {
    let id = &schema.id;
    let mut range = KeyRange::default();
    for number in 1u64.. {
        if !schema.key.is_empty() {
            range.through = database.boundary(schema, &range, range_rows).await?;
        }

        tracing::trace!("scanning range {number} of {id}");
        let mut sink = VisitorSink { schema, visit: &mut visit };
        if database.read(schema, &range, &[], &mut sink).await?.is_none() {
            let message = format!("{id} was altered or locked while it was being read. Try again");
            return Err(Error::new(Code::SchemaChange, message).of_table(id));
        }

        if range.through.is_none() {
            break;
        }
        range = KeyRange { after: range.through, ..KeyRange::default() };
    }
    Ok(())
}
