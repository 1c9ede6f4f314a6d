//! A captured table, as a checkpoint stores it.
//!
//! Much of it is evidence for [`crate::evolve`], which compares it with the catalog to find the changes to rows that the
//! log does not show. "The last comparison" below is the last time that the table was brought in line with the catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Column, ExcludedColumn, LogicalType, NativeType, RowSet, TableId, TableNotes, TableSchema};
use serde::{Deserialize, Serialize};

use super::facts::{ColumnFacts, Leaf};
use crate::client::sql;
use crate::lsn::Lsn;
use crate::types;

/// A captured table as of the log's position.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub oid: u32,
    pub schema: Arc<TableSchema>,
    /// There is one attribute for each column of `schema`, in the same order.
    pub attributes: Vec<Attribute>,
    /// The highest [`Column::id`] that has been given out.
    pub last_column_id: u32,
    /// The highest `attnum` that had been given out at the last comparison.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub last_number: i16,
    /// The columns that could not be matched with those of a Relation message, by `attnum`. The next comparison finds
    /// them again.
    #[serde(rename = "mislaid", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unmatched_columns: BTreeMap<i16, Column>,
    /// The oid of the key's constraint. If there is a new one, two rows may have shared a key for a while.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_constraint: Option<u32>,
    /// The key's index, if that has no constraint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_index: Option<KeyIndex>,
    /// Since the last comparison, the log has shown a column with a new type that may give its old values another text.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_retyped: bool,
    /// Since the last comparison, the log has shown other columns or a new label, and old rows may have changed with
    /// them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_have_new_values: bool,
    /// The new name of a table that is no longer captured because it was renamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<TableId>,
    /// The table has gone on under that name with no gap, and the engine has yet to be told so.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_continued: bool,
    pub is_partitioned: bool,
    /// The table and all its partitions have `REPLICA IDENTITY FULL`.
    pub has_whole_old_rows: bool,
    /// Each partition, or else the table itself, by oid.
    pub leaves: BTreeMap<u32, Storage>,
    /// The rows that each partition may take, by oid. One that has no entry may take any.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub bounds: BTreeMap<u32, RowSet>,
    /// The partitions that the log has shown rows of, and that `leaves` lacks. They may be gone by the next comparison.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub new_leaves: BTreeSet<u32>,
    /// The columns that the file excludes, in their order. `schema` lacks them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub excluded: Vec<Excluded>,
    /// The columns' comments as of the last comparison, by column id.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub comments: BTreeMap<u32, String>,
    /// By column id, the text of each constant default that the engine has yet to be told of.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub defaults: BTreeMap<u32, String>,
    /// The `attnum`s of the columns that have been in `defaults` since the last comparison.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub defaulted: Vec<i16>,
    /// The `attnum`s of the columns that the log leaves out, or that were excluded until the last start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unpublished: Vec<i16>,
    /// The transaction of the last logged TRUNCATE, which explains the new files that it made.
    pub truncated_by: Option<u32>,
    /// The oid of the catalog entry that puts the table in the publication. If there is a new one, the table was out of
    /// the publication for a while.
    pub membership: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub membership_versions: Option<MembershipVersions>,
    /// Changes before this position may have other columns. They are skipped, and the table's snapshot includes them.
    pub since: Lsn,
}

fn is_zero(number: &i16) -> bool {
    *number == 0
}

