//! How much memory one store may fill, among several that have one budget.
//!
//! **Invariant.** A store can always have its equal share. It grows past that only while the others leave theirs unused.
//! Once they need it, the store freezes its entries at its next write or checkpoint. Until those are in a run, the stores
//! together may be over their budget.

use std::sync::atomic::Ordering::Relaxed;

use crate::config::{MemoryPool, StateConfig};

/// A store tells the others of its memory each time that it has grown by this much.
const STEP_BYTES: usize = 1 << 20;

pub struct Share {
    own: usize,
    pool: MemoryPool,
    /// This store's part of what the pool counts as used.
    reported: usize,
    /// The size of its entries at which the store must call [`Self::is_exceeded`] again.
    pub next_check: usize,
}

impl Share {
    pub fn new(config: &StateConfig) -> Self {
        Self { own: config.memory, pool: config.pool.clone(), reported: 0, next_check: 0 }
    }

    /// Whether the entries must be frozen. They may fill half of the share, since the rest is for those frozen before.
    pub fn is_exceeded(&mut self, entry_bytes: usize, frozen_bytes: usize) -> bool {
        let others = self.report(entry_bytes + frozen_bytes);
        let total = self.own.saturating_mul(self.pool.stores);
        let limit = self.own.max(total.saturating_sub(2 * others)) / 2;
        let is_exceeded = entry_bytes > limit;
        self.next_check = if is_exceeded { 0 } else { limit.min(entry_bytes + STEP_BYTES) };
        is_exceeded
    }

    /// Returns how much the other stores use.
    fn report(&mut self, bytes: usize) -> usize {
        let earlier = std::mem::replace(&mut self.reported, bytes);
        self.pool.used.fetch_add(bytes.wrapping_sub(earlier), Relaxed) - earlier
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.report(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_has_what_the_others_leave_and_at_least_its_share() {
        let config = StateConfig::scratch("".as_ref(), 4000).divided_by(2).divided_by(2);
        let mut first = Share::new(&config);
        let mut second = Share::new(&config);
        assert!(!first.is_exceeded(2000, 0) && first.is_exceeded(2001, 0));
        assert!(!second.is_exceeded(500, 0) && second.is_exceeded(501, 0));
        assert!(first.is_exceeded(1600, 0) && !first.is_exceeded(1400, 0));
        drop(second);
        assert!(!first.is_exceeded(2000, 0));
    }
}
