//! Gives each column the Connect type that Debezium would, and converts its values to that type.
//!
//! `column` chooses a [`Converter`] by the column's type. `decimal` and `temporal` have the types with several modes,
//! and `server_text` parses the values that arrive as the server's text.

mod column;
mod converter;
mod decimal;
mod server_text;
mod temporal;

pub use column::for_column;
pub use converter::Converter;
pub use temporal::{INFINITY_MILLIS, NEGATIVE_INFINITY_MILLIS};
