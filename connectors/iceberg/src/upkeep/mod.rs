//! Looks after the tables beside the stream.
//!
//! **Invariant.** Upkeep changes no row and no marker. It commits under the table's [`crate::commit::Committer`],
//! between the commits of two checkpoints, and deletes a file only once no Iceberg snapshot has it.
//!
//! **Crashes.** A crash leaves unused files, which are later deleted as orphans. No checkpoint knows of any of this.
//!
//! - `worker` is the task that decides when each `target` table has its turn.
//! - `compaction_plan` chooses the files to rewrite, and `compact` rewrites them.
//! - `refill` rewrites the files that lack a new field, and then ends the table's rebuild.
//! - `expire` expires old snapshots, and `unused_files` deletes the files that no snapshot needs.

mod compact;
mod compaction_plan;
mod expire;
mod refill;
mod target;
mod unused_files;
mod worker;

pub use compact::COPYING;
pub use compaction_plan::{Group, Input, memory_to_copy};
pub use refill::{Refill, mixed_file};
pub use target::Target;
pub use worker::{Notifier, Upkeep};
