//! What the engine and the connectors share: schemas, change batches, options, and the source and sink contracts.
//!
//! Nothing here does I/O. The crates of this workspace are the binary's parts, not a library for other programs.

mod builder;
mod change;
mod error;
pub mod fault;
mod login;
mod options;
mod problem;
mod schema;
mod selector;
mod sink;
mod source;
pub mod text;

pub use builder::{ColumnBuilder, RowsBuilder, Values};
pub use change::{Change, ChangeBatch, Changes, Event, Op, now_micros};
pub use error::{Error, Result};
pub use login::{Login, SslMode};
pub use options::{Entry, Node, Options, Secret, Value};
pub use problem::{Place, Problem, Severity, closest};
pub use schema::{Column, ColumnType, TableId, TableSchema, special};
pub use selector::{Pattern, Selector};
pub use sink::{Marker, Prepared, Sink, SinkConfig, SinkContext, SinkTable};
pub use source::{
    CopyProgress, Inspection, Output, Source, SourceConfig, SourceContext, SourceState, Step, TypedState,
};
