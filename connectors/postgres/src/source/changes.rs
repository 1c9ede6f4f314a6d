//! Collects one table's logged rows into a batch.

use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Changes, Error, Op, Result, RowsBuilder, TableSchema, UnreadableRecord};

use pipeline_cdc::SKIP_LOG;

use crate::catalog::Table;
use crate::log::pgoutput::{Field, Row, Tuple};
use crate::lsn::Lsn;
use crate::toast::IncompleteRow;
use crate::types::decode;
use crate::types::encoding;

#[derive(Debug, Clone, Copy)]
pub struct Transaction {
    pub commit: Lsn,
    pub id: u32,
    pub time: i64,
    /// Of its next row.
    pub sequence: u64,
}

pub struct ChangeBuffer {
    pub table: Arc<Table>,
    rows: RowsBuilder,
    changes: Vec<Change>,
    holes: Vec<IncompleteRow>,
    /// The transactions that the log has shown since it announced a partition that the last review did not know.
    pub transactions_since_new_leaf: Vec<u32>,
}

/// With more, a new partition's rows are not traced, and the table is copied again.
const MOST_TRACED_TRANSACTIONS: usize = 100_000;

/// Tells a logged row's key from the table's other keys.
pub fn key_digest(schema: &TableSchema, tuple: Option<Tuple>) -> u64 {
    let values: Values = tuple.into_iter().flat_map(Tuple::fields).map(Field::text).collect();
    digest_of(schema, &values)
}

fn digest_of(schema: &TableSchema, values: &Values) -> u64 {
    let parts = schema.key.iter().map(|&index| values.get(index).copied().flatten().unwrap_or_default());
    parts.fold(0, |digest, part| xxhash_rust::xxh3::xxh3_64_with_seed(part, digest))
}

type Values<'a> = Vec<Option<&'a [u8]>>;

