//! Collects one table's logged rows into a batch of changes.

use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Changes, Code, Error, Op, Result, RowsBuilder, TableSchema, UnreadableRecord};
use pipeline_cdc::SKIP_LOG;

use crate::catalog::Table;
use crate::client::Encoding;
use crate::log::pgoutput::{Field, Row, Tuple};
use crate::log::values_key_digest;
use crate::lsn::Lsn;
use crate::toast::IncompleteRow;
use crate::types::{self, decode, encoding};

/// The most transactions that are remembered for a new partition. With more, the table gets a re-snapshot.
const MAX_REMEMBERED_TRANSACTIONS: usize = 100_000;

/// The text of each column of a row, with `None` for NULL.
type Values<'a> = Vec<Option<&'a [u8]>>;

/// The transaction that a logged row belongs to.
#[derive(Debug, Clone, Copy)]
pub struct Transaction {
    pub commit: Lsn,
    pub id: u32,
    /// When it committed, in microseconds since 1970.
    pub time: i64,
    /// The [`Change::sequence`] of its next row.
    pub sequence: u64,
}

/// A captured table, with its changes that have not been emitted yet.
pub struct ChangeBuffer {
    pub table: Arc<Table>,
    rows: RowsBuilder,
    changes: Vec<Change>,
    incomplete: Vec<IncompleteRow>,
    /// The transactions that the log has shown since it announced a partition that the table's `leaves` lack.
    pub transactions_since_new_leaf: Vec<u32>,
}

/// What a [`ChangeBuffer`] has collected.
pub struct BufferedChanges {
    /// The batch has NULL for each TOAST value that the log has left out.
    pub batch: ChangeBatch,
    /// The rows that have such a NULL.
    pub incomplete: Vec<IncompleteRow>,
}

/// A logged row on its way to becoming one or two changes.
struct RowImages<'a> {
    old: Option<Values<'a>>,
    /// The old row has every column. Otherwise it has just the key.
    old_is_whole: bool,
    new: Option<Values<'a>>,
    is_update: bool,
    /// The columns whose TOAST value is in neither the new row nor the old.
    missing_columns: Vec<usize>,
}

impl ChangeBuffer {
    pub fn new(table: Arc<Table>) -> Self {
        Self {
            rows: RowsBuilder::new(&table.schema),
            table,
            changes: Vec::new(),
            incomplete: Vec::new(),
            transactions_since_new_leaf: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// Whether a row lacks a TOAST value.
    pub fn has_incomplete_rows(&self) -> bool {
        !self.incomplete.is_empty()
    }

    /// The columns in which the row has NULL, although the table says that they cannot.
    pub fn unexpected_nulls(&self, row: &Row) -> Vec<usize> {
        let mut nulls = Vec::new();
        let Some(new) = row.new else { return nulls };
        for (index, (field, column)) in new.fields().zip(&self.table.schema.columns).enumerate() {
            if field == Field::Null && !column.nullable {
                nulls.push(index);
            }
        }
        nulls
    }

    /// Whether the row is the first sign that an enum has a new label. If that is a renamed one, the old rows have it too.
    pub fn shows_new_label(&self, row: &Row) -> bool {
        let attributes = &self.table.attributes;
        if self.table.may_have_new_values || attributes.iter().all(|attribute| attribute.labels.is_empty()) {
            return false;
        }
        row.new.iter().flat_map(|new| new.fields().zip(attributes)).any(|(field, attribute)| {
            let Field::Text(text) = field else { return false };
            // An array or a range of an enum has the same labels.
            let is_label = !attribute.labels.is_empty() && !matches!(text.first(), Some(b'{' | b'[' | b'('));
            is_label && types::label_names(&attribute.labels).all(|name| name.as_bytes() != text)
        })
    }

    /// Adds a logged row. If its new values are not UTF-8, they are returned as a dead letter instead.
    pub fn push(
        &mut self,
        row: &Row,
        transaction: Transaction,
        encoding: Encoding,
    ) -> Result<Option<UnreadableRecord>> {
        self.remember_transaction(transaction.id);
        let mut images = self.read_images(row, transaction)?;

        let mut unreadable = None;
        if encoding == Encoding::SqlAscii {
            images.drop_invalid_old_values(&self.table.schema);
            unreadable = images.take_invalid_new_row(&self.table.schema, transaction.commit);
        }

        self.add_changes(&images, transaction)?;
        if let Some(new) = &images.new
            && !images.missing_columns.is_empty()
        {
            self.incomplete.push(IncompleteRow {
                change: self.changes.len() - 1,
                key_digest: values_key_digest(&self.table.schema, new),
                columns: images.missing_columns,
            });
        }
        Ok(unreadable)
    }

    /// Takes all that has been collected, and leaves the buffer empty.
    pub fn finish(&mut self) -> Result<BufferedChanges> {
        let changes = Changes::Logged(std::mem::take(&mut self.changes));
        let batch = ChangeBatch { schema: self.table.schema.clone(), rows: self.rows.finish()?, changes };
        Ok(BufferedChanges { batch, incomplete: std::mem::take(&mut self.incomplete) })
    }

    fn remember_transaction(&mut self, id: u32) {
        let remembered = &mut self.transactions_since_new_leaf;
        if !self.table.new_leaves.is_empty()
            && remembered.last() != Some(&id)
            && remembered.len() < MAX_REMEMBERED_TRANSACTIONS
        {
            remembered.push(id);
        }
    }

    /// Fails if the row does not fit the table, or does not tell which row it updates or deletes.
    fn read_images<'a>(&self, row: &Row<'a>, transaction: Transaction) -> Result<RowImages<'a>> {
        let schema = &self.table.schema;
        if row.old.iter().chain(&row.new).any(|tuple| tuple.len != schema.columns.len()) {
            let message = format!("a row of {} does not have the layout that the log announced", schema.id);
            return Err(Error::new(Code::BadReply, message).of_table(&schema.id));
        }

        // The server labels an old row by the root table's replica identity, but fills it by the partition's.
        let old_is_whole = row.old_is_whole && (self.table.has_whole_old_rows || !self.table.is_partitioned);
        let is_insert = !row.is_update && row.new.is_some();
        if schema.key.is_empty() && !is_insert && !old_is_whole {
            let lack = "its whole old row, and the table has no key. Give it and each partition REPLICA IDENTITY FULL";
            return Err(self.unidentified_row(lack, transaction));
        }

        let old = row.old.map(Tuple::values);
        if let Some(old) = &old
            && !old_is_whole
            && schema.key.iter().any(|&index| old[index].is_none())
        {
            let lack = "its old key. Give each partition the table's replica identity";
            return Err(self.unidentified_row(lack, transaction));
        }

        let mut missing_columns = Vec::new();
        let new = row.new.map(|new| new_values(new, old.as_ref(), &mut missing_columns));
        Ok(RowImages { old, old_is_whole, new, is_update: row.is_update, missing_columns })
    }

