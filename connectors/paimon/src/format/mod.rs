//! The files of a Paimon table, as its Java library has them at version 2.0.
//!
//! - `schema` and `snapshot` are JSON, and `types` has the types of a schema's fields.
//! - `manifest` lists the data files, in Avro.
//! - `binary_row` is the form of keys and partitions in a manifest, and decides a key's bucket.
//! - `partition` names a partition's folder.
//! - `data_file` has the columns of a Parquet file, and reads one.

pub mod binary_row;
pub mod data_file;
pub mod manifest;
mod partition;
mod schema;
mod snapshot;
pub mod types;

use pipeline_api::{Code, Error};

pub use partition::{DEFAULT_PARTITION, PartitionFolders, can_partition, fits_folder_name};
pub use schema::Schema;
pub use snapshot::{CommitKind, Snapshot};

pub fn damaged(file: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    Error::new(Code::DestinationDamaged, format!("{file} cannot be read: {cause}"))
}
