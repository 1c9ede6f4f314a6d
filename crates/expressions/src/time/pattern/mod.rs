//! The patterns of Java's `DateTimeFormatter`, in English, with ISO weeks.
//!
//! `parts` parses a pattern, `format` writes a time by it, and `read` reads a time by it.

mod format;
mod parts;
mod read;

pub use parts::Pattern;
