//! Record formats, for the connectors that read or write records.
//!
//! - `declared` reads a table's columns and format from the pipeline file.
//! - `read` turns records into batches of changes.
//! - `json` writes changes in the JSON formats that have no schema.
//! - [`connect`] writes changes as Debezium does, with Kafka Connect's schemas.

pub mod connect;
mod declared;
mod help;
mod json;
mod read;

pub use declared::{DeclaredFormat, DeclaredTable, read_schema};
pub use json::{ObjectWriter, RecordEncoder, ValueFormat};
pub use read::{
    AvroSchema, CsvFormat, Inference, ProtobufSchema, Record, RecordReader, Rejection, SchemaText, WriterSchema,
    push_scalar, second_origin,
};
