//! A SQL_ASCII database stores whatever bytes it is given. Asked for UTF-8, it would end the whole stream at one bad byte,
//! so its bytes are taken as they are and checked here, a row at a time.

use pipeline_api::{Change, Error, TableSchema, UnreadableRecord};

/// Makes a session take the bytes as they are, and returns `SQL_ASCII` if it has.
pub const TAKE_RAW_BYTES: &str = "SELECT set_config('client_encoding', \
    CASE current_setting('server_encoding') WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END, false)";

const CAUSE: &str = "the value is not UTF-8";

pub fn first_invalid(values: &[Option<&[u8]>]) -> Option<usize> {
    values.iter().position(|value| value.is_some_and(|bytes| std::str::from_utf8(bytes).is_err()))
}

/// A row that fails for the value in `column`.
pub fn unreadable(schema: &TableSchema, values: &[Option<&[u8]>], column: usize, change: Change) -> UnreadableRecord {
    let text = |value: Option<&[u8]>| value.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    let member = |(name, value): (&str, &Option<&[u8]>)| (name.to_owned(), serde_json::Value::from(text(*value)));
    UnreadableRecord {
        key: schema.key.iter().map(|&index| text(values[index]).unwrap_or_default()).collect(),
        table: schema.id.clone(),
        change,
        column: schema.columns.get(column).map(|column| column.name.clone()),
        cause: CAUSE.to_owned(),
        record: serde_json::Value::Object(schema.names().zip(values).map(member).collect()).to_string(),
    }
}

pub fn unreadable_large_value(row: &UnreadableRecord) -> Error {
    let column = row.column.as_deref().unwrap_or_default();
    Error::fatal(format!("table {}, column {column}: {CAUSE}\n  fix: correct the row, and run again", row.table))
}