impl ChangeBuffer {
    pub fn new(table: Arc<Table>) -> Self {
        Self {
            rows: RowsBuilder::new(&table.schema),
            table,
            changes: Vec::new(),
            holes: Vec::new(),
            transactions_since_new_leaf: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// The columns in which the row has NULL although the table says that they cannot.
    pub fn unexpected_nulls(&self, row: &Row) -> Vec<usize> {
        let fields = row.new.into_iter().flat_map(Tuple::fields).zip(&self.table.schema.columns).enumerate();
        fields
            .filter(|(_, (field, column))| *field == Field::Null && !column.nullable)
            .map(|(index, _)| index)
            .collect()
    }

    /// With `checks_encoding`, it returns a new row that is not UTF-8 instead of adding it.
    pub fn push(
        &mut self,
        row: &Row,
        transaction: Transaction,
        checks_encoding: bool,
    ) -> Result<Option<UnreadableRecord>> {
        if !self.table.new_leaves.is_empty()
            && self.transactions_since_new_leaf.last() != Some(&transaction.id)
            && self.transactions_since_new_leaf.len() < MOST_TRACED_TRANSACTIONS
        {
            self.transactions_since_new_leaf.push(transaction.id);
        }
        let schema = &self.table.schema;
        if row.old.iter().chain(&row.new).any(|tuple| tuple.len != schema.columns.len()) {
            return Err(Error::fatal(format!(
                "a row of {} does not have the layout that the log announced",
                schema.id
            )));
        }
        // The server labels an old row by the root's identity, but fills it by the partition's.
        let mut old_is_whole = row.old_is_whole && (self.table.has_whole_old_rows || !self.table.is_partitioned);
        if schema.key.is_empty() && (row.is_update || row.new.is_none()) && !old_is_whole {
            let lack = "its whole old row, and the table has no key. Give it and each partition REPLICA IDENTITY FULL";
            return Err(self.unmatchable(lack, transaction));
        }
        let mut old: Option<Values> = row.old.map(|tuple| tuple.fields().map(Field::text).collect());
        if old.as_ref().is_some_and(|old| !old_is_whole && schema.key.iter().any(|&index| old[index].is_none())) {
            return Err(self.unmatchable("its old key. Give each partition the table's replica identity", transaction));
        }
        let mut missing = Vec::new();
        let value = |(index, field)| match field {
            Field::Unchanged => old.as_ref().and_then(|old: &Values| old[index]).or_else(|| {
                missing.push(index);
                None
            }),
            field => field.text(),
        };
        let mut new: Option<Values> = row.new.map(|tuple| tuple.fields().enumerate().map(value).collect());
        let mut is_update = row.is_update;

        let mut unreadable = None;
        if checks_encoding {
            if let Some(values) = old.as_mut().filter(|values| encoding::first_invalid(values).is_some()) {
                // That row has failed before, so at most an earlier version of it has been delivered.
                let others = values.iter_mut().enumerate().filter(|(index, _)| !schema.key.contains(index));
                others.for_each(|(_, value)| *value = None);
                old_is_whole = false;
                if schema.key.is_empty() || encoding::first_invalid(values).is_some() {
                    old = None;
                    is_update = false;
                }
            }
            if let Some(values) = &new
                && let Some(column) = encoding::first_invalid(values)
            {
                let change = Change { op: Op::Insert, position: transaction.commit.0, ..Change::default() };
                unreadable = Some(encoding::unreadable(schema, values, column, change));
                // The last good version stays, unless no later change could find it.
                old.take_if(|old| {
                    !schema.key.is_empty() && schema.key.iter().all(|&index| old[index] == values[index])
                });
                new = None;
            }
        }

        let key = new.as_ref().filter(|_| !missing.is_empty()).map(|new| digest_of(schema, new));
        match (&old, &new) {
            (None, None) => {}
            (Some(old), Some(new)) if schema.key.iter().any(|&index| old[index] != new[index]) => {
                self.add(Op::Delete, Some(old), None, transaction)?;
                self.mark_partial(old_is_whole);
                self.add(Op::Insert, None, Some(new), transaction)?;
                self.changes.iter_mut().rev().take(2).for_each(|change| change.moves_key = true);
            }
            (old, Some(new)) if is_update => {
                self.add(Op::Update, old.as_ref().filter(|_| old_is_whole), Some(new), transaction)?
            }
            (_, Some(new)) => self.add(Op::Insert, None, Some(new), transaction)?,
            (old, None) => {
                self.add(Op::Delete, old.as_ref(), None, transaction)?;
                self.mark_partial(old_is_whole);
            }
        }
        if let Some(key) = key {
            self.holes.push(IncompleteRow { change: self.changes.len() - 1, columns: missing, key });
        }
        Ok(unreadable)
    }

    /// Says whether the delete that was just added holds its key alone.
    fn mark_partial(&mut self, old_is_whole: bool) {
        let is_partial = !old_is_whole && self.table.schema.key.len() < self.table.schema.columns.len();
        self.changes.last_mut().into_iter().for_each(|change| change.is_partial = is_partial);
    }

    fn unmatchable(&self, lack: &str, transaction: Transaction) -> Error {
        let id = &self.table.schema.id;
        let commit = transaction.commit;
        Error::fatal(format!("a change of {id} at {commit} does not carry {lack}; then {SKIP_LOG}"))
    }

    fn add(&mut self, op: Op, old: Option<&Values>, new: Option<&Values>, transaction: Transaction) -> Result<()> {
        let mut add_row = |values: &Values| {
            decode::push_row(&mut self.rows, &self.table.schema, values)
                .map_err(|error| error.within(format_args!("at {}", transaction.commit)))?;
            Ok::<_, Error>(self.rows.rows() as u32 - 1)
        };
        let old = old.map(&mut add_row).transpose()?;
        let new = new.map(&mut add_row).transpose()?;
        let Transaction { commit, id, time, sequence } = transaction;
        self.changes.push(Change {
            op,
            old,
            new,
            position: commit.0,
            transaction: id.into(),
            time,
            sequence,
            ..Change::default()
        });
        Ok(())
    }

    /// The batch has NULL in each hole.
    pub fn finish(&mut self) -> Result<(ChangeBatch, Vec<IncompleteRow>)> {
        let changes = Changes::Logged(std::mem::take(&mut self.changes));
        let batch = ChangeBatch { schema: self.table.schema.clone(), rows: self.rows.finish()?, changes };
        Ok((batch, std::mem::take(&mut self.holes)))
    }
}
