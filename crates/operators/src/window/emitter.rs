//! What every kind of window has in common: when its result goes out, and how that is revised.
//!
//! No result is stored. One that has gone out is what its window's state gives, so it is computed again just before that
//! state changes, and compared with what the state gives after.

use ahash::HashSet;
use pipeline_api::Result;

use super::aggregate::{Aggregates, Contribution};
use pipeline_state::bytes::{self, tag};
use super::cell;
use super::grid::{Grid, Span};
use super::rule::{Emit, FOREVER};
use super::state::{Outcome, State};
use pipeline_state::store::{Key, StateStore, Value, successor};

/// The kinds of timers. This one's payload is a group.
pub const CLOSE: u8 = 0;
/// Its payload is the key of a pane or a session.
pub const EXPIRE: u8 = 1;
/// Its payload is a key to remove.
pub const FORGET: u8 = 2;

const CLEARED_AT_ONCE: usize = 64;

#[derive(Debug, Clone, Copy)]
pub enum Topology {
    Grid(Grid),
    Sessions { gap: i64 },
    Global { ttl: Option<i64> },
}

#[derive(Debug, Clone)]
pub struct Windows {
    pub layout: Topology,
    pub aggregates: Aggregates,
    pub emit: Emit,
    pub lateness: i64,
    pub retracts: bool,
    /// A session that has had its match, and that the current update has taken a row out of.
    pub emptied_match: Option<(Key, Span)>,
    /// In a grid, that of the last row, and the end of its last window.
    pub last_pane: (Span, i64),
    /// The windows that are changing, each with the result that it had.
    noted: Vec<(Key, Span, Option<Vec<u8>>)>,
    is_noted: HashSet<(Key, Span)>,
    /// For `first-match`, the window of each result that has not been settled.
    candidates: Vec<(Key, Span)>,
}

impl Windows {
    pub fn new(layout: Topology, aggregates: Aggregates, emit: Emit, lateness: i64, retracts: bool) -> Self {
        Self {
            layout,
            aggregates,
            emit,
            lateness,
            retracts,
            emptied_match: None,
            last_pane: (Span { start: 0, end: 0 }, 0),
            noted: Vec::new(),
            is_noted: HashSet::default(),
            candidates: Vec::new(),
        }
    }

    /// Whether its panes are only ever looked up by their keys.
    pub fn has_single_panes(&self) -> bool {
        match self.layout {
            Topology::Grid(grid) => grid.is_tumbling(),
            Topology::Sessions { .. } => false,
            Topology::Global { .. } => true,
        }
    }

    /// Whether a window with this end still takes rows.
    #[inline]
    pub fn is_live(&self, state: &State, end: i64) -> bool {
        end.saturating_add(self.lateness) > state.watermark
    }

    /// Whether closing a window is also the end of its state.
    pub fn expires_on_close(&self) -> bool {
        self.emit == Emit::OnClose && self.lateness == 0
    }

    pub fn expire_after(&self, state: &mut State, end: i64, kind: u8, key: &[u8]) -> Result<()> {
        if self.lateness == FOREVER { Ok(()) } else { state.set_timer(end + self.lateness, kind, key) }
    }

    #[inline]
    pub fn take(&mut self, state: &mut State, row: &Contribution) -> Result<Outcome> {
        match self.layout {
            Topology::Grid(grid) => self.take_into_grid(state, grid, row),
            Topology::Global { ttl } => self.take_into_global(state, ttl, row),
            Topology::Sessions { gap } if row.sign > 0 => self.add_to_session(state, gap, row),
            Topology::Sessions { gap } => self.take_out_of_session(state, gap, row),
        }
    }

    pub fn fire(&mut self, state: &mut State, (time, kind, payload): (i64, u8, &[u8])) -> Result<()> {
        match (kind, self.layout) {
            (FORGET, _) => state.store.remove(payload),
            (CLOSE, Topology::Grid(grid)) => self.close_in_grid(state, grid, payload, time),
            (CLOSE, Topology::Sessions { .. }) => self.close_session(state, payload, time),
            (CLOSE, Topology::Global { .. }) => self.close_global(state, payload),
            (_, Topology::Global { ttl }) => self.expire_global(state, ttl.unwrap_or(0), payload, time),
            _ => self.remove(&mut state.store, payload),
        }
    }

    /// Removes a pane or a session, with all that belongs to it.
    pub fn remove(&self, store: &mut StateStore, key: &[u8]) -> Result<()> {
        let (group, time) = bytes::split_timed(key);
        if let Topology::Sessions { .. } = self.layout {
            return self.remove_session(store, group, time);
        }
        store.remove(key)?;
        self.aggregates.forget_values(store, group, Span { start: time, end: time + 1 })
    }

