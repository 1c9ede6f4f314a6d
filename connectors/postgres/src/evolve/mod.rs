//! What a table becomes when the log or the catalog shows that it has changed, and whether that needs a re-snapshot.
//!
//! The log has the last word on each row's columns. But it cannot tell a rename from a drop and an add, and it says nothing
//! of defaults, rewrites or partitions. The catalog tells those, but only for the present. Where the two leave a doubt, the
//! table gets a re-snapshot.
//!
//! - `from_log` follows the log, with `attnums` to tell which column is which.
//! - `from_catalog` follows the catalog, with `reasons` to decide on a re-snapshot.
//! - `exclusions` keeps the columns that the file excludes out of the table.
//! - `partitions` finds the partitions that have come or gone, so that only their rows are read.
//! - `unlogged` looks at the rows themselves where the catalog cannot decide.
//! - `evolved` is the result of either.

mod attnums;
mod evolved;
mod exclusions;
mod from_catalog;
mod from_log;
mod partitions;
mod reasons;
mod unlogged;

pub use evolved::Evolved;
pub use exclusions::apply_exclusions;
pub use from_catalog::from_catalog;
pub use from_log::{fits, from_relation, with_nullable_columns};
pub use partitions::PartitionChanges;
pub use unlogged::RowProbe;
