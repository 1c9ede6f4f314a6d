//! Single files of a table.
//!
//! - `file_factory` names new files, and tells from a name who wrote a file.
//! - `parquet_writer` and `parquet_reader` handle data files and position-delete files. `wanted_field` says what to read.
//! - `deletion_vectors` handles the Puffin files of format version 3.
//! - `removals` keeps the rows that a commit must delete, until that commit is done.
//! - `row_identity` says which fields tell rows apart, and what a file's bounds say about their digests.
//! - `row_lineage` keeps the ids of rows that move to another file.
//! - `partition` says to which partition a file belongs.

pub mod deletion_vectors;
mod file_factory;
mod parquet_reader;
mod parquet_writer;
mod partition;
mod removals;
mod row_identity;
mod row_lineage;
mod wanted_field;

pub use file_factory::{FileFactory, is_own_file, origin_label};
pub use parquet_reader::{SizedPath, field_ids, read_fields, read_rows, row_groups};
pub use parquet_writer::ParquetFile;
pub use partition::Partition;
pub use removals::{Removals, RemovalsFile, RemovalsReader, RemovalsWriter};
pub use row_identity::{OrderRange, RowIdentity};
pub use row_lineage::{InheritedLineage, schema_with_lineage};
pub use wanted_field::{FormerField, WantedField};
