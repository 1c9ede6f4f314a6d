//! Windows that are made of panes. A row changes one pane, however many windows that is part of.
//!
//! **Invariant.** With `on-close`, the first open window of every pane has a timer. Closing one sets the next.

use pipeline_api::Result;

use super::aggregate::{self, Contribution};
use pipeline_state::bytes::{self, tag};
use super::grid::{Grid, Span};
use super::rule::Emit;
use super::state::{Outcome, State};
use pipeline_state::store::{StateStore, Value};
use super::windows::{CLOSE, EXPIRE, Windows};
use super::{BEGINNING, END};

/// The global window, and its one pane.
pub const ALL_TIME: Span = Span { start: BEGINNING, end: END };

impl Windows {
    /// Returns whether the pane had rows or, for one that is taken out, that row.
    #[inline]
    fn change_pane(&self, store: &mut StateStore, key: &[u8], pane: i64, row: &Contribution) -> Result<bool> {
        let apply = |accumulator: &mut Value| {
            let had_rows = !accumulator.is_empty();
            self.aggregates.apply(accumulator, row);
            if !accumulator.is_empty() && (!had_rows || row.time > aggregate::time_of(accumulator)) {
                aggregate::set_time(accumulator, row.time);
            }
            had_rows
        };
        if !self.aggregates.keeps_values() {
            return store.update(key, apply);
        }
        if !self.aggregates.record_row(store, pane, row)? {
            return Ok(false);
        }
        let mut accumulator = store.get(key)?;
        let had_rows = apply(&mut accumulator);
        self.aggregates.count_values(store, &mut accumulator, pane, row)?;
        if accumulator.is_empty() && self.has_single_panes() {
            self.aggregates.forget_values(store, row.group, Span { start: pane, end: pane + 1 })?;
        }
        store.put(key, &accumulator).map(|()| had_rows)
    }

    pub fn note_pane(&mut self, state: &State, grid: Grid, group: &[u8], pane: Span) -> Result<()> {
        let last_shown = if self.emit == Emit::OnClose { state.watermark } else { i64::MAX };
        let live = grid.windows(pane, state.watermark.saturating_sub(self.lateness));
        live.take_while(|window| window.end <= last_shown).try_for_each(|window| self.note(state, group, window))
    }

    #[inline]
    pub fn take_into_grid(&mut self, state: &mut State, grid: Grid, row: &Contribution) -> Result<Outcome> {
        // Rows come in runs of one pane, and finding a pane takes a division.
        if !(self.last_pane.0.start..self.last_pane.0.end).contains(&row.time) {
            let pane = grid.pane(row.time);
            self.last_pane = (pane, grid.last_end(pane));
        }
        let (pane, last_end) = self.last_pane;
        if !self.is_live(state, last_end) {
            return Ok(Outcome::Late);
        }
        if self.emit != Emit::OnClose || pane.end <= state.watermark {
            self.note_pane(state, grid, row.group, pane)?;
        }
        let key = bytes::timed_key(tag::PANE, row.group, pane.start);
        if self.change_pane(&mut state.store, &key, pane.start, row)? {
            return Ok(Outcome::Done);
        }
        if row.sign < 0 {
            return Ok(Outcome::Late);
        }
        if let Some(open) = grid.windows(pane, state.watermark).next().filter(|_| self.emit == Emit::OnClose) {
            state.set_timer(open.end, CLOSE, row.group)?;
        }
        if !self.expires_on_close() {
            self.expire_after(state, last_end, EXPIRE, &key)?;
        }
        Ok(Outcome::Done)
    }

    /// A window's accumulator, and the starts of its first and last panes.
    pub fn merge_panes(&self, store: &StateStore, group: &[u8], window: Span) -> Result<(Value, [i64; 2])> {
        let first = bytes::timed_key(tag::PANE, group, window.start);
        if self.has_single_panes() {
            return Ok((store.get(&first)?, [window.start; 2]));
        }
        let mut merged = Value::new();
        let mut starts = [i64::MAX, i64::MIN];
        store.scan(&first[..first.len() - 8], &first, |key, accumulator| {
            let start = bytes::split_timed(key).1;
            if start < window.end {
                self.aggregates.merge(&mut merged, accumulator);
                starts = [starts[0].min(start), start];
            }
            start < window.end
        })?;
        Ok((merged, starts))
    }

    pub fn close_in_grid(&self, state: &mut State, grid: Grid, group: &[u8], end: i64) -> Result<()> {
        let window = grid.window_after(end - 1);
        if self.has_single_panes() && self.expires_on_close() {
            let accumulator = state.store.update(&bytes::timed_key(tag::PANE, group, window.start), std::mem::take)?;
            self.give_out(state, group, window, &accumulator)?;
            return self.aggregates.forget_values(&mut state.store, group, window);
        }
        let (next, (accumulator, [first, last])) =
            (grid.window_after(end), self.merge_panes(&state.store, group, window)?);
        self.give_out(state, group, window, &accumulator)?;
        if last >= next.start {
            state.set_timer(next.end, CLOSE, group)?;
        }
        if !self.expires_on_close() || first >= next.start {
            return Ok(());
        }
        let [from, kept] = [first, next.start].map(|start| bytes::timed_key(tag::PANE, group, start));
        state.store.for_each(
            (&from[..from.len() - 8], &from),
            |key| *key < kept[..],
            |store, key, _| store.remove(key),
        )?;
        self.aggregates.forget_values(&mut state.store, group, Span { start: first, end: next.start })
    }

    pub fn take_into_global(&mut self, state: &mut State, ttl: Option<i64>, row: &Contribution) -> Result<Outcome> {
        self.note(state, row.group, ALL_TIME)?;
        let key = bytes::timed_key(tag::PANE, row.group, BEGINNING);
        match (self.change_pane(&mut state.store, &key, BEGINNING, row)?, ttl) {
            (true, _) => {}
            (false, _) if row.sign < 0 => return Ok(Outcome::Late),
            (false, Some(ttl)) => state.set_timer(row.time + ttl, EXPIRE, &key)?,
            (false, None) if self.emit == Emit::OnClose => state.set_timer(END, CLOSE, row.group)?,
            (false, None) => {}
        }
        Ok(Outcome::Done)
    }

    pub fn close_global(&self, state: &mut State, group: &[u8]) -> Result<()> {
        let key = bytes::timed_key(tag::PANE, group, BEGINNING);
        if self.emit == Emit::OnClose {
            let accumulator = state.store.get(&key)?;
            self.give_out(state, group, ALL_TIME, &accumulator)?;
        }
        state.store.remove(&bytes::timed_key(tag::MATCHED, group, END))?;
        self.remove(&mut state.store, &key)
    }

    /// A key has one timer, which moves on when it finds that there have been later rows.
    pub fn expire_global(&self, state: &mut State, ttl: i64, key: &[u8], now: i64) -> Result<()> {
        let accumulator = state.store.get(key)?;
        match aggregate::time_of(&accumulator) + ttl {
            due if due > now && !accumulator.is_empty() => state.set_timer(due, EXPIRE, key),
            _ => self.close_global(state, bytes::split_timed(key).0),
        }
    }
}
