//! The columns of a table, and the values that a row has in them.

use std::sync::Arc;

use pipeline_api::{Column, ColumnType, TableId, TableSchema};
use serde::{Deserialize, Serialize};

/// The ids of the two columns that every table has.
pub const ID: u32 = 1;
pub const VERSION: u32 = 2;

/// All values of a row follow from these two, so a check can tell what any delivered row must hold.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Row {
    /// No two rows of a table share this, whether or not it is declared as the key.
    pub id: i64,
    /// The serial number of the record that wrote the row.
    pub version: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum KeyType {
    Integer,
    /// Only the database knows the order of such keys, and a migration may reverse it.
    Text {
        is_descending: bool,
    },
    None,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExtraColumn {
    pub id: u32,
    pub name: String,
    /// The serial number of the record that added the column. Older rows have the default.
    pub added_at: i64,
    pub default: Option<i64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub name: String,
    pub key_type: KeyType,
    pub extra_columns: Vec<ExtraColumn>,
}

impl ExtraColumn {
    pub fn value(&self, row: Row) -> Option<i64> {
        if row.version > self.added_at { Some(row.version * 1000 + i64::from(self.id)) } else { self.default }
    }
}

impl Definition {
    pub fn table_id(&self) -> TableId {
        TableId::new(["shop", &self.name])
    }

    pub fn has_key(&self) -> bool {
        self.key_type != KeyType::None
    }

    pub fn schema(&self) -> Arc<TableSchema> {
        let id_type = if matches!(self.key_type, KeyType::Text { .. }) { ColumnType::Text } else { ColumnType::Int64 };
        let mut columns =
            vec![Column::new(ID, "id", id_type, false), Column::new(VERSION, "version", ColumnType::Int64, false)];
        for extra in &self.extra_columns {
            columns.push(Column::new(extra.id, &extra.name, ColumnType::Int64, true));
        }
        let key = if self.has_key() { vec![0] } else { Vec::new() };
        Arc::new(TableSchema { id: self.table_id(), columns, key })
    }

    /// A number that rises with the database's order of keys.
    pub fn rank(&self, id: i64) -> i64 {
        if self.key_type == (KeyType::Text { is_descending: true }) { -id } else { id }
    }
}
