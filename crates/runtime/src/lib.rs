//! Runs a plan.
//!
//! From the bottom up: [`checkpoint`] stores a pipeline's state, [`monitor`] holds a run's figures, [`recovery`] finds
//! out where a run must continue, [`engine`] moves events from the source to the sinks and commits them, and [`verify`]
//! compares the two afterwards.

pub mod checkpoint;
pub mod engine;
mod follower;
pub mod monitor;
pub mod recovery;
mod stored_event;
pub mod verify;
