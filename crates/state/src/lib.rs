//! Keyed state for operators: in memory while it fits, on disk beyond that, and logged for checkpoints.

pub mod bytes;
pub mod store;

pub use store::{StateConfig, StateStore, UnsyncedLog};
