//! Remembers how many distinct values the windows of a hot key have, so that a row need not count them all again.
//!
//! **Invariant.** Each count is that of the stored values in its span of panes.
//!
//! **Crashes.** Nothing here is stored. A count that is missing is made again from the values.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ahash::HashMap;
use pipeline_api::{Result, lock};
use pipeline_state::StateStore;
use pipeline_state::bytes::Key;

use super::counted_values::{self, Distinct, PaneValue};
use crate::window::span::Span;

/// Fewer values than this are counted as quickly as their count is kept.
const LEAST_VALUES: usize = if cfg!(debug_assertions) { 2 } else { 32 };
const MOST_COUNTS: usize = 1 << 17;

#[derive(Debug, Default)]
pub struct DistinctCounts(Mutex<Counts>);

#[derive(Debug, Default)]
struct Counts {
    by_group: HashMap<Key, BTreeMap<CountId, Count>>,
    len: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CountId {
    aggregate: u16,
    start: i64,
    /// A session has none, since its end moves on with each row.
    end: Option<i64>,
}

#[derive(Debug)]
struct Count {
    values: i64,
    /// It covers the panes from its start up to this time.
    limit: i64,
    /// None of them starts after this time.
    latest: i64,
}

/// An operator is cloned when it starts, with a state that may be another.
impl Clone for DistinctCounts {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl DistinctCounts {
    pub fn in_window(
        &self,
        store: &StateStore,
        group: &[u8],
        aggregate: u16,
        window: Span,
        is_session: bool,
    ) -> Result<i64> {
        let mut counts = lock(&self.0);
        let id = CountId { aggregate, start: window.start, end: (!is_session).then_some(window.end) };
        if let Some(count) = counts.by_group.get(group).and_then(|counts| counts.get(&id))
            && count.latest < window.end
            && window.end <= count.limit
        {
            return Ok(count.values);
        }

        let Distinct { values, latest, next, scanned } =
            counted_values::distinct_in_window(store, group, aggregate, window)?;
        if counts.len >= MOST_COUNTS {
            *counts = Counts::default();
        }
        if scanned >= LEAST_VALUES {
            let count = Count { values, latest, limit: id.end.unwrap_or(next) };
            let replaced = counts.by_group.entry(Key::from_slice(group)).or_default().insert(id, count);
            counts.len += usize::from(replaced.is_none());
        }
        Ok(values)
    }

    /// A value has come into its pane, if `change` is 1, or has left it, if that is -1. The store has that already.
    pub fn follow(&self, store: &StateStore, group: &[u8], value: PaneValue, change: i64) -> Result<()> {
        let mut counts = lock(&self.0);
        let Some(counts) = counts.by_group.get_mut(group) else { return Ok(()) };
        let covers = |id: &CountId, count: &Count| {
            id.aggregate == value.aggregate && (id.start..count.limit).contains(&value.pane)
        };
        let mut starts = counts.iter().filter(|(id, count)| covers(id, count)).map(|(id, _)| id.start);
        let Some(first_start) = starts.next() else { return Ok(()) };
        let last_start = starts.next_back().unwrap_or(first_start);

        let (before, after) = counted_values::nearest_panes(store, group, value, first_start, last_start)?;
        for (id, count) in counts.iter_mut().filter(|(id, count)| covers(id, count)) {
            count.latest = count.latest.max(value.pane);
            if before < id.start && after >= count.limit {
                count.values += change;
            }
        }
        Ok(())
    }

    /// The values of the panes that start within `span` are removed.
    pub fn forget(&self, group: &[u8], span: Span) {
        let Counts { by_group, len } = &mut *lock(&self.0);
        let Some(counts) = by_group.get_mut(group) else { return };
        *len -= counts.extract_if(.., |id, count| id.start < span.end && span.start < count.limit).count();
        if counts.is_empty() {
            by_group.remove(group);
        }
    }
}
