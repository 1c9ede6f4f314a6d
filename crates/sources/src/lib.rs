//! The `source` blocks of a file. [`Sources`] tells which of them a table comes from.
//!
//! A list of sources meets the contract of one source, so the engine has one position, one checkpoint and one loop
//! however many there are. A connector knows nothing of the list, and goes by its own ids of the tables.

mod block;
mod config;
mod known;
mod open;
mod prefix;
mod state;

pub use block::SourceBlock;
pub use config::{Move, Sources};
pub use open::is_folder_of_source;
pub use prefix::Prefix;
