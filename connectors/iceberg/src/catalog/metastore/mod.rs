//! What the Hive metastore and Glue share. Both keep an entry for each table, which points at its metadata file.
//!
//! - `tables` is the catalog. It writes the metadata files, and has a `Metastore` move the pointer.
//! - `contract` is what it needs of a metastore.
//! - `name` turns a table's id into the name of its entry.
//! - `entry` has what an entry says about a table.

mod contract;
mod entry;
mod name;
mod tables;

pub use contract::Metastore;
pub use entry::{Column, Entry, Parameters, is_iceberg, metadata_location};
pub use name::Name;
pub use tables::MetastoreCatalog;
