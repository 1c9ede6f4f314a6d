//! A row as a document: its id and its source.

use std::collections::BTreeMap;

use arrow_array::Array;
use pipeline_api::calendar::parse_timestamp;
use pipeline_api::json::{ValueWriter, token};
use pipeline_api::{ChangeBatch, ColumnType, RowError, Scalar, TableSchema, text};
use serde_json::Value;
use serde_json::value::RawValue;

const LONGEST_ID: usize = 512;
const NULL_ID: &str = "\\N";

/// A document's fields. Their values are kept as text, so that no number is rounded.
pub type Fields<'a> = BTreeMap<String, &'a RawValue>;

pub fn fields(source: &[u8]) -> Fields<'_> {
    serde_json::from_slice(source).unwrap_or_default()
}

/// A document's value in the column with this id.
pub fn scalar<'a>(schema: &TableSchema, source: &'a Value, id: u32) -> Scalar<'a> {
    let Some(column) = schema.columns.iter().find(|column| column.id == id) else { return Scalar::Unknown };
    match (&source[&column.name], &column.ty) {
        (Value::Null, _) => Scalar::Null,
        (Value::Number(number), _) => number.as_i64().map_or(Scalar::Unknown, Scalar::Integer),
        (Value::String(text), ColumnType::Text) => Scalar::Text(text),
        (Value::String(text), _) => {
            parse_timestamp(text.as_bytes()).map_or(Scalar::Unknown, |(micros, _)| Scalar::Time(micros))
        }
        _ => Scalar::Unknown,
    }
}

/// The values of a key are joined by `_`, as Flink CDC does it. So that no two keys have one id, a backslash comes before
/// each `_` and each backslash in a value of a key with several columns.
pub fn id(batch: &ChangeBatch, row: usize) -> String {
    let key = &batch.schema.key;
    let mut id = String::new();
    for (place, &index) in key.iter().enumerate() {
        if place > 0 {
            id.push('_');
        }
        let array = batch.rows.column(index);
        let value = text::value(&batch.schema.columns[index].ty, array, row);
        if array.is_null(row) {
            id += NULL_ID;
        } else if key.len() > 1 && value.contains(['_', '\\']) {
            id += &value.replace('\\', "\\\\").replace('_', "\\_");
        } else {
            id += &value;
        }
    }
    id
}

/// The rows whose key can be no id. One such id would make the server refuse a whole request.
pub fn check_ids(batch: &ChangeBatch) -> Vec<RowError> {
    let schema = &batch.schema;
    let is_long = |ty: &ColumnType| matches!(ty, ColumnType::Text | ColumnType::Bytes) || ty.is_nested();
    let Some(&index) = schema.key.iter().find(|&&index| is_long(&schema.columns[index].ty)) else { return Vec::new() };
    let column = &schema.columns[index];

    let mut errors = Vec::new();
    for row in 0..batch.rows.num_rows() {
        let cause = match id(batch, row) {
            id if id.is_empty() => "the id of a document cannot be empty",
            id if id.len() > LONGEST_ID => "the id of a document can have 512 bytes at most",
            id if id == NULL_ID && column.nullable && batch.rows.column(index).is_valid(row) => {
                "this id stands for NULL"
            }
            _ => continue,
        };
        errors.push(
            RowError::new(row, &column.name, cause)
                .fix("make a hash of the key the table's `primary-keys`, in a transform"),
        );
    }
    errors
}

/// Writes the sources of one batch's rows.
pub struct SourceWriter<'a> {
    /// Each column's `"name":`, and its values.
    pub columns: Vec<(Vec<u8>, ValueWriter<'a>)>,
}

impl<'a> SourceWriter<'a> {
    pub fn new(batch: &'a ChangeBatch) -> Self {
        let mut columns = Vec::new();
        for (column, array) in batch.schema.columns.iter().zip(batch.rows.columns()) {
            let mut label = Vec::new();
            token::label(&column.name, &mut label);
            columns.push((label, ValueWriter::new(&column.ty, array).with_iso_timestamps()));
        }
        Self { columns }
    }

    pub fn write(&self, row: usize, out: &mut Vec<u8>) {
        token::object(&self.columns, out, |(label, values), out| {
            out.extend_from_slice(label);
            values.write(row, out);
        });
    }
}
