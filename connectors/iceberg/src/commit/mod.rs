//! Turns a checkpoint's files into a table's next Iceberg snapshot.
//!
//! - `state` is the sink's part of a checkpoint, which has all that a commit needs.
//! - `committer` brings a table to such a state, exactly once. `mismatch` says why it may be unable to.
//! - `draft` works out one attempt's snapshot, with `sweep` for the rows that a TRUNCATE or a re-snapshot takes away.
//! - `marking` takes that part over in a table with soft deletes, whose rows come back marked.
//! - `owners` tells which origin a file belongs to, where a route has merged several.
//! - `resolver` finds the rows that removals delete, with a `file_index` for each data file.

mod committer;
mod draft;
mod file_index;
mod marking;
mod mismatch;
mod owners;
mod part;
mod resolver;
mod state;
mod sweep;

pub use committer::{Committer, Outcome, PreparedIn, SharedCommitter};
pub use mismatch::Mismatch;
pub use state::{Cut, Effects, FoundAgain, KnownRebuild, PendingCommit, TableState};
