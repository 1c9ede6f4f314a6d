//! A table's key space, cut into ranges.
//!
//! A range is only ever split at a key that the database found inside it, so the list is in the database's order although
//! no two keys are compared here. Integers are the exception, since their order is certain.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::{Int16Type, Int32Type, Int64Type};
use pipeline_api::{ChangeBatch, Code, ColumnType, Error, Result, text};
use serde::{Deserialize, Serialize};

use super::tasks::{RangeRead, TaskId};
use crate::database::{Database, Key, KeyRange};

pub enum RangeState {
    /// The range is not started, and may be of any size.
    Pending,
    /// The range is not started. This task is looking for a key at which to split it.
    Splitting(TaskId),
    /// The range is not started, and is small enough to read.
    Ready,
    Open(OpenRange),
    Emitted,
}

impl RangeState {
    pub fn is_emitted(&self) -> bool {
        matches!(self, Self::Emitted)
    }
}

/// A range from before its read begins until the log has passed that read's end.
pub struct OpenRange {
    pub task: TaskId,
    /// The changes of its keys that the log has shown since it was opened.
    pub changes: Vec<ChangeBatch>,
    pub changes_bytes: usize,
    /// `None` while the task runs.
    pub read: Option<RangeRead>,
}

struct Range {
    /// The range's last key, or `None` for the table's last range.
    through: Option<Key>,
    state: RangeState,
}

/// A range as a checkpoint stores it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredRange {
    through: Option<Key>,
    emitted: bool,
}

/// Ranges that cover every key, in order. There is always at least one.
pub struct Ranges(Vec<Range>);

impl Ranges {
    pub fn restore(stored: Vec<StoredRange>) -> Self {
        let restore = |range: StoredRange| Range {
            through: range.through,
            state: if range.emitted { RangeState::Emitted } else { RangeState::Pending },
        };
        let mut ranges = Self(stored.into_iter().map(restore).collect());
        if ranges.0.last().is_none_or(|last| last.through.is_some()) {
            ranges.0.push(Range { through: None, state: RangeState::Pending });
        }
        ranges.merge();
        ranges
    }

    pub fn store(&self) -> Vec<StoredRange> {
        let store = |range: &Range| StoredRange { through: range.through.clone(), emitted: range.state.is_emitted() };
        self.0.iter().map(store).collect()
    }

    pub fn states(&self) -> impl Iterator<Item = &RangeState> {
        self.0.iter().map(|range| &range.state)
    }

    pub fn states_mut(&mut self) -> impl Iterator<Item = &mut RangeState> {
        self.0.iter_mut().map(|range| &mut range.state)
    }

    pub fn state(&self, index: usize) -> &RangeState {
        &self.0[index].state
    }

    /// A change through this merges no ranges, so every index stays valid.
    pub fn state_mut(&mut self, index: usize) -> &mut RangeState {
        &mut self.0[index].state
    }

    /// The index of the first range whose state is accepted.
    pub fn find(&self, accept: impl Fn(&RangeState) -> bool) -> Option<usize> {
        self.states().position(accept)
    }

    pub fn bounds(&self, index: usize) -> KeyRange {
        let after = index.checked_sub(1).and_then(|previous| self.0[previous].through.clone());
        KeyRange { after, through: self.0[index].through.clone(), part: None }
    }

    /// The last key of every range but the last.
    pub fn boundaries(&self) -> Vec<&Key> {
        self.0.iter().filter_map(|range| range.through.as_ref()).collect()
    }

    /// Gives the range at `index` a new state.
    pub fn set(&mut self, index: usize, state: RangeState) {
        self.set_through(index, state, None);
    }

    /// Gives the range at `index` a new state. With a `last_key`, the keys after it become a pending range of their own.
    pub fn set_through(&mut self, index: usize, state: RangeState, last_key: Option<Key>) {
        let range = &mut self.0[index];
        range.state = state;
        if last_key.is_some() && last_key != range.through {
            let through = std::mem::replace(&mut range.through, last_key);
            self.0.insert(index + 1, Range { through, state: RangeState::Pending });
        }
        self.merge();
    }

    /// Joins neighbours that are both emitted or both pending, so the list is about as short as the reads under way.
    fn merge(&mut self) {
        self.0.dedup_by(|later, earlier| {
            let are_alike = matches!(
                (&earlier.state, &later.state),
                (RangeState::Emitted, RangeState::Emitted) | (RangeState::Pending, RangeState::Pending)
            );
            if are_alike {
                earlier.through = later.through.take();
            }
            are_alike
        });
    }
}

/// For each change, how many of the `boundaries` are less than its key. That is the index of its range.
pub async fn locate(database: &dyn Database, boundaries: &[&Key], batch: &ChangeBatch) -> Result<Vec<usize>> {
    let schema = &batch.schema;
    if boundaries.is_empty() {
        return Ok(vec![0; batch.len()]);
    }
    if schema.key_columns().all(|column| column.ty.is_integer()) {
        return locate_integers(boundaries, batch);
    }

    let keys: Vec<Key> = batch.iter().map(|change| text::key(schema, &batch.rows, change.key_row())).collect();
    let indexes = database.locate(schema, boundaries, &keys).await?;
    if indexes.len() != keys.len() || indexes.iter().any(|&index| index > boundaries.len()) {
        return Err(Error::new(Code::BadReply, "the database did not place every key").of_table(&schema.id));
    }
    Ok(indexes)
}

fn locate_integers(boundaries: &[&Key], batch: &ChangeBatch) -> Result<Vec<usize>> {
    let schema = &batch.schema;
    let parse = |key: &&Key| key.iter().map(|part| part.parse().ok()).collect::<Option<Vec<i64>>>();
    let Some(boundaries) = boundaries.iter().map(parse).collect::<Option<Vec<_>>>() else {
        let message = format!("the stored snapshot progress of {} does not fit its key", schema.id);
        return Err(Error::new(Code::StateDamaged, message).of_table(&schema.id));
    };

    let key_of = |row: usize| {
        schema.key.iter().map(move |&index| integer(&schema.columns[index].ty, batch.rows.column(index), row))
    };
    let range_of = |row: usize| boundaries.partition_point(|boundary| boundary.iter().copied().lt(key_of(row)));
    Ok(batch.iter().map(|change| range_of(change.key_row())).collect())
}

/// A value of a column of any integer type.
pub fn integer(ty: &ColumnType, array: &dyn Array, row: usize) -> i64 {
    match ty {
        ColumnType::Int16 => array.as_primitive::<Int16Type>().value(row).into(),
        ColumnType::Int32 => array.as_primitive::<Int32Type>().value(row).into(),
        _ => array.as_primitive::<Int64Type>().value(row),
    }
}
