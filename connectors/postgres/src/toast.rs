//! Fills in the large values that an update left alone, which the log omits unless the replica identity is FULL.
//!
//! They are read from the table, by key, from a view that sees the update. A value may so be newer than the rest of its
//! row, but then a later change of that row follows, and the last one always has the right value.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_select::interleave::interleave;
use pipeline_api::{Change, ChangeBatch, Changes, ColumnBuilder, ColumnType, Error, Result, TableSchema, text};

use crate::reads::{Batches, Reads};
use crate::table::Table;
use crate::{decode, sql};

/// Debezium's word for a value that is gone, because its row has since been deleted or given another key.
const PLACEHOLDER: &str = "__debezium_unavailable_value";

pub struct Hole {
    pub change: usize,
    pub columns: Vec<usize>,
}

/// Gives a batch back in pieces, because its values may be far larger than the log that it came from.
pub struct Filler {
    batch: ChangeBatch,
    changes: Vec<Change>,
    holes: Vec<Hole>,
    /// Every column that has a hole.
    columns: Vec<usize>,
    /// A row for each hole. `None` if the table has been altered so that they cannot be read.
    fetched: Option<Batches>,
    next_hole: usize,
}

impl Filler {
    pub async fn start(reads: &Reads, table: &Arc<Table>, batch: ChangeBatch, holes: Vec<Hole>) -> Result<Self> {
        let (schema, changes) = (&table.schema, batch.iter().collect::<Vec<_>>());
        let mut columns: Vec<usize> = holes.iter().flat_map(|hole| hole.columns.iter().copied()).collect();
        columns.sort_unstable();
        columns.dedup();

        let wanted = holes.iter().enumerate().map(|(ordinal, hole)| {
            let key = text::key(schema, &batch.rows, changes[hole.change].key_row());
            format!("({ordinal}, {})", table.literals(&schema.key, &key))
        });
        let query = format!(
            "SELECT found.* FROM (VALUES {}) wanted LEFT JOIN LATERAL (SELECT {} FROM {} t WHERE ({}) = ({}) LIMIT 1) found \
             ON true ORDER BY wanted.column1",
            sql::list(wanted),
            table.column_names(&columns),
            table.sql_name(),
            table.column_names(&schema.key),
            sql::list((0..schema.key.len()).map(|part| format!("wanted.column{}", part + 2))),
        );
        let fetched_columns = columns.iter().map(|&index| schema.columns[index].clone()).collect();
        let layout = Arc::new(TableSchema { id: schema.id.clone(), columns: fetched_columns, key: Vec::new() });
        let logged: Vec<u64> = holes.iter().map(|hole| changes[hole.change].transaction).collect();
        let view = reads.open_view(table, &[&columns[..], &schema.key].concat(), &logged).await?;
        let fetched = view.map(|view| view.select(query, layout)).transpose()?;
        Ok(Self { batch, changes, holes, columns, fetched, next_hole: 0 })
    }

    pub fn is_stale(&self) -> bool {
        self.fetched.is_none()
    }

    pub async fn next(&mut self) -> Result<Option<ChangeBatch>> {
        let values = match &mut self.fetched {
            Some(fetched) => fetched.next().await?,
            None => None,
        };
        let remaining = &self.holes[self.next_hole..];
        if remaining.is_empty() {
            return Ok(None);
        }
        let holes = &remaining[..values.as_ref().map_or(usize::MAX, RecordBatch::num_rows).min(remaining.len())];
        let start = self.next_hole.checked_sub(1).map_or(0, |previous| self.holes[previous].change + 1);
        let end = if holes.len() == remaining.len() { self.changes.len() } else { holes[holes.len() - 1].change + 1 };
        let mut piece = self.batch.filter(|change| (start..end).contains(&change))?;
        let Changes::Logged(changes) = &piece.changes else { return Ok(None) };

        let mut arrays = piece.rows.columns().to_vec();
        for (ordinal, &column) in self.columns.iter().enumerate() {
            let placeholder = placeholder(&piece.schema.columns[column].ty)?;
            let fetched = values.as_ref().map_or(&placeholder, |values| values.column(ordinal));
            let mut picks: Vec<_> = (0..piece.rows.num_rows()).map(|row| (0, row)).collect();
            let mut gone = 0;
            for (index, hole) in holes.iter().enumerate().filter(|(_, hole)| hole.columns.contains(&column)) {
                let is_found = values.is_some() && fetched.is_valid(index);
                picks[changes[hole.change - start].key_row()] = if is_found { (1, index) } else { (2, 0) };
                gone += usize::from(!is_found);
            }
            if gone > 0 {
                tracing::warn!(
                    "{gone} changes of {} carry a placeholder in column {}, whose large value was gone before it could be \
                     read. Later changes replace them. REPLICA IDENTITY FULL avoids this",
                    piece.schema.id,
                    piece.schema.columns[column].name
                );
            }
            arrays[column] = interleave(&[&*arrays[column], &**fetched, &*placeholder], &picks)?;
        }
        piece.rows = RecordBatch::try_new(piece.rows.schema(), arrays)?;
        self.next_hole += holes.len();
        Ok(Some(piece))
    }
}

/// One row.
fn placeholder(ty: &ColumnType) -> Result<ArrayRef> {
    let text = match ty {
        ColumnType::Text => PLACEHOLDER.to_owned(),
        ColumnType::Bytes => format!("\\x{}", hex::encode(PLACEHOLDER)),
        ColumnType::Array(element) if **element == ColumnType::Text => format!("{{{PLACEHOLDER}}}"),
        ColumnType::Array(_) => "{}".to_owned(),
        // Of the other types, only a decimal is ever stored out of line.
        _ => "NaN".to_owned(),
    };
    let mut column = ColumnBuilder::new(ty);
    decode::push(&mut column, Some(text.as_bytes())).map_err(Error::fatal)?;
    column.finish()
}
