//! Compares a table with the catalog, for signs that its rows have changed in a way that the log does not show.

use pipeline_api::TableSchema;

use crate::catalog::{CatalogTable, ColumnFacts, Table, TableColumn};
use crate::types::keeps_text_form;

/// A column in the catalog, with the column of the old table that it continues.
pub struct ColumnPair<'a> {
    pub now: TableColumn<'a>,
    pub before: Option<TableColumn<'a>>,
}

impl ColumnPair<'_> {
    fn is_new_or_altered(&self) -> bool {
        self.before.is_none_or(|before| before.attribute.version != self.now.attribute.version)
    }

    /// Whether this is the first time that the catalog shows the column. The log may have shown it already.
    fn is_new_to_catalog(&self) -> bool {
        self.before.is_none_or(|before| before.attribute.version.is_none())
    }

    fn is_retyped(&self) -> bool {
        self.before.is_some_and(|before| !keeps_text_form(before.attribute.type_oid, self.now.attribute.type_oid))
    }

    fn has_lost_enum_label(&self) -> bool {
        let Some(before) = self.before.map(|before| before.attribute) else { return false };
        let now = self.now.attribute;
        before.type_oid == now.type_oid && before.labels.iter().any(|label| !now.labels.contains(label))
    }

    fn has_lost_type_member(&self) -> bool {
        let Some(before) = self.before.map(|before| before.attribute) else { return false };
        before.members.iter().any(|member| !self.now.attribute.members.contains(member))
    }
}

/// A table as of the log's position, beside the same table in the catalog.
pub struct Comparison<'a> {
    pub old: &'a Table,
    pub found: &'a CatalogTable,
    /// There is one pair for each column of `found`.
    pub columns: &'a [ColumnPair<'a>],
    /// What a look at the rows themselves has found.
    pub unlogged: Option<&'static str>,
}

impl Comparison<'_> {
    /// The first reason for which the log may have missed changes of any kind.
    pub fn gap_reason(&self) -> Option<&'static str> {
        let old = self.old;
        let now = &self.found.table;
        if now.oid != old.oid {
            Some("another table has taken its name")
        } else if now.membership != old.membership {
            Some("it was out of the publication for a while")
        } else if old.membership_versions.is_some() && now.membership_versions != old.membership_versions {
            Some("its publication was altered, or it was out of its published schema for a while")
        } else {
            self.unlogged.filter(|_| !self.is_rewritten_by_alter())
        }
    }

    /// The first other reason for which every sink needs a re-snapshot. `schema` is the one that the table has from now on.
    pub fn repair_reason(&self, schema: &TableSchema) -> Option<&'static str> {
        let old = self.old;
        let reason = if self.is_rewritten_by_alter() {
            "ALTER TABLE rewrote its rows"
        } else if old.is_retyped || self.columns.iter().any(ColumnPair::is_retyped) {
            "a column's new type may spell its values differently"
        } else if self.columns.iter().any(ColumnPair::has_lost_type_member) {
            "a composite type of its columns was altered"
        } else if self.has_new_key_constraint() && old.schema.key_ids() == schema.key_ids() {
            "its key was dropped and added again"
        } else if self.columns.iter().any(ColumnPair::has_lost_enum_label) {
            "a label of an enum was renamed"
        } else if self.reuses_column_name() {
            "a new column has the name of an old one"
        } else {
            return None;
        };
        Some(reason)
    }

    fn is_rewritten_by_alter(&self) -> bool {
        self.has_unexplained_new_file() && self.columns.iter().any(ColumnPair::is_new_or_altered)
    }

    /// Whether a new column has values in the rows that were there before it, and only a read can tell them.
    pub fn needs_backfill(&self) -> bool {
        self.columns.iter().any(|pair| {
            pair.is_new_to_catalog() && self.has_values_in_old_rows(pair.now) && self.constant_default(pair).is_none()
        })
    }

    /// The value of every row in a column that the log has not shown, if there is one such value.
    pub fn constant_default(&self, pair: &ColumnPair) -> Option<&String> {
        let is_unseen = pair.before.is_none() && self.old.unmatched_columns.is_empty();
        self.old
            .constant_default(self.facts_of(pair.now)?)
            .filter(|_| is_unseen && self.found.table.oid == self.old.oid)
    }

    /// A column has such values if it was added with a default, or if it is generated and has only now been published.
    fn has_values_in_old_rows(&self, column: TableColumn) -> bool {
        let facts = self.facts_of(column).filter(|facts| !self.old.defaulted.contains(&facts.number));
        facts.is_some_and(|facts| facts.fills_old_rows || self.old.unpublished.contains(&facts.number))
    }

    fn facts_of(&self, column: TableColumn) -> Option<&ColumnFacts> {
        self.found.facts.columns.iter().find(|facts| Some(facts.number) == column.attribute.number)
    }

    /// Whether a leaf that the table had before has a new file that no logged TRUNCATE explains. A new leaf is read anyway
    /// if it has such a file.
    fn has_unexplained_new_file(&self) -> bool {
        // If one transaction has both truncated the table and altered a column, either may have made the file.
        let truncated_by = self.old.truncated_by;
        let has_also_altered = self.found.table.attributes.iter().any(|attribute| attribute.version == truncated_by);
        let truncation = if has_also_altered { None } else { truncated_by };

        let mut old_leaves = self.found.facts.leaves.iter().filter(|leaf| self.old.leaves.contains_key(&leaf.oid));
        old_leaves.any(|leaf| self.old.has_unexplained_file(leaf, truncation))
    }

    fn has_new_key_constraint(&self) -> bool {
        let old = self.old;
        let now = &self.found.table;
        if old.key_constraint.is_some() && now.key_constraint != old.key_constraint {
            return true;
        }
        now.key_index.zip(old.key_index).is_some_and(|(index, earlier)| index.replaces(earlier))
    }

    fn reuses_column_name(&self) -> bool {
        self.columns.iter().any(|pair| pair.before.is_none() && self.old.column_named(&pair.now.column.name).is_some())
    }
}
