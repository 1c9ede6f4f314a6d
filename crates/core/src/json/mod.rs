//! Writes JSON. `value` writes a column's values, and [`token`] the smallest pieces.

pub mod token;
mod value;

pub use value::ValueWriter;
