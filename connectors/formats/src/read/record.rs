//! A record as its source hands it over, and why it may be turned down.

use std::sync::Arc;

use pipeline_api::{Change, Code, Error, TableSchema, UnreadableRecord};

use super::writer_schema::WriterSchema;

/// Returns the value of the last header with this name.
pub type FindHeader<'a> = &'a dyn Fn(&str) -> Option<&'a [u8]>;

#[derive(Default)]
pub struct Record<'a> {
    /// A tombstone has none.
    pub value: Option<&'a [u8]>,
    pub key: Option<&'a [u8]>,
    /// The schemas that a registry has for the value and the key.
    pub value_schema: Option<&'a Arc<WriterSchema>>,
    pub key_schema: Option<&'a Arc<WriterSchema>>,
    pub topic: &'a str,
    pub partition: i32,
    /// In milliseconds since 1970.
    pub timestamp: Option<i64>,
    pub headers: Option<FindHeader<'a>>,
    /// The table that the topic's change records have named so far.
    pub origin: Option<&'a str>,
    /// A change with no rows, which says where the record stands in its source.
    pub change: Change,
}

/// A record that is turned down has added nothing.
#[derive(Debug)]
pub enum Rejection {
    Unreadable(Box<UnreadableRecord>),
    /// The table has no `origin`, and the record names this table, which is not [`Record::origin`].
    Origin(String),
    /// The table's columns follow the records, and must become these before it can be read.
    Schema(Arc<TableSchema>),
}

/// The error for a [`Rejection::Origin`] in a log that has named a table already. `log` is such as `topic orders`.
pub fn second_origin(log: &str, first: &str, second: &str) -> Error {
    let message = format!("{log} has the changes of {first} and also of {second}");
    let fix = format!("set `origin: {first}` to read one of them, or `origin: {first}, {second}` to merge both");
    Error::new(Code::UnsupportedTable, message).with_fix(fix)
}
