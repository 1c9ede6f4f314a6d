//! The matches that a group has begun. Rows follow each other with no gap, so their numbers say which rows a match has.

use std::ops::Range;

use pipeline_state::StateValue;
use pipeline_state::bytes::{Cursor, Value};

#[derive(Debug, Clone, PartialEq)]
pub struct Attempt {
    /// The number and the time of its first row.
    pub first: i64,
    pub first_time: i64,
    /// How many rows each variable has, up to the one that has its last row.
    pub counts: Vec<u32>,
    /// It is a match, and waits only for the attempts that began before it.
    pub is_complete: bool,
}

impl Attempt {
    /// The numbers of a variable's rows, or of all rows.
    pub fn rows(&self, variable: Option<usize>) -> Range<i64> {
        let after = |variables: usize| {
            self.first + self.counts.iter().take(variables).map(|&count| i64::from(count)).sum::<i64>()
        };
        variable.map_or_else(|| self.first..after(usize::MAX), |index| after(index)..after(index + 1))
    }

    /// The same with one more row, which this variable takes.
    pub fn with_row_of(&self, variable: usize) -> Self {
        let mut counts = self.counts.clone();
        counts.resize(variable + 1, 0);
        counts[variable] += 1;
        Self { counts, ..*self }
    }
}

/// A group that has no attempts has no bytes, and its numbers start again.
#[derive(Default)]
pub struct Attempts {
    /// The numbers of the group's rows that are stored.
    pub stored: Range<i64>,
    /// They are in the order of their first rows, and then of their preference.
    pub list: Vec<Attempt>,
}

impl StateValue for Attempts {
    type Ref<'a> = ();

    fn view_of(_: &[u8]) {}

    fn from_bytes(bytes: Value) -> Self {
        let number = |bytes: &mut Cursor| i64::from_be_bytes(bytes.array());
        let mut bytes = Cursor::new(&bytes);
        let mut attempts = Self { stored: number(&mut bytes)..number(&mut bytes), list: Vec::new() };
        while !bytes.is_empty() {
            let (first, first_time, is_complete) = (number(&mut bytes), number(&mut bytes), bytes.byte() != 0);
            let counts = (0..bytes.byte()).map(|_| u32::from_be_bytes(bytes.array())).collect();
            attempts.list.push(Attempt { first, first_time, counts, is_complete });
        }
        attempts
    }

    fn into_bytes(self) -> Value {
        let mut bytes = Value::new();
        if !self.list.is_empty() {
            bytes.extend([self.stored.start, self.stored.end].into_iter().flat_map(i64::to_be_bytes));
        }
        for Attempt { first, first_time, counts, is_complete } in self.list {
            bytes.extend([first, first_time].into_iter().flat_map(i64::to_be_bytes));
            bytes.extend([is_complete.into(), counts.len() as u8]);
            bytes.extend(counts.into_iter().flat_map(u32::to_be_bytes));
        }
        bytes
    }
}
