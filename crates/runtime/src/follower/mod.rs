//! Lets a sink commit at its own pace, from a queue in the state.
//!
//! The engine's events go through the `intake` into the queue, which each checkpoint makes durable. The `worker` reads
//! what committed checkpoints hold, and gives it to the sink. `frame` and `tables` are the queue's formats, `standing`
//! is what those two share, `connection` recovers the sink, and `group` is the engine's handle on all its followers.
//!
//! **Invariant.** Every event of a checkpoint that counts is in the follower's sink or in its queue, and never in both. A
//! commit is made only after a stored checkpoint has it as pending. The queue has each change of the sink's tables in its
//! place among the events. The source lets go of no log that a follower's marker has yet to pass.
//!
//! | A crash at | leaves | and recovery |
//! |---|---|---|
//! | `follower-prepared` | an open transaction or unused files | reads the queue again from the settled place |
//! | `follower-stored` | a pending commit | finishes it, or drops it if the sink decides and lacks its marker |
//! | `follower-committed` | a pending commit that has happened | finds that out, and goes on after it |

mod connection;
mod frame;
mod group;
mod intake;
mod standing;
mod tables;
mod worker;

pub use connection::{Connection, absent};
pub use group::Followers;
pub use intake::Intake;
pub use worker::Surroundings;
