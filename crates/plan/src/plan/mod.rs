//! What happens to each table: its transform, the operators that read it, its routes, and its schema in each sink.
//!
//! There are three layers, and each builds on those before it.
//!
//! - A [`Topology`] says which rules and sinks each table meets. It goes by names alone.
//! - A [`History`] says what has been delivered and how it was made. Checkpoints hold it as a [`StoredPlan`].
//!   [`Fingerprints`] compare it with an edited file, and a [`Renewal`] says what must then start afresh.
//!   [`Masks`] keep hidden columns hidden when tables come and go.
//! - A [`Plan`] is the program that runs. [`Plan::compile`] makes it from the file, the source's tables and the history
//!   so far. It carries the next history with it.

mod awaited;
mod branch_compiler;
mod candidate;
mod columns;
mod compile;
mod convert;
mod digest;
mod edits;
mod history;
mod inputs;
mod masks;
mod merge;
mod old_rows;
mod parts;
mod pause;
mod program;
mod rebuilds;
mod renames;
mod renewal;
mod screening;
mod sink_schema;
mod stored;
mod table_compiler;
mod table_plan;
mod topology;
mod topology_builder;

pub use convert::Converted;
pub use edits::{Delivery, Edit, Fingerprint, Fingerprints};
pub use history::{History, Inherited, ReplacedInput};
pub use inputs::{CurrentTables, PlanInputs};
pub use masks::Masks;
pub use pause::Pause;
pub use program::Plan;
pub use renewal::Renewal;
pub use screening::ScreenInputs;
pub use sink_schema::SinkSchema;
pub use stored::StoredPlan;
pub use table_plan::{KeptRows, TablePlan};
pub use topology::{BranchNode, Knowledge, OperatorNode, Origin, Step, Stream, StreamReader, Target, Topology};
