//! Knows the columns that `columns.exclude` has matched by their table's oid and their `attnum`, which no rename changes.
//!
//! **Invariant.** A column that has been seen under a name which a pattern matches, in the catalog or in the log, stays
//! excluded for as long as a pattern matches that name.
//!
//! **Crashes.** Each checkpoint stores the list. A column that was seen since then is seen again in the log, if any row
//! was logged while it had that name.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use pipeline_api::{ExcludedColumn, TableId, lock};
use pipeline_cdc::CaptureOptions;
use serde::{Deserialize, Serialize};

/// Clones share one list, so what the log shows also holds for the polls of the catalog.
#[derive(Debug, Clone, Default)]
pub struct Exclusions(Arc<Mutex<BTreeMap<ColumnAddress, TableId>>>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ColumnAddress {
    pub table: u32,
    pub number: i16,
}

/// Each column with its [`ExcludedColumn::matched_as`].
pub type StoredExclusions = Vec<(ColumnAddress, TableId)>;

impl Exclusions {
    pub fn restore(stored: &StoredExclusions, options: &CaptureOptions) -> Self {
        let still_matched = stored.iter().filter(|(_, matched_as)| options.still_excludes(matched_as));
        Self(Arc::new(Mutex::new(still_matched.cloned().collect())))
    }

    pub fn store(&self) -> StoredExclusions {
        lock(&self.0).clone().into_iter().collect()
    }

    /// Returns the column if it is excluded, by its present names or by earlier ones.
    pub fn find(
        &self,
        options: &CaptureOptions,
        address: ColumnAddress,
        table: &TableId,
        name: &str,
    ) -> Option<ExcludedColumn> {
        let mut known = lock(&self.0);
        if let Some(matched_as) = known.get(&address) {
            return Some(ExcludedColumn { name: name.to_owned(), matched_as: matched_as.clone() });
        }
        let column = options.excluded_column(table, name)?;
        known.insert(address, column.matched_as.clone());
        Some(column)
    }

    /// This is for another server, where the same oids mean other tables.
    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}
