//! Turns Avro records into the JSON that the other formats have, with dates, times and decimals as text.
//!
//! Debezium marks those types with `connect.name`, which the Avro crate drops when it parses a schema. So a schema is
//! kept as JSON here. `schema` resolves its names, and `transcoder` walks a record with it. `columns` gives the
//! types of its fields.

mod columns;
mod schema;
mod transcoder;

pub use schema::AvroSchema;
