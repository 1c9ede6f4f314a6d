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
}

/// Checkpoints store this.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExcludedColumn {
    pub name: String,
    /// The namespace, the table and the name by which a pattern has first matched it. It stays excluded through any
    /// rename, for as long as a pattern matches these.
    pub matched_as: TableId,
}
