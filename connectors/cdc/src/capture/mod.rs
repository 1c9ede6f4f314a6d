//! The capture loop, which follows a database's log and runs the snapshot beside it.
//!
//! - `reader` has [`LogReader`], the contract of a database's log.
//! - `position` and `table` have the contracts of the types that a reader brings with it.
//! - `state` has [`Capture`], which the loop lends to the reader: the position, the tables and the open transaction.
//! - `transaction` counts the rows of the open transaction, so that a run can resume inside it.
//! - `source` has [`CaptureLoop`], which makes a [`pipeline_api::Source`] of all these.

mod position;
mod reader;
mod source;
mod state;
mod table;
mod transaction;

pub use position::{LogPosition, RowCounts};
pub use reader::{Applied, CaptureOf, LogReader, RunEnd, StoredProgress};
pub use source::CaptureLoop;
pub use state::{Capture, ExistingRows};
pub use table::{CapturedTable, RowBuffer};
