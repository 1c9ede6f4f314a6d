//! Writes a syntax tree as the text that stored digests are made of.
//!
//! **The text for an expression must never change.** If it did, a pipeline that was upgraded would take its own rules
//! for edited, and would ask for a re-snapshot or a reset of its state. That is why we write the text ourselves, and do
//! not leave it to sqlparser's `Display`. The tests pin it, oddities included.
//!
//! Only a form that the binder refuses falls back on `Display`. A rule with such a form never runs, so its digest is
//! never stored. When the binder learns a new form, add it here and to the tests.

mod expression;
#[cfg(test)]
mod tests;
mod time_unit;
mod token;
mod type_name;

pub use expression::{expression_text, function_name};
pub use time_unit::{interval_parts, unit_text};
pub use type_name::type_text;
