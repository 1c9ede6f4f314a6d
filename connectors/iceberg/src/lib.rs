//! The Iceberg sink: Parquet with position deletes, which every reader supports, or on request with deletion vectors.

mod abilities;
mod catalog;
mod commit;
mod config;
mod format;
mod sink;
mod snapshot;
mod storage;
mod table;
mod upkeep;

use abilities::rewind;
use abilities::verify as held;
use catalog::ddl;
use commit::file_index as index;
use commit::resolver as resolve;
use commit::state;
use format::deletion_vectors as vectors;
use format::file_factory as files;
use format::parquet_reader;
use format::parquet_writer;
use format::removals;
use format::row_identity as keys;
use sink::writer;
use snapshot::deletes;
use snapshot::listing;
use storage::avro_names;
use table::changelog;
use table::history as identity;
use table::partition_values;
use table::partitioner as partition;
use table::schema;
use table::settings;

pub use config::IcebergConfig;

/// Iceberg's and Parquet's errors, as the pipeline's. They are fatal unless the storage has said otherwise.
trait OrFatal<T> {
    fn or_fatal(self) -> pipeline_api::Result<T>;
}

impl<T, E: std::fmt::Display> OrFatal<T> for Result<T, E> {
    fn or_fatal(self) -> pipeline_api::Result<T> {
        self.map_err(|cause| match cause.to_string() {
            text if text.contains(storage::MAY_PASS) => {
                pipeline_api::Error::transient(text.replace(storage::MAY_PASS, ""))
            }
            text => pipeline_api::Error::fatal(text),
        })
    }
}
