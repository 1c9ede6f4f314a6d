//! The values that some aggregates count in the store, because no accumulator of a bounded size could do for them.

use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, Key, ordered};
use pipeline_state::{Counted, KeyPrefix, StateKey, StateMap, StateStore};

use crate::window::span::Span;

/// The values of each pane, for extremes that can be taken out and for the distinct values of a window of one pane.
const BY_PANE: StateMap<PaneFirst, Counted> = StateMap::new(3);
/// The values of lists and percentiles, and the distinct values of windows of several panes. One value's panes are next to each other.
const BY_VALUE: StateMap<ValueFirst, Counted> = StateMap::new(4);

/// One value of one aggregate, in the pane that starts at `pane`.
#[derive(Clone, Copy)]
pub struct PaneValue<'a> {
    pub pane: i64,
    /// The index of the aggregate.
    pub aggregate: u16,
    pub value: &'a [u8],
}

struct PaneFirst;

impl StateKey for PaneFirst {
    type Ref<'a> = PaneValue<'a>;

    fn encode(prefix: KeyPrefix, key: PaneValue<'_>) -> Key {
        prefix.followed_by(&[&ordered(key.pane), &key.aggregate.to_be_bytes(), key.value])
    }

    fn decode(bytes: &[u8]) -> PaneValue<'_> {
        let mut bytes = Cursor::new(bytes);
        PaneValue { pane: bytes.ordered(), aggregate: u16::from_be_bytes(bytes.array()), value: bytes.rest() }
    }
}

struct ValueFirst;

impl StateKey for ValueFirst {
    type Ref<'a> = PaneValue<'a>;

    fn encode(prefix: KeyPrefix, key: PaneValue<'_>) -> Key {
        prefix.followed_by(&[&key.aggregate.to_be_bytes(), key.value, &ordered(key.pane)])
    }

    fn decode(bytes: &[u8]) -> PaneValue<'_> {
        let mut bytes = Cursor::new(bytes);
        let aggregate = u16::from_be_bytes(bytes.array());
        let value = bytes.take(bytes.rest().len().saturating_sub(size_of::<i64>()));
        PaneValue { pane: bytes.ordered(), aggregate, value }
    }
}

/// Adds `change` to a value's count within its pane, and returns the new count.
pub fn count_in_pane(store: &mut StateStore, group: &[u8], value: PaneValue, change: i64) -> Result<i64> {
    BY_PANE.entry(group, value).update(store, |count| count.add(change, &[]))
}

/// The least value of the same pane and aggregate that is not less than this one. It is empty if there is none.
pub fn next_in_pane(store: &StateStore, group: &[u8], from: PaneValue) -> Result<Key> {
    let mut next = Key::new();
    BY_PANE.scan(store, group, from, |found, _| {
        if found.pane == from.pane && found.aggregate == from.aggregate {
            next = Key::from_slice(found.value);
        }
        false
    })?;
    Ok(next)
}

/// Adds `change` to a value's count for [`distinct_in_window`], and returns the new count.
pub fn count_across_panes(store: &mut StateStore, group: &[u8], value: PaneValue, change: i64) -> Result<i64> {
    BY_VALUE.entry(group, value).update(store, |count| count.add(change, &[]))
}

pub struct Distinct {
    pub values: i64,
    /// The start of the window's last pane that has a value, and that of the first such pane after the window.
    pub latest: i64,
    pub next: i64,
    /// How many entries were read for this.
    pub scanned: usize,
}

/// Counts the distinct values that an aggregate has in the panes that start within `window`.
pub fn distinct_in_window(store: &StateStore, group: &[u8], aggregate: u16, window: Span) -> Result<Distinct> {
    let mut last_counted = Key::new();
    let mut distinct = Distinct { values: 0, latest: i64::MIN, next: i64::MAX, scanned: 0 };
    BY_VALUE.scan(store, group, PaneValue { pane: i64::MIN, aggregate, value: &[] }, |found, _| {
        if found.aggregate != aggregate {
            return false;
        }
        distinct.scanned += 1;
        if found.pane >= window.end {
            distinct.next = distinct.next.min(found.pane);
        } else if found.pane >= window.start {
            distinct.latest = distinct.latest.max(found.pane);
            if *found.value != last_counted[..] {
                last_counted = Key::from_slice(found.value);
                distinct.values += 1;
            }
        }
        true
    })?;
    Ok(distinct)
}

/// The starts of the nearest other panes that have a value, before and after its own. Panes before `from` are not looked
/// at, and the search ends at an earlier pane that starts at `enough` or later.
pub fn nearest_panes(store: &StateStore, group: &[u8], value: PaneValue, from: i64, enough: i64) -> Result<(i64, i64)> {
    let mut before = i64::MIN;
    let mut after = i64::MAX;
    BY_VALUE.scan(store, group, PaneValue { pane: from, ..value }, |found, _| {
        if found.aggregate != value.aggregate || found.value != value.value {
            return false;
        }
        if found.pane < value.pane {
            before = found.pane;
        } else if found.pane > value.pane {
            after = found.pane;
        }
        before < enough && after == i64::MAX
    })?;
    Ok((before, after))
}

pub struct ValueCount {
    pub value: Vec<u8>,
    pub count: i64,
}

/// An aggregate's values in the panes that start within `window`, in order. Returns `None` if they take over `max_bytes`.
pub fn values_in_window(
    store: &StateStore,
    group: &[u8],
    aggregate: u16,
    window: Span,
    max_bytes: usize,
) -> Result<Option<Vec<ValueCount>>> {
    let mut values = Vec::<ValueCount>::new();
    let mut bytes = 0;
    BY_VALUE.scan(store, group, PaneValue { pane: i64::MIN, aggregate, value: &[] }, |found, counted| {
        match values.last_mut() {
            _ if found.aggregate != aggregate => return false,
            _ if !window.contains(found.pane) => {}
            Some(last) if last.value == found.value => last.count += counted.count,
            _ => {
                bytes += found.value.len();
                values.push(ValueCount { value: found.value.to_vec(), count: counted.count });
            }
        }
        bytes <= max_bytes
    })?;
    Ok((bytes <= max_bytes).then_some(values))
}

/// Removes the values of the panes that start within `span`.
pub fn remove(store: &mut StateStore, group: &[u8], span: Span) -> Result<()> {
    let start_of = |pane| PaneValue { pane, aggregate: 0, value: &[] };
    BY_PANE.remove_range(store, group, start_of(span.start)..start_of(span.end))?;
    BY_VALUE.remove_if(store, group, |value| span.contains(value.pane))
}
