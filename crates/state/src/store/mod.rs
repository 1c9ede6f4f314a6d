//! One operator's state: a map of bytes, in memory as far as its budget goes and in sorted files beyond that.
//!
//! `map` has the [`StateStore`], which joins the latest entries in `memory`, the `log` of their changes, and the older
//! entries on `disk`. Memory has a `slot` for each key, hashed or in sorted `pages`, up to the store's `share` of the
//! budget.
//!
//! On disk each `run` is a sorted file that never changes, with a `filter` of its keys. `merge` reads several as one,
//! and `frames` is what all files are made of.

mod disk;
mod filter;
mod frames;
mod log;
mod map;
mod memory;
mod merge;
mod pages;
mod run;
mod run_writer;
mod share;
mod slot;

pub use frames::UnsyncedFile;
pub use map::{KeyRange, SealedState, StateStore, StoredState, remove_unused_files};
