//! The replication stream and its events.
//!
//! - `stream` asks for the binlog and hands out what arrives. `receiver` is the task behind it.
//! - `events` parses an event by its `event_type`. `table_map` parses the columns of a table map, and `settings` those
//!   of a statement's session.
//! - `image` cuts a row event into fields, and `changes` decodes those into a batch.
//! - `continuity` tells whether the server still has the log from a checkpoint on, and `retention` how much log it has.
//! - `replica` finds a server whose binlog lacks the changes that it takes from another.

mod changes;
mod continuity;
pub mod event_type;
pub mod events;
pub mod image;
mod receiver;
mod replica;
mod retention;
mod settings;
mod stream;
pub mod table_map;

pub use changes::{ChangeBuffer, ChangeOrigin};
pub use continuity::{find_gap, log_lost};
pub use replica::find_unlogged_replication;
pub use retention::log_status;
pub use stream::{Binlog, creation_time};
