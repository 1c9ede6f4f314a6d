//! Change data capture, written once for every database.
//!
//! A database source implements [`LogReader`] for its log and [`Database`] for reads of its tables. [`CaptureLoop`]
//! makes a [`pipeline_api::Source`] of the two.
//!
//! - `capture` has that loop, and the contract of a log.
//! - `snapshot` reads tables without locks while their log is being followed.
//! - `database` has the contract of those reads.
//! - `part_sql` writes the condition for a read of some rows only.
//! - `scan` reads a table with no regard to its log.
//! - `statement` keeps row values out of the log of what is sent.
//! - `options` has the options that every database source has, with `type_mapping`.

mod capture;
mod database;
mod help;
mod options;
mod part_sql;
mod scan;
mod snapshot;
mod statement;
mod type_mapping;

pub use capture::{
    Applied, Capture, CaptureLoop, CaptureOf, CapturedTable, ExistingRows, LogPosition, LogReader, RowBuffer,
    RowCounts, RunEnd, StoredProgress,
};
pub use database::{Database, Key, KeyRange, ReadEnd, RowSink};
pub use options::{CaptureOptions, SKIP_LOG, excluded_key_column, unsettled};
pub use part_sql::Quoting;
pub use scan::scan;
pub use snapshot::{KeyOrder, Progress, Purpose, RangeSize, Settings, Snapshot};
pub use statement::Statement;
pub use type_mapping::{SourceTypes, TypeMapping};
