//! Rows in the types of a table format that has Parquet files, and the values that those types cannot hold.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Decimal128Type, Time64MicrosecondType, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, RecordBatch};
use arrow_schema::SchemaRef;
use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::special::{DateValue, DecimalValue, InvalidDate, TimestampValue};
use pipeline_api::{
    ChangeBatch, Column, ColumnType, Result, RowEffect, RowError, SinkRow, TableSchema, Visitor, nested, special, text,
};

/// This is 0001-01-01, which is before the range that MySQL supports and within that of every reader.
const STAND_IN_DAY: i32 = -719_162;

#[derive(Clone, Copy)]
pub struct TableFormat {
    pub name: &'static str,
    /// How many microseconds the last digit of a TIME counts.
    pub time_unit: i64,
}

/// Casts rows to the types of `target`. They must have passed [`rejected_rows`].
pub fn convert(rows: &RecordBatch, target: &SchemaRef) -> Result<RecordBatch> {
    let columns = rows.columns().iter().zip(target.fields());
    let arrays = columns.map(|(array, field)| nested::reshape(array, field.data_type())).collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(target.clone(), arrays)?)
}

/// The reverse of [`convert`], for arrays that have been read from a file.
pub fn from_file(arrays: &[ArrayRef], types: &[ColumnType]) -> Result<Vec<ArrayRef>> {
    arrays.iter().zip(types).map(|(array, ty)| nested::reshape(array, &ty.arrow())).collect()
}

/// Puts [`STAND_IN_DAY`] in the place of MySQL's zero date. Any other date that is in no calendar has been rejected,
/// unless it is in an old row.
pub struct DateReplacer {
    /// The name of the format, until a warning has been given.
    warns_for: Option<&'static str>,
}

/// A column in which dates have been replaced.
struct Replaced {
    array: ArrayRef,
    first_row: usize,
}

impl DateReplacer {
    /// This one warns of the first date that it replaces.
    pub fn warning_once(format: TableFormat) -> Self {
        Self { warns_for: Some(format.name) }
    }

    pub fn silent() -> Self {
        Self { warns_for: None }
    }

    /// Returns the batch's rows with valid dates.
    pub fn replace(&mut self, batch: &ChangeBatch) -> Result<RecordBatch> {
        let mut arrays = batch.rows.columns().to_vec();
        for (column, array) in batch.schema.columns.iter().zip(&mut arrays) {
            let replaced = match column.ty {
                ColumnType::Date => replace_dates(array),
                ColumnType::Timestamp | ColumnType::TimestampTz => replace_timestamps(array, &column.ty),
                _ => None,
            };
            let Some(replaced) = replaced else { continue };

            if let Some(format) = self.warns_for.take() {
                tracing::warn!(
                    "{}, column {}: {format} has no date {}, so it gets 0001-01-01 for that. \
                     The source's `text-columns` keeps it as it is",
                    batch.describe_row(replaced.first_row),
                    column.name,
                    text::value(&column.ty, array, replaced.first_row),
                );
            }
            *array = replaced.array;
        }
        Ok(RecordBatch::try_new(batch.rows.schema(), arrays)?)
    }
}

fn replace_dates(array: &dyn Array) -> Option<Replaced> {
    let dates = array.as_primitive::<Date32Type>();
    let is_invalid = |cell: i32| DateValue::from_cell(cell).is_invalid();
    let first_row = dates.values().iter().position(|cell| is_invalid(*cell))?;

    let valid = dates.unary::<_, Date32Type>(|cell| if is_invalid(cell) { STAND_IN_DAY } else { cell });
    Some(Replaced { array: Arc::new(valid), first_row })
}

fn replace_timestamps(array: &dyn Array, ty: &ColumnType) -> Option<Replaced> {
    let times = array.as_primitive::<TimestampMicrosecondType>();
    let is_invalid = |cell: i64| TimestampValue::from_cell(cell).is_invalid();
    let first_row = times.values().iter().position(|cell| is_invalid(*cell))?;

    let stand_in = i64::from(STAND_IN_DAY) * MICROS_PER_DAY;
    let valid = times.unary::<_, TimestampMicrosecondType>(|cell| if is_invalid(cell) { stand_in } else { cell });
    Some(Replaced { array: Arc::new(valid.with_data_type(ty.arrow())), first_row })
}

/// Outside a key, the zero date has a stand-in. In a key it cannot, since two keys might become one.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Key,
    Value,
}

/// The changes with a value that the format cannot hold. Of an old row, only the key counts.
pub fn rejected_rows(batch: &ChangeBatch, format: TableFormat) -> Vec<RowError> {
    let mut errors = Vec::new();
    for (index, (column, array)) in batch.schema.columns.iter().zip(batch.rows.columns()).enumerate() {
        let role = if batch.schema.key.contains(&index) { Role::Key } else { Role::Value };
        let rejected = rejected_values(&column.ty, array, role, format);
        if rejected.is_empty() {
            continue;
        }

        for change in batch.iter() {
            let row = change.key_row();
            if (role == Role::Key || change.new.is_some()) && rejected.binary_search(&row).is_ok() {
                errors.push(row_error(&batch.schema, column, array, row, format));
            }
        }
    }
    errors
}

