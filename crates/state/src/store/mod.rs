//! One operator's state: a map of bytes, in memory as far as its budget goes and on disk beyond that.
//!
//! `map` has the [`StateStore`], which joins three parts: the entries in `memory`, those that have been spilled to
//! `disk`, and the `log` of changes that checkpoints name.

mod disk;
mod log;
mod map;
mod memory;

pub use log::{Extent, SealedLog, UnsyncedLog};
pub use map::{KeyRange, StateStore};
