//! Accumulators: the bytes that hold a pane's aggregates, and the counted values that some need beside them.
//!
//! An accumulator has its number of rows, a time and a flag that its owner uses, a slot for each count and sum, and then
//! each extreme after its length. An extreme is kept as a rank, in which the one that wins sorts first.

use std::ops::Range;

use pipeline_api::Result;

use pipeline_state::bytes::{self, Cursor, add_count, ordered, tag};
use super::cell;
use super::grid::Span;
use pipeline_state::store::{Key, StateStore, Value};
use super::sum::{ExactSum, FloatSum};
use super::wide_sum::WideSum;

const ROWS: usize = 0;
const TIME: usize = 8;
const FLAG: usize = 16;
const HEADER_BYTES: usize = 17;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Function {
    /// `COUNT(*)`. Every other one has an argument, and passes over NULL.
    Rows,
    Count,
    CountDistinct,
    Sum {
        is_integer: bool,
    },
    Mean {
        more_digits: u8,
    },
    FloatSum {
        is_mean: bool,
    },
    /// Takes the place of a `FloatSum` where rows are taken out again.
    WideSum {
        is_mean: bool,
    },
    /// MIN and MAX, or by time FIRST_VALUE and LAST_VALUE.
    Extreme {
        is_by_time: bool,
        is_greatest: bool,
    },
}

impl Function {
    fn slot_bytes(self) -> usize {
        match self {
            Self::Rows | Self::Extreme { .. } => 0,
            Self::Count | Self::CountDistinct => 8,
            Self::Sum { .. } | Self::Mean { .. } => ExactSum::BYTES,
            Self::FloatSum { .. } => FloatSum::BYTES,
            Self::WideSum { .. } => WideSum::BYTES,
        }
    }
}

/// A row that is added or, with a `sign` of -1, taken out.
#[derive(Clone, Copy)]
pub struct Contribution<'a> {
    pub group: &'a [u8],
    pub time: i64,
    /// A cell for each argument, and then perhaps the row's key.
    pub arguments: &'a [u8],
    pub sign: i64,
}

/// What a window is made of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Panes {
    /// Its distinct values can be counted as they come.
    One,
    Several,
    /// A session. Its extremes are found again from its rows.
    Rows,
}

#[derive(Debug, Clone)]
pub struct Aggregates {
    /// Each with the offset of its slot or, for an extreme, its number among those.
    slots: Vec<(Function, usize)>,
    fixed_bytes: usize,
    extremes: usize,
    retracts: bool,
    panes: Panes,
    /// Some rows were there before the state, or will outlast it. Each is then recorded, so that no other is taken out.
    pub records_rows: bool,
}

fn number(accumulator: &[u8], at: usize) -> i64 {
    i64::from_le_bytes(Cursor(accumulator.get(at..).unwrap_or_default()).array())
}

#[inline]
fn add_number(accumulator: &mut [u8], at: usize, change: i64) {
    let sum = number(accumulator, at) + change;
    accumulator[at..at + 8].copy_from_slice(&sum.to_le_bytes());
}

pub fn time_of(accumulator: &[u8]) -> i64 {
    number(accumulator, TIME)
}

pub fn set_time(accumulator: &mut [u8], time: i64) {
    accumulator[TIME..FLAG].copy_from_slice(&time.to_le_bytes());
}

pub fn is_flagged(accumulator: &[u8]) -> bool {
    accumulator.get(FLAG) == Some(&1)
}

pub fn set_flag(accumulator: &mut [u8]) {
    accumulator[FLAG] = 1;
}

fn rank(cell: &[u8], time: Option<i64>, is_greatest: bool) -> Key {
    let mut rank = bytes::key(&[time.map(ordered).as_ref().map_or(&[], |time| time), cell]);
    rank.iter_mut().filter(|_| is_greatest).for_each(|byte| *byte = !*byte);
    rank
}

impl Aggregates {
    pub fn new(functions: &[Function], retracts: bool, panes: Panes) -> Self {
        let mut slots = Vec::new();
        let mut fixed_bytes = HEADER_BYTES;
        let mut extremes = 0;
        for &function in functions {
            let is_extreme = matches!(function, Function::Extreme { .. });
            slots.push((function, if is_extreme { extremes } else { fixed_bytes }));
            extremes += usize::from(is_extreme);
            fixed_bytes += function.slot_bytes();
        }
        Self { slots, fixed_bytes, extremes, retracts, panes, records_rows: false }
    }

    /// Makes its sums of doubles exact, if rows can be taken out of them. That changes the accumulators' layout.
    pub fn widen_sums(&mut self) {
        let widened = |&(function, _): &(Function, usize)| match function {
            Function::FloatSum { is_mean } if self.retracts => Function::WideSum { is_mean },
            other => other,
        };
        *self = Self::new(&self.slots.iter().map(widened).collect::<Vec<_>>(), self.retracts, self.panes);
    }

