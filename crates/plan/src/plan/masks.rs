//! What the transforms have hidden so far, and the tables that are held back because they could show it.
//!
//! Checkpoints store all of this. `screening` makes it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Column, ExcludedColumn, HeldBack, TableId, TableSchema};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Masks {
    /// An entry outlasts its table, which may come back under another name.
    pub(super) masked_tables: Vec<MaskedTable>,
    /// The identities that each table had when it was let through. The list is empty while no rule hides anything.
    pub(super) screened: Vec<(TableId, Vec<u64>)>,
    #[serde(rename = "holds")]
    pub(super) exposures: Vec<Exposure>,
}

/// A table whose rule hides columns. The names in its sets are in lower case.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct MaskedTable {
    pub id: TableId,
    /// The digest of the rule that `hidden_columns` were found with.
    pub rule: String,
    /// The identity of every table and partition that has been captured under this id.
    pub identities: BTreeSet<u64>,
    /// Every name that a column has had while the rule replaced it or computed from it.
    pub masked_names: BTreeSet<String>,
    /// Every name that a column has had while the projection left it out.
    pub omitted_names: BTreeSet<String>,
    /// The name by which each column was first matched that the source has excluded. `omitted_names` has all their names.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub excluded_names: BTreeSet<String>,
    /// The names of the columns that the rule passes on now.
    pub passed_names: BTreeSet<String>,
    /// By column id, the name that each masked or omitted column had at first.
    pub hidden_columns: BTreeMap<u32, String>,
}

/// A table that is held back, because it could show what a rule hides.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Exposure {
    pub table: TableId,
    /// The columns that would be shown.
    pub columns: Vec<String>,
    pub reason: String,
    /// The digest of the rule that the table had when it was first held back, or empty if it had none. Only another rule
    /// can release the table.
    pub rule: String,
}

/// What a rule does with a column, from the most that it shows to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Treatment {
    Passed,
    /// The rule replaces the column, or computes another from it.
    Masked,
    Omitted,
}

impl Masks {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn holds_back(&self, id: &TableId) -> bool {
        self.exposure(id).is_some()
    }

    pub(super) fn exposure(&self, id: &TableId) -> Option<&Exposure> {
        self.exposures.iter().find(|exposure| exposure.table == *id)
    }

    pub(super) fn screened_identities(&self, id: &TableId) -> Option<&[u64]> {
        self.screened.iter().find(|(screened, _)| screened == id).map(|(_, identities)| identities.as_slice())
    }

    /// The tables that are not held back.
    pub fn admitted(&self, tables: &[Arc<TableSchema>]) -> Vec<Arc<TableSchema>> {
        tables.iter().filter(|table| !self.holds_back(&table.id)).cloned().collect()
    }

    pub fn held_back(&self) -> Vec<HeldBack> {
        self.exposures.iter().map(Exposure::held_back).collect()
    }

    /// Takes over what a former shard knew. `is_own` tells the tables that this shard has.
    pub(super) fn inherit(&mut self, former: &Self, is_own: impl Fn(&TableId) -> bool) {
        for masked in &former.masked_tables {
            if self.masked_tables.iter().all(|known| known.id != masked.id) {
                self.masked_tables.push(masked.clone());
            }
        }
        self.screened.extend(former.screened.iter().filter(|(id, _)| is_own(id)).cloned());
        self.exposures.extend(former.exposures.iter().filter(|exposure| is_own(&exposure.table)).cloned());
    }
}

impl Exposure {
    fn held_back(&self) -> HeldBack {
        let Self { table, columns, reason, .. } = self;
        let masked: Vec<String> = columns.iter().map(|column| format!("SHA256({column}) AS {column}")).collect();
        let fix = format!(
            "put a transform with `source-table: {table}` first. `projection: \\*, {}` masks, and \
             `projection: \\*, {}` delivers in clear. Or add the table to `tables.exclude`, or on PostgreSQL and MySQL \
             those columns to `columns.exclude`",
            masked.join(", "),
            columns.join(", ")
        );
        HeldBack { table: table.clone(), reason: reason.clone(), fix }
    }
}

impl MaskedTable {
    pub fn new(id: &TableId, rule: String) -> Self {
        Self {
            id: id.clone(),
            rule,
            identities: BTreeSet::new(),
            masked_names: BTreeSet::new(),
            omitted_names: BTreeSet::new(),
            excluded_names: BTreeSet::new(),
            passed_names: BTreeSet::new(),
            hidden_columns: BTreeMap::new(),
        }
    }

    /// Notes what the rule does with a column.
    pub fn record_column(&mut self, column: &Column, treatment: Treatment) {
        let names = match treatment {
            Treatment::Passed => &mut self.passed_names,
            Treatment::Masked => &mut self.masked_names,
            Treatment::Omitted => &mut self.omitted_names,
        };
        names.insert(column.name.to_lowercase());
        if treatment != Treatment::Passed {
            self.hidden_columns.entry(column.id).or_insert_with(|| column.name.clone());
        }
    }

    pub fn record_excluded(&mut self, columns: &[ExcludedColumn]) {
        for column in columns {
            self.omitted_names.insert(column.name.to_lowercase());
            self.excluded_names.insert(column.matched_as.name().to_lowercase());
        }
    }

    pub fn hides_anything(&self) -> bool {
        !self.masked_names.is_empty() || !self.omitted_names.is_empty()
    }

    /// Whether the table has all the columns that this one passes on, and one more for each hidden column.
    pub fn matches_but_for_hidden_names(&self, table: &TableSchema) -> bool {
        let names = lowercase_names(table);
        // The source may leave the excluded columns out of that table too.
        let least = self.passed_names.len() + self.hidden_columns.len();
        self.passed_names.is_subset(&names) && (least..=least + self.excluded_names.len()).contains(&names.len())
    }

    /// Whether the table lacks the name of a hidden column, which may therefore have another one there.
    pub fn has_hidden_name_not_in(&self, table: &TableSchema) -> bool {
        let names = lowercase_names(table);
        self.hidden_columns.values().any(|name| !names.contains(&name.to_lowercase()))
    }

    /// Whether the table has all the columns that this one passes on, or only columns that this one has.
    pub fn resembles(&self, table: &TableSchema) -> bool {
        let names = lowercase_names(table);
        self.passed_names.is_subset(&names) || self.has_had_all_columns(table)
    }

    /// Whether the two tables share three in four of their columns, or the other resembles this one and is named after it.
    pub fn is_probably_copied_by(&self, table: &TableSchema) -> bool {
        let own_names = &(&self.passed_names | &self.masked_names) | &self.omitted_names;
        let names = lowercase_names(table);
        let is_alike = 4 * own_names.intersection(&names).count() >= 3 * own_names.union(&names).count();
        is_alike || (self.resembles(table) && is_named_after(&table.id, self.id.name()))
    }

    pub fn has_had_all_columns(&self, table: &TableSchema) -> bool {
        lowercase_names(table).iter().all(|name| {
            self.passed_names.contains(name) || self.masked_names.contains(name) || self.omitted_names.contains(name)
        })
    }
}

/// Whether the table's name holds another's, as `customers_backup` does.
pub(super) fn is_named_after(table: &TableId, other: &str) -> bool {
    table.name().to_lowercase().contains(&other.to_lowercase())
}

fn lowercase_names(table: &TableSchema) -> BTreeSet<String> {
    table.names().map(str::to_lowercase).collect()
}
