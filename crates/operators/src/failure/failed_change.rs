//! Rows that cannot be delivered: as the error that stops a run, or as rows of the dead-letter table.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch, StringArray, TimestampMicrosecondArray};
use pipeline_api::{
    Change, ChangeBatch, Changes, Column, ColumnType, Error, Op, Result, RowError, TableId, TableSchema,
    UnreadableRecord, now_micros,
};
use pipeline_formats::ObjectWriter;

/// A longer row is left out of its dead letter, which must not be too large itself.
const LONGEST_ROW: usize = 64 << 10;
const LONGEST_KEY: usize = 1 << 10;
const TEXT_COLUMNS: [&str; 7] = ["table", "op", "key", "position", "column", "cause", "row"];

/// It holds nothing of a row but what the sinks would have been given.
#[derive(Debug, Clone)]
pub struct Failure {
    table: TableId,
    pub change: Change,
    /// The table and the key, for people.
    description: String,
    key: Option<String>,
    column: Option<String>,
    cause: String,
    fix: Option<String>,
    row: Option<String>,
    /// The source could not tell its operation.
    is_unreadable: bool,
}

impl Failure {
    pub fn new(batch: &ChangeBatch, change: Change, RowError { row, column, cause, fix }: RowError) -> Self {
        // The writer looks through whole columns before its first row.
        let single = arrow_select::take::take_record_batch(
            &batch.rows,
            &vec![row as u32].into_iter().collect::<arrow_array::UInt32Array>(),
        );
        let single = single.ok().map(|rows| ChangeBatch {
            schema: batch.schema.clone(),
            rows,
            changes: Changes::Logged(Vec::new()),
        });
        let json = |columns: Vec<usize>, longest: usize| {
            let mut json = Vec::new();
            ObjectWriter::new(single.as_ref()?, columns.iter().copied()).write(Some(0), &mut json);
            String::from_utf8(json).ok().filter(|json| !columns.is_empty() && json.len() <= longest)
        };
        Self {
            table: batch.schema.id.clone(),
            change,
            description: batch.describe_row(row),
            key: json(batch.schema.key.clone(), LONGEST_KEY),
            column,
            cause,
            fix,
            row: json((0..batch.schema.columns.len()).collect(), LONGEST_ROW),
            is_unreadable: false,
        }
    }

    /// The record and its key are kept only if the sinks may see all of the record, and `schema` is then its table's.
    pub fn unreadable(unreadable: UnreadableRecord, schema: Option<&TableSchema>) -> Self {
        let UnreadableRecord { table, change, key, column, cause, record } = unreadable;
        let row = Some(record).filter(|record| schema.is_some() && record.len() <= LONGEST_ROW);
        let (description, key) = match schema.filter(|_| !key.is_empty()) {
            Some(schema) => (pipeline_api::text::describe_row(schema, key.clone()), key_as_json(schema, key)),
            None => (format!("table {table}"), None),
        };
        Self { table, change, description, key, column, cause, fix: None, row, is_unreadable: true }
    }

    pub fn forget_row(&mut self) {
        self.row = None;
    }

    pub fn message(&self, position: &str) -> String {
        let column = self.column.as_ref().map(|name| format!(", column {name}")).unwrap_or_default();
        format!("{}{column}, at {position}: {}", self.description, self.cause)
    }

    pub fn error(&self, position: &str) -> Error {
        let fix = self.fix.as_ref().map(|fix| format!("{fix}; or ")).unwrap_or_default();
        let way_on = "set `on-error: dead-letter` and a `dead-letter-table` under `pipeline`, and run again: such rows then go there";
        Error::fatal(format!("{}\n  fix: {fix}{way_on}", self.message(position)))
    }
}

fn key_as_json(schema: &TableSchema, key: Vec<String>) -> Option<String> {
    let member = |(column, text): (&Column, String)| {
        let number = text.parse::<i64>().ok().filter(|_| column.ty.is_integer());
        (column.name.clone(), number.map_or_else(|| text.into(), serde_json::Value::from))
    };
    let json = serde_json::Value::Object(schema.key_columns().zip(key).map(member).collect()).to_string();
    (json.len() <= LONGEST_KEY).then_some(json)
}

