//! Columns that an expression may read although its table lacks them.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, StringArray, new_null_array};
use pipeline_api::{ChangeBatch, Column, ColumnType, Op, TableId};

pub const RESERVED: [&str; 4] = ["__namespace_name__", "__schema_name__", "__table_name__", "__data_event_type__"];
/// These exist only where the source's `metadata.list` names them.
pub const LISTED: [&str; 5] = ["op_ts", "row_kind", "database_name", "schema_name", "table_name"];

pub fn is_metadata(name: &str) -> bool {
    RESERVED.contains(&name) || LISTED.contains(&name)
}

#[derive(Debug, Clone, PartialEq)]
pub enum ExtraColumn {
    Constant(Option<String>),
    /// `+I`, `-U`, `+U` or `-D`.
    RowKind,
    /// The time is in milliseconds. As in Flink CDC, it is 0 in a snapshot.
    CommitTime,
    /// A column that the table has now, and did not have at the log's position.
    NotYetInLog(ColumnType),
}

impl ExtraColumn {
    pub fn named(name: &str, table: &TableId, database: Option<&String>) -> Option<Self> {
        let part = |back: usize| Self::Constant(table.parts().iter().rev().nth(back).cloned());
        Some(match name {
            "__namespace_name__" => part(2),
            "__schema_name__" | "schema_name" => part(1),
            "__table_name__" | "table_name" => part(0),
            "database_name" => Self::Constant(database.cloned()),
            "__data_event_type__" | "row_kind" => Self::RowKind,
            "op_ts" => Self::CommitTime,
            _ => return None,
        })
    }

    pub fn column(&self, name: &str) -> Column {
        let (ty, nullable) = match self {
            Self::Constant(text) => (ColumnType::Text, text.is_none()),
            Self::RowKind => (ColumnType::Text, false),
            Self::CommitTime => (ColumnType::Int64, false),
            Self::NotYetInLog(ty) => (ty.clone(), true),
        };
        Column::new(0, name, ty, nullable)
    }

    /// Whether the column tells of the change rather than of the row.
    pub fn is_unstable(&self) -> bool {
        matches!(self, Self::RowKind | Self::CommitTime)
    }

    pub fn values(&self, batch: &ChangeBatch) -> ArrayRef {
        let rows = batch.rows.num_rows();
        let images = || {
            batch
                .iter()
                .flat_map(|change| [(change, change.old, false), (change, change.new, true)])
                .filter(|(_, row, _)| row.is_some())
        };
        match self {
            Self::Constant(text) => Arc::new(std::iter::repeat_n(text.as_deref(), rows).collect::<StringArray>()),
            Self::RowKind => {
                Arc::new(images().map(|(change, _, is_new)| Some(change.op.kind(is_new))).collect::<StringArray>())
            }
            Self::CommitTime => Arc::new(
                images()
                    .map(|(change, ..)| if change.op == Op::Read { 0 } else { change.time / 1000 })
                    .collect::<Int64Array>(),
            ),
            Self::NotYetInLog(ty) => new_null_array(&ty.arrow(), rows),
        }
    }
}
