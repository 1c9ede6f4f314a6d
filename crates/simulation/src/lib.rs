//! Drives the real engine, capture loop and snapshot against fake servers, through faults that a seed decides.
//!
//! One thread runs everything, on a clock that jumps whenever all tasks wait. So a schedule takes milliseconds, and its
//! seed replays it exactly.
//!
//! - `servers` has a database, two topics and a table store, and `world` puts them together with a bucket for the state.
//! - `link` is the only way from an instance to those servers. It is where crashes, errors and delays strike.
//! - `connectors` has the source, the two sinks and the bucket, which implement the real contracts over a link.
//! - `instance` runs one process of the pipeline, and `workload` writes to the database.
//! - `scenario` plays the operator, who kills, stops, replaces and restores instances.
//! - `check` compares what the sinks hold with what the database did.

mod check;
mod connectors;
mod instance;
mod link;
mod scenario;
mod schedule;
mod servers;
mod workload;
mod world;

pub use scenario::{Outcome, simulate};
pub use schedule::{CrashPoint, Defect, Faults, Schedule};
pub use world::TraceEntry;
