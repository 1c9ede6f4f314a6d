//! The tables, as the catalog has them now and as a checkpoint stores them.
//!
//! - `table` is a captured table as of the log's position.
//! - `queries` asks `information_schema`, and has the rows that it gives.
//! - `discover` finds the tables that the file selects, and describes them.
//! - `foreign_keys` finds the keys that change their table's rows.
//! - `partitions` tells which rows each partition takes.

mod discover;
mod exclusions;
mod foreign_keys;
mod partitions;
mod queries;
mod table;

pub use discover::{CatalogTable, describe_all, discover};
pub use foreign_keys::{Action, ForeignKey, cascading_keys};
pub use table::{Attribute, Collation, Resnapshot, Table, Unreviewed};
