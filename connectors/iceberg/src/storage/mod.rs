//! A table's files, on the local disk or in an object store.
//!
//! - `table_storage` is what the Iceberg crate calls. It sends each call to one of the next two.
//! - `local` has the operations on the local disk that the Iceberg crate lacks.
//! - `s3_object` has the requests for one object in S3, Azure Storage or Google Cloud Storage.
//! - `options` reads the keys that say how to reach those.
//! - `delegation` lets a catalog take over the login to S3.
//! - `avro_names` repairs the manifests that the Iceberg crate could not read as they are.

pub mod avro_names;
mod delegation;
mod local;
mod log_name;
mod options;
mod s3_object;
mod table_storage;

pub use delegation::Delegation;
pub use local::{local_path, sync_with_folders};
pub use log_name::log_name;
pub use options::read_cloud_options;
pub use table_storage::{TableStorage, discard, discard_on_drop};
