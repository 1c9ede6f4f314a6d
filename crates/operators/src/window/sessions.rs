//! Session windows.
//!
//! **Invariant.** The stored sessions of a group neither overlap nor touch. Where rows can be taken out, each session's
//! rows are stored too, because taking one out may split it.

use pipeline_api::Result;
use pipeline_state::bytes::{Key, digest};
use pipeline_state::{Counted, Entry, StateStore, TimedId, Timer};

use super::aggregate::Accumulator;
use super::emitter::Emitter;
use super::span::Span;
use super::spec::{Emit, WindowSpec};
use super::state::{GroupWindow, PANES, SESSION_ROWS, Session, action, sessions_touching};
use crate::operator::{Context, InputRow, Outcome};

#[derive(Debug, Clone)]
pub struct SessionWindows {
    gap: i64,
    /// A session that has had its match, and that the current update has taken its old row out of. The new row goes on
    /// with that match, even if the session has vanished in between.
    matched_before_update: Option<GroupWindow>,
}

impl SessionWindows {
    pub fn new(gap: i64) -> Self {
        Self { gap, matched_before_update: None }
    }

    pub fn apply(&mut self, emitter: &mut Emitter, context: &mut Context, row: &InputRow) -> Result<Outcome> {
        if row.sign > 0 { self.add(emitter, context, row) } else { self.take_out(emitter, context, row) }
    }

    pub fn end_change(&mut self) {
        self.matched_before_update = None;
    }

    fn add(&self, emitter: &mut Emitter, context: &mut Context, row: &InputRow) -> Result<Outcome> {
        let own_span = Span { start: row.time, end: row.time + self.gap };
        let mut old = sessions_touching(&context.store, row.key, own_span)?;
        if old.len() > 1 && emitter.spec.emit == Emit::FirstMatch {
            emitter.decide_matches(context)?;
            old = sessions_touching(&context.store, row.key, own_span)?;
        }
        let span = old.iter().fold(own_span, |span, session| span.union(session.span));
        if !emitter.spec.takes_rows(span.end, context.watermark()) {
            return Ok(Outcome::Late);
        }

        let aggregates = &emitter.spec.aggregates;
        let mut accumulator = Accumulator::default();
        for session in &old {
            aggregates.merge(&mut accumulator, session.accumulator.view());
        }
        aggregates.apply(&mut accumulator, row);
        if let Some(matched) = &self.matched_before_update
            && matched.group[..] == *row.key
            && matched.span.touches(own_span)
        {
            accumulator.set_matched();
        }

        if aggregates.retracts() {
            row_entry(row).update(&mut context.store, |stored| stored.add(1, row.payload))?;
        }
        replace_sessions(emitter, context, row, &old, vec![Session { span, accumulator }])?;
        Ok(Outcome::Done)
    }

    fn take_out(&mut self, emitter: &mut Emitter, context: &mut Context, row: &InputRow) -> Result<Outcome> {
        emitter.decide_matches(context)?;
        let count = row_entry(row).update(&mut context.store, |stored| stored.add(-1, row.payload))?;
        if count < 0 {
            return Ok(Outcome::Late);
        }
        let old = sessions_touching(&context.store, row.key, Span { start: row.time, end: row.time })?;
        let Some(session) = old.first() else { return Ok(Outcome::Late) };

        let parts = self.rebuild(&emitter.spec, &context.store, row.key, session)?;
        let window = || GroupWindow { group: Key::from_slice(row.key), span: session.span };
        self.matched_before_update = session.accumulator.has_matched().then(window);
        replace_sessions(emitter, context, row, &old, parts)?;
        Ok(Outcome::Done)
    }

    /// The sessions that the stored rows of `session` make now.
    fn rebuild(&self, spec: &WindowSpec, store: &StateStore, group: &[u8], session: &Session) -> Result<Vec<Session>> {
        let mut parts = Vec::<Session>::new();
        SESSION_ROWS.scan(store, group, TimedId::start_of(session.span.start), |TimedId { time, .. }, stored| {
            if time >= session.span.end {
                return false;
            }
            let empty = || Session { span: Span::instant(time), accumulator: Accumulator::default() };
            let mut part = parts.pop_if(|last| time <= last.span.end).unwrap_or_else(empty);
            part.span.end = time + self.gap;

            let row = InputRow { input: 0, key: group, time, payload: stored.payload, sign: 1, is_update: false };
            for _ in 0..stored.count {
                spec.aggregates.apply(&mut part.accumulator, &row);
            }
            if session.accumulator.has_matched() {
                part.accumulator.set_matched();
            }
            parts.push(part);
            true
        })?;
        Ok(parts)
    }

    /// Closes the session that ends at `end`.
    pub fn close(&self, emitter: &Emitter, context: &mut Context, group: &[u8], end: i64) -> Result<()> {
        let accumulator = PANES.entry(group, end).get(&context.store)?;
        emitter.push_closed(context, group, Span { start: accumulator.time(), end }, &accumulator)?;
        if emitter.spec.expires_on_close() {
            self.remove(&emitter.spec, &mut context.store, group, end)?;
        }
        Ok(())
    }

    /// Removes the session that ends at `end`, with its rows and its counted values.
    pub fn remove(&self, spec: &WindowSpec, store: &mut StateStore, group: &[u8], end: i64) -> Result<()> {
        let accumulator = PANES.entry(group, end).take(store)?;
        if accumulator.is_empty() {
            return Ok(());
        }
        let span = Span { start: accumulator.time(), end };
        if spec.aggregates.retracts() {
            SESSION_ROWS.remove_range(store, group, TimedId::start_of(span.start)..TimedId::start_of(span.end))?;
        }
        spec.aggregates.forget_values(store, group, span)
    }
}

fn row_entry(row: &InputRow) -> Entry<Counted> {
    SESSION_ROWS.entry(row.key, TimedId { time: row.time, id: &digest(row.payload) })
}

/// Stores the sessions that `row` has made of `old`, each with its timers.
fn replace_sessions(
    emitter: &mut Emitter,
    context: &mut Context,
    row: &InputRow,
    old: &[Session],
    new: Vec<Session>,
) -> Result<()> {
    let group = row.key;
    for session in old.iter().chain(&new) {
        emitter.will_change(context, group, session.span)?;
    }
    let spec = &emitter.spec;
    // A session's distinct values are counted by the time of their rows, and not in its accumulator.
    spec.aggregates.count_values(&mut context.store, &mut Accumulator::default(), row.time, row)?;

    for Session { span, .. } in old {
        let entry = PANES.entry(group, span.end);
        entry.remove(&mut context.store)?;
        context.cancel_timer(Timer { time: span.end, action: action::CLOSE, payload: group })?;
        if let Some(time) = spec.expiry_time(span.end) {
            context.cancel_timer(Timer { time, action: action::EXPIRE, payload: entry.stored_key() })?;
        }
    }

    for Session { span, mut accumulator } in new {
        let entry = PANES.entry(group, span.end);
        accumulator.set_time(span.start);
        entry.put(&mut context.store, accumulator)?;

        let will_close = spec.emit == Emit::OnClose && span.end > context.watermark();
        if will_close {
            context.set_timer(Timer { time: span.end, action: action::CLOSE, payload: group })?;
        }
        if !(will_close && spec.expires_on_close())
            && let Some(time) = spec.expiry_time(span.end)
        {
            context.set_timer(Timer { time, action: action::EXPIRE, payload: entry.stored_key() })?;
        }
    }
    Ok(())
}
