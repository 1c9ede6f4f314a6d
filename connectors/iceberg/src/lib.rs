//! The Iceberg sink: format version 2, Parquet, and position deletes, which every reader supports.

mod catalog;
mod commit;
mod config;
mod ddl;
mod files;
mod held;
mod index;
mod keys;
mod listing;
mod partition;
mod removals;
mod resolve;
mod rewind;
mod schema;
mod sink;
mod snapshot;
mod state;
mod writer;

pub use config::IcebergConfig;

/// Iceberg's and Parquet's errors, as the pipeline's.
trait OrFatal<T> {
    fn or_fatal(self) -> pipeline_api::Result<T>;
}

impl<T, E: std::fmt::Display> OrFatal<T> for Result<T, E> {
    fn or_fatal(self) -> pipeline_api::Result<T> {
        self.map_err(|cause| pipeline_api::Error::fatal(cause.to_string()))
    }
}