    fn counts_distinct(&self) -> bool {
        self.slots.iter().any(|(function, _)| *function == Function::CountDistinct)
    }

    /// Whether [`Aggregates::count_values`] has anything to do.
    pub fn keeps_values(&self) -> bool {
        self.counts_distinct()
            || (self.retracts && (self.extremes > 0 || self.records_rows) && self.panes != Panes::Rows)
    }

    fn extreme(&self, accumulator: &[u8], number: usize) -> Range<usize> {
        let mut rest = Cursor(&accumulator[self.fixed_bytes..]);
        let length = (0..=number).fold(0, |_, _| rest.sized().len());
        let end = accumulator.len() - rest.0.len();
        end - length..end
    }

    fn set_extreme(&self, accumulator: &mut Value, number: usize, rank: &[u8]) {
        let old = self.extreme(accumulator, number);
        accumulator[old.start - 4..old.start].copy_from_slice(&(rank.len() as u32).to_be_bytes());
        accumulator.drain(old.clone());
        accumulator.insert_from_slice(old.start, rank);
    }

    fn offer_extreme(&self, accumulator: &mut Value, (function, number): (Function, usize), rank: &[u8]) {
        let held = &accumulator[self.extreme(accumulator, number)];
        let wins = match function {
            _ if held.is_empty() || rank.is_empty() => held.is_empty(),
            // Rows of one instant count in the order of their coming, unless one may be taken out again.
            Function::Extreme { is_by_time: true, is_greatest } if !self.retracts => {
                rank[..8] < held[..8] || (is_greatest && rank[..8] == held[..8])
            }
            _ => rank < held,
        };
        if wins {
            self.set_extreme(accumulator, number, rank);
        }
    }

