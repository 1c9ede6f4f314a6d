//! Runs a trailing window, which gives each row the aggregates of the rows just before it.
//!
//! **Invariant.** Rows enter their group's frame in the order of their times. The group's accumulator has exactly the rows of
//! its frame, which are numbered from `first` up to `end`. If its rows can expire, it has a timer at or before that time.
//!
//! **Crashes.** The rows of one time may take several timers, each of which has set the next. There are no candidates at the
//! end of a piece of work, which comes before every checkpoint.

use ahash::HashSet;
use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, Key, Value, ordered};
use pipeline_state::{StateMap, StateStore, StateValue, Timer};

use super::aggregate::{Accumulator, Aggregates};
use super::span::Span;
use crate::operator::{
    Context, Expiry, InOrder, InputRow, Operator, OperatorProperties, Outcome, RowLayout, TableRow, WaitingRow,
};

/// The tags 3 and 4 belong to the aggregates' counted values.
const GROUPS: StateMap<(), Group> = StateMap::new(1);
/// The time and the arguments of each row of a frame, by its number.
const FRAMES: StateMap<i64, Value> = StateMap::new(2);

/// The actions of timers. The rows of a time are added to their frames, and then given their results.
const ADD: u8 = 0;
const GIVE: u8 = 1;
/// The payload is the group.
const EXPIRE: u8 = 2;

/// Which rows a result covers. Lengths of time are in microseconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Frame {
    /// Those that are up to this long before its own row, and all of the same time.
    Time(i64),
    /// Its own row and the ones before it. A group that has had no row for `ttl` starts again.
    Rows { count: u64, ttl: Option<i64> },
}

#[derive(Default)]
struct Group {
    first: i64,
    end: i64,
    latest_time: i64,
    /// With `first-match`, the number of the group's latest result, and whether that has passed `having`.
    latest_result: u64,
    has_matched: bool,
    accumulator: Accumulator,
}

/// With `first-match`, a result that `having` has not seen yet.
#[derive(Debug, Clone)]
struct Candidate {
    group: Key,
    number: u64,
    /// The number of the group's result before it, and whether that is known to have passed.
    previous: u64,
    follows_match: bool,
}

#[derive(Debug, Clone)]
pub struct Trailing {
    frame: Frame,
    layout: RowLayout,
    aggregates: Aggregates,
    gives_first_matches: bool,
    candidates: Vec<Candidate>,
}

impl Operator for Trailing {
    fn properties(&self) -> OperatorProperties {
        OperatorProperties { closes_at_end: false, ..OperatorProperties::new(Some(GROUPS.tag()), Expiry::Entries) }
    }

    fn apply(&mut self, context: &mut Context, row: &InputRow) -> Result<Outcome> {
        InOrder::hold(context, row, ADD)
    }

    fn on_timer(&mut self, context: &mut Context, timer: Timer) -> Result<()> {
        if timer.action == EXPIRE {
            return self.expire(context, timer);
        }
        let page = InOrder::due(context, timer)?;
        page.go_on(context, timer)?;
        if timer.action == GIVE {
            return page.rows.iter().try_for_each(|row| self.give(context, row));
        }
        if let Frame::Rows { .. } = self.frame {
            return page.rows.iter().try_for_each(|row| self.add(context, row).and_then(|()| self.give(context, row)));
        }

        page.rows.iter().try_for_each(|row| self.add(context, row))?;
        match (&page.next, timer.payload) {
            (Some(_), _) => Ok(()),
            (None, []) => page.rows.iter().try_for_each(|row| self.give(context, row)),
            (None, _) => context.set_timer(Timer { action: GIVE, payload: &[], ..timer }),
        }
    }

    /// Of the results that pass `having` one after another in a group, only the first is kept.
    fn end_piece(&mut self, context: &mut Context) -> Result<()> {
        if !self.gives_first_matches {
            return Ok(());
        }
        let candidates = std::mem::take(&mut self.candidates);
        let mut passed = HashSet::default();
        context.finish_batch(|context, index| {
            let Some(candidate) = candidates.get(index) else { return Ok(true) };
            passed.insert(candidate.number);
            GROUPS.entry(&candidate.group, ()).update(&mut context.store, |group| {
                group.has_matched |= group.latest_result == candidate.number;
            })?;
            Ok(!candidate.follows_match && !passed.contains(&candidate.previous))
        })
    }
}

impl Trailing {
    /// The aggregates must be able to take rows out.
    pub fn new(frame: Frame, layout: RowLayout, aggregates: Aggregates, gives_first_matches: bool) -> Self {
        Self { frame, layout, aggregates, gives_first_matches, candidates: Vec::new() }
    }

    /// How long after its time a row leaves its frame, if time alone can make it.
    fn lifetime(&self) -> Option<i64> {
        match self.frame {
            Frame::Time(size) => Some(size),
            Frame::Rows { ttl, .. } => ttl,
        }
    }

