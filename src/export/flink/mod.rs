//! A pipeline as one Flink SQL job: a table for each topic, a view for each rule, and an INSERT for each sink's table.
//!
//! `job` writes the script, `views` the view of each rule, and `window` and `join` what those two kinds of rule read.
//! `sql` has the pieces of SQL that they share.

mod input_view;
mod job;
mod join;
mod pattern;
mod ranking;
mod sql;
mod views;
mod window;

pub use job::{needs_value, write};
