//! AWS Glue's Data Catalog, through its own API.
//!
//! - `config` reads its options.
//! - `client` signs and sends requests, and tells what a failed one means.
//! - `tables` has the requests about tables.

mod client;
mod config;
mod tables;

pub use config::GlueConfig;
pub use tables::GlueMetastore;
