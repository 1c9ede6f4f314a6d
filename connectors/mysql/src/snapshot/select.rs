//! Runs the query of a read, and decodes its rows into batches.

use mysql_async::Value;
use pipeline_api::{Code, Error, MemoryBudget, Result, RowsBuilder, text};
use pipeline_cdc::RowSink;

use crate::catalog::Table;
use crate::client::{Session, Statement};
use crate::types::{DeclaredType, decode};

const BATCH_BYTES: usize = 1 << 20;

/// How a query has ended. Only after [`SelectOutcome::Complete`] may its session be used again.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SelectOutcome {
    /// Every row was taken.
    Complete,
    /// The sink wanted no more rows.
    Stopped,
    /// The table has been altered, or the read has given way to another session. The rows that it gave do not count.
    Abandoned,
}

/// Why a query has failed. The first two may only mean that the table has been altered.
pub enum SelectError {
    Driver(mysql_async::Error),
    BadValue(Error),
    /// The boolean column with this index holds another number.
    NotBoolean(usize, Error),
    Other(Error),
}

impl From<mysql_async::Error> for SelectError {
    fn from(error: mysql_async::Error) -> Self {
        Self::Driver(error)
    }
}

impl From<Error> for SelectError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Runs a query for all the columns of `table`, and gives its rows to `sink` as they arrive.
pub async fn stream_rows(
    session: &mut Session,
    table: &Table,
    query: Statement,
    budget: Option<MemoryBudget>,
    sink: &mut dyn RowSink,
) -> Result<SelectOutcome, SelectError> {
    let mut batch = BatchBuilder::new(table, budget);

    // A prepared statement's answer is exact. In a plain one, a FLOAT has only six digits.
    let prepared = session.prepare(query).await?;
    let mut rows = session.run_prepared(&prepared).await?;
    while let Some(row) = rows.next().await? {
        // This `unwrap` is the driver's name for taking a row's values.
        batch.push_row(&row.unwrap())?;
        if batch.bytes >= BATCH_BYTES {
            // A server that keeps ahead of us would otherwise never let the guard of this read run.
            tokio::task::yield_now().await;
            let wants_more = batch.flush(sink)?;
            if !wants_more {
                return Ok(SelectOutcome::Stopped);
            }
        }
    }
    session.close_prepared(prepared).await?;

    if batch.bytes > 0 {
        batch.flush(sink)?;
    }
    Ok(SelectOutcome::Complete)
}

struct BatchBuilder<'a> {
    table: &'a Table,
    /// The declared type of each column.
    declared: Vec<Option<DeclaredType>>,
    budget: Option<MemoryBudget>,
    rows: RowsBuilder,
    /// About how much memory `rows` takes. It is zero only if there is no row.
    bytes: usize,
}

impl<'a> BatchBuilder<'a> {
    fn new(table: &'a Table, budget: Option<MemoryBudget>) -> Self {
        let declared = (0..table.attributes.len()).map(|column| table.declared(column)).collect();
        Self { table, declared, budget, rows: table.rows_builder(), bytes: 0 }
    }

    fn push_row(&mut self, values: &[Value]) -> Result<(), SelectError> {
        let size = values.iter().map(|value| if let Value::Bytes(bytes) = value { bytes.len() } else { 0 }).sum();
        if let Some(budget) = self.budget
            && size > budget.largest_row()
        {
            return Err(budget.refuse_row(&self.table.schema.id, size).into());
        }

        for (index, (column, value)) in self.rows.columns.iter_mut().zip(values).enumerate() {
            // A string also takes an offset, and any other value counts as a word.
            self.bytes += if let Value::Bytes(bytes) = value { bytes.len() + 4 } else { 8 };
            if *value == Value::NULL {
                column.push_null();
            } else if let Err(cause) = column.push(|out| decode::push_selected(out, self.declared[index], value)) {
                let error = bad_value(self.table, values, index, cause);
                let is_not_boolean = cause == decode::NOT_A_BOOLEAN;
                return Err(if is_not_boolean {
                    SelectError::NotBoolean(index, error)
                } else {
                    SelectError::BadValue(error)
                });
            }
        }
        Ok(())
    }

    /// Gives the rows to `sink`, and returns whether it wants more.
    fn flush(&mut self, sink: &mut dyn RowSink) -> Result<bool> {
        self.bytes = 0;
        let rows = self.table.finish_rows(&mut self.rows)?;
        tracing::trace!("read a batch of {} rows of {}", rows.num_rows(), self.table.schema.id);
        sink.accept(rows)
    }
}

#[cold]
fn bad_value(table: &Table, values: &[Value], column: usize, cause: &str) -> Error {
    let schema = &table.schema;
    let key = schema.key.iter().map(|&part| values[part].as_sql(true)).collect();
    let message = format!("{}, column {}: {cause}", text::describe_row(schema, key), schema.columns[column].name);
    Error::new(Code::BadValue, message).of_row(&schema.id)
}
