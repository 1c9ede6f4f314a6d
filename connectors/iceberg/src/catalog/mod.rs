//! Where tables are found, and how a change to one is committed. The Iceberg crate's own catalogs cannot take a commit
//! that has deletes.
//!
//! - `contract` is what every catalog does.
//! - `rest`, `sql`, `hadoop` and `metastore` are the catalogs. `hive` and `glue` are the two metastores.
//! - `metadata_files` serves the catalogs that write those files themselves, which is all but `rest`.
//! - `http`, `aws` and `pages` serve `rest` and `glue`. They send requests, sign them, and follow listings.
//! - `config` reads the options, and connects to the catalog that they name.
//! - `ddl` creates and alters tables in any catalog.

mod aws;
mod config;
mod contract;
pub mod ddl;
mod glue;
mod hadoop;
mod hive;
mod http;
mod metadata_files;
mod metastore;
mod pages;
mod rest;
mod sql;

pub use config::{CatalogConfig, WAREHOUSE};
pub use contract::{Catalog, DropOutcome};
