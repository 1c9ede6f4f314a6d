//! Iceberg's REST catalog.
//!
//! - `config` reads its options.
//! - `client` sends requests with the login, and tells what a failed one means.
//! - `tables` has the requests about tables.

mod client;
mod config;
mod tables;

pub use config::RestConfig;
pub use tables::RestCatalog;