    /// Each function that has a value in this row, with its index and that value.
    #[inline]
    fn arguments<'a>(&'a self, row: &Contribution<'a>) -> impl Iterator<Item = (usize, (Function, usize), &'a [u8])> {
        let mut cells = Cursor(row.arguments);
        let slots = self.slots.iter().enumerate().filter(|(_, (function, _))| *function != Function::Rows);
        slots
            .map(move |(index, slot)| (index, *slot, cell::next(&mut cells)))
            .filter(|(.., cell)| *cell != [cell::NULL])
    }

    /// An empty accumulator has no rows, and one that loses its last row becomes empty.
    #[inline]
    pub fn apply(&self, accumulator: &mut Value, row: &Contribution) {
        if accumulator.is_empty() {
            accumulator.resize(self.fixed_bytes + 4 * self.extremes, 0);
        }
        add_number(accumulator, ROWS, row.sign);
        for (_, slot @ (function, at), cell) in self.arguments(row) {
            match function {
                Function::Count => add_number(accumulator, at, row.sign),
                Function::Sum { .. } | Function::Mean { .. } => {
                    ExactSum::of(cell::as_exact(cell), row.sign).add_to(&mut accumulator[at..])
                }
                Function::FloatSum { .. } => {
                    FloatSum::of(cell::as_float(cell), row.sign).add_to(&mut accumulator[at..])
                }
                Function::WideSum { .. } => WideSum::of(cell::as_float(cell), row.sign).add_to(&mut accumulator[at..]),
                Function::Extreme { is_by_time, is_greatest } if row.sign > 0 => {
                    self.offer_extreme(accumulator, slot, &rank(cell, is_by_time.then_some(row.time), is_greatest));
                }
                _ => {}
            }
        }
        if number(accumulator, ROWS) <= 0 {
            accumulator.clear();
        }
    }

    /// Comes before [`Aggregates::apply`]. Returns `false` for a row that cannot be taken out, because it was never added.
    pub fn record_row(&self, store: &mut StateStore, pane: i64, row: &Contribution) -> Result<bool> {
        if !(self.records_rows && self.retracts) {
            return Ok(true);
        }
        let is_timed =
            self.slots.iter().any(|(function, _)| matches!(function, Function::Extreme { is_by_time: true, .. }));
        let digest = bytes::digest(&bytes::key(&[&ordered(if is_timed { row.time } else { 0 }), row.arguments]));
        let key = bytes::key(&[&[tag::PANE_VALUE], row.group, &ordered(pane), &u16::MAX.to_be_bytes(), &digest]);
        store.update(&key, |value| add_count(value, row.sign, &[]) >= 0)
    }

    /// Follows [`Aggregates::apply`] for the pane that starts at `pane`.
    pub fn count_values(
        &self,
        store: &mut StateStore,
        accumulator: &mut Value,
        pane: i64,
        row: &Contribution,
    ) -> Result<()> {
        for (index, (function, at), cell) in self.arguments(row) {
            let index = (index as u16).to_be_bytes();
            let prefix = || bytes::key(&[&[tag::PANE_VALUE], row.group, &ordered(pane), &index]);
            let mut count = |parts: &[&[u8]]| store.update(&bytes::key(parts), |value| add_count(value, row.sign, &[]));
            match function {
                Function::CountDistinct if self.panes == Panes::One => {
                    let has_come_or_gone = count(&[&prefix(), cell])? == row.sign.max(0);
                    if has_come_or_gone && !accumulator.is_empty() {
                        add_number(accumulator, at, row.sign);
                    }
                }
                Function::CountDistinct => _ = count(&[&[tag::GROUP_VALUE], row.group, &index, cell, &ordered(pane)])?,
                Function::Extreme { is_by_time, is_greatest } if self.retracts && self.panes != Panes::Rows => {
                    let prefix = prefix();
                    let rank = rank(cell, is_by_time.then_some(row.time), is_greatest);
                    if count(&[&prefix, &rank])? == 0
                        && !accumulator.is_empty()
                        && accumulator[self.extreme(accumulator, at)] == rank[..]
                    {
                        let next = store.page(&prefix, &bytes::key(&[&prefix, &rank]), 1, |_, _| true)?;
                        self.set_extreme(accumulator, at, next.first().map_or(&[], |(key, _)| &key[prefix.len()..]));
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Removes the counted values of the panes that start within `span`.
    pub fn forget_values(&self, store: &mut StateStore, group: &[u8], span: Span) -> Result<()> {
        if !self.keeps_values() {
            return Ok(());
        }
        let (prefix, [from, end]) = (
            bytes::key(&[&[tag::PANE_VALUE], group]),
            [span.start, span.end].map(|time| bytes::timed_key(tag::PANE_VALUE, group, time)),
        );
        store.for_each((&prefix, &from), |key| *key < end[..], |store, key, _| store.remove(key))?;
        let prefix = bytes::key(&[&[tag::GROUP_VALUE], group]);
        let is_within = |key: &[u8]| (span.start..span.end).contains(&bytes::split_timed(key).1);
        store.for_each(
            (&prefix, &prefix),
            |_| true,
            |store, key, _| if is_within(key) { store.remove(key) } else { Ok(()) },
        )
    }

    /// `other` has the later rows. The time stays, and either's flag counts.
    pub fn merge(&self, accumulator: &mut Value, other: &[u8]) {
        if accumulator.is_empty() {
            return accumulator.extend_from_slice(other);
        }
        add_number(accumulator, ROWS, number(other, ROWS));
        accumulator[FLAG] |= other[FLAG];
        for &slot @ (function, at) in &self.slots {
            match function {
                Function::Rows | Function::CountDistinct => {}
                Function::Count => add_number(accumulator, at, number(other, at)),
                Function::Sum { .. } | Function::Mean { .. } => {
                    ExactSum::read(&other[at..]).add_to(&mut accumulator[at..])
                }
                Function::FloatSum { .. } => FloatSum::read(&other[at..]).add_to(&mut accumulator[at..]),
                Function::WideSum { .. } => WideSum::read(&other[at..]).add_to(&mut accumulator[at..]),
                Function::Extreme { .. } => self.offer_extreme(accumulator, slot, &other[self.extreme(other, at)]),
            }
        }
    }

    /// Adds a cell for each aggregate of a window that has rows.
    pub fn put_results(
        &self,
        store: &StateStore,
        accumulator: &[u8],
        group: &[u8],
        window: Span,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        for (index, &(function, at)) in self.slots.iter().enumerate() {
            match function {
                Function::Rows => cell::put_integer(number(accumulator, ROWS), out),
                Function::CountDistinct if self.panes != Panes::One => {
                    cell::put_integer(count_distinct(store, group, index, window)?, out)
                }
                Function::Count | Function::CountDistinct => cell::put_integer(number(accumulator, at), out),
                Function::Sum { is_integer } => ExactSum::read(&accumulator[at..]).put_total(is_integer, out),
                Function::Mean { more_digits } => ExactSum::read(&accumulator[at..]).put_mean(more_digits, out),
                Function::FloatSum { is_mean } => FloatSum::read(&accumulator[at..]).put(is_mean, out),
                Function::WideSum { is_mean } => WideSum::read(&accumulator[at..]).put(is_mean, out),
                Function::Extreme { is_by_time, is_greatest } => match &accumulator[self.extreme(accumulator, at)] {
                    [] => out.push(cell::NULL),
                    rank => out.extend(
                        rank.iter()
                            .skip(if is_by_time { 8 } else { 0 })
                            .map(|byte| if is_greatest { !byte } else { *byte }),
                    ),
                },
            }
        }
        Ok(())
    }
}

fn count_distinct(store: &StateStore, group: &[u8], index: usize, window: Span) -> Result<i64> {
    let prefix = bytes::key(&[&[tag::GROUP_VALUE], group, &(index as u16).to_be_bytes()]);
    let mut last = Key::new();
    let mut count = 0;
    store.scan(&prefix, &prefix, |key, _| {
        let (value, pane) = bytes::split_timed(key);
        if (window.start..window.end).contains(&pane) && *value != last[..] {
            (last, count) = (Key::from_slice(value), count + 1);
        }
        true
    })?;
    Ok(count)
}
