//! Checks that the rows of a SQL_ASCII database are UTF-8.
//!
//! Such a database stores whatever bytes it is given. If we asked it for UTF-8, it would end the whole stream at one bad
//! byte. So we take its bytes as they are, and check them here a row at a time.

use pipeline_api::{Change, Code, Error, TableSchema, UnreadableRecord};

const CAUSE: &str = "the value is not UTF-8";

/// The index of the first value that is not UTF-8.
pub fn first_invalid(values: &[Option<&[u8]>]) -> Option<usize> {
    values.iter().position(|value| value.is_some_and(|bytes| std::str::from_utf8(bytes).is_err()))
}

/// The dead letter for a row whose value in `column` is not UTF-8.
pub fn unreadable(schema: &TableSchema, values: &[Option<&[u8]>], column: usize, change: Change) -> UnreadableRecord {
    let text = |value: Option<&[u8]>| value.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    let mut record = serde_json::Map::new();
    for (name, value) in schema.names().zip(values) {
        record.insert(name.to_owned(), text(*value).into());
    }

    UnreadableRecord {
        key: schema.key.iter().map(|&index| text(values[index]).unwrap_or_default()).collect(),
        table: schema.id.clone(),
        change,
        column: schema.columns.get(column).map(|column| column.name.clone()),
        cause: CAUSE.to_owned(),
        record: serde_json::Value::Object(record).to_string(),
    }
}

/// The error for a TOAST value that was fetched for a logged change, and is not UTF-8.
pub fn unreadable_toast_value(row: &UnreadableRecord) -> Error {
    let column = row.column.as_deref().unwrap_or_default();
    Error::new(Code::BadValue, format!("table {}, column {column}: {CAUSE}", row.table))
        .with_fix("correct the row, and run again")
        .of_row(&row.table)
}
