//! Finds out what a batch itself tells of its missing values: which an earlier change has, and which a later one overwrites.

use ahash::AHashMap;
use pipeline_api::{Change, ChangeBatch, Op, text};
use pipeline_cdc::Key;

/// A change whose new row lacks some TOAST values.
pub struct IncompleteRow {
    /// The index of the change in its batch.
    pub change: usize,
    /// The indexes of the columns that the log has left out.
    pub columns: Vec<usize>,
    /// See [`crate::log::key_digest`].
    pub key_digest: u64,
}

/// An [`IncompleteRow`], with what the rest of its batch tells.
pub struct RowPlan {
    pub change: usize,
    pub key_digest: u64,
    pub key: Key,
    pub values: Vec<MissingValue>,
    /// The transaction of the key's last change in the batch.
    pub last_transaction: u32,
    /// This change is the key's last in the batch.
    pub is_last_of_key: bool,
}

impl RowPlan {
    pub fn needs_table(&self) -> bool {
        self.values.iter().any(|value| value.source == ValueSource::Table)
    }
}

pub struct MissingValue {
    pub column: usize,
    pub source: ValueSource,
}

/// Where a missing value can be found.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueSource {
    /// This earlier row of the batch has it.
    Batch(usize),
    /// The table may still have it.
    Table,
    /// A later change of the batch has overwritten it, so the table no longer has it.
    Overwritten,
}

/// Plans each incomplete row. `columns` has every column that any of them lacks.
pub fn plan_rows(batch: &ChangeBatch, incomplete: &[IncompleteRow], columns: &[usize]) -> Vec<RowPlan> {
    let changes: Vec<Change> = batch.iter().collect();
    let keys: Vec<Key> = changes.iter().map(|change| text::key(&batch.schema, &batch.rows, change.key_row())).collect();
    let history = BatchHistory::of(&changes, &keys, incomplete, columns);

    let mut plans = Vec::with_capacity(incomplete.len());
    for row in incomplete {
        let key = &keys[row.change];
        let last_change = history.last_changes.get(key).copied().unwrap_or(row.change);
        let missing_value = |&column: &usize| MissingValue { column, source: history.source(row.change, key, column) };
        plans.push(RowPlan {
            change: row.change,
            key_digest: row.key_digest,
            key: key.clone(),
            values: row.columns.iter().map(missing_value).collect(),
            last_transaction: changes[last_change].transaction as u32,
            is_last_of_key: last_change == row.change,
        });
    }
    plans
}

/// One column of the row with a key, through all of that key's changes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct KeyCell<'a> {
    key: &'a Key,
    column: usize,
}

/// One column of one change.
#[derive(PartialEq, Eq, Hash)]
struct ChangeCell {
    change: usize,
    column: usize,
}

/// What one pass over a batch's changes finds.
#[derive(Default)]
struct BatchHistory<'a> {
    /// The row of the batch that has the cell's value, if one does.
    value_rows: AHashMap<ChangeCell, usize>,
    /// The last change that writes the cell.
    last_writes: AHashMap<KeyCell<'a>, usize>,
    last_changes: AHashMap<&'a Key, usize>,
}

impl<'a> BatchHistory<'a> {
    fn of(changes: &[Change], keys: &'a [Key], incomplete: &[IncompleteRow], columns: &[usize]) -> Self {
        let mut missing_columns: Vec<&[usize]> = vec![&[]; changes.len()];
        for row in incomplete {
            missing_columns[row.change] = &row.columns;
        }

        let mut history = Self::default();
        // This has the row with each cell's latest value so far.
        let mut latest_rows: AHashMap<KeyCell, usize> = AHashMap::new();
        for (index, (change, key)) in changes.iter().zip(keys).enumerate() {
            history.last_changes.insert(key, index);
            let is_insert = change.op == Op::Insert;
            // An update of the key is a delete and an insert, and the insert has the values of the deleted row.
            let former_key = if change.moves_key && is_insert { &keys[index.saturating_sub(1)] } else { key };

            for &column in columns {
                let cell = KeyCell { key, column };
                let is_missing = missing_columns[index].contains(&column);
                if !is_missing || is_insert {
                    history.last_writes.insert(cell, index);
                }

                let value_row = if is_missing {
                    latest_rows.get(&KeyCell { key: former_key, column }).copied()
                } else {
                    change.new.map(|row| row as usize)
                };
                if let Some(row) = value_row {
                    latest_rows.insert(cell, row);
                    history.value_rows.insert(ChangeCell { change: index, column }, row);
                } else if is_insert {
                    latest_rows.remove(&cell);
                }
            }
        }
        history
    }

    fn source(&self, change: usize, key: &'a Key, column: usize) -> ValueSource {
        if let Some(row) = self.value_rows.get(&ChangeCell { change, column }) {
            return ValueSource::Batch(*row);
        }
        match self.last_writes.get(&KeyCell { key, column }) {
            Some(last_write) if *last_write > change => ValueSource::Overwritten,
            _ => ValueSource::Table,
        }
    }
}
