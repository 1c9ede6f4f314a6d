//! The source contract.
//!
//! A [`SourceConfig`] is a `source` block of the file. It answers questions and opens a [`Source`], which emits events.
//! `docs/design.md` walks through a new source.

mod abilities;
mod config;
mod held_back;
mod list;
mod notes;
mod reader;
mod state;

pub use abilities::{
    LogRetention, LogStatus, SourceFlinkExport, SourceInference, SourceLag, SourceReplay, SourceScan, SourceSetup,
};
pub use config::{
    ChangeMode, Declared, FoundTable, Inspection, Rereading, SourceConfig, SourceContext, SourceProperties,
    SourceSharding, TableProperties,
};
pub use held_back::HeldBack;
pub use list::{Lookup, Outage, SourceCondition, SourceProgress};
pub use notes::{ExcludedColumn, NativeType, Notes, TableNotes};
pub use reader::{ConstantDefault, CopyProgress, Identities, Output, Partition, Rename, Resnapshot, Source, Step};
pub use state::{SourceState, TypedState};
