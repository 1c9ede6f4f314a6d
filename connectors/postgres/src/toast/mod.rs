//! Fills in TOAST values: the large values that PostgreSQL stores out of line. Unless a table's replica identity is FULL,
//! the log leaves such a value out of an update that does not change it.
//!
//! - `resolver` decides what each missing value becomes, and states the invariant.
//! - `plan` looks for the values in the batch itself, and `fetch` reads the others from the table.
//! - `lookahead` looks through the log ahead, to tell whether a fetched value is the right one.
//! - `assemble` puts the values, or placeholders, into the rows.

mod assemble;
mod fetch;
mod lookahead;
mod plan;
mod resolver;

pub use fetch::{WantedRow, fetch};
pub use lookahead::Lookahead;
pub use plan::IncompleteRow;
pub use resolver::{NewReread, ResolvedBatch, ToastResolver};