impl Table {
    pub fn column_at(&self, index: usize) -> TableColumn<'_> {
        TableColumn { column: &self.schema.columns[index], attribute: &self.attributes[index] }
    }

    pub fn column_named(&self, name: &str) -> Option<TableColumn<'_>> {
        self.schema.position(name).map(|index| self.column_at(index))
    }

    /// The column of `schema` that has this `attnum`.
    pub fn column_numbered(&self, number: i16) -> Option<TableColumn<'_>> {
        let index = self.attributes.iter().position(|attribute| attribute.number == Some(number))?;
        Some(self.column_at(index))
    }

    /// The columns whose `attnum` is known, each with that number.
    pub fn numbered_columns(&self) -> impl Iterator<Item = (i16, &Column)> {
        let columns = self.attributes.iter().zip(&self.schema.columns);
        let numbered = columns.filter_map(|(attribute, column)| Some((attribute.number?, column)));
        numbered.chain(self.unmatched_columns.iter().map(|(number, column)| (*number, column)))
    }

    /// The `attnum` and the name of each column that the log has, excluded or not, where that number is known.
    pub fn logged_names(&self) -> impl Iterator<Item = (i16, &str)> {
        let excluded = self.excluded.iter().filter(|excluded| excluded.field.is_some());
        let excluded = excluded.filter_map(|excluded| Some((excluded.number?, excluded.column.name.as_str())));
        self.numbered_columns().map(|(number, column)| (number, column.name.as_str())).chain(excluded)
    }

    pub fn has_unnumbered_column(&self) -> bool {
        self.attributes.iter().any(|attribute| attribute.number.is_none())
            || self.excluded.iter().any(|excluded| excluded.number.is_none())
    }

    /// The places of the excluded columns in a logged row, in order.
    #[inline]
    pub fn excluded_fields(&self) -> Vec<usize> {
        self.excluded.iter().filter_map(|excluded| excluded.field).collect()
    }

    pub fn notes(&self) -> TableNotes {
        let excluded = self.excluded.iter().map(|excluded| excluded.column.clone()).collect();
        let columns = self.schema.columns.iter().zip(&self.attributes);
        let types = columns.map(|(column, attribute)| (column.id, attribute.native_type())).collect();
        TableNotes { excluded, comments: self.comments.clone(), types }
    }

    /// The value of every row so far in a column of the catalog, if that column is newer than all of them.
    pub fn constant_default<'a>(&self, column: &'a ColumnFacts) -> Option<&'a String> {
        let is_new = column.number > self.last_number && !self.unpublished.contains(&column.number);
        column.constant_default.as_ref().filter(|_| is_new)
    }

    /// Gives out the id for a new column.
    pub fn next_column_id(&mut self) -> u32 {
        self.last_column_id += 1;
        self.last_column_id
    }

    /// The indexes of all columns.
    pub fn all_columns(&self) -> Vec<usize> {
        (0..self.schema.columns.len()).collect()
    }

    /// The oids of the leaves and of the table itself. Another session may lock any one of them alone.
    pub fn lockable_oids(&self) -> Vec<u32> {
        self.leaves.keys().copied().chain([self.oid]).collect()
    }

    pub fn rows_of_leaf(&self, oid: u32) -> RowSet {
        self.bounds.get(&oid).filter(|rows| rows.fits(&self.schema)).cloned().unwrap_or_else(RowSet::all)
    }

    /// Whether a leaf has a new file that the transaction `truncation` did not make.
    pub fn has_unexplained_file(&self, leaf: &Leaf, truncation: Option<u32>) -> bool {
        // The first file of a new leaf has the number of its oid.
        let old_file = self.leaves.get(&leaf.oid).map_or(leaf.oid, |storage| storage.file);
        old_file != leaf.file && !leaf.was_last_changed_by(truncation)
    }

    /// The table's oid, followed by those of its partitions. See [`pipeline_api::Identities`].
    pub fn identities(&self) -> Vec<u64> {
        let partitions = self.leaves.keys().chain(&self.new_leaves).filter(|oid| **oid != self.oid);
        [&self.oid].into_iter().chain(partitions).map(|oid| u64::from(*oid)).collect()
    }

    pub fn logical_types(&self) -> Vec<Option<LogicalType>> {
        self.attributes.iter().map(Attribute::logical_type).collect()
    }

    /// The table's name for `FROM`, `LOCK` and publications. It leaves out the tables that inherit from this one, since
    /// those are captured by themselves.
    pub fn sql_name(&self) -> String {
        let name = sql::table_name(&self.schema.id);
        if self.is_partitioned { name } else { format!("ONLY {name}") }
    }

    /// The quoted names of these columns, with commas between them.
    pub fn column_names(&self, columns: &[usize]) -> String {
        sql::list(columns.iter().map(|&index| sql::identifier(&self.schema.columns[index].name)))
    }

    /// Values for these columns, as typed literals with commas between them.
    pub fn literals(&self, columns: &[usize], values: &[String]) -> String {
        sql::list(columns.iter().zip(values).map(|(&index, value)| sql::literal(value) + &self.attributes[index].cast))
    }

    /// Whether a range of keys means the same in both tables.
    pub fn has_key_order_of(&self, other: &Self) -> bool {
        self.oid == other.oid
            && self.schema.key_ids() == other.schema.key_ids()
            && self.key_casts().eq(other.key_casts())
    }

    fn key_casts(&self) -> impl Iterator<Item = &String> {
        self.schema.key.iter().map(|&index| &self.attributes[index].cast)
    }
}

