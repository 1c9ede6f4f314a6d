//! Iceberg's REST catalog.
//!
//! - `config` reads its options.
//! - `client` sends requests with the login, and tells what a failed one means.
//! - `tables` has the requests about tables. `commit_request` and `replies` have the larger bodies.
//! - `storages` decides how each table's files are reached. `vended_keys` and `remote_signer` are the two ways in which
//!   a catalog gives access to S3, and `shared_connections` serves both.

mod client;
mod commit_request;
mod config;
mod remote_signer;
mod replies;
mod shared_connections;
mod storages;
mod tables;
mod vended_keys;

pub use config::RestConfig;
pub use tables::RestCatalog;
