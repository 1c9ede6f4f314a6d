//! Changes of rows, and the batches in which they flow from a source to the sinks.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use arrow_array::{RecordBatch, UInt32Array};
use serde::{Deserialize, Serialize};

use crate::{Result, TableSchema, text};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    /// A row that a snapshot read.
    #[default]
    Read,
    Insert,
    /// An update never changes the key. A change of the key is a delete and an insert.
    Update,
    Delete,
}

impl Op {
    /// Flink's name for the change's new row, or for its old one.
    pub fn kind(self, is_new: bool) -> &'static str {
        match (self, is_new) {
            (Self::Update, true) => "+U",
            (Self::Update, false) => "-U",
            (_, true) => "+I",
            (_, false) => "-D",
        }
    }

    /// Debezium's letter.
    pub fn letter(self) -> u8 {
        match self {
            Self::Read => b'r',
            Self::Insert => b'c',
            Self::Update => b'u',
            Self::Delete => b'd',
        }
    }
}

/// One change. `old` and `new` are row numbers in its batch; at least one is set.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub op: Op,
    /// A delete always has one, though it may hold the key alone. An update has one only if it is whole.
    pub old: Option<u32>,
    pub new: Option<u32>,
    /// Where its transaction committed in the source's log.
    pub position: u64,
    pub transaction: u64,
    /// When it was committed or read, in microseconds since 1970.
    pub time: i64,
    /// The old row holds the key alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
    /// An insert that replaces the row with its key, if there is one. A source's delete with this mark may repeat the one
    /// before it, and the engine then drops it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_replace: bool,
    /// It is the delete or the insert that an update of a key has become.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub moves_key: bool,
    /// Its table is being copied again, and a later read holds what it did; or it deletes a row that the pipeline has
    /// never had. Whoever counts rows leaves it out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub precedes_read: bool,
    /// The [`Change::column_bit`] of each column whose value the source cannot know, and has put a placeholder for. A later
    /// change of its key has the whole row.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub unknown_columns: u64,
    /// This number rises through the log, across tables. A change that is read again gets another one.
    #[serde(skip)]
    pub sequence: u64,
    /// Which log the change comes from, if its source has several for one table.
    #[serde(skip)]
    pub partition: u32,
}

fn is_zero(bits: &u64) -> bool {
    *bits == 0
}

impl Change {
    /// Where a database source begins to count [`Self::sequence`]. A sink may still hold changes of an earlier run, and
    /// the clock keeps the new ones after those.
    pub fn first_sequence() -> u64 {
        now_micros() as u64 * 1000
    }

    /// A column's bit in [`Self::unknown_columns`]. The columns past the 63rd share one bit.
    pub fn column_bit(column: usize) -> u64 {
        1 << column.min(63)
    }

    /// Whether it replaces or removes a row of which it does not hold all.
    pub fn lacks_old_row(&self) -> bool {
        self.is_partial || (self.op == Op::Update && self.old.is_none())
    }

    /// A row that holds the change's key.
    #[inline]
    pub fn key_row(&self) -> usize {
        self.new.or(self.old).unwrap_or_default() as usize
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Changes {
    /// Every row is a [`Op::Read`]. Snapshots use this to do no work per row.
    Read {
        time: i64,
        /// The rows are read again only for a new column's default. A sink that keeps changes, not rows, skips them.
        backfill: bool,
    },
    Logged(Vec<Change>),
}

/// One table's changes, in order, from any number of source transactions.
///
/// Old and new rows share one Arrow batch, so no column is padded with nulls. Each row belongs to one change, in order.
#[derive(Debug, Clone)]
pub struct ChangeBatch {
    pub schema: Arc<TableSchema>,
    pub rows: RecordBatch,
    pub changes: Changes,
}

impl ChangeBatch {
    #[inline]
    pub fn len(&self) -> usize {
        match &self.changes {
            Changes::Read { .. } => self.rows.num_rows(),
            Changes::Logged(changes) => changes.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = Change> + '_ {
        (0..self.len()).map(|index| match self.changes {
            Changes::Read { time, .. } => Change { new: Some(index as u32), time, ..Change::default() },
            Changes::Logged(ref changes) => changes[index],
        })
    }

    pub fn is_backfill(&self) -> bool {
        matches!(self.changes, Changes::Read { backfill: true, .. })
    }

    /// How many bytes of memory the batch takes.
    pub fn size(&self) -> usize {
        let logged = if let Changes::Logged(changes) = &self.changes { size_of_val(&changes[..]) } else { 0 };
        self.rows.get_array_memory_size() + logged
    }

    /// The changes whose index `keep` accepts, holding on to their rows only.
    pub fn filter(&self, keep: impl Fn(usize) -> bool) -> Result<Self> {
        if (0..self.len()).all(&keep) {
            return Ok(self.clone());
        }
        let changes = self.iter().enumerate().filter(|(index, _)| keep(*index)).map(|(_, change)| change);
        let mut kept = Self::gather(&self.schema, &self.rows, changes)?;
        if matches!(self.changes, Changes::Read { .. }) {
            kept.changes = self.changes.clone();
        }
        Ok(kept)
    }

    /// A batch of these changes, with the rows of `rows` that they refer to and no others.
    pub fn gather(
        schema: &Arc<TableSchema>,
        rows: &RecordBatch,
        changes: impl Iterator<Item = Change>,
    ) -> Result<Self> {
        let mut taken = Vec::new();
        let mut take = |row: u32| {
            taken.push(row);
            taken.len() as u32 - 1
        };
        let changes = changes
            .map(|change| Change { old: change.old.map(&mut take), new: change.new.map(&mut take), ..change })
            .collect();
        let is_whole = taken.iter().copied().eq(0..rows.num_rows() as u32);
        let rows = if is_whole {
            rows.clone()
        } else {
            arrow_select::take::take_record_batch(rows, &UInt32Array::from(taken))?
        };
        Ok(Self { schema: schema.clone(), rows, changes: Changes::Logged(changes) })
    }

    /// Names a row in an error message.
    pub fn describe_row(&self, row: usize) -> String {
        text::describe_row(&self.schema, text::key(&self.schema, &self.rows, row))
    }
}

/// Microseconds since 1970.
pub fn now_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_micros() as i64)
}
