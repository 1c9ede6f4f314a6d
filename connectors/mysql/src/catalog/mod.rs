//! The tables, as the catalog has them now and as a checkpoint stores them.
//!
//! - `table` is a captured table as of the log's position.
//! - `queries` asks `information_schema`, and has the rows that it gives.
//! - `discover` finds the tables that the file selects, and describes them.
//! - `partitions` tells which rows each partition takes.

mod discover;
mod partitions;
mod queries;
mod table;

pub use discover::{CatalogTable, discover};
pub use table::{Attribute, Resnapshot, Table, Unreviewed};
