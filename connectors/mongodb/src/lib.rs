//! The MongoDB source, for replica sets.
//!
//! - `config` reads the source's block, with a `declaration` for each collection that has typed columns. `connector`
//!   answers the engine's questions about it.
//! - `client` sends commands, and `catalog` lists the collections. `inspect` checks a server before a run.
//! - `table` is a captured collection, and `document` turns its documents into rows.
//! - `reads` has the snapshot's queries.
//! - `source` follows the change stream, and `state` is its part of a checkpoint.

mod catalog;
mod client;
mod config;
mod connector;
mod declaration;
mod document;
mod help;
mod inspect;
mod reads;
mod source;
mod state;
mod table;

pub use config::MongodbConfig;