    fn unidentified_row(&self, lack: &str, transaction: Transaction) -> Error {
        let id = &self.table.schema.id;
        let message = format!("a change of {id} at {} does not carry {lack}; then {SKIP_LOG}", transaction.commit);
        Error::new(Code::UnsupportedChange, message).of_table(id)
    }

    fn add_changes(&mut self, images: &RowImages, transaction: Transaction) -> Result<()> {
        let schema = &self.table.schema;
        let has_other_columns = schema.key.len() < schema.columns.len();
        let is_partial = !images.old_is_whole && has_other_columns;
        let base = Change {
            position: transaction.commit.0,
            transaction: transaction.id.into(),
            time: transaction.time,
            sequence: transaction.sequence,
            ..Change::default()
        };

        match (&images.old, &images.new) {
            (None, None) => Ok(()),
            (Some(old), Some(new)) if !has_same_key(schema, old, new) => {
                self.add(Change { op: Op::Delete, is_partial, moves_key: true, ..base }, Some(old), None)?;
                self.add(Change { op: Op::Insert, moves_key: true, ..base }, None, Some(new))
            }
            (old, Some(new)) if images.is_update => {
                let whole_old = if images.old_is_whole { old.as_ref() } else { None };
                self.add(Change { op: Op::Update, ..base }, whole_old, Some(new))
            }
            (_, Some(new)) => self.add(Change { op: Op::Insert, ..base }, None, Some(new)),
            (Some(old), None) => self.add(Change { op: Op::Delete, is_partial, ..base }, Some(old), None),
        }
    }

    fn add(&mut self, mut change: Change, old: Option<&Values>, new: Option<&Values>) -> Result<()> {
        let commit = Lsn(change.position);
        if let Some(old) = old {
            change.old = Some(self.add_row(old, commit)?);
        }
        if let Some(new) = new {
            change.new = Some(self.add_row(new, commit)?);
        }
        self.changes.push(change);
        Ok(())
    }

    /// Decodes a row, and returns its index in the batch.
    fn add_row(&mut self, values: &Values, commit: Lsn) -> Result<u32> {
        decode::push_row(&mut self.rows, &self.table.schema, values)
            .map_err(|error| error.within(format_args!("at {commit}")))?;
        Ok(self.rows.rows() as u32 - 1)
    }
}

impl RowImages<'_> {
    /// Cuts an old row that is not UTF-8 down to its key, or drops it if it has no readable key. That version of the row
    /// became a dead letter, so at most an earlier version has been delivered.
    fn drop_invalid_old_values(&mut self, schema: &TableSchema) {
        let Some(old) = &mut self.old else { return };
        if encoding::first_invalid(old).is_none() {
            return;
        }

        for (index, value) in old.iter_mut().enumerate() {
            if !schema.key.contains(&index) {
                *value = None;
            }
        }
        self.old_is_whole = false;
        if schema.key.is_empty() || encoding::first_invalid(old).is_some() {
            self.old = None;
            self.is_update = false;
        }
    }

    /// Removes a new row that is not UTF-8, and returns its dead letter.
    fn take_invalid_new_row(&mut self, schema: &TableSchema, commit: Lsn) -> Option<UnreadableRecord> {
        let column = encoding::first_invalid(self.new.as_ref()?)?;
        let new = self.new.take()?;

        // The last good version stays in the sinks if a later change can find it by its key. Otherwise it is deleted.
        if !schema.key.is_empty() && self.old.as_ref().is_some_and(|old| has_same_key(schema, old, &new)) {
            self.old = None;
        }
        let change = Change { op: Op::Insert, position: commit.0, ..Change::default() };
        Some(encoding::unreadable(schema, &new, column, change))
    }
}

/// The values of a new row. An unchanged TOAST value comes from the old row, or else its column is added to `missing`.
fn new_values<'a>(new: Tuple<'a>, old: Option<&Values<'a>>, missing: &mut Vec<usize>) -> Values<'a> {
    let mut values = Vec::with_capacity(new.len);
    for (index, field) in new.fields().enumerate() {
        if field != Field::Unchanged {
            values.push(field.text());
            continue;
        }
        let old_value = old.and_then(|old| old[index]);
        if old_value.is_none() {
            missing.push(index);
        }
        values.push(old_value);
    }
    values
}

fn has_same_key(schema: &TableSchema, old: &Values, new: &Values) -> bool {
    schema.key.iter().all(|&index| old[index] == new[index])
}
