//! Applies removals to the new rows that came before them, while those rows pass in another order.

use std::collections::{BTreeMap, HashMap};

use pipeline_tables::{Digest, Matching, Removal};

pub struct Netting {
    matching: Matching,
    /// How many removals there are with each key and [`Removal::rows_before`].
    removals: BTreeMap<(Digest, u64), usize>,
    /// For each key that is to be marked as deleted, the number of rows before its last deletion.
    deletions: HashMap<Digest, u64>,
}

/// What is left to do to older rows.
pub struct Remainder {
    pub removed: Vec<Digest>,
    /// The last row of each of these keys is to be marked, whether it is old or new.
    pub deleted: Vec<Digest>,
}

impl Netting {
    pub fn new(removals: Vec<Removal<Digest>>, deletions: Vec<Removal<Digest>>, matching: Matching) -> Self {
        let mut counted = BTreeMap::new();
        for Removal { key, rows_before } in removals {
            *counted.entry((key, rows_before)).or_default() += 1;
        }
        let deletions = deletions.into_iter().map(|deletion| (deletion.key, deletion.rows_before)).collect();
        Self { matching, removals: counted, deletions }
    }

    pub fn is_empty(&self) -> bool {
        self.removals.is_empty() && self.deletions.is_empty()
    }

    /// Takes the new row with this number, and returns whether it outlasts the removals.
    pub fn keeps(&mut self, key: Digest, number: u64) -> bool {
        if self.deletions.get(&key).is_some_and(|rows_before| *rows_before <= number) {
            self.deletions.remove(&key);
        }

        // The earliest removal that can take the row is the one that the fewest other rows could use.
        let Some((&taker, count)) = self.removals.range_mut((key, number + 1)..=(key, u64::MAX)).next() else {
            return true;
        };
        if self.matching == Matching::ByRow {
            *count -= 1;
            if *count == 0 {
                self.removals.remove(&taker);
            }
        }
        false
    }

    pub fn finish(self) -> Remainder {
        let removed = self.removals.into_iter().flat_map(|((key, _), count)| std::iter::repeat_n(key, count));
        Remainder { removed: removed.collect(), deleted: self.deletions.into_keys().collect() }
    }
}

#[cfg(test)]
mod tests {
    use pipeline_tables::reduce;

    use super::*;

    #[test]
    fn any_order_of_rows_nets_as_their_own_order_does() {
        let digest = |key: u8| Digest::read(&[key; Digest::BYTES]);
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let matching = if random.bool() { Matching::ByKey } else { Matching::ByRow };
            let mut rows = Vec::new();
            let mut removals = Vec::new();
            for _ in 0..random.usize(..20) {
                let key = digest(random.u8(..3));
                if random.bool() {
                    rows.push(key);
                } else {
                    removals.push(Removal { key, rows_before: rows.len() as u64 });
                }
            }
            let mut expected = reduce(&rows, &removals, matching);
            let mut expected_rows: Vec<_> =
                (0..rows.len()).filter(|row| expected.is_kept(*row)).map(|row| rows[row]).collect();

            let mut numbers: Vec<usize> = (0..rows.len()).collect();
            random.shuffle(&mut numbers);
            let mut netting = Netting::new(removals, Vec::new(), matching);
            let mut kept: Vec<_> =
                numbers.into_iter().filter(|row| netting.keeps(rows[*row], *row as u64)).map(|row| rows[row]).collect();

            kept.sort();
            expected_rows.sort();
            expected.removed.sort();
            assert_eq!((kept, netting.finish().removed), (expected_rows, expected.removed), "seed {seed}");
        }
    }
}
