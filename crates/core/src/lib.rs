//! What every part of the pipeline shares: schemas, batches of changes, and errors.
//!
//! Nothing here does I/O. The crates of this workspace are the binary's parts, not a library for other programs.

mod budget;
mod builder;
pub mod calendar;
pub mod cast;
mod change;
mod code;
mod error;
mod event;
pub mod fault;
pub mod journal;
pub mod json;
mod logical_type;
pub mod nested;
pub mod number;
mod row_error;
mod row_set;
mod schema;
pub mod section;
pub mod special;
pub mod text;
mod wording;

pub use budget::{MemoryBudget, parse_size};
pub use builder::{ColumnBuilder, RowsBuilder, Values};
pub use change::{Change, ChangeBatch, Changes, Op, now_micros};
pub use code::Code;
pub use error::{Error, Response, Result, Scope, find_cause, root_cause};
pub use event::{Event, Recopy, RecopyCause};
pub use logical_type::{LogicalType, TypeHint};
pub use row_error::{DEAD_LETTER_FIX, RowError, UnreadableRecord};
pub use row_set::{Condition, Membership, RowSet, Scalar, Span, ValueSet};
pub use schema::{Column, ColumnType, RowField, TableId, TableSchema};
pub use wording::{counted, schema_changes, with_code};

/// Locks a mutex and ignores poison. What the pipeline's mutexes guard stays whole whatever panics.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
