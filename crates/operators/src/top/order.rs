//! Makes bytes that sort as a row ranks.

use pipeline_state::bytes::{Cursor, Key, ordered};

use crate::cell;

#[derive(Debug, Clone, Copy)]
pub struct Direction {
    pub is_descending: bool,
    pub has_nulls_first: bool,
}

#[derive(Debug, Clone)]
pub enum Order {
    /// There is a direction for each argument of the row.
    Arguments(Vec<Direction>),
    Time {
        is_descending: bool,
    },
}

impl Order {
    /// `tie` orders the rows that are otherwise equal. Checkpoints hold these bytes.
    pub(super) fn sort_key(&self, arguments: &[u8], time: i64, tie: &[u8]) -> Key {
        let mut key = Key::new();
        let mut put = |bytes: &[u8], is_descending: bool| {
            key.extend(bytes.iter().map(|byte| if is_descending { !byte } else { *byte }));
        };
        match self {
            Self::Time { is_descending } => put(&ordered(time), *is_descending),
            Self::Arguments(directions) => {
                let mut cells = Cursor::new(arguments);
                for direction in directions {
                    match cell::next(&mut cells) {
                        // No other cell starts with either of these bytes, turned or not.
                        [cell::NULL] => put(&[if direction.has_nulls_first { 0 } else { u8::MAX }], false),
                        cell => put(cell, direction.is_descending),
                    }
                }
            }
        }
        put(tie, matches!(self, Self::Time { is_descending: true }));
        key
    }
}
