//! Takes a source's events through a plan, to what each sink is given. `run`, its dry run, `verify` and `test` use it.
//!
//! `flow` has the [`Flow`], which applies the transforms, and `branches` the named ones. `kept_tables` has the
//! `kept_rows` of each table whose records may repeat a key. The flow feeds the `operators`, of which there is an `operator_set`
//! for each partition or one for all, and `stored` is what a checkpoint holds of them. `deliver` follows the routes to
//! the sinks, and `dead_letters` takes the rows that fail on the way.

mod branches;
mod dead_letters;
mod deliver;
mod flow;
mod kept_rows;
mod kept_tables;
mod operator_set;
mod operators;
mod stored;
#[cfg(test)]
mod tests;

pub use deliver::{Delivery, SinkEvent};
pub use flow::{Flow, Locate};
pub use operators::{OperatorCheckpoint, OperatorSetup, OperatorStatus};
pub use pipeline_operators::watermark::Timeline;
pub use stored::StoredOperators;
