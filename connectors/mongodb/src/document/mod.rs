//! Turns BSON documents into rows.
//!
//! - `rows` collects a table's rows, with `value` for each declared column.
//! - `json` writes Extended JSON, and `id` the text of an `_id`.
//! - `inference` suggests columns for a sample.

mod id;
mod inference;
mod json;
mod rows;
mod value;

pub use id::{ID, IdType};
pub use inference::Inference;
pub use json::JsonMode;
pub use rows::{Misfit, RowDecoder, RowForm};

/// Why a value cannot be delivered. It never quotes the value.
type Cause = &'static str;

/// The server stores any bytes as a string, so this is the usual cause.
const MALFORMED: Cause = "it holds text that is not UTF-8, or is not valid BSON";
