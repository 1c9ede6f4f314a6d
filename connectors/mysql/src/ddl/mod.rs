//! What a logged statement does to tables.
//!
//! The results are hints. Each row's columns come from its table map, so a statement that is not understood is no error.
//!
//! - `tokens` splits a statement into words, and `cursor` moves through them.
//! - `parser` reads a statement, and leaves the clauses of an ALTER TABLE to `alter`, and defaults to `constants`.
//! - `effect` is what they find.

mod alter;
pub mod constants;
mod cursor;
mod effect;
mod parser;
mod tokens;

pub use alter::SqlMode;
pub use cursor::Cursor;
pub use effect::{Alteration, Fill, RowEffect};
pub use parser::effects;
pub use tokens::{labels, tokenize};
