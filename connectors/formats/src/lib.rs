//! Records from Arrow columns, and Arrow columns from records.

mod cell;
pub mod connect;
mod declared;
mod json;
mod members;
mod reader;
mod record;

pub use declared::{DeclaredTable, read_schema};
pub use json::ObjectWriter;
pub use reader::{InputFormat, RecordReader};
pub use record::{RecordEncoder, ValueFormat};
