//! Reads from the tables themselves, for snapshots and for TOAST values. A read takes only the lock of any SELECT.
//!
//! - `reader` opens a `transaction`, whose query gives a stream of rows.
//! - `database` is what the shared snapshot algorithm needs of PostgreSQL, and `range` is its SQL.
//! - `visibility` tells which transactions a read has seen.
//! - `lock_guard` ends a read that is in another session's way, and `backoff` paces a wait.
//! - `standby` has what a read needs where the server shows neither locks nor open transactions.
//! - `sample` reads tables outside a run.

mod backoff;
mod database;
mod lock_guard;
mod range;
mod reader;
mod sample;
mod standby;
mod transaction;
mod visibility;

pub use reader::TableReader;
pub use sample::{sample, scan};
pub use standby::await_open_transactions;
pub use transaction::ReadItem;
