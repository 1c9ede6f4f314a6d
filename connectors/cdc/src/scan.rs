//! Reads a whole table with no regard to its log, for `verify`.

use std::sync::Arc;

use arrow_array::RecordBatch;
use pipeline_api::{ChangeBatch, Changes, Error, Result, TableSchema, Visitor};

use crate::{Database, KeyRange, RowSink};

struct Forward<'a, 'b>(&'a Arc<TableSchema>, &'a mut Visitor<'b, ChangeBatch>);

impl RowSink for Forward<'_, '_> {
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        (self.1)(ChangeBatch { schema: self.0.clone(), rows, changes: Changes::Read { time: 0, backfill: false } })
            .map(|()| true)
    }
}

/// A range of keys at a time, or a table with no key in one read.
pub async fn scan(
    database: &dyn Database,
    schema: &Arc<TableSchema>,
    range_rows: u64,
    mut visit: Visitor<'_, ChangeBatch>,
) -> Result<()> {
    let mut range = KeyRange::default();
    loop {
        if !schema.key.is_empty() {
            range.through = database.boundary(schema, &range, range_rows).await?;
        }
        let altered =
            || Error::fatal(format!("{} was altered or locked while it was being read. Try again", schema.id));
        database.read(schema, &range, &[], &mut Forward(schema, &mut visit)).await?.ok_or_else(altered)?;
        if range.through.is_none() {
            return Ok(());
        }
        range = KeyRange { after: range.through, through: None };
    }
}
