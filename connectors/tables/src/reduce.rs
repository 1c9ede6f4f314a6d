//! Nets the changes that a sink has buffered.

use std::collections::HashMap;
use std::hash::Hash;

use crate::changes::Matching;

/// The removal of the rows with one key, and its place among the new rows.
///
/// `Key` is any value that stands for a row's [identity columns](crate::identity_columns). A sink that must name the key
/// to its server uses the key's values, and one that only compares keys may use a [`crate::Digest`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Removal<Key> {
    pub key: Key,
    /// The removal applies to the table's older rows, and to this many of the new rows, counted from the first.
    pub rows_before: u64,
}

/// The net effect of a run of changes. A sink gets it by applying `removed` to its older rows, and then adding the kept
/// rows in any order. A sink that updates in place may leave out the removals of keys that have a kept row.
#[derive(Debug, PartialEq)]
pub struct Reduction<Key> {
    /// The removals that concern older rows, in their order. With [`Matching::ByKey`] these are all removals, so a key
    /// may repeat. With [`Matching::ByRow`] they are those that found no new row, and each takes one older row.
    pub removed: Vec<Key>,
    /// Whether each new row has been removed again. The rows after the last entry have not.
    is_cancelled: Vec<bool>,
}

impl<Key> Reduction<Key> {
    /// Whether the new row with this number is still there after all removals.
    pub fn is_kept(&self, row: usize) -> bool {
        self.is_cancelled.get(row) != Some(&true)
    }
}

/// Applies removals to the new rows that came before them.
///
/// `rows` has the key of each new row, in order. It may end after the last row that precedes a removal, so changes
/// without removals need no keys at all. `removals` must be in their order too.
///
/// Time and memory grow with the input alone. A sink bounds them by reducing whenever its buffer is full, since applying
/// the reductions of consecutive runs in turn has the same effect as applying that of the whole.
pub fn reduce<Key: Clone + Eq + Hash>(rows: &[Key], removals: &[Removal<Key>], matching: Matching) -> Reduction<Key> {
    let mut reduction = Reduction { removed: Vec::new(), is_cancelled: vec![false; rows.len()] };
    let mut live_rows = HashMap::<&Key, Vec<usize>>::new();
    let mut next_row = 0;

    for removal in removals {
        while (next_row as u64) < removal.rows_before {
            live_rows.entry(&rows[next_row]).or_default().push(next_row);
            next_row += 1;
        }

        match matching {
            Matching::ByKey => {
                for row in live_rows.remove(&removal.key).unwrap_or_default() {
                    reduction.is_cancelled[row] = true;
                }
                reduction.removed.push(removal.key.clone());
            }
            Matching::ByRow => match live_rows.get_mut(&removal.key).and_then(Vec::pop) {
                Some(row) => reduction.is_cancelled[row] = true,
                None => reduction.removed.push(removal.key.clone()),
            },
        }
    }
    reduction
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept_rows(reduction: &Reduction<&str>, count: usize) -> Vec<usize> {
        (0..count).filter(|&row| reduction.is_kept(row)).collect()
    }

    #[test]
    fn a_key_keeps_only_its_last_row() {
        let removals = [Removal { key: "a", rows_before: 2 }, Removal { key: "b", rows_before: 3 }];
        let reduction = reduce(&["a", "b", "a"], &removals, Matching::ByKey);
        assert_eq!(kept_rows(&reduction, 4), [2, 3]);
        assert_eq!(reduction.removed, ["a", "b"]);
    }

    #[test]
    fn without_a_key_a_removal_takes_one_equal_row_that_came_before_it() {
        let removals = [Removal { key: "a", rows_before: 2 }, Removal { key: "b", rows_before: 2 }];
        let reduction = reduce(&["a", "a", "b"], &removals, Matching::ByRow);
        assert_eq!(kept_rows(&reduction, 3), [0, 2]);
        assert_eq!(reduction.removed, ["b"]);
    }
}
