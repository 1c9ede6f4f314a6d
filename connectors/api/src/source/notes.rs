//! What a source tells of a table beside its schema.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::TableId;

/// A table of which there is nothing to tell may have no entry.
pub type Notes = BTreeMap<TableId, TableNotes>;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct TableNotes {
    /// The columns that the file excludes, and that the schema therefore lacks.
    pub excluded: Vec<ExcludedColumn>,
    /// The columns' comments, by column id.
    pub comments: BTreeMap<u32, String>,
    /// The source's own type of each column where that is known, by column id.
    pub types: BTreeMap<u32, NativeType>,
}

/// A type of a database, from which a sink of the same kind can make the same type. Checkpoints store it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NativeType {
    /// See [`crate::SourceProperties::product`].
    pub product: String,
    /// Only that product's connector reads this.
    pub declaration: String,
}

/// Checkpoints store this.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExcludedColumn {
    pub name: String,
    /// The namespace, the table and the name by which a pattern has first matched it. It stays excluded through any
    /// rename, for as long as a pattern matches these.
    pub matched_as: TableId,
}
