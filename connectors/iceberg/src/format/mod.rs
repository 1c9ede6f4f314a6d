pub mod deletion_vectors;
pub mod file_factory;
pub mod parquet_reader;
pub mod parquet_writer;
pub mod removals;
pub mod row_identity;
