//! The things that a statement can do to a table.

use pipeline_api::TableId;
use serde::{Deserialize, Serialize};

use crate::types::DeclaredType;

/// One thing that a statement does to tables or their rows.
#[derive(Debug, Clone, PartialEq)]
pub enum RowEffect {
    Create(TableId),
    Alter(TableId, Vec<Alteration>),
    /// Each pair is an old name and a new one. The renames happen one after another, as one change.
    Rename(Vec<(TableId, TableId)>),
    Truncate(TableId),
    Drop(TableId),
    DropDatabase(String),
    /// Rows were changed, and only the statement was logged.
    Write(TableId),
}

/// One thing that an ALTER TABLE does. Checkpoints store those of an online migration, and those that are postponed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Alteration {
    Add {
        name: String,
        declared: Option<DeclaredType>,
        fill: Fill,
        /// The text of a [`Fill::Default`], where the statement leaves no doubt of it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        constant: Option<String>,
    },
    Drop(String),
    Rename {
        from: String,
        to: String,
    },
    /// The column, by its new name, is given a type, which may be the one that it had.
    Retype {
        name: String,
        declared: Option<DeclaredType>,
    },
    AddUniqueKey,
    /// The table gains a foreign key that changes its rows.
    AddCascade,
    /// The table may lose such a key.
    DropConstraint,
    DropPartitions(Vec<String>),
    /// These partitions lose their rows, by a TRUNCATE or in exchange for those of another table.
    EmptyPartitions(Vec<String>),
    /// Rows that the log has not shown come into these partitions. With no name, they may lie anywhere in the table.
    TakeInRows(Vec<String>),
    ReorganizePartitions(Vec<String>),
    /// The table is partitioned in another way, or no longer at all.
    Repartition,
    /// Rows change, come or go.
    Rewrite,
}

/// The value that old rows have in a new column.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fill {
    Null,
    Default,
    /// The value differs from row to row.
    Computed,
}
