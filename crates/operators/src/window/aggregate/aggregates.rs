//! Adds rows to an accumulator, takes them out, merges accumulators and reads their results.
//!
//! An extreme is kept as a rank: bytes that sort so that the value which wins comes first.

use pipeline_api::Result;
use pipeline_state::StateStore;
use pipeline_state::bytes::{Cursor, Key, concat, digest, ordered};

use super::accumulator::{Accumulator, ExtremePlace, HEADER_BYTES};
use super::counted_values::{self, PaneValue};
use super::distinct_counts::DistinctCounts;
use super::exact_sum::ExactSum;
use super::float_sum::FloatSum;
use super::function::{Extreme, Function};
use super::lists::{self, MAX_LIST_BYTES};
use super::spread::Spread;
use super::wide_sum::WideSum;
use crate::cell;
use crate::operator::InputRow;
use crate::window::span::Span;

/// The rank of an extreme by time starts with that time.
const TIME_BYTES: usize = 8;
/// Recorded rows are counted as the values of an aggregate with this index.
const RECORDED_ROWS: u16 = u16::MAX;

/// How many panes a window is made of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Panes {
    /// Distinct values can be counted as they come.
    One,
    Several,
    /// The window is a session, whose extremes are found again from its rows.
    None,
}

/// The aggregates of one operator, and the layout of its accumulators.
#[derive(Debug, Clone)]
pub struct Aggregates {
    aggregates: Vec<Aggregate>,
    slots_end: usize,
    extremes: usize,
    retracts: bool,
    panes: Panes,
    records_rows: bool,
    counts_each_value: bool,
    distinct_counts: DistinctCounts,
}

#[derive(Debug, Clone, Copy)]
struct Aggregate {
    function: Function,
    index: u16,
    /// The offset of its slot or, for an extreme, its number among the extremes.
    at: usize,
}

impl Aggregates {
    pub fn new(functions: &[Function], retracts: bool, panes: Panes) -> Self {
        let mut aggregates = Vec::new();
        let mut slots_end = HEADER_BYTES;
        let mut extremes = 0;
        for (index, &function) in functions.iter().enumerate() {
            let is_extreme = matches!(function, Function::Extreme(_));
            aggregates.push(Aggregate {
                function,
                index: index as u16,
                at: if is_extreme { extremes } else { slots_end },
            });
            extremes += usize::from(is_extreme);
            slots_end += slot_bytes(function);
        }
        let counts_each_value = functions.iter().any(|function| function.counts_each_value());
        let distinct_counts = DistinctCounts::default();
        Self {
            aggregates,
            slots_end,
            extremes,
            retracts,
            panes,
            records_rows: false,
            counts_each_value,
            distinct_counts,
        }
    }

    pub fn functions(&self) -> impl Iterator<Item = Function> {
        self.aggregates.iter().map(|aggregate| aggregate.function)
    }

    /// Whether rows can be taken out again.
    pub fn retracts(&self) -> bool {
        self.retracts
    }

    /// Whether the order in which accumulators are merged can change a result.
    pub fn depend_on_order(&self) -> bool {
        self.functions().any(|function| matches!(function, Function::FloatSum { .. }))
    }

    /// Makes sums of doubles exact, so that rows can be taken out of them, and panes be merged in any order. This changes
    /// the layout of the accumulators.
    pub fn widen_sums(&mut self) {
        let widened = |aggregate: &Aggregate| match aggregate.function {
            Function::FloatSum { is_mean } => Function::WideSum { is_mean },
            other => other,
        };
        let functions: Vec<Function> = self.aggregates.iter().map(widened).collect();
        *self = Self { records_rows: self.records_rows, ..Self::new(&functions, self.retracts, self.panes) };
    }

    /// Some rows were there before the state, or will outlast it. Each row is then recorded, so that none is taken out
    /// which was not added.
    pub fn record_every_row(&mut self) {
        self.records_rows = self.retracts;
    }

    /// Whether anything is stored beside the accumulators.
    #[inline]
    pub fn keeps_values(&self) -> bool {
        self.counts_each_value
            || (self.retracts && (self.extremes > 0 || self.records_rows) && self.panes != Panes::None)
    }

