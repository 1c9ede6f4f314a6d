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

/// Adds `change` to a value's count, for [`distinct_in_window`].
pub fn count_across_panes(store: &mut StateStore, group: &[u8], value: PaneValue, change: i64) -> Result<()> {
    BY_VALUE.entry(group, value).update(store, |count| count.add(change, &[]))?;
    Ok(())
}

/// How many distinct values an aggregate has in the panes that start within `window`.
pub fn distinct_in_window(store: &StateStore, group: &[u8], aggregate: u16, window: Span) -> Result<i64> {
    let mut last_counted = Key::new();
    let mut count = 0;
    BY_VALUE.scan(store, group, PaneValue { pane: i64::MIN, aggregate, value: &[] }, |found, _| {
        if found.aggregate != aggregate {
            return false;
        }
        if window.contains(found.pane) && *found.value != last_counted[..] {
            last_counted = Key::from_slice(found.value);
            count += 1;
        }
        true
    })?;
    Ok(count)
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
