//! A table's key space, cut into ranges.
//!
//! A range is only ever split at a key that the database found inside it, so the list is in the database's order although
//! no two keys are compared here. Integers are the exception: their order is certain.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::{Int16Type, Int32Type, Int64Type};
use pipeline_api::{ChangeBatch, ColumnType, Error, Result, text};
use serde::{Deserialize, Serialize};

use crate::tasks::RangeRead;
use crate::{Database, Key, KeyRange};

pub enum State {
    /// Not started, and of any size.
    Pending,
    /// Not started. The task with this ticket is looking for a place to cut it.
    Measuring(u64),
    /// Not started, and small enough to read.
    Ready,
    Open(OpenRange),
    Emitted,
}

pub struct OpenRange {
    pub ticket: u64,
    pub kept: Vec<ChangeBatch>,
    pub kept_bytes: usize,
    pub read: Option<RangeRead>,
}

pub struct Range {
    /// Its last key, or `None` for the table's last range.
    pub through: Option<Key>,
    pub state: State,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredRange {
    through: Option<Key>,
    emitted: bool,
}

/// Never empty.
pub struct Ranges(pub Vec<Range>);

impl Ranges {
    pub fn restore(stored: Vec<StoredRange>) -> Self {
        let restore = |range: StoredRange| Range {
            through: range.through,
            state: if range.emitted { State::Emitted } else { State::Pending },
        };
        let mut ranges = Self(stored.into_iter().map(restore).collect());
        if ranges.0.last().is_none_or(|last| last.through.is_some()) {
            ranges.0.push(Range { through: None, state: State::Pending });
        }
        ranges.merge();
        ranges
    }

    pub fn store(&self) -> Vec<StoredRange> {
        let store = |range: &Range| StoredRange {
            through: range.through.clone(),
            emitted: matches!(range.state, State::Emitted),
        };
        self.0.iter().map(store).collect()
    }

    pub fn find(&self, accept: impl Fn(&State) -> bool) -> Option<usize> {
        self.0.iter().position(|range| accept(&range.state))
    }

    pub fn bounds(&self, index: usize) -> KeyRange {
        let after = index.checked_sub(1).and_then(|previous| self.0[previous].through.clone());
        KeyRange { after, through: self.0[index].through.clone() }
    }

    /// Gives the range at `index` a new state. With a `cut`, the keys after it become a pending range of their own.
    pub fn set(&mut self, index: usize, state: State, cut: Option<Key>) {
        self.0[index].state = state;
        if cut.is_some() && cut != self.0[index].through {
            let through = std::mem::replace(&mut self.0[index].through, cut);
            self.0.insert(index + 1, Range { through, state: State::Pending });
        }
        self.merge();
    }

    /// Keeps the list as short as the number of reads under way.
    fn merge(&mut self) {
        self.0.dedup_by(|later, earlier| {
            let alike = matches!(
                (&earlier.state, &later.state),
                (State::Emitted, State::Emitted) | (State::Pending, State::Pending)
            );
            if alike {
                earlier.through = later.through.take();
            }
            alike
        });
    }

    pub fn boundaries(&self) -> Vec<&Key> {
        self.0.iter().filter_map(|range| range.through.as_ref()).collect()
    }
}

/// For each change, how many of the `boundaries` are less than its key.
pub async fn locate(database: &dyn Database, boundaries: &[&Key], batch: &ChangeBatch) -> Result<Vec<usize>> {
    let schema = &batch.schema;
    if boundaries.is_empty() {
        return Ok(vec![0; batch.len()]);
    }
    if !schema.key_columns().all(|column| column.ty.is_integer()) {
        let keys: Vec<Key> = batch.iter().map(|change| text::key(schema, &batch.rows, change.key_row())).collect();
        let places = database.locate(schema, boundaries, &keys).await?;
        let is_complete = places.len() == keys.len() && places.iter().all(|&place| place <= boundaries.len());
        return if is_complete { Ok(places) } else { Err(Error::fatal("the database did not place every key")) };
    }
    let parse = |key: &&Key| key.iter().map(|part| part.parse()).collect::<Result<Vec<i64>, _>>();
    let boundaries = (boundaries.iter().map(parse).collect::<Result<Vec<_>, _>>())
        .map_err(|_| Error::fatal(format!("the stored snapshot progress of {} does not fit its key", schema.id)))?;
    let place = |row: usize| {
        let key = || schema.key.iter().map(|&index| integer(&schema.columns[index].ty, batch.rows.column(index), row));
        boundaries.partition_point(|boundary| boundary.iter().copied().lt(key()))
    };
    Ok(batch.iter().map(|change| place(change.key_row())).collect())
}

pub fn integer(ty: &ColumnType, array: &dyn Array, row: usize) -> i64 {
    match ty {
        ColumnType::Int16 => array.as_primitive::<Int16Type>().value(row).into(),
        ColumnType::Int32 => array.as_primitive::<Int32Type>().value(row).into(),
        _ => array.as_primitive::<Int64Type>().value(row),
    }
}
