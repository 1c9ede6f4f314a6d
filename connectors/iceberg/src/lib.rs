//! The Iceberg sink. It writes Parquet with position deletes, which every reader supports, or on request with deletion
//! vectors.
//!
//! Each module uses only those that are listed after it.
//!
//! - `connector` answers the engine's questions, with `inspect` for `validate` and `abilities` for the other commands.
//! - `config` reads the `sink` block.
//! - `sink` takes the events and writes them to files.
//! - `upkeep` compacts the tables and expires their snapshots, beside the stream.
//! - `commit` turns a checkpoint's files into a table's next Iceberg snapshot.
//! - `snapshot` reads and writes manifests and delete files.
//! - `catalog` finds tables and swaps their metadata.
//! - `table` has a table's properties, schema and partitions.
//! - `format` reads and writes single files.
//! - `storage` reaches the local disk and the object stores.
//! - `error` turns the errors of other crates into ours.

mod abilities;
mod catalog;
mod commit;
mod concurrency;
mod config;
mod connector;
mod error;
mod format;
mod help;
mod inspect;
mod sink;
mod snapshot;
mod storage;
mod table;
mod upkeep;

pub use config::IcebergConfig;
