//! Reads tables without locks while their log is being followed.
//!
//! - `coordinator` has [`Snapshot`], which decides what is read when, and states the invariant.
//! - `copy` has one table's snapshot and its stored [`Progress`], and `table` what all parts know of that table.
//! - `keyed` reads a table that has a key, with `ranges` for its key space and `fold` to bring rows up to date.
//! - `inserted` keeps the inserts that an append-only table has had ahead of its ranges.
//! - `keyless` reads a table that has none, through the files of `spool`. `leftover` has the changes of a read that is given up.
//! - `part` lets a re-snapshot read only some rows, such as those of one partition.
//! - `tasks` runs the queries beside the log, and `throttle` limits their rate.
//! - `settings` has the sizes and limits.

mod coordinator;
mod copy;
mod fold;
mod inserted;
mod keyed;
mod keyless;
mod leftover;
mod part;
mod ranges;
mod settings;
mod spool;
mod table;
mod tasks;
mod throttle;

pub use coordinator::{KeyOrder, LogHead, SinkRows, Snapshot};
pub use copy::Progress;
pub use settings::{RangeSize, Settings};
pub(crate) use table::Job;
pub use table::Purpose;