    /// Adds the row or takes it out. An accumulator that loses its last row becomes empty.
    #[inline]
    pub fn apply(&self, accumulator: &mut Accumulator, row: &InputRow) {
        if accumulator.is_empty() {
            accumulator.start(self.slots_end, self.extremes);
        }
        accumulator.add_rows(row.sign);
        for (Aggregate { function, at, .. }, value) in self.arguments(row) {
            match function {
                Function::Count => accumulator.add_to_count(at, row.sign),
                Function::Sum { .. } | Function::Mean { .. } => {
                    ExactSum::of(cell::as_exact(value), row.sign).add_to(accumulator.slot_mut(at));
                }
                Function::FloatSum { .. } => {
                    FloatSum::of(cell::as_float(value), row.sign).add_to(accumulator.slot_mut(at))
                }
                Function::WideSum { .. } => {
                    WideSum::of(cell::as_float(value), row.sign).add_to(accumulator.slot_mut(at))
                }
                Function::Extreme(extreme) if row.sign > 0 => {
                    self.offer_extreme(accumulator, extreme, at, &rank(extreme, value, row.time));
                }
                Function::Spread(_) => Spread::add(cell::as_float(value), row.sign, accumulator.slot_mut(at)),
                // `count_values` sees to these.
                Function::CountRows
                | Function::CountDistinct
                | Function::Extreme(_)
                | Function::List(_)
                | Function::Percentile { .. } => {}
            }
        }
        if accumulator.rows() <= 0 {
            accumulator.clear();
        }
    }

    /// This comes before [`Self::apply`]. It returns false for a row that is to be taken out and was never added.
    pub fn record_row(&self, store: &mut StateStore, pane: i64, row: &InputRow) -> Result<bool> {
        if !self.records_rows {
            return Ok(true);
        }
        let is_by_time =
            |aggregate: &Aggregate| matches!(aggregate.function, Function::Extreme(extreme) if extreme.is_by_time);
        let time = if self.aggregates.iter().any(is_by_time) { row.time } else { 0 };
        let id = digest(&concat(&[&ordered(time), row.payload]));
        let value = PaneValue { pane, aggregate: RECORDED_ROWS, value: &id };
        Ok(counted_values::count_in_pane(store, row.key, value, row.sign)? >= 0)
    }

