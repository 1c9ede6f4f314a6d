//! Turns records into batches of changes.
//!
//! `records` collects JSON records into a batch. It uses `fields` to find each column in an object, and `value` to parse
//! it. `avro` turns an Avro record into JSON, which then takes the same way.

mod avro;
mod fields;
mod records;
mod value;

pub use avro::AvroSchema;
pub use records::{InputFormat, RecordReader};
