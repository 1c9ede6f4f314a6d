//! Makes a topic equal its table again, after a change that the log does not show row by row.
//!
//! The topic itself tells what its consumers have. A repair reads it, sends only the rows that differ, and then a delete
//! for each row that is gone. The table's later changes wait meanwhile, and every other table flows.
//!
//! - `origins` has [`Repairs`], which the writer talks to, and what a checkpoint stores of it.
//! - `queue` takes one origin's changes and repairs in order. Each is an `item`, which may wait in a journal.
//! - `job` says which rows a repair concerns and how they are compared, and `run` takes it through its stages.
//! - `baseline` reads the topic into an `index`, and `compare` sifts the source's rows with that.
//! - `deletes` reads the topic again, for the rows that are gone.
//! - `record` takes a record of any format apart, and makes a new one of its rows.

mod baseline;
mod compare;
mod deletes;
mod index;
mod item;
mod job;
mod origins;
mod queue;
mod record;
mod run;

pub use baseline::Workshop;
pub use item::{Item, Kind};
pub use job::{Goal, Job};
pub use origins::{Repairs, StoredOrigin, Stream};
pub use queue::Outgoing;
pub use record::no_rows;
