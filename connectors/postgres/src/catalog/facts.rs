//! What the catalog says of a table now.
//!
//! A *version* here is the `xmin` of a catalog row: the id of the transaction that last changed that row.

use pipeline_api::{ExcludedColumn, TableId};
use serde::Deserialize;

use super::bounds::KeyType;
use super::table::{KeyIndex, MembershipVersions, Table};

/// A table as the catalog has it now, which may be later than the log's position.
#[derive(Debug, Clone)]
pub struct CatalogTable {
    /// What a checkpoint would store, if the table were first captured now.
    pub table: Table,
    pub facts: TableFacts,
}

impl CatalogTable {
    pub fn id(&self) -> &TableId {
        &self.table.schema.id
    }

    pub fn estimated_rows(&self) -> u64 {
        self.facts.leaves.iter().map(|leaf| leaf.estimated_rows).sum()
    }

    /// Whether our role may read all that a snapshot does.
    pub fn can_select(&self) -> bool {
        let facts = &self.facts;
        let has_column_grants = facts.can_select_xmin && facts.captured_columns().all(|column| column.can_select);
        facts.can_select || (!self.table.excluded.is_empty() && has_column_grants)
    }

    pub fn excluded_key_column(&self) -> Option<&ColumnFacts> {
        self.facts.columns.iter().find(|column| column.excluded.is_some() && self.facts.key.contains(&column.number))
    }

    /// A key column that the log leaves out, if there is one.
    pub fn unpublished_key_column(&self) -> Option<&ColumnFacts> {
        self.facts.unpublished_columns().find(|column| self.facts.key.contains(&column.number))
    }
}

#[derive(Debug, Clone, Deserialize)]
pub struct TableFacts {
    pub(super) oid: u32,
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) is_partitioned: bool,
    /// The table itself has `REPLICA IDENTITY FULL`. Its partitions may not.
    pub(super) has_full_identity: bool,
    pub(super) can_select: bool,
    /// A TOAST value is read together with the id of the transaction that wrote its row.
    pub(super) can_select_xmin: bool,
    pub can_use_schema: bool,
    /// Our role has the rights of the table's owner.
    pub is_owned: bool,
    /// Row security applies to our role.
    pub hides_rows: bool,
    /// The `attnum`s of the index that identifies a row.
    pub(super) key: Vec<i16>,
    /// The oid of that index's constraint, which REINDEX keeps.
    pub(super) key_constraint: Option<u32>,
    pub(super) key_index: Option<KeyIndex>,
    /// The name of a unique index that could be the table's replica identity.
    pub spare_key_index: Option<String>,
    /// The tables that inherit from this one and are not its partitions.
    pub children: Vec<QualifiedName>,
    /// The publication names the table or a parent, and does not just take all tables of a schema or the database.
    pub is_listed: bool,
    /// No transaction from this id on had ended when these facts were read.
    pub next_transaction: u32,
    pub columns: Vec<ColumnFacts>,
    /// The highest `attnum` that has been given out.
    pub last_number: i16,
    pub leaves: Vec<Leaf>,
    pub(super) membership: Option<u32>,
    pub(super) membership_versions: Option<MembershipVersions>,
    /// The publication has a row filter for the table.
    pub has_row_filter: bool,
    /// The `attnum`s in the publication's column list, if it has one for the table.
    pub column_list: Option<Vec<i16>>,
}

impl TableFacts {
    /// The generated columns that the log leaves out.
    pub fn unpublished_columns(&self) -> impl Iterator<Item = &ColumnFacts> {
        self.columns.iter().filter(|column| column.is_unpublished)
    }

    /// The columns that the sinks get.
    pub fn captured_columns(&self) -> impl Iterator<Item = &ColumnFacts> {
        self.columns.iter().filter(|column| !column.is_unpublished && column.excluded.is_none())
    }

    pub fn is_logged(&self, column: &ColumnFacts) -> bool {
        !column.is_unpublished && self.column_list.as_ref().is_none_or(|list| list.contains(&column.number))
    }
}

#[derive(Debug, Clone, Deserialize)]
pub struct QualifiedName {
    pub namespace: String,
    pub name: String,
}

#[derive(Debug, Clone, Deserialize)]
pub struct ColumnFacts {
    /// The column's `attnum`.
    pub number: i16,
    pub name: String,
    pub(super) type_oid: u32,
    pub(super) typmod: i32,
    /// How many dimensions an array is declared with.
    pub(super) dimensions: i32,
    pub(super) nullable: bool,
    pub(super) cast: String,
    pub(super) version: u32,
    /// The column is generated, and the log leaves it out.
    pub is_unpublished: bool,
    pub(super) can_select: bool,
    pub(super) comment: Option<String>,
    /// This is set if the file excludes the column.
    #[serde(skip)]
    pub excluded: Option<ExcludedColumn>,
    /// The column was added with a default, which the older rows now show.
    pub fills_old_rows: bool,
    /// The text of that default, if it is short and every leaf has the same.
    pub constant_default: Option<String>,
}

/// A relation that stores rows: a partition, or a table that has none.
#[derive(Debug, Clone, Deserialize)]
pub struct Leaf {
    pub oid: u32,
    pub sql_name: String,
    /// The number of the file that stores its rows, which is its `relfilenode`.
    pub file: u32,
    /// The sum of the ids of the transactions that attached the leaf and its parents.
    pub attachment: u64,
    /// The bounds of the leaf and its parents, where these go by a single column of a simple type.
    pub(super) bounds: Vec<Bound>,
    /// The versions of the `pg_class` rows of the leaf and its indexes. A new file changes them all.
    pub versions: Vec<u32>,
    /// The names of the columns of its replica identity index.
    pub identity: Vec<String>,
    pub has_full_identity: bool,
    /// Its changes are written to the WAL.
    pub is_logged: bool,
    /// The transaction that both created and attached the leaf, if a single one did.
    pub created_and_attached_by: Option<u32>,
    /// The leaf was created with PARTITION OF, and so has never had a row outside its parent.
    pub is_created_as_partition: bool,
    estimated_rows: u64,
}

#[derive(Debug, Clone, Deserialize)]
pub(super) struct Bound {
    pub column: String,
    pub key_type: KeyType,
    /// The `FOR VALUES` clause.
    pub text: String,
}

impl Leaf {
    /// Whether this transaction is the one that last changed the leaf or one of its indexes.
    pub fn was_last_changed_by(&self, transaction: Option<u32>) -> bool {
        transaction.is_some_and(|transaction| self.versions.contains(&transaction))
    }
}
