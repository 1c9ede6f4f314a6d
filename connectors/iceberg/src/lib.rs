//! The Iceberg sink: Parquet with position deletes, which every reader supports, or on request with deletion vectors.

mod avro_names;
mod catalog;
mod changelog;
mod commit;
mod config;
mod ddl;
mod deletes;
mod files;
mod held;
mod identity;
mod index;
mod keys;
mod listing;
mod parquet_reader;
mod parquet_writer;
mod partition;
mod partition_values;
mod removals;
mod resolve;
mod rewind;
mod schema;
mod settings;
mod sink;
mod snapshot;
mod state;
mod storage;
mod upkeep;
mod vectors;
mod writer;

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
