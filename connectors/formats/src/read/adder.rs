//! Turns the rows of one record into changes of its table.

use pipeline_api::{Change, Op};

use super::envelope::{OldRows, RawChange};
use super::fields::{Cells, FieldFinder, RecordError};
use super::members::Members;
use super::record::Record;
use super::rows::{ChangeCollector, Dialect};
use super::{keys, value};
use crate::DeclaredTable;

/// Debezium adds this field to a flattened record, where a delete is to be kept as one.
pub const DELETED: &str = "__deleted";

/// The changes of one record, while they are being added.
pub struct Adder<'a, 'record> {
    pub table: &'a DeclaredTable,
    pub fields: &'a FieldFinder,
    pub collector: &'a mut ChangeCollector,
    pub record: &'a Record<'record>,
    pub dialect: Dialect<'a>,
    /// The JSON of each of the table's metadata columns.
    pub metadata: &'a [String],
}

impl<'a> Adder<'a, '_> {
    /// Adds a record that is a row.
    #[inline]
    pub fn add_object(&mut self, text: &'a str) -> Result<(), RecordError> {
        let cells = self.fields.cells(text)?;
        // A table that declares the field has asked for the deleted rows.
        let schema = &self.table.schema;
        if !schema.key.is_empty()
            && text.contains(DELETED)
            && schema.position(DELETED).is_none()
            && is_marked_deleted(text)
        {
            let is_partial = schema.key.len() < cells.len();
            return self.add(Change { op: Op::Delete, is_partial, ..self.record.change }, Some(cells), None);
        }
        self.add_row(cells)
    }

    #[inline]
    pub fn add_row<'cells>(&mut self, cells: Cells<'cells>) -> Result<(), RecordError>
    where
        'a: 'cells,
    {
        let may_replace = !self.table.schema.key.is_empty();
        self.add(Change { op: Op::Insert, may_replace, ..self.record.change }, None, Some(cells))
    }

    pub fn add_change(&mut self, raw: &RawChange<'a>, old_rows: OldRows) -> Result<(), RecordError> {
        let key = &self.table.schema.key;
        let mut old = raw.old.map(|row| self.fields.cells(row.get())).transpose()?;
        let new = raw.new.map(|row| self.fields.cells(row.get())).transpose()?;
        if let (OldRows::Differences, Some(old), Some(new)) = (old_rows, &mut old, &new) {
            old.iter_mut().zip(new).for_each(|(old, new)| *old = old.or(*new));
        }

        let change = Change { op: raw.op, ..self.record.change };
        let may_have_fillers = old_rows == OldRows::MayHaveFillers && !self.table.has_whole_old_rows;
        match (raw.op, &old, &new) {
            (Op::Update, None, _) if key.is_empty() => {
                Err(RecordError::new("an update has no old row, so the table needs `primary-keys`"))
            }
            // An update never changes a key here, so such a record becomes a delete and an insert.
            (Op::Update, Some(before), Some(after)) if key.iter().any(|&index| before[index] != after[index]) => {
                self.add(Change { op: Op::Delete, ..change }, old, None)?;
                self.add(Change { op: Op::Insert, ..change }, None, new)
            }
            // PostgreSQL sends whole old rows for a table with no key, and Debezium gives its records none.
            (Op::Delete, ..) if may_have_fillers && key.is_empty() && self.record.key.is_some() => {
                Err(RecordError::new(
                    "a delete may have fillers beside its key. Give the table `primary-keys`, or `replica-identity: full` \
                     if PostgreSQL's table has that",
                ))
            }
            (Op::Delete, Some(before), _) if may_have_fillers && !key.is_empty() => {
                self.add(Change { is_partial: key.len() < before.len(), ..change }, old, None)
            }
            _ => self.add(change, old, new),
        }
    }

    #[inline]
    pub fn add<'cells>(
        &mut self,
        change: Change,
        mut old: Option<Cells<'cells>>,
        mut new: Option<Cells<'cells>>,
    ) -> Result<(), RecordError>
    where
        'a: 'cells,
    {
        for ((column, _), json) in self.table.metadata.iter().zip(self.metadata) {
            old.iter_mut().chain(&mut new).for_each(|cells| cells[*column] = Some(json));
        }
        if let Some(&first_field) = self.table.key_fields.first()
            && !old.iter().chain(&new).all(|cells| self.matches_record_key(cells))
        {
            let cause = "the record's key is not made of the row's `key.fields`";
            return Err(RecordError::in_column(first_field, cause));
        }
        self.collector.add(change, old.as_mut(), new.as_mut(), self.dialect)
    }

    fn matches_record_key(&self, cells: &Cells) -> bool {
        let DeclaredTable { key_fields, schema, has_binary_keys, .. } = self.table;
        let Some(key) = self.record.key else { return false };
        let number =
            has_binary_keys.then(|| keys::binary_number(key, &schema.columns[key_fields[0]].ty)?.ok()).flatten();
        keys::is_key_of_row(number.as_ref().map_or(key, String::as_bytes), key_fields, schema, cells)
    }
}

fn is_marked_deleted(object: &str) -> bool {
    let mark = Members::parse(object).and_then(|members| members.get(DELETED));
    mark.ok().flatten().is_some_and(|json| value::unquote(json).as_deref() == Ok("true"))
}
