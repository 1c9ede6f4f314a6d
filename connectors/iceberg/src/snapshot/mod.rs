//! The contents of Iceberg snapshots.
//!
//! - `listing` reads a snapshot's manifests, and lists its files.
//! - `deletes` reads and writes the files that delete rows.
//! - `revision` says how the next snapshot differs from its parent.
//! - `writer` writes that snapshot, with `manifests` for its manifests.
//! - `merging` chooses the small files or manifests that are worth merging.

pub mod deletes;
pub mod listing;
mod manifests;
mod merging;
mod revision;
mod writer;

pub use merging::worth_merging;
pub use revision::{AddedFile, Positions, Purpose, Revision, unite};
pub use writer::{write_afresh, write_snapshot};
