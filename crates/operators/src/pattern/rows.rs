//! The rows that a group's attempts have taken.

use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, Value, ordered};
use pipeline_state::{StateMap, StateStore};

use crate::cell;
use crate::operator::InputRow;

/// The time and the arguments of each row, by its number. The tags 3 and 4 belong to the aggregates' counted values.
const ROWS: StateMap<i64, Value> = StateMap::new(2);

#[derive(Clone)]
pub struct Row(Value);

impl Row {
    pub fn new(input: &InputRow) -> Self {
        let mut bytes = Value::from_slice(&ordered(input.time));
        bytes.extend_from_slice(input.payload);
        Self(bytes)
    }

    pub fn time(&self) -> i64 {
        Cursor::new(&self.0).ordered()
    }

    pub fn argument(&self, index: usize) -> &[u8] {
        let mut bytes = Cursor::new(&self.0);
        bytes.ordered();
        cell::next(&mut Cursor::new(cell::split_after(bytes.rest(), index).1))
    }
}

pub struct Rows<'a> {
    pub group: &'a [u8],
    /// The row that is being matched, with its number. It is stored only if some attempt stays open.
    pub latest: Option<(i64, Row)>,
}

impl Rows<'_> {
    pub fn get(&self, store: &StateStore, number: i64) -> Result<Row> {
        match &self.latest {
            Some((own, row)) if *own == number => Ok(row.clone()),
            _ => ROWS.entry(self.group, number).get(store).map(Row),
        }
    }

    pub fn store_latest(self, store: &mut StateStore) -> Result<()> {
        self.latest.map_or(Ok(()), |(number, row)| ROWS.entry(self.group, number).put(store, row.0))
    }

    pub fn remove(&self, store: &mut StateStore, mut numbers: std::ops::Range<i64>) -> Result<()> {
        numbers.try_for_each(|number| ROWS.entry(self.group, number).remove(store))
    }
}
