//! Collects one table's logged rows into a batch.

use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Changes, Error, Op, Result, RowsBuilder};

use pipeline_snapshot::SKIP_LOG;

use crate::decode;
use crate::lsn::Lsn;
use crate::pgoutput::{Field, Row, Tuple};
use crate::table::Table;
use crate::toast::Hole;

#[derive(Debug, Clone, Copy)]
pub struct Transaction {
    pub commit: Lsn,
    pub id: u32,
    pub time: i64,
    /// Of its next row.
    pub sequence: u64,
}

pub struct Collector {
    pub table: Arc<Table>,
    rows: RowsBuilder,
    changes: Vec<Change>,
    holes: Vec<Hole>,
}

type Values<'a> = Vec<Option<&'a [u8]>>;

impl Collector {
    pub fn new(table: Arc<Table>) -> Self {
        Self { rows: RowsBuilder::new(&table.schema), table, changes: Vec::new(), holes: Vec::new() }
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

    pub fn push(&mut self, row: &Row, transaction: Transaction) -> Result<()> {
        let schema = &self.table.schema;
        if row.old.iter().chain(&row.new).any(|tuple| tuple.len != schema.columns.len()) {
            return Err(Error::fatal(format!(
                "a row of {} does not have the layout that the log announced",
                schema.id
            )));
        }
        // The server labels an old row by the root's identity, but fills it by the partition's.
        let old_is_whole = row.old_is_whole && (self.table.has_whole_old_rows || !self.table.is_partitioned);
        if schema.key.is_empty() && (row.is_update || row.new.is_none()) && !old_is_whole {
            let lack = "its whole old row, and the table has no key. Give it and each partition REPLICA IDENTITY FULL";
            return Err(self.unmatchable(lack, transaction));
        }
        let text = |field| if let Field::Text(text) = field { Some(text) } else { None };
        let old: Option<Values> = row.old.map(|tuple| tuple.fields().map(text).collect());
        if old.as_ref().is_some_and(|old| !old_is_whole && schema.key.iter().any(|&index| old[index].is_none())) {
            return Err(self.unmatchable("its old key. Give each partition the table's replica identity", transaction));
        }
        let mut missing = Vec::new();
        let value = |(index, field)| match field {
            Field::Unchanged => old.as_ref().and_then(|old: &Values| old[index]).or_else(|| {
                missing.push(index);
                None
            }),
            field => text(field),
        };
        let new: Option<Values> = row.new.map(|tuple| tuple.fields().enumerate().map(value).collect());

        match (&old, &new) {
            (Some(old), Some(new)) if schema.key.iter().any(|&index| old[index] != new[index]) => {
                self.add(Op::Delete, Some(old), None, transaction)?;
                self.mark_partial(old_is_whole);
                self.add(Op::Insert, None, Some(new), transaction)?;
                self.changes.iter_mut().rev().take(2).for_each(|change| change.moves_key = true);
            }
            (old, Some(new)) if row.is_update => {
                self.add(Op::Update, old.as_ref().filter(|_| old_is_whole), Some(new), transaction)?
            }
            (_, Some(new)) => self.add(Op::Insert, None, Some(new), transaction)?,
            (old, None) => {
                self.add(Op::Delete, old.as_ref(), None, transaction)?;
                self.mark_partial(old_is_whole);
            }
        }
        if !missing.is_empty() {
            self.holes.push(Hole { change: self.changes.len() - 1, columns: missing });
        }
        Ok(())
    }

    /// Says whether the delete that was just added holds its key alone.
    fn mark_partial(&mut self, old_is_whole: bool) {
        let is_partial = !old_is_whole && self.table.schema.key.len() < self.table.schema.columns.len();
        self.changes.last_mut().into_iter().for_each(|change| change.is_partial = is_partial);
    }

    fn unmatchable(&self, lack: &str, transaction: Transaction) -> Error {
        let (id, commit) = (&self.table.schema.id, transaction.commit);
        Error::fatal(format!("a change of {id} at {commit} does not carry {lack}; then {SKIP_LOG}"))
    }

    fn add(&mut self, op: Op, old: Option<&Values>, new: Option<&Values>, transaction: Transaction) -> Result<()> {
        let mut add_row = |values: &Values| {
            decode::push_row(&mut self.rows, &self.table.schema, values)
                .map_err(|error| error.within(format_args!("at {}", transaction.commit)))?;
            Ok::<_, Error>(self.rows.rows() as u32 - 1)
        };
        let (old, new) = (old.map(&mut add_row).transpose()?, new.map(&mut add_row).transpose()?);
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
    pub fn finish(&mut self) -> Result<(ChangeBatch, Vec<Hole>)> {
        let changes = Changes::Logged(std::mem::take(&mut self.changes));
        let batch = ChangeBatch { schema: self.table.schema.clone(), rows: self.rows.finish()?, changes };
        Ok((batch, std::mem::take(&mut self.holes)))
    }
}