    /// Removes some of the rows. The results that can still be revised go with them.
    pub fn clear(&mut self, state: &mut State) -> Result<Outcome> {
        state.store.stop_hashing();
        let from = if state.resume.is_empty() { &[tag::PANE][..] } else { &state.resume };
        let page = state.store.page(&[tag::PANE], from, CLEARED_AT_ONCE, |_, _| true)?;
        for (key, accumulator) in &page {
            let (group, time) = bytes::split_timed(key);
            match self.layout {
                _ if self.emit == Emit::FirstMatch => {}
                Topology::Grid(grid) => self.note_pane(state, grid, group, grid.pane(time))?,
                Topology::Sessions { .. } => self.note(state, group, super::sessions::span_of(key, accumulator))?,
                Topology::Global { .. } => self.note(state, group, super::panes::ALL_TIME)?,
            }
            self.remove(&mut state.store, key)?;
        }
        state.resume = page.last().map_or_else(Vec::new, |(key, _)| successor(key).to_vec());
        self.flush(state)?;
        Ok(if page.is_empty() { Outcome::Done } else { Outcome::Unfinished })
    }

    /// Announces a change of this window's state.
    pub fn note(&mut self, state: &State, group: &[u8], window: Span) -> Result<()> {
        let is_shown = match self.emit {
            Emit::OnClose => window.end <= state.watermark,
            Emit::OnChange => true,
            Emit::FirstMatch => state.store.get(&bytes::timed_key(tag::MATCHED, group, window.end))?.is_empty(),
        };
        if is_shown && self.is_noted.insert((Key::from_slice(group), window)) {
            let before = if self.emit == Emit::FirstMatch { None } else { self.result(&state.store, group, window)? };
            self.noted.push((Key::from_slice(group), window, before));
        }
        Ok(())
    }

    /// How many windows have changed since the last flush.
    #[inline]
    pub fn noted(&self) -> usize {
        self.noted.len()
    }

    /// Gives out what the changes since the last flush have done.
    pub fn flush(&mut self, state: &mut State) -> Result<()> {
        for (group, window, before) in std::mem::take(&mut self.noted) {
            let after = self.result(&state.store, &group, window)?;
            let stamp = state.stamp(window.end - 1, 0);
            state.results.push(before.as_deref(), after.as_deref(), stamp, state.sequence);
            let entry = (group, window);
            self.is_noted.remove(&entry);
            self.candidates.extend((self.emit == Emit::FirstMatch && after.is_some()).then_some(entry));
        }
        Ok(())
    }

    /// Makes a batch of the results so far. With `first-match`, those stay whose window has had none.
    pub fn settle(&mut self, state: &mut State) -> Result<()> {
        self.flush(state)?;
        let candidates = std::mem::take(&mut self.candidates);
        state.settle(|state, index| {
            candidates.get(index).map_or(Ok(true), |(group, window)| self.claim(state, group, *window))
        })
    }

    /// Before a change that could hide which windows have had their match.
    pub fn settle_matches(&mut self, state: &mut State) -> Result<()> {
        if self.emit == Emit::FirstMatch { self.settle(state) } else { Ok(()) }
    }

    fn claim(&self, state: &mut State, group: &[u8], window: Span) -> Result<bool> {
        if let Topology::Sessions { .. } = self.layout {
            return super::sessions::claim(&mut state.store, group, window);
        }
        let key = bytes::timed_key(tag::MATCHED, group, window.end);
        let is_first = state.store.get(&key)?.is_empty();
        if is_first {
            state.store.put(&key, &[1])?;
            if let Topology::Grid(_) = self.layout {
                self.expire_after(state, window.end, FORGET, &key)?;
            }
        }
        Ok(is_first)
    }

    fn result(&self, store: &StateStore, group: &[u8], window: Span) -> Result<Option<Vec<u8>>> {
        let accumulator = match self.layout {
            Topology::Sessions { .. } => super::sessions::accumulator(store, group, window)?,
            _ => self.merge_panes(store, group, window)?.0,
        };
        self.row(store, group, window, &accumulator)
    }

    fn row(&self, store: &StateStore, group: &[u8], window: Span, accumulator: &Value) -> Result<Option<Vec<u8>>> {
        if accumulator.is_empty() {
            return Ok(None);
        }
        let mut row = Vec::with_capacity(128);
        if !matches!(self.layout, Topology::Global { .. }) {
            cell::put_integer(window.start, &mut row);
            cell::put_integer(window.end, &mut row);
        }
        row.extend_from_slice(group);
        self.aggregates.put_results(store, accumulator, group, window, &mut row)?;
        Ok(Some(row))
    }

    /// Gives out the result of a window that closes.
    pub fn give_out(&self, state: &mut State, group: &[u8], window: Span, accumulator: &Value) -> Result<()> {
        let row = self.row(&state.store, group, window, accumulator)?;
        let stamp = state.stamp(window.end - 1, 0);
        state.results.push(None, row.as_deref(), stamp, state.sequence);
        Ok(())
    }
}
