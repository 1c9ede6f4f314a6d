//! A change that cannot be delivered, and why.

use arrow_array::UInt32Array;
use arrow_select::take::take_record_batch;
use pipeline_api::text::{LONGEST_DEAD_LETTER_KEY, LONGEST_DEAD_LETTER_ROW};
use pipeline_api::{
    Change, ChangeBatch, Changes, Code, DEAD_LETTER_FIX, Error, Op, RejectedRow, RowError, TableId, TableSchema,
    UnreadableRecord, text,
};
use pipeline_formats::ObjectWriter;

/// A failure holds nothing of a row but what the sinks would have been given.
#[derive(Debug, Clone)]
pub struct Failure {
    pub(super) table: TableId,
    pub change: Change,
    /// The table and the key, as people read them.
    description: String,
    /// The key as JSON.
    pub(super) key: Option<String>,
    pub(super) column: Option<String>,
    pub(super) cause: String,
    fix: Option<String>,
    /// The row as JSON, or the record that could not be read.
    pub(super) row: Option<String>,
    /// The source could not read the record, so the change's operation is not known.
    pub(super) is_unreadable: bool,
}

impl Failure {
    pub fn new(batch: &ChangeBatch, change: Change, error: RowError) -> Self {
        let schema = &batch.schema;
        let single = single_row(batch, error.row);
        let all_columns: Vec<usize> = (0..schema.columns.len()).collect();
        Self {
            table: schema.id.clone(),
            change,
            description: batch.describe_row(error.row),
            key: single.as_ref().and_then(|single| first_row_as_json(single, &schema.key, LONGEST_DEAD_LETTER_KEY)),
            column: error.column,
            cause: error.cause,
            fix: error.fix,
            row: single.as_ref().and_then(|single| first_row_as_json(single, &all_columns, LONGEST_DEAD_LETTER_ROW)),
            is_unreadable: false,
        }
    }

    /// For a result that an operator could not make, and so has no row.
    pub fn of_result(table: &TableId, column: &str, cause: &str) -> Self {
        Self {
            table: table.clone(),
            change: Change { op: Op::Insert, ..Change::default() },
            description: format!("table {table}"),
            key: None,
            column: Some(column.to_owned()),
            cause: cause.to_owned(),
            fix: None,
            row: None,
            is_unreadable: false,
        }
    }

    /// For a row that a sink's server has refused.
    pub fn rejected(rejected: RejectedRow) -> Self {
        let RejectedRow { table, op, description, key, row, cause, .. } = rejected;
        let change = Change { op, ..Change::default() };
        Self { table, change, description, key, column: None, cause, fix: None, row, is_unreadable: false }
    }

    /// The record and its key are kept only if the sinks may see that key. `visible` is then its table.
    pub fn unreadable(unreadable: UnreadableRecord, visible: Option<&TableSchema>) -> Self {
        let UnreadableRecord { table, change, key, column, cause, record } = unreadable;
        let mut failure = Self {
            description: format!("table {table}"),
            table,
            change,
            key: None,
            column,
            cause,
            fix: None,
            row: None,
            is_unreadable: true,
        };
        let Some(schema) = visible else { return failure };

        if record.len() <= LONGEST_DEAD_LETTER_ROW {
            failure.row = Some(record);
        }
        if !key.is_empty() {
            failure.description = text::describe_row(schema, key.clone());
            failure.key = text::key_as_json(schema, key);
        }
        failure
    }

    /// Leaves the row out of the dead letter.
    pub fn forget_row(&mut self) {
        self.row = None;
    }

    /// This is for a row that has not been through its masks.
    pub fn forget_row_and_key(&mut self) {
        self.forget_row();
        self.key = None;
        self.description = format!("table {}", self.table);
    }

    /// `position` says where the change stands in its source.
    pub fn message(&self, position: &str) -> String {
        let column = self.column.as_ref().map(|name| format!(", column {name}")).unwrap_or_default();
        format!("{}{column}, at {position}: {}", self.description, self.cause)
    }

    /// The error that stops a run which has no dead-letter table.
    pub fn error(&self, position: &str) -> Error {
        let fix = match &self.fix {
            Some(fix) => format!("{fix}; or {DEAD_LETTER_FIX}"),
            None => DEAD_LETTER_FIX.to_owned(),
        };
        Error::new(Code::BadValue, self.message(position)).with_fix(fix).of_row(&self.table)
    }
}

/// The JSON writer looks through whole columns before its first row, so it is given a batch of that row alone.
fn single_row(batch: &ChangeBatch, row: usize) -> Option<ChangeBatch> {
    let rows = take_record_batch(&batch.rows, &UInt32Array::from(vec![row as u32])).ok()?;
    Some(ChangeBatch { schema: batch.schema.clone(), rows, changes: Changes::Logged(Vec::new()) })
}

fn first_row_as_json(batch: &ChangeBatch, columns: &[usize], max_bytes: usize) -> Option<String> {
    if columns.is_empty() {
        return None;
    }
    let mut json = Vec::new();
    ObjectWriter::new(batch, columns.iter().copied()).write(Some(0), &mut json);
    String::from_utf8(json).ok().filter(|json| json.len() <= max_bytes)
}