/// A column that the file excludes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Excluded {
    pub column: ExcludedColumn,
    /// See [`Attribute::number`].
    pub number: Option<i16>,
    /// Its place in a logged row, unless the publication leaves it out.
    pub field: Option<usize>,
}

/// Both halves of what a [`Table`] has on one column.
#[derive(Clone, Copy)]
pub struct TableColumn<'a> {
    pub column: &'a Column,
    pub attribute: &'a Attribute,
}

/// What PostgreSQL knows of a column, beyond its [`Column`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attribute {
    /// The column's `attnum`. It may be unknown, since the log does not carry it and the catalog may no longer tell it.
    pub number: Option<i16>,
    pub type_oid: u32,
    pub typmod: i32,
    /// The text that must follow a literal, for that literal to have this column's type and collation.
    pub cast: String,
    /// The transaction that last altered the column. It is `None` if the log has brought the column since the last
    /// comparison.
    pub version: Option<u32>,
    /// The labels of an enum. Renaming one changes rows without a trace in the log.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// What its composite types and ranges are made of, which can change in the same way. See [`types::Types::members`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<String>,
    /// How its text is compared, where only the catalog can tell: for a domain, or an extension's type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comparison: Option<LogicalType>,
}

impl Attribute {
    /// The type as SQL writes it. The log's own numbers come first, since `cast` may be that of another type.
    pub fn type_name(&self) -> String {
        types::builtin_name(self.type_oid, self.typmod).unwrap_or_else(|| self.cast_type().to_owned())
    }

    fn cast_type(&self) -> &str {
        self.cast.trim_start_matches(':').split(" COLLATE ").next().unwrap_or_default()
    }

    fn native_type(&self) -> NativeType {
        types::Native::of(self.type_oid, self.typmod, self.cast_type()).into()
    }

    fn logical_type(&self) -> Option<LogicalType> {
        if self.comparison.is_some() {
            self.comparison.clone()
        } else if !self.labels.is_empty() {
            Some(types::enum_type(&self.labels))
        } else {
            types::logical_type(self.type_oid, self.typmod)
        }
    }
}

/// A unique index that serves as a table's replica identity.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct KeyIndex {
    oid: u32,
    /// The transaction that last altered the table.
    table_version: u32,
}

impl KeyIndex {
    /// Whether the table may have been without a key between the earlier index and this one.
    ///
    /// REINDEX gives the index a new oid too, but does not alter the table. While there is no key, rows can be deleted
    /// only if the table's replica identity has been altered.
    pub fn replaces(self, earlier: Self) -> bool {
        self.oid != earlier.oid && self.table_version != earlier.table_version
    }
}

/// How a leaf is stored.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Storage {
    /// The number of its file. A new file means that rows were rewritten or removed.
    pub file: u32,
    /// The sum of the ids of the transactions that attached the leaf and its parents. A new sum means that it was detached
    /// for a while.
    pub attachment: u64,
}

/// If either of these changes, the log may have left out some of the table's changes. They are stored as a pair.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(from = "(u32, Option<u32>)", into = "(u32, Option<u32>)")]
pub struct MembershipVersions {
    /// The transaction that last altered the publication.
    publication: u32,
    /// The transaction that moved the table into its schema, if the publication takes that whole schema.
    schema: Option<u32>,
}

impl From<(u32, Option<u32>)> for MembershipVersions {
    fn from((publication, schema): (u32, Option<u32>)) -> Self {
        Self { publication, schema }
    }
}

impl From<MembershipVersions> for (u32, Option<u32>) {
    fn from(versions: MembershipVersions) -> Self {
        (versions.publication, versions.schema)
    }
}
