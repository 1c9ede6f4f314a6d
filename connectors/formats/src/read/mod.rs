//! Turns records into batches of changes. Whatever its format, a record first becomes the JSON of each of its columns.
//!
//! - `records` has the reader, and `record` what it is given.
//! - `envelope` takes the change formats apart. `csv`, `avro` and `protobuf` turn theirs into JSON.
//! - `fields` and `members` find a column or a field in an object, with `scan` as their fast path. `metadata` gives
//!   the columns that it lacks.
//! - `shape` is what a `writer_schema` or a `connect_schema` says of the columns. `layouts` keeps for each
//!   schema the `spelling` of each column.
//! - `rows` collects the changes, with `value` to parse each column. `placeholder` knows the values that are none.
//! - `keys` reads a record's key, and `inference` finds columns where the file gives none.

mod adder;
mod avro;
mod connect_schema;
mod csv;
mod envelope;
mod fields;
mod inference;
mod keys;
mod layouts;
mod members;
mod metadata;
mod own_schemas;
mod placeholder;
mod protobuf;
mod record;
mod records;
mod rows;
mod scan;
mod shape;
mod spelling;
#[cfg(test)]
mod tests;
mod value;
mod writer_schema;

pub use avro::AvroSchema;
pub use csv::CsvFormat;
pub use inference::Inference;
pub(crate) use metadata::Metadata;
pub use protobuf::ProtobufSchema;
pub use record::{Record, Rejection, second_origin};
pub use records::RecordReader;
pub(crate) use spelling::DeclaredModes;
pub use value::push_scalar;
pub use writer_schema::{SchemaText, WriterSchema};
