//! Encodes changes as records, straight from Arrow columns.

mod json;
mod record;

pub use record::{RecordEncoder, ValueFormat};
