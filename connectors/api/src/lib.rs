//! What the engine and the connectors share: schemas, change batches, options, and the source and sink contracts.
//!
//! Nothing here does I/O. The crates of this workspace are the binary's parts, not a library for other programs.

mod budget;
mod builder;
pub mod calendar;
mod change;
mod claims;
mod code;
mod error;
mod failure;
pub mod fault;
mod flavor;
mod flink;
mod held;
mod held_back;
mod login;
mod node;
pub mod number;
mod options;
mod problem;
mod schema;
mod selector;
mod shard;
mod sink;
mod source;
pub mod special;
pub mod text;
mod warning;

pub use budget::MemoryBudget;
pub use builder::{ColumnBuilder, RowsBuilder, Values};
pub use change::{Change, ChangeBatch, Changes, Event, Op, now_micros};
pub use claims::Claims;
pub use code::Code;
pub use error::{Error, Response, Result, Scope, find_cause, root_cause};
pub use failure::{RowError, UnreadableRecord};
pub use flavor::{LogicalType, TypeHint};
pub use flink::FlinkTable;
pub use held::{RowEffect, SinkRow, Visitor};
pub use held_back::HeldBack;
pub use login::{Login, SslMode};
pub use node::{Entry, Node, Value};
pub use options::{Key, KeyKind, Options, Secret, Written, parse_duration};
pub use problem::{Place, Problem, Severity, closest, did_you_mean};
pub use schema::{Column, ColumnType, TableId, TableSchema};
pub use selector::{Pattern, Selector};
pub use shard::{Shard, ShardAssignment};
pub use sink::{
    Damage, Loss, Marker, MarkerBasis, Prepared, Sink, SinkConfig, SinkContext, SinkInspection, SinkTable, SourceName,
};
pub use source::{
    ChangeMode, CopyProgress, Declared, FoundTable, Identities, Inspection, LogStatus, Output, Partition, Source,
    SourceConfig, SourceContext, SourceState, Step, TypedState,
};
pub use warning::Warning;

/// What a mutex here guards stays whole whatever panics, so poison is ignored.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