pub fn dead_letter_schema(id: &TableId) -> Arc<TableSchema> {
    let texts = TEXT_COLUMNS.iter().map(|name| (*name, ColumnType::Text));
    let columns = texts
        .chain([("failed_at", ColumnType::TimestampTz)])
        .zip(1..)
        .map(|((name, ty), id)| Column::new(id, name, ty, true));
    Arc::new(TableSchema { id: id.clone(), columns: columns.collect(), key: Vec::new() })
}

/// Each failure comes with its position.
pub fn dead_letters(schema: &Arc<TableSchema>, failures: &[(Failure, String)]) -> Result<ChangeBatch> {
    let texts = |(failure, position): &(Failure, String)| {
        let op = (!failure.is_unreadable).then(|| char::from(failure.change.op.letter()).to_string());
        let Failure { table, key, column, cause, row, .. } = failure.clone();
        [Some(table.to_string()), op, key, Some(position.clone()), column, Some(cause), row]
    };
    let (rows, time): (Vec<_>, _) = (failures.iter().map(texts).collect(), now_micros());
    let column =
        |index: usize| Arc::new(rows.iter().map(|row| row[index].as_deref()).collect::<StringArray>()) as ArrayRef;
    let times: ArrayRef = Arc::new(TimestampMicrosecondArray::from_value(time, rows.len()).with_timezone("+00:00"));
    let arrays = (0..TEXT_COLUMNS.len()).map(column).chain([times]).collect();
    let changes =
        (0..rows.len() as u32).map(|row| Change { op: Op::Insert, new: Some(row), time, ..Change::default() });
    Ok(ChangeBatch {
        schema: schema.clone(),
        rows: RecordBatch::try_new(schema.arrow(), arrays)?,
        changes: Changes::Logged(changes.collect()),
    })
}

/// Takes the changes with an unfit row out of a batch. An old row that is unfit outside its key is only left out, since a
/// sink finds it by that key.
pub fn sift(batch: ChangeBatch, mut unfit: Vec<RowError>, failures: &mut Vec<Failure>) -> Result<ChangeBatch> {
    if unfit.is_empty() {
        return Ok(batch);
    }
    let is_key = |unfit: &RowError| {
        batch.schema.key.is_empty() || batch.schema.key_columns().any(|key| Some(&key.name) == unfit.column.as_ref())
    };
    unfit.sort_by_key(|unfit| (unfit.row, !is_key(unfit)));
    let find = |row: Option<u32>| {
        unfit
            .get(unfit.partition_point(|unfit| Some(unfit.row as u32) < row))
            .filter(|unfit| Some(unfit.row as u32) == row)
    };
    let mut kept = Vec::new();
    let mut is_key_alone = vec![false; batch.rows.num_rows()];
    for change in batch.iter() {
        match (find(change.old), find(change.new)) {
            (None, None) => kept.push(change),
            (Some(old), None) if change.new.is_some() && !is_key(old) => kept.push(Change { old: None, ..change }),
            (Some(old), None) if !is_key(old) => {
                is_key_alone[old.row] = true;
                kept.push(Change { is_partial: true, ..change });
            }
            (Some(_), None) if change.new.is_some() && batch.schema.key.is_empty() => {
                kept.push(Change { op: Op::Insert, old: None, ..change })
            }
            (_, Some(unfit)) | (Some(unfit), None) => {
                failures.push(Failure::new(&batch, change, unfit.clone()));
                // With no key, nothing that comes later could take the old row out.
                let is_stranded = batch.schema.key.is_empty() && change.old.is_some() && find(change.old).is_none();
                kept.extend(is_stranded.then_some(Change { op: Op::Delete, new: None, ..change }));
            }
        }
    }
    let mut arrays = batch.rows.columns().to_vec();
    if is_key_alone.contains(&true) {
        let is_key_alone = BooleanArray::from(is_key_alone);
        for (_, array) in arrays.iter_mut().enumerate().filter(|(index, _)| !batch.schema.key.contains(index)) {
            *array = arrow_select::nullif::nullif(array, &is_key_alone)?;
        }
    }
    let rows = RecordBatch::try_new(batch.rows.schema(), arrays)?;
    let mut sifted = ChangeBatch::gather(&batch.schema, &rows, kept.into_iter())?;
    if matches!(batch.changes, Changes::Read { .. }) {
        sifted.changes = batch.changes;
    }
    Ok(sifted)
}
