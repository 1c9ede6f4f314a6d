//! Writes changes in the JSON formats that carry no schema.
//!
//! `record` writes whole keys and values, and `object` writes one row.

mod object;
mod record;

pub use object::ObjectWriter;
pub use record::{RecordEncoder, ValueFormat};
