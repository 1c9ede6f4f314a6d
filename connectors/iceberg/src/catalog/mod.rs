//! Where tables are found, and how a change to one is committed. The Iceberg crate's own catalogs cannot take a commit
//! that has deletes.
//!
//! - `contract` is what every catalog does.
//! - `rest`, `sql` and `hadoop` are the catalogs. `metadata_files` serves the last two, which write those files
//!   themselves.
//! - `config` reads the options, and connects to the catalog that they name.
//! - `ddl` creates and alters tables in any catalog.

mod config;
mod contract;
pub mod ddl;
mod hadoop;
mod metadata_files;
mod rest;
mod sql;

pub use config::{CatalogConfig, WAREHOUSE};
pub use contract::{Catalog, DropOutcome};
