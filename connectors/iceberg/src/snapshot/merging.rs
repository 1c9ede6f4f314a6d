//! Chooses the small files or manifests that are worth merging.

/// Returns the items to merge, the lightest first. One that outweighs all the lighter ones together is left out, so
/// that it is written again only after as much has come since. But none is left out of a whole that weighs at most
/// `cheap`.
pub fn worth_merging<T>(mut items: Vec<T>, weight: impl Fn(&T) -> u64, cheap: u64) -> Vec<T> {
    items.sort_by_key(&weight);
    let mut total: u64 = items.iter().map(&weight).sum();
    while let Some(heaviest) = items.pop_if(|heaviest| total > cheap && 2 * weight(heaviest) > total) {
        total -= weight(&heaviest);
    }
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_the_smallest_keeps_both_the_count_and_the_rewriting_low() {
        let mut sizes = Vec::<u64>::new();
        let mut rewritten = 0;
        let mut most = 0;
        for _ in 0..100_000 {
            sizes.push(1);
            sizes.sort_unstable();
            let merged = worth_merging(sizes.clone(), |size| *size, 0);
            if merged.len() >= 10 {
                rewritten += merged.iter().sum::<u64>();
                sizes.splice(..merged.len(), [merged.iter().sum()]);
            }
            most = most.max(sizes.len());
        }
        assert!(most < 30 && rewritten < 20 * 100_000, "{most} {rewritten}");
    }
}