    /// This follows [`Self::apply`], for the pane that starts at `pane`.
    pub fn count_values(
        &self,
        store: &mut StateStore,
        accumulator: &mut Accumulator,
        pane: i64,
        row: &InputRow,
    ) -> Result<()> {
        for (Aggregate { function, index, at }, value) in self.arguments(row) {
            let value = PaneValue { pane, aggregate: index, value };
            match function {
                Function::CountDistinct if self.panes == Panes::One => {
                    let count = counted_values::count_in_pane(store, row.key, value, row.sign)?;
                    let is_first_or_last = if row.sign > 0 { count == 1 } else { count == 0 };
                    if is_first_or_last && !accumulator.is_empty() {
                        accumulator.add_to_count(at, row.sign);
                    }
                }
                Function::CountDistinct => {
                    let count = counted_values::count_across_panes(store, row.key, value, row.sign)?;
                    if count == i64::from(row.sign > 0) {
                        self.distinct_counts.follow(store, row.key, value, row.sign)?;
                    }
                }
                Function::List(_) => _ = counted_values::count_across_panes(store, row.key, value, row.sign)?,
                Function::Percentile { .. } => {
                    let bucket = PaneValue { value: &lists::bucket(value.value), ..value };
                    counted_values::count_across_panes(store, row.key, bucket, row.sign)?;
                }
                Function::Extreme(extreme) if self.retracts && self.panes != Panes::None => {
                    let rank = rank(extreme, value.value, row.time);
                    let ranked = PaneValue { value: &rank, ..value };
                    let is_gone = counted_values::count_in_pane(store, row.key, ranked, row.sign)? == 0;
                    let place = self.extreme_place(at);
                    if is_gone && !accumulator.is_empty() && *accumulator.extreme(place) == rank[..] {
                        accumulator.set_extreme(place, &counted_values::next_in_pane(store, row.key, ranked)?);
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
        self.distinct_counts.forget(group, span);
        counted_values::remove(store, group, span)
    }

    /// Adds an accumulator with later rows. The time stays, and a match of either counts.
    pub fn merge(&self, accumulator: &mut Accumulator, later: Accumulator<&[u8]>) {
        if accumulator.is_empty() {
            *accumulator = later.to_owned();
            return;
        }
        accumulator.add_rows(later.rows());
        if later.has_matched() {
            accumulator.set_matched();
        }
        for &Aggregate { function, at, .. } in &self.aggregates {
            match function {
                Function::CountRows | Function::CountDistinct | Function::List(_) | Function::Percentile { .. } => {}
                Function::Spread(_) => Spread::merge(later.slot(at), accumulator.slot_mut(at)),
                Function::Count => accumulator.add_to_count(at, later.count_at(at)),
                Function::Sum { .. } | Function::Mean { .. } => {
                    ExactSum::read(later.slot(at)).add_to(accumulator.slot_mut(at))
                }
                Function::FloatSum { .. } => FloatSum::read(later.slot(at)).add_to(accumulator.slot_mut(at)),
                Function::WideSum { .. } => WideSum::read(later.slot(at)).add_to(accumulator.slot_mut(at)),
                Function::Extreme(extreme) => {
                    self.offer_extreme(accumulator, extreme, at, later.extreme(self.extreme_place(at)));
                }
            }
        }
    }

    /// Adds a cell for each aggregate of a window that has rows.
    pub fn put_results(
        &self,
        store: &StateStore,
        accumulator: &Accumulator,
        group: &[u8],
        window: Span,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        for &Aggregate { function, index, at } in &self.aggregates {
            let values = || counted_values::values_in_window(store, group, index, window, MAX_LIST_BYTES);
            match function {
                Function::Spread(spread) => spread.put(accumulator.slot(at), out),
                Function::List(list) => list.put(values()?, out),
                Function::Percentile { fraction } => lists::put_percentile(values()?, fraction, out),
                Function::CountRows => cell::put_integer(accumulator.rows(), out),
                Function::CountDistinct if self.panes != Panes::One => {
                    let is_session = self.panes == Panes::None;
                    cell::put_integer(self.distinct_counts.in_window(store, group, index, window, is_session)?, out);
                }
                Function::Count | Function::CountDistinct => cell::put_integer(accumulator.count_at(at), out),
                Function::Sum { is_integer } => ExactSum::read(accumulator.slot(at)).put_total(is_integer, out),
                Function::Mean { more_digits } => ExactSum::read(accumulator.slot(at)).put_mean(more_digits, out),
                Function::FloatSum { is_mean } => FloatSum::read(accumulator.slot(at)).put(is_mean, out),
                Function::WideSum { is_mean } => WideSum::read(accumulator.slot(at)).put(is_mean, out),
                Function::Extreme(extreme) => {
                    put_ranked_cell(extreme, accumulator.extreme(self.extreme_place(at)), out)
                }
            }
        }
        Ok(())
    }

    /// Each aggregate whose argument is not NULL in this row, with that argument's cell.
    #[inline]
    fn arguments<'a>(&'a self, row: &InputRow<'a>) -> impl Iterator<Item = (Aggregate, &'a [u8])> {
        let mut cells = Cursor::new(row.payload);
        let with_argument = self.aggregates.iter().filter(|aggregate| aggregate.function != Function::CountRows);
        with_argument
            .map(move |aggregate| (*aggregate, cell::next(&mut cells)))
            .filter(|(_, value)| *value != [cell::NULL])
    }

    fn extreme_place(&self, number: usize) -> ExtremePlace {
        ExtremePlace { slots_end: self.slots_end, number }
    }

    /// Keeps `rank` if it wins over the one that the accumulator has. An empty rank stands for no value.
    fn offer_extreme(&self, accumulator: &mut Accumulator, extreme: Extreme, number: usize, rank: &[u8]) {
        let place = self.extreme_place(number);
        let current = accumulator.extreme(place);
        let wins = if current.is_empty() || rank.is_empty() {
            current.is_empty()
        } else if extreme.is_by_time && !self.retracts {
            // Rows of one instant count in the order of their coming, unless one may be taken out again.
            let order = rank[..TIME_BYTES].cmp(&current[..TIME_BYTES]);
            order.is_lt() || (order.is_eq() && extreme.is_greatest)
        } else {
            rank < current
        };
        if wins {
            accumulator.set_extreme(place, rank);
        }
    }
}

fn slot_bytes(function: Function) -> usize {
    match function {
        Function::CountRows | Function::Extreme(_) | Function::List(_) | Function::Percentile { .. } => 0,
        Function::Spread(_) => Spread::BYTES,
        Function::Count | Function::CountDistinct => size_of::<i64>(),
        Function::Sum { .. } | Function::Mean { .. } => ExactSum::BYTES,
        Function::FloatSum { .. } => FloatSum::BYTES,
        Function::WideSum { .. } => WideSum::BYTES,
    }
}

fn rank(extreme: Extreme, value: &[u8], time: i64) -> Key {
    let mut rank = if extreme.is_by_time { concat(&[&ordered(time), value]) } else { Key::from_slice(value) };
    if extreme.is_greatest {
        for byte in &mut rank {
            *byte = !*byte;
        }
    }
    rank
}

/// Adds the cell that [`rank`] was given, or NULL for an empty rank.
fn put_ranked_cell(extreme: Extreme, rank: &[u8], out: &mut Vec<u8>) {
    if rank.is_empty() {
        out.push(cell::NULL);
        return;
    }
    let value = if extreme.is_by_time { &rank[TIME_BYTES..] } else { rank };
    let start = out.len();
    out.extend(value.iter().map(|&byte| if extreme.is_greatest { !byte } else { byte }));
    if extreme.is_paired {
        let pair = out.split_off(start);
        out.extend_from_slice(cell::items(&pair).last().unwrap_or(&[cell::NULL]));
    }
}
