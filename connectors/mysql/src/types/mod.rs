//! MySQL's types, and their values.
//!
//! The types:
//!
//! - `storage` is a type as a table map gives it, where `type_code` names it. `sql_type` is a type as the catalog gives
//!   it. `declared` has the types that only the catalog can tell apart.
//! - `mapping` says which column type each becomes, and `logical` which logical type.
//!
//! The values:
//!
//! - `decode` adds one value to a column, from a row event or from a query's answer. `result` is how that fails.
//! - `decimal`, `temporal` and `json` each read one binary form, with `bytes` beneath them. `json_diff` applies a partial
//!   update of a document.
//! - `cell` is a value as the source keeps it.
//! - `declaration` writes a type of a table map as the catalog will, for a sink that makes the same type.
//! - `charset` converts text to UTF-8, and `charset_cache` asks the server how to.

pub mod bytes;
pub mod cell;
mod charset;
mod charset_cache;
mod decimal;
pub mod declaration;
mod declared;
pub mod decode;
mod json;
pub mod json_diff;
pub mod logical;
pub mod mapping;
mod result;
mod sql_type;
mod storage;
mod temporal;
pub mod type_code;

pub use charset::Charset;
pub use charset_cache::{CharsetCache, CollationFacts};
pub use declared::DeclaredType;
pub use result::DecodeResult;
pub use sql_type::SqlType;
pub use storage::{BINARY_COLLATION, Storage};

/// See [`pipeline_api::SourceProperties::product`].
pub const PRODUCT: &str = "mysql";
