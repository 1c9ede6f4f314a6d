use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Column, TableSchema};
use serde::{Deserialize, Serialize};

use crate::client::sql;
use crate::lsn::Lsn;

/// A captured table as of the log's position. Checkpoints store it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub oid: u32,
    pub schema: Arc<TableSchema>,
    /// One for each column of `schema`.
    pub attributes: Vec<Attribute>,
    pub last_column_id: u32,
    /// The highest `attnum` that had been given out at the last review.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub last_number: i16,
    /// By `attnum`, the columns that a logged layout could not be matched with. The next review finds them again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub mislaid: BTreeMap<i16, Column>,
    /// The oid of its key's constraint. Under a new one, two rows may have shared a key for a while.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_constraint: Option<u32>,
    /// For a key that is an index with no constraint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_index: Option<KeyIndex>,
    /// Since the last review, the log has shown a column with a type that spells the old values differently.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_retyped: bool,
    /// The name that a table which is no longer captured has gone on under.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<pipeline_api::TableId>,
    pub is_partitioned: bool,
    /// Whether it and all its partitions have `REPLICA IDENTITY FULL`.
    pub has_whole_old_rows: bool,
    /// Each partition, or else the table itself, by oid.
    pub leaves: BTreeMap<u32, Storage>,
    /// Partitions that the log has shown rows of and that `leaves` lacks. They may be gone again by the next review.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub new_leaves: BTreeSet<u32>,
    /// The `attnum`s of generated columns that the log leaves out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unpublished: Vec<i16>,
    /// The transaction of the last logged TRUNCATE, which explains the new files that it made.
    pub truncated_by: Option<u32>,
    /// The oid of whatever puts it in the publication. A new one means that it was left out for a while.
    pub membership: Option<u32>,
    /// The transactions that last altered its publication, and that moved it into its published schema. After a new one,
    /// some of its changes may have been left out for a while.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub membership_versions: Option<(u32, Option<u32>)>,
    /// Earlier changes may have an older layout. They are skipped, and the table's copy holds them.
    pub since: Lsn,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct KeyIndex {
    oid: u32,
    /// The transaction that last altered the table.
    table_version: u32,
}

impl KeyIndex {
    /// REINDEX gives the index a new oid too, but leaves the table alone. Rows can only be deleted while there is no key if
    /// the table's replica identity is altered.
    pub fn replaces(self, earlier: Self) -> bool {
        self.oid != earlier.oid && self.table_version != earlier.table_version
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Storage {
    /// A new file means that rows were rewritten or removed.
    pub file: u32,
    /// The sum of the transactions that attached it and its parents. A new one means that it was detached for a while.
    pub attachment: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attribute {
    /// Its `attnum`, which the log does not carry and the catalog may no longer tell.
    pub number: Option<i16>,
    pub type_oid: u32,
    pub typmod: i32,
    /// What follows a literal to give it this column's type and collation.
    pub cast: String,
    /// The transaction that last altered it. `None` if the log brought it and the catalog has not been reviewed since.
    pub version: Option<u32>,
    /// Renaming an enum's label changes rows without a trace in the log.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// The same goes for what its composite types and ranges are made of. See [`crate::types::Types::members`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<String>,
    /// How its text is compared, where only the catalog can tell: for a domain, or an extension's type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comparison: Option<pipeline_api::LogicalType>,
}

fn is_zero(number: &i16) -> bool {
    *number == 0
}

impl Table {
    /// The columns whose `attnum` is known.
    pub fn numbered_columns(&self) -> impl Iterator<Item = (i16, &Column)> {
        let columns = self.attributes.iter().zip(&self.schema.columns);
        let numbered = columns.filter_map(|(attribute, column)| Some((attribute.number?, column)));
        numbered.chain(self.mislaid.iter().map(|(number, column)| (*number, column)))
    }

    /// Whether the last logged TRUNCATE explains the leaf's new file.
    pub fn is_truncation_of(&self, leaf: &crate::catalog::Leaf) -> bool {
        self.truncated_by.is_some_and(|truncation| leaf.versions.contains(&truncation))
    }

    /// See [`pipeline_api::Identities`].
    pub fn identities(&self) -> Vec<u64> {
        let partitions = self.leaves.keys().chain(&self.new_leaves).filter(|oid| **oid != self.oid);
        [&self.oid].into_iter().chain(partitions).map(|oid| u64::from(*oid)).collect()
    }

    pub fn logical_types(&self) -> Vec<Option<pipeline_api::LogicalType>> {
        self.attributes.iter().map(crate::types::flavor).collect()
    }

    /// For `FROM`, `LOCK` and publications. Tables that inherit from it are tables of their own.
    pub fn sql_name(&self) -> String {
        format!("{}{}", if self.is_partitioned { "" } else { "ONLY " }, sql::table_name(&self.schema.id))
    }

    pub fn column_names(&self, columns: &[usize]) -> String {
        sql::list(columns.iter().map(|&index| sql::identifier(&self.schema.columns[index].name)))
    }

    /// Values for these columns, as typed literals with commas between them.
    pub fn literals(&self, columns: &[usize], values: &[String]) -> String {
        let typed = |(&index, value): (&usize, &String)| sql::literal(value) + &self.attributes[index].cast;
        sql::list(columns.iter().zip(values).map(typed))
    }

    /// Whether ranges of keys mean the same in both.
    pub fn has_key_order_of(&self, other: &Self) -> bool {
        let casts = |table: &Self| {
            table.schema.key.iter().map(|&index| table.attributes[index].cast.clone()).collect::<Vec<_>>()
        };
        self.oid == other.oid && self.schema.key_ids() == other.schema.key_ids() && casts(self) == casts(other)
    }
}
