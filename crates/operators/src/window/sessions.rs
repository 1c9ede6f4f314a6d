//! Session windows. Each is stored under its end, with its start in its accumulator.
//!
//! **Invariant.** The stored sessions of a group neither overlap nor touch. Where rows can be taken out, each session's
//! rows are stored too, because taking one out may split it.

use pipeline_api::Result;

use super::aggregate::{self, Contribution};
use pipeline_state::bytes::{self, Cursor, add_count, ordered, split_count, tag};
use super::grid::Span;
use super::rule::Emit;
use super::state::{Outcome, State};
use pipeline_state::store::{Key, StateStore, Value};
use super::windows::{CLOSE, EXPIRE, Windows};

type Session = (Span, Value);

pub fn span_of(key: &[u8], accumulator: &[u8]) -> Span {
    Span { start: aggregate::time_of(accumulator), end: bytes::split_timed(key).1 }
}

/// Those that overlap or touch `span`, in order.
fn touching(store: &StateStore, group: &[u8], span: Span) -> Result<Vec<Session>> {
    let from = bytes::timed_key(tag::PANE, group, span.start);
    let page = store.page(&from[..from.len() - 8], &from, usize::MAX, |_, accumulator| {
        aggregate::time_of(accumulator) <= span.end
    })?;
    Ok(page.into_iter().map(|(key, accumulator)| (span_of(&key, &accumulator), accumulator)).collect())
}

/// Empty unless there is exactly this session.
pub fn accumulator(store: &StateStore, group: &[u8], session: Span) -> Result<Value> {
    let found = store.get(&bytes::timed_key(tag::PANE, group, session.end))?;
    Ok(if aggregate::time_of(&found) == session.start { found } else { Value::new() })
}

/// Marks the session that `earlier` has grown into, and tells whether it was without a mark.
pub fn claim(store: &mut StateStore, group: &[u8], earlier: Span) -> Result<bool> {
    let Some((span, accumulator)) = touching(store, group, earlier)?.pop() else { return Ok(false) };
    store.update(&bytes::timed_key(tag::PANE, group, span.end), |stored| aggregate::set_flag(stored))?;
    Ok(!aggregate::is_flagged(&accumulator))
}

fn row_key(row: &Contribution) -> Key {
    bytes::key(&[&[tag::ROW], row.group, &ordered(row.time), &bytes::digest(row.arguments)])
}

impl Windows {
    pub fn add_to_session(&mut self, state: &mut State, gap: i64, row: &Contribution) -> Result<Outcome> {
        let own = Span { start: row.time, end: row.time + gap };
        let mut old = touching(&state.store, row.group, own)?;
        if old.len() > 1 && self.emit == Emit::FirstMatch {
            self.settle_matches(state)?;
            old = touching(&state.store, row.group, own)?;
        }
        let span = old
            .iter()
            .fold(own, |span, (other, _)| Span { start: span.start.min(other.start), end: span.end.max(other.end) });
        if !self.is_live(state, span.end) {
            return Ok(Outcome::Late);
        }
        let mut merged = Value::new();
        old.iter().for_each(|(_, accumulator)| self.aggregates.merge(&mut merged, accumulator));
        self.aggregates.apply(&mut merged, row);
        if self
            .emptied_match
            .as_ref()
            .is_some_and(|(group, was)| group[..] == *row.group && was.start <= own.end && own.start <= was.end)
        {
            aggregate::set_flag(&mut merged);
        }
        if self.retracts {
            state.store.update(&row_key(row), |value| add_count(value, 1, row.arguments))?;
        }
        self.replace_sessions(state, row, &old, vec![(span, merged)])
    }

    pub fn take_out_of_session(&mut self, state: &mut State, gap: i64, row: &Contribution) -> Result<Outcome> {
        self.settle_matches(state)?;
        if state.store.update(&row_key(row), |value| add_count(value, -1, row.arguments))? < 0 {
            return Ok(Outcome::Late);
        }
        let old = touching(&state.store, row.group, Span { start: row.time, end: row.time })?;
        let Some((whole, accumulator)) = old.first() else { return Ok(Outcome::Late) };
        let from = bytes::timed_key(tag::ROW, row.group, whole.start);
        let mut parts = Vec::<Session>::new();
        state.store.scan(&from[..from.len() - 8], &from, |key, value| {
            let (time, (count, arguments)) = (Cursor(&key[from.len() - 8..]).ordered(), split_count(value));
            if time >= whole.end {
                return false;
            }
            let joined = parts.pop_if(|(span, _)| time <= span.end);
            let (start, mut part) = joined.map_or((time, Value::new()), |(span, part)| (span.start, part));
            (0..count)
                .for_each(|_| self.aggregates.apply(&mut part, &Contribution { time, arguments, sign: 1, ..*row }));
            if aggregate::is_flagged(accumulator) {
                aggregate::set_flag(&mut part);
            }
            parts.push((Span { start, end: time + gap }, part));
            true
        })?;
        self.emptied_match = aggregate::is_flagged(accumulator).then(|| (Key::from_slice(row.group), *whole));
        self.replace_sessions(state, row, &old, parts)
    }

    fn replace_sessions(
        &mut self,
        state: &mut State,
        row: &Contribution,
        old: &[Session],
        new: Vec<Session>,
    ) -> Result<Outcome> {
        old.iter().chain(&new).try_for_each(|(span, _)| self.note(state, row.group, *span))?;
        self.aggregates.count_values(&mut state.store, &mut Value::new(), row.time, row)?;
        for (span, _) in old {
            let key = bytes::timed_key(tag::PANE, row.group, span.end);
            state.store.remove(&key)?;
            state.cancel_timer(span.end, CLOSE, row.group)?;
            state.cancel_timer(span.end.saturating_add(self.lateness), EXPIRE, &key)?;
        }
        for (span, mut accumulator) in new {
            let key = bytes::timed_key(tag::PANE, row.group, span.end);
            aggregate::set_time(&mut accumulator, span.start);
            state.store.put(&key, &accumulator)?;
            let will_close = self.emit == Emit::OnClose && span.end > state.watermark;
            if will_close {
                state.set_timer(span.end, CLOSE, row.group)?;
            }
            if !(will_close && self.expires_on_close()) {
                self.expire_after(state, span.end, EXPIRE, &key)?;
            }
        }
        Ok(Outcome::Done)
    }

    pub fn close_session(&self, state: &mut State, group: &[u8], end: i64) -> Result<()> {
        let key = bytes::timed_key(tag::PANE, group, end);
        let accumulator = state.store.get(&key)?;
        self.give_out(state, group, span_of(&key, &accumulator), &accumulator)?;
        if self.expires_on_close() { self.remove_session(&mut state.store, group, end) } else { Ok(()) }
    }

    pub fn remove_session(&self, store: &mut StateStore, group: &[u8], end: i64) -> Result<()> {
        let key = bytes::timed_key(tag::PANE, group, end);
        let accumulator = store.update(&key, std::mem::take)?;
        if accumulator.is_empty() {
            return Ok(());
        }
        let span = span_of(&key, &accumulator);
        if self.retracts {
            let [from, after] = [span.start, span.end].map(|time| bytes::timed_key(tag::ROW, group, time));
            store.for_each(
                (&from[..from.len() - 8], &from),
                |key| *key < after[..],
                |store, key, _| store.remove(key),
            )?;
        }
        self.aggregates.forget_values(store, group, span)
    }
}
