//! Matches removals with rows that are not in memory, such as those of a table's files.

use std::ops::Range;
use std::sync::Arc;

use crate::changes::Matching;
use crate::digest::Digest;
use crate::reduce::Removal;

/// Decides which rows a set of removals takes, while the rows are offered one at a time.
///
/// The sink searches its rows for [`Self::keys`], and [offers](Self::offer) each one that it finds and that is not yet
/// deleted. The rows of one key must come oldest first. Memory grows with the removals alone, so a sink bounds it by
/// giving consecutive parts of its removals to one matcher each, in order.
pub struct RemovalMatcher {
    matching: Matching,
    keys: Arc<Vec<Digest>>,
    /// The [`Removal::rows_before`] of each removal, sorted by key and then by this number.
    limits: Vec<u64>,
    /// For each key, the part of `limits` that can still take a row.
    open_limits: Vec<Range<u32>>,
    /// For each key, the number of its removals less that of the rows which they have taken.
    balances: Vec<i32>,
}

impl RemovalMatcher {
    pub fn new(mut removals: Vec<Removal<Digest>>, matching: Matching) -> Self {
        removals.sort_unstable();

        let mut keys = Vec::new();
        let mut open_limits = Vec::new();
        let mut balances = Vec::new();
        let mut start = 0;
        for same_key in removals.chunk_by(|left, right| left.key == right.key) {
            let end = start + same_key.len() as u32;
            keys.push(same_key[0].key);
            open_limits.push(start..end);
            balances.push(same_key.len() as i32);
            start = end;
        }

        let limits = removals.iter().map(|removal| removal.rows_before).collect();
        Self { matching, keys: Arc::new(keys), limits, open_limits, balances }
    }

    /// The keys to search for, sorted and distinct. The other methods name a key by its index here.
    /// They are shared, so that a search can go through them while it offers rows.
    pub fn keys(&self) -> Arc<Vec<Digest>> {
        self.keys.clone()
    }

    /// Offers a row with this key, and returns whether a removal takes it. `new_row` is the row's number among the new
    /// rows that [`Removal::rows_before`] counts, or `None` for an older row.
    #[inline]
    pub fn offer(&mut self, key: usize, new_row: Option<u64>) -> bool {
        let open = &mut self.open_limits[key];
        // A removal that came before this row also came before every row that is offered later.
        while open.start < open.end && new_row.is_some_and(|row| self.limits[open.start as usize] <= row) {
            open.start += 1;
        }
        if open.start == open.end {
            return false;
        }

        self.balances[key] -= 1;
        if self.matching == Matching::ByRow {
            open.start += 1;
        }
        true
    }

    /// How many removals should have found a row and have not. A removal by key need not find one, since a re-snapshot
    /// makes one for each row that it reads.
    pub fn unmatched(&self) -> i32 {
        match self.matching {
            Matching::ByKey => 0,
            Matching::ByRow => self.balances.iter().sum(),
        }
    }

    /// Whether this key has lost more rows than it has removals, which means that the key was not unique among the rows.
    pub fn has_taken_duplicates(&self, key: usize) -> bool {
        self.balances[key] < 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_removal_after_two_rows(matching: Matching) -> RemovalMatcher {
        RemovalMatcher::new(vec![Removal { key: Digest::default(), rows_before: 2 }], matching)
    }

    #[test]
    fn a_removal_by_key_takes_every_row_before_it() {
        let mut matcher = one_removal_after_two_rows(Matching::ByKey);
        assert_eq!([None, Some(1), Some(2)].map(|row| matcher.offer(0, row)), [true, true, false]);
        assert!(matcher.has_taken_duplicates(0));
    }

    #[test]
    fn a_removal_without_a_key_takes_one_row() {
        let mut matcher = one_removal_after_two_rows(Matching::ByRow);
        assert_eq!(matcher.unmatched(), 1);
        assert_eq!([None, Some(1)].map(|row| matcher.offer(0, row)), [true, false]);
        assert_eq!(matcher.unmatched(), 0);
    }
}
