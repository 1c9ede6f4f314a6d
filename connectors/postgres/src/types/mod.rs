//! PostgreSQL's types, and their values.
//!
//! - `mapping` says which column type each built-in type becomes.
//! - `definitions` reads domains, arrays, enums and composite types from the catalog.
//! - `decode` reads the server's text for a value.
//! - `encoding` checks the text of a SQL_ASCII database.

pub mod decode;
mod definitions;
pub mod encoding;
mod mapping;
mod native;

pub use definitions::{Types, enum_type, label_names};
pub use mapping::{NumericSize, builtin_name, declared_length, keeps_text_form, logical_type};
pub use native::{Native, PRODUCT};
