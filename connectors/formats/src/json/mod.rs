//! Writes changes in the JSON formats that carry no schema.
//!
//! `record` writes whole keys and values, `object` writes one row, and [`token`] writes the smallest pieces.

mod object;
mod record;
pub mod token;

pub use object::ObjectWriter;
pub use record::{RecordEncoder, ValueFormat};
