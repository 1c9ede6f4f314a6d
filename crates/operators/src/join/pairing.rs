//! Decides which stored rows match, and makes a result of two of them.

use std::sync::Arc;

use pipeline_api::{Result, TableSchema};
use pipeline_state::bytes::{Key, concat, digest};

use super::condition::Condition;
use super::rule::JoinType;
use super::{LEFT, RIGHT};
use crate::cell;
use crate::operator::Results;

/// The column of [`ResultKey::Digest`].
pub const KEY_COLUMN: &str = "_key";

/// What tells the results of a join apart.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ResultKey {
    None,
    /// A left row has one result at most.
    Left,
    Both,
    /// The key of either side may be NULL, so a last column has a digest of both.
    Digest,
}

#[derive(Debug, Clone)]
pub struct Pairing {
    pub join_type: JoinType,
    pub schemas: [Arc<TableSchema>; 2],
    pub condition: Option<Condition>,
    pub result_key: ResultKey,
}

/// The left and the right part of a result. A side that has no match is empty.
pub type Halves<'a> = [&'a [u8]; 2];

/// Puts a part of one side and a part of the other in their order.
#[inline]
pub fn halves<'a>(side: usize, own: &'a [u8], other: &'a [u8]) -> Halves<'a> {
    if side == LEFT { [own, other] } else { [other, own] }
}

impl Pairing {
    /// See [`Condition::test`]. Without a condition, all match.
    pub fn test<'a>(
        &self,
        side: usize,
        own: &[u8],
        others: impl ExactSizeIterator<Item = &'a [u8]>,
        results: Option<&mut Results>,
    ) -> Result<Vec<bool>> {
        match &self.condition {
            Some(condition) => condition.test(side, own, others, results),
            None => Ok(vec![true; others.len()]),
        }
    }

    /// The key of a result, from the bytes that identify its two rows.
    pub fn key(&self, [left, right]: Halves) -> Option<Key> {
        match self.result_key {
            ResultKey::None => None,
            ResultKey::Left => Some(Key::from_slice(left)),
            ResultKey::Both | ResultKey::Digest => Some(concat(&[&(left.len() as u32).to_be_bytes(), left, right])),
        }
    }

    /// The cells of a result, from its [key](Self::key) and its two stored rows.
    pub fn cells(&self, key: Option<&Key>, rows: Halves) -> Vec<u8> {
        let mut cells = Vec::with_capacity(rows[LEFT].len() + rows[RIGHT].len() + 48);
        for side in [LEFT, RIGHT] {
            cell::put_row_cells(rows[side], &self.schemas[side].columns, &mut cells);
        }
        if let Some(key) = key.filter(|_| self.result_key == ResultKey::Digest) {
            cell::put_text(format!("{:032x}", u128::from_be_bytes(digest(key))).as_bytes(), &mut cells);
        }
        cells
    }
}