fn row_error(table: &TableSchema, column: &Column, array: &ArrayRef, row: usize, format: TableFormat) -> RowError {
    let cause = format!("{:.100} does not fit {}'s {}", text::value(&column.ty, array, row), format.name, column.ty);
    let fix =
        format!("add the column to the source's `text-columns`, then use `pipeline resnapshot FILE {}`", table.id);
    RowError::new(row, &column.name, cause).fix(fix)
}

/// The numbers of the rows whose values the format cannot hold, in order.
fn rejected_values(ty: &ColumnType, array: &dyn Array, role: Role, format: TableFormat) -> Vec<usize> {
    match ty {
        ColumnType::Decimal { .. } => {
            rows_where::<Decimal128Type>(array, |cell| DecimalValue::from_cell(cell).is_nan())
        }
        ColumnType::Date => rows_where::<Date32Type>(array, |cell| match DateValue::from_cell(cell) {
            DateValue::Invalid(date) => role == Role::Key || date != InvalidDate::ZERO,
            DateValue::Days(_) | DateValue::Infinity | DateValue::NegativeInfinity => false,
        }),
        ColumnType::Time => rows_where::<Time64MicrosecondType>(array, |micros| {
            !(0..MICROS_PER_DAY).contains(&micros) || micros % format.time_unit != 0
        }),
        ColumnType::Timestamp | ColumnType::TimestampTz => {
            rows_where::<TimestampMicrosecondType>(array, |cell| match TimestampValue::from_cell(cell) {
                TimestampValue::Far { .. } => true,
                TimestampValue::Invalid { date, micros_of_day } => {
                    role == Role::Key || date != InvalidDate::ZERO || micros_of_day != 0
                }
                TimestampValue::Micros(_) | TimestampValue::Infinity | TimestampValue::NegativeInfinity => false,
            })
        }
        ColumnType::Array(element) => {
            // A value that is not a plain list, such as one with two dimensions, comes as text.
            let (lists, texts) = special::array_parts(array);
            let has_rejected = |values: &dyn Array| !rejected_values(element, values, Role::Value, format).is_empty();
            let has_any = has_rejected(lists.values());
            (0..lists.len())
                .filter(|&row| texts.is_valid(row) || (has_any && has_rejected(&lists.value(row))))
                .collect()
        }
        ColumnType::Map { key, value } => {
            let maps = array.as_map();
            let mut entries = rejected_values(key, maps.keys(), Role::Key, format);
            entries.extend(rejected_values(value, maps.values(), Role::Key, format));
            let has_rejected = |row: &usize| {
                let own = maps.value_offsets()[*row] as usize..maps.value_offsets()[row + 1] as usize;
                entries.iter().any(|entry| own.contains(entry))
            };
            (0..maps.len()).filter(has_rejected).collect()
        }
        ColumnType::Row(fields) => {
            // No stand-in is put within a row, so the zero date is refused as in a key.
            let parts = fields.iter().zip(array.as_struct().columns());
            let rows = parts.flat_map(|(field, values)| rejected_values(&field.ty, values, Role::Key, format));
            BTreeSet::from_iter(rows.filter(|&row| array.is_valid(row))).into_iter().collect()
        }
        _ => Vec::new(),
    }
}

fn rows_where<T: ArrowPrimitiveType>(array: &dyn Array, is_rejected: impl Fn(T::Native) -> bool) -> Vec<usize> {
    let cells = array.as_primitive::<T>().values();
    (0..cells.len()).filter(|&row| is_rejected(cells[row]) && array.is_valid(row)).collect()
}

/// Gives the rows of a batch as a table would hold them, for `verify`.
pub fn render(batch: &ChangeBatch, visit: Visitor<'_, SinkRow>) -> Result<()> {
    let rows = DateReplacer::silent().replace(batch)?;
    for change in batch.iter() {
        let cells = cells(&batch.schema, rows.columns(), change.key_row());
        visit(SinkRow { cells, effect: RowEffect::Add, version: 0, may_be_kept: false })?;
    }
    Ok(())
}

/// A row as `verify` compares it.
pub fn cells(schema: &TableSchema, arrays: &[ArrayRef], row: usize) -> Vec<Option<String>> {
    schema.columns.iter().zip(arrays).map(|(column, array)| Some(cell(&column.ty, array, row))).collect()
}

fn cell(ty: &ColumnType, array: &ArrayRef, row: usize) -> String {
    if array.is_null(row) {
        return "null".to_owned();
    }

    // The text "null" must differ from NULL.
    let text = text::value(ty, array, row);
    if text == "null" { "'null'".to_owned() } else { text }
}
