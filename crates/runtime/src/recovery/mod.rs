//! Finds out where a run must continue, and brings the state and the sinks there.
//!
//! [`inspect`] and `edits` change nothing. `sinks` recovers from the state's own checkpoints. `restore`, `rewind` and
//! `reshard` first put a savepoint into the state, with `apart` for sinks that stand at different markers.

mod apart;
mod edits;
mod inspect;
mod markers;
mod problems;
pub(crate) mod renamed;
mod reshard;
mod restore;
pub(crate) mod rewind;
mod savepoint;
pub mod sink_keys;
mod sinks;

pub(crate) use edits::{Consent, find_losses, renewal};
pub use edits::{OnEdit, check_replay};
pub use inspect::{Inspected, inspect_as_stored};
pub(crate) use inspect::{inspect, source_state};
pub use problems::Reporter;
pub(crate) use problems::{CANNOT_GO_ON, stop_at_errors};
pub use savepoint::Restore;
pub(crate) use sinks::{Recovered, RecoveredSinks, recover_sinks};
