//! Keyed state for operators: in memory while it fits, in sorted files beyond that, and part of each checkpoint.
//!
//! From the bottom up: [`bytes`] writes numbers so that they sort, a [`StateStore`] maps bytes to bytes, and a
//! [`StateMap`] and [`Timers`] give a part of a store typed keys and values. Operators use the last two.

pub mod bytes;
mod config;
mod store;
mod timers;
mod typed;

pub use config::{MemoryPool, StateConfig};
pub use store::{KeyRange, SealedState, StateStore, StoredState, UnsyncedFile, remove_unused_files};
pub use timers::{DueTimers, Timer, Timers};
pub use typed::{
    Counted, CountedRef, Entry, FixedKey, GroupKey, KeyPrefix, Marker, PageEntry, StateKey, StateMap, StateValue,
    TimedId,
};
