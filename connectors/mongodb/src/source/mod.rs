//! Follows the change stream, for the capture loop.
//!
//! - `open` brings the source up from a checkpoint, once `history` has found that the oplog continues it.
//! - `stream` receives the events, and `event` takes one apart.
//! - `reader` groups them into transactions, and `buffer` turns them into changes.
//! - `collections` follows the collections as they are created, renamed and dropped.

mod buffer;
mod collections;
mod event;
pub mod history;
mod open;
mod reader;
mod stream;

pub use open::open;

type Capture = pipeline_cdc::Capture<crate::state::Position, buffer::ChangeBuffer>;