    fn add(&self, context: &mut Context, waiting: &WaitingRow) -> Result<()> {
        let row = waiting.as_input();
        let arguments = TableRow::read(row.payload).arguments;
        let entry = GROUPS.entry(row.key, ());
        let mut group = entry.get(&context.store)?;
        if let Some(lifetime) = self.lifetime().filter(|_| group.accumulator.is_empty()) {
            context.set_timer(Timer { time: row.time + lifetime + 2, action: EXPIRE, payload: row.key })?;
        }

        let is_stale = self.lifetime().is_some_and(|lifetime| group.latest_time + lifetime < row.time);
        self.evict(&mut context.store, row.key, &mut group, |time, rows| match self.frame {
            Frame::Time(size) => time < row.time - size,
            Frame::Rows { count, .. } => is_stale || rows >= count,
        })?;
        if is_stale {
            group = Group::default();
        }
        let counted = InputRow { time: group.end, payload: arguments, ..row };
        self.count(&mut context.store, &mut group, &counted)?;
        FRAMES
            .entry(row.key, group.end)
            .put(&mut context.store, Value::from_vec([&ordered(row.time), arguments].concat()))?;
        group.end += 1;
        group.latest_time = row.time;
        entry.put(&mut context.store, group)
    }

    /// Takes out the oldest rows for as long as `has_left` says so. It is given a row's time, and how many rows there are.
    fn evict(
        &self,
        store: &mut StateStore,
        key: &[u8],
        group: &mut Group,
        has_left: impl Fn(i64, u64) -> bool,
    ) -> Result<()> {
        while group.first < group.end {
            let entry = FRAMES.entry(key, group.first);
            let stored = entry.get(store)?;
            let mut stored = Cursor::new(&stored);
            let time = stored.ordered();
            if !has_left(time, (group.end - group.first) as u64) {
                break;
            }
            self.count(
                store,
                group,
                &InputRow { input: 0, key, time: group.first, payload: stored.rest(), sign: -1, is_update: false },
            )?;
            entry.remove(store)?;
            group.first += 1;
        }
        Ok(())
    }

    /// The row has its number for a time, so that FIRST_VALUE and LAST_VALUE tell rows of one time apart.
    fn count(&self, store: &mut StateStore, group: &mut Group, row: &InputRow) -> Result<()> {
        self.aggregates.apply(&mut group.accumulator, row);
        if self.aggregates.keeps_values() {
            self.aggregates.count_values(store, &mut group.accumulator, Span::ALL_TIME.start, row)?;
        }
        Ok(())
    }

    fn give(&mut self, context: &mut Context, waiting: &WaitingRow) -> Result<()> {
        let row = waiting.as_input();
        let entry = GROUPS.entry(row.key, ());
        let mut group = entry.get(&context.store)?;
        let mut cells = self.layout.cells(row.key, TableRow::read(row.payload).columns);
        self.aggregates.put_results(&context.store, &group.accumulator, row.key, Span::ALL_TIME, &mut cells)?;
        context.results.push(None, Some(&cells), row.time);

        if self.gives_first_matches {
            let number = u64::from_be_bytes(context.next_arrival());
            let previous = std::mem::replace(&mut group.latest_result, number);
            let follows_match = std::mem::take(&mut group.has_matched);
            self.candidates.push(Candidate { group: Key::from_slice(row.key), number, previous, follows_match });
            entry.put(&mut context.store, group)?;
        }
        waiting.release(context)
    }

    /// Removes a group whose rows have all left. A row does not move its group's timer, which moves on here.
    fn expire(&self, context: &mut Context, timer: Timer) -> Result<()> {
        let entry = GROUPS.entry(timer.payload, ());
        let mut group = entry.get(&context.store)?;
        // The rows at the very end of its lifetime have their timer a microsecond later, and must find the group.
        let expires_at = group.latest_time + self.lifetime().unwrap_or(0) + 2;
        if !group.accumulator.is_empty() && expires_at > timer.time {
            return context.set_timer(Timer { time: expires_at, ..timer });
        }
        self.evict(&mut context.store, timer.payload, &mut group, |_, _| true)?;
        entry.remove(&mut context.store)
    }
}

/// The numbers, the flag, and then the accumulator. A group with no rows has no bytes.
impl StateValue for Group {
    type Ref<'a> = ();

    fn view_of(_: &[u8]) {}

    fn from_bytes(bytes: Value) -> Self {
        let mut bytes = Cursor::new(&bytes);
        let mut number = || i64::from_be_bytes(bytes.array());
        let (first, end, latest_time, latest_result) = (number(), number(), number(), number() as u64);
        let has_matched = bytes.byte() != 0;
        let accumulator = Accumulator::from_bytes(Value::from_slice(bytes.rest()));
        Self { first, end, latest_time, latest_result, has_matched, accumulator }
    }

    fn into_bytes(self) -> Value {
        let mut bytes = Value::new();
        if !self.accumulator.is_empty() {
            for number in [self.first, self.end, self.latest_time, self.latest_result as i64] {
                bytes.extend_from_slice(&number.to_be_bytes());
            }
            bytes.push(self.has_matched.into());
            bytes.extend_from_slice(&self.accumulator.into_bytes());
        }
        bytes
    }
}
