//! What a table's metadata says, and how it must change. Nothing here commits.
//!
//! - `loaded` is a table as a catalog has given it, and `properties` names the properties that it may have.
//! - `settings` has what the pipeline file says about the tables.
//! - `schema` maps columns to Iceberg fields, and `types` their types.
//! - `partition_spec` reads partition terms, `partitioner` splits rows by them, and `partition_values` computes them.
//! - `changelog` turns changes into the appended rows of `sink.mode: changelog`.
//! - `soft_delete` has the columns of `sink.mode: soft-delete`.
//! - `fills` says what old rows have in a new field, and `defaults` converts such a value.
//! - `unconverted` keeps the old values of a column whose new type cannot hold them all.
//! - `alteration` compares a table with the plan.
//! - `history` tells whether a table has been rolled back, and which Iceberg snapshot it had at a checkpoint.
//! - `rebuild` keeps a table's new rows and schema out of its readers' sight, until they are whole.
//! - `hourly_tags` keeps one Iceberg snapshot an hour.

pub mod alteration;
pub mod changelog;
pub mod defaults;
pub mod fills;
pub mod history;
pub mod hourly_tags;
mod loaded;
pub mod partition_spec;
mod partition_values;
mod partitioner;
pub mod properties;
pub mod rebuild;
pub mod schema;
mod settings;
pub mod soft_delete;
pub mod types;
pub mod unconverted;

pub use loaded::{Table, identifier};
pub use partitioner::Partitioner;
pub use settings::{Mode, Settings};
