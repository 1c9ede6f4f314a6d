//! How the decoding of a value fails.

/// The error says what is wrong with the value. The caller adds its row and its column.
pub type DecodeResult<T = ()> = Result<T, &'static str>;

pub const DAMAGED: &str = "the value is damaged, or not of the column's type";
