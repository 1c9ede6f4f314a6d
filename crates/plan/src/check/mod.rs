//! What can be told about a file with no server in reach.
//!
//! `known_tables` gathers what the file and its `schema_file` say of the source's tables. `against` compares two versions
//! of a file, with the keys that `changed_keys` finds, and gives a `finding` for each edit.

mod against;
mod changed_keys;
mod finding;
mod known_tables;
mod schema_file;

pub use against::{Version, compare};
pub use finding::Finding;
pub use known_tables::KnownTables;
pub use schema_file::SchemaFile;
