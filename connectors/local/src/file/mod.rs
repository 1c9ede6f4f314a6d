//! The `file` source: one file of records for each table, read from start to end.
//!
//! `config` is the source's block, `reader` is the open source, and `lines` reads one file.

mod config;
mod lines;
mod reader;

pub use config::FileConfig;
