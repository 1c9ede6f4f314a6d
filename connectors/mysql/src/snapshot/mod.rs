//! Reads from the tables themselves. Each read is a transaction of its own, and takes only the lock of any SELECT.
//!
//! - `reader` opens a view of a table on a session from the `pool`, and `select` decodes the rows of its query.
//! - `database` is what the shared snapshot algorithm needs of MySQL. `range` is its SQL, and `literal` writes the keys.
//! - `visibility` waits until the logged commits can be seen, and `progress` tells the reads how far the log has come.
//! - `lock_guard` ends a read that is in another session's way.
//! - `cells` reads a whole table for the index of its cascades, and `sample` reads tables outside a run.

mod cells;
mod database;
mod literal;
mod lock_guard;
mod pool;
mod progress;
mod range;
mod reader;
mod sample;
mod select;
mod visibility;

pub use cells::{CellRead, Piece, View};
pub use reader::TableReader;
pub use sample::{sample, scan};
pub use visibility::can_see_committers;
