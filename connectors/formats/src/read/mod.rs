//! Turns records into batches of changes.
//!
//! `records` collects JSON records into a batch. It uses `fields` to find each column in an object, `value` to parse the
//! column's value, and `key_fields` to check the record's key. `avro` turns an Avro record into JSON, which is then read
//! like any other record.

mod avro;
mod fields;
mod key_fields;
mod members;
mod records;
mod value;

pub use avro::AvroSchema;
pub use records::{InputFormat, RecordReader};
