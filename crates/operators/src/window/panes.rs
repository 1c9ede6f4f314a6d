//! Changes a pane. A row changes one pane, however many windows that is part of.

use pipeline_api::Result;
use pipeline_state::{Entry, StateStore};

use super::aggregate::Accumulator;
use super::span::Span;
use super::spec::WindowSpec;
use super::state::PANES;
use crate::operator::InputRow;

pub struct Pane<'a> {
    group: &'a [u8],
    start: i64,
    pub entry: Entry<Accumulator>,
}

/// What [`Pane::apply`] has done.
#[derive(Clone, Copy, PartialEq)]
pub enum PaneChange {
    /// The row is the pane's first, so the pane has no timer yet.
    Created,
    Updated,
    /// The row was to be taken out, and is not there.
    RowMissing,
}

impl<'a> Pane<'a> {
    #[inline(always)]
    pub fn new(group: &'a [u8], start: i64) -> Self {
        Self { group, start, entry: PANES.entry(group, start) }
    }

    /// Adds the row or takes it out. The accumulator's time is that of the latest row.
    #[inline]
    pub fn apply(&self, spec: &WindowSpec, store: &mut StateStore, row: &InputRow) -> Result<PaneChange> {
        let aggregates = &spec.aggregates;
        let accumulate = |accumulator: &mut Accumulator| {
            let had_rows = !accumulator.is_empty();
            aggregates.apply(accumulator, row);
            if !accumulator.is_empty() && (!had_rows || row.time > accumulator.time()) {
                accumulator.set_time(row.time);
            }
            match had_rows {
                true => PaneChange::Updated,
                false if row.sign < 0 => PaneChange::RowMissing,
                false => PaneChange::Created,
            }
        };
        if !aggregates.keeps_values() {
            return self.entry.update(store, accumulate);
        }

        if !aggregates.record_row(store, self.start, row)? {
            return Ok(PaneChange::RowMissing);
        }
        let mut accumulator = self.entry.get(store)?;
        let change = accumulate(&mut accumulator);
        aggregates.count_values(store, &mut accumulator, self.start, row)?;
        if accumulator.is_empty() && spec.has_single_panes() {
            aggregates.forget_values(store, self.group, Span::instant(self.start))?;
        }
        self.entry.put(store, accumulator)?;
        Ok(change)
    }

    /// Removes the pane with its counted values.
    pub fn remove(&self, spec: &WindowSpec, store: &mut StateStore) -> Result<()> {
        self.entry.remove(store)?;
        spec.aggregates.forget_values(store, self.group, Span::instant(self.start))
    }
}
