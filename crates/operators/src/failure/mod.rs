//! Rows that cannot be delivered.
//!
//! `failed_change` has the [`Failure`], which becomes the error that stops a run or, in `dead_letters`, a row of the
//! dead-letter table. `remove` takes failed rows out of a batch. `old_rows` has the errors for a missing old row.

mod dead_letters;
mod failed_change;
mod old_rows;
mod remove;

pub use dead_letters::{DeadLetter, dead_letter_batch, dead_letter_schema};
pub use failed_change::Failure;
pub use old_rows::{missing_old_row, unstable_old_row};
pub(crate) use remove::null_outside_key;
pub use remove::remove_failed_rows;
