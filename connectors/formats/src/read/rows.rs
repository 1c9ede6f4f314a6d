//! Collects the changes of one table, given the JSON of each column.
//!
//! **Invariant.** All columns have the same length. A change that fails may leave rows behind, which
//! [`ChangeCollector::finish`] drops because no change refers to them.

use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Op, Result, RowsBuilder, TableSchema};

use super::fields::{Cells, RecordError};
use super::placeholder::is_placeholder;
use super::spelling::Spelling;
use super::value;

/// A column that none of this many rows has named gets a warning.
const ROWS_BEFORE_WARNING: usize = 100;

/// How the values of a record's rows are written.
#[derive(Clone, Copy)]
pub struct Dialect<'a> {
    /// There is one for each column, or none if all are plain.
    pub spellings: &'a [Spelling],
    pub may_have_placeholders: bool,
}

/// Which of a change's rows is meant. An old row may hold its key alone, so only its key must not be null.
#[derive(Clone, Copy, PartialEq)]
enum RowImage {
    Old,
    New,
}

pub struct ChangeCollector {
    schema: Arc<TableSchema>,
    rows: RowsBuilder,
    pub changes: Vec<Change>,
    /// The columns that no new row has named yet. The list is emptied once the user has been warned.
    unseen_columns: Vec<usize>,
    /// How many new rows have come while there were unseen columns.
    rows_seen: usize,
}

impl ChangeCollector {
    pub fn new(schema: &Arc<TableSchema>) -> Self {
        Self {
            schema: schema.clone(),
            rows: RowsBuilder::new(schema),
            changes: Vec::new(),
            unseen_columns: (0..schema.columns.len()).collect(),
            rows_seen: 0,
        }
    }

    /// Returns the changes so far, and starts a new batch.
    pub fn finish(&mut self) -> Result<ChangeBatch> {
        ChangeBatch::gather(&self.schema, &self.rows.finish()?, self.changes.drain(..))
    }

    /// `change` has no rows yet. If it is partial, only the key of its old row counts.
    #[inline]
    pub fn add(
        &mut self,
        mut change: Change,
        mut old: Option<&mut Cells>,
        mut new: Option<&mut Cells>,
        dialect: Dialect,
    ) -> Result<(), RecordError> {
        if dialect.may_have_placeholders {
            if let Some(new) = &mut new {
                change.unknown_columns = self.take_placeholders(new)?;
            }
            if let Some(cells) = &mut old {
                change.is_partial |= self.take_placeholders(cells)? != 0;
            }
        }
        if let Some(cells) = &mut old {
            change.is_partial |= change.op == Op::Delete && self.has_only_key(cells);
            if change.is_partial {
                let others = (0..cells.len()).filter(|index| !self.schema.key.contains(index));
                others.for_each(|index| cells[index] = None);
            }
        }
        // Only a delete can have a partial row.
        if change.is_partial && change.op != Op::Delete {
            change.is_partial = false;
            old = None;
        }

        change.old = old.map(|cells| self.add_row(cells, RowImage::Old, dialect, 0)).transpose()?;
        change.new =
            new.map(|cells| self.add_row(cells, RowImage::New, dialect, change.unknown_columns)).transpose()?;
        self.changes.push(change);
        Ok(())
    }

    /// Makes each placeholder NULL, and returns their [`Change::unknown_columns`].
    fn take_placeholders(&self, cells: &mut Cells) -> Result<u64, RecordError> {
        let mut unknown = 0;
        for (index, cell) in cells.iter_mut().enumerate().filter(|(_, cell)| cell.is_some_and(is_placeholder)) {
            let has_own_bit = Change::column_bit(index) != Change::column_bit(index + 1);
            if self.schema.key.is_empty() || self.schema.key.contains(&index) || !has_own_bit {
                let cause = "Debezium has put a placeholder for its value. Give the table `primary-keys` and declare the \
                             column among its first 63, or give the source's table REPLICA IDENTITY FULL";
                return Err(RecordError::in_column(index, cause));
            }
            unknown |= Change::column_bit(index);
            *cell = Some("null");
        }
        Ok(unknown)
    }

    /// Whether the table has columns beside its primary key, and all of those are missing or null.
    fn has_only_key(&self, cells: &Cells) -> bool {
        let key = &self.schema.key;
        if key.is_empty() || key.len() >= cells.len() {
            return false;
        }
        cells.iter().enumerate().all(|(index, cell)| key.contains(&index) || cell.is_none_or(|json| json == "null"))
    }

    /// Returns the row's number. A row that fails is still added, so that the columns keep the same length.
    #[inline]
    fn add_row(&mut self, cells: &Cells, image: RowImage, dialect: Dialect, unknown: u64) -> Result<u32, RecordError> {
        let mut first_error = None;
        let columns = self.rows.columns.iter_mut().zip(&self.schema.columns);
        for (index, ((builder, column), cell)) in columns.zip(&cells[..]).enumerate() {
            let is_required = || {
                let is_known = image == RowImage::New && unknown & Change::column_bit(index) == 0;
                !column.nullable && (is_known || self.schema.key.contains(&index))
            };
            let outcome = match (cell.unwrap_or("null"), dialect.spellings.get(index)) {
                ("null", _) if is_required() => Err("it is missing or null"),
                (json, None | Some(Spelling::Plain)) => value::push(builder, &column.ty, json),
                (json, Some(spelling)) => {
                    spelling.to_plain(&column.ty, json).and_then(|json| value::push(builder, &column.ty, &json))
                }
            };
            if let Err(cause) = outcome {
                builder.push_null();
                first_error.get_or_insert_with(|| RecordError::in_column(index, cause));
            }
        }

        if image == RowImage::New && !self.unseen_columns.is_empty() {
            self.note_seen_columns(cells);
        }
        match first_error {
            Some(error) => Err(error),
            None => Ok(self.rows.rows() as u32 - 1),
        }
    }

    fn note_seen_columns(&mut self, cells: &Cells) {
        self.unseen_columns.retain(|&index| cells[index].is_none());
        self.rows_seen += 1;
        if self.rows_seen == ROWS_BEFORE_WARNING {
            self.warn_of_unseen_columns();
        }
    }

    /// Warns of the columns that no record has named, since a misspelt column would otherwise be NULL silently.
    pub fn warn_of_unseen_columns(&mut self) {
        let unseen = std::mem::take(&mut self.unseen_columns);
        if self.rows_seen == 0 {
            return;
        }
        for index in unseen {
            let name = &self.schema.columns[index].name;
            let id = &self.schema.id;
            tracing::warn!("no record of {id} so far has a field `{name}`, so that column is NULL");
        }
    }
}
