//! Reads the current values of some rows by their keys, with the transaction that wrote each row.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, RecordBatch};
use arrow_select::concat::concat_batches;
use pipeline_api::{Column, ColumnType, Result, TableSchema};
use pipeline_cdc::Key;

use crate::catalog::Table;
use crate::client::{Statement, sql};
use crate::snapshot::{ReadItem, TableReader};
use crate::types::encoding;

/// A fetch stops after about this many bytes. They are all read before any is emitted, so that no transaction stays open
/// while a sink is slow.
pub const MAX_FETCH_BYTES: usize = 8 << 20;

pub struct WantedRow<'a> {
    pub key: &'a Key,
    /// The transaction of the key's last logged change, which the read must see.
    pub transaction: u32,
}

pub struct FetchedRows {
    /// The wanted columns, followed by `xmin`. A key that the table no longer has gives a row of NULLs.
    pub rows: RecordBatch,
}

impl FetchedRows {
    /// The transaction that wrote this row, or `None` if the table no longer has the row.
    pub fn writer(&self, row: usize) -> Option<u32> {
        let writers = self.rows.columns().last()?.as_primitive::<Int64Type>();
        writers.is_valid(row).then(|| writers.value(row) as u32)
    }
}

/// Reads these columns of the wanted rows, in order, until [`MAX_FETCH_BYTES`] is reached. It gives at least one row.
/// Returns `None` if the table has been altered, so that the columns cannot be read.
pub async fn fetch(
    reader: &TableReader,
    table: &Table,
    columns: &[usize],
    wanted: &[WantedRow<'_>],
) -> Result<Option<FetchedRows>> {
    let schema = result_schema(table, columns);
    let mut logged: Vec<u64> = wanted.iter().map(|row| u64::from(row.transaction)).collect();
    logged.dedup();
    let used_columns: BTreeSet<usize> = columns.iter().chain(&table.schema.key).copied().collect();
    let used_columns = Vec::from_iter(used_columns);

    // A read that gives way to another session before its first batch is tried again.
    loop {
        let Some(transaction) = reader.begin(table, &used_columns, &logged).await? else { return Ok(None) };
        let mut stream = transaction.select(select_by_keys(table, columns, wanted), schema.clone())?;
        let mut batches = Vec::new();
        let mut bytes = 0;
        while bytes < MAX_FETCH_BYTES {
            match stream.next().await? {
                Some(ReadItem::Rows(rows)) => {
                    bytes += rows.get_array_memory_size();
                    batches.push(rows);
                }
                Some(ReadItem::Unreadable(row)) => return Err(encoding::unreadable_toast_value(&row)),
                None => break,
            }
        }
        if !batches.is_empty() {
            return Ok(Some(FetchedRows { rows: concat_batches(&schema.arrow(), &batches)? }));
        }
    }
}

fn result_schema(table: &Table, columns: &[usize]) -> Arc<TableSchema> {
    let mut columns: Vec<Column> = columns.iter().map(|&index| table.schema.columns[index].clone()).collect();
    columns.push(Column::new(0, "xmin", ColumnType::Int64, true));
    Arc::new(TableSchema { id: table.schema.id.clone(), columns, key: Vec::new() })
}

/// Selects exactly one row for each wanted key, in their order.
fn select_by_keys(table: &Table, columns: &[usize], wanted: &[WantedRow]) -> Statement {
    let key = &table.schema.key;
    // The server names the columns of VALUES `column1` and so on. The first is the ordinal, and the key follows.
    let values =
        wanted.iter().enumerate().map(|(ordinal, row)| format!("({ordinal}, {})", table.literals(key, row.key)));
    let wanted_key = sql::list((0..key.len()).map(|part| format!("wanted.column{}", part + 2)));

    let query = |values: &str| {
        format!(
            "SELECT found.* FROM (SELECT * FROM (VALUES {values}) wanted ORDER BY column1) wanted \
             LEFT JOIN LATERAL (SELECT {columns}, t.xmin FROM {table} t WHERE ({key}) = ({wanted_key}) LIMIT 1) found \
             ON true ORDER BY wanted.column1",
            columns = table.column_names(columns),
            table = table.sql_name(),
            key = table.column_names(key),
        )
    };
    Statement::redacted(query(&sql::list(values)), query(&format!("<{} keys>", wanted.len())))
}
