//! What a transform is compiled against.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{ChangeMode, Column, TableSchema};
use pipeline_expressions::Zone;
use serde::{Deserialize, Serialize};

pub struct TransformInput<'a> {
    pub schema: &'a Arc<TableSchema>,
    pub change_mode: ChangeMode,
    /// The time zone in which expressions read and show times.
    pub zone: Zone,
    /// The rows of a join have one for each column. Other tables have none.
    pub qualified_names: &'a [QualifiedName],
    /// The source's `metadata.list`.
    pub listed_metadata: &'a [String],
    pub database: Option<String>,
    pub memory: ColumnMemory,
    /// The table's columns in the source's catalog, which may be ahead of the log. One that the rule names and `schema`
    /// lacks reads as NULL.
    pub catalog_columns: &'a [Column],
    /// The catalog has just been read. A column that the rule has read, and that has gone, then comes back if the
    /// catalog has it.
    pub is_catalog_current: bool,
    /// An operator reads the output.
    pub feeds_operator: bool,
}

/// A column of a join's results, as its own table calls it.
pub struct QualifiedName {
    pub table: String,
    pub column: String,
}

/// What a rule's names meant when it last ran, so that it follows a column through a rename. Checkpoints store it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ColumnMemory {
    /// The columns that the rule reads, each under the name that the rule has for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read: Vec<Column>,
    /// By id, the columns that an item has replaced or `EXCEPT` has named, with that name. A `*` never passes these on.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub masked: BTreeMap<u32, String>,
}
