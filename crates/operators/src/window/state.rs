//! What a window operator stores, and how a window's accumulator is found there.
//!
//! The group of each map is the cells of the `group-by`. The tags 3 and 4 belong to the aggregates' counted values.

use pipeline_api::Result;
use pipeline_state::bytes::Key;
use pipeline_state::{Counted, Marker, StateMap, StateStore, TimedId};

use super::aggregate::Accumulator;
use super::span::Span;
use super::spec::{Layout, WindowSpec};
use crate::cell;

/// Each pane under its start, or each session under its end. A session's start is its accumulator's time.
pub const PANES: StateMap<i64, Accumulator> = StateMap::new(1);
/// The arguments of each row of a session, if rows can be taken out. A session is split by going through these.
pub const SESSION_ROWS: StateMap<TimedId, Counted> = StateMap::new(2);
/// The ends of the windows that have had their first match. A session has a flag in its accumulator instead.
pub const MATCHED: StateMap<i64, Marker> = StateMap::new(5);

/// The actions of timers.
pub mod action {
    /// The window that ends now closes. The payload is its group.
    pub const CLOSE: u8 = 0;
    /// The payload is the stored key of a pane or a session that may be removed.
    pub const EXPIRE: u8 = 1;
    /// The payload is a stored key of [`super::MATCHED`] to remove.
    pub const FORGET_MATCH: u8 = 2;
}

/// One window of one group.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct GroupWindow {
    pub group: Key,
    pub span: Span,
}

pub struct Session {
    pub span: Span,
    pub accumulator: Accumulator,
}

/// The panes of one window, taken together.
pub struct MergedPanes {
    pub accumulator: Accumulator,
    /// The start of the first pane that has rows, or `i64::MAX` if none has.
    pub first_start: i64,
    /// The start of the last pane that has rows, or `i64::MIN` if none has.
    pub last_start: i64,
}

/// The accumulator is empty if the window has no rows, or if there is no session with exactly this span.
pub fn window_accumulator(spec: &WindowSpec, store: &StateStore, group: &[u8], window: Span) -> Result<Accumulator> {
    if let Layout::Sessions { .. } = spec.layout {
        let stored = PANES.entry(group, window.end).get(store)?;
        return Ok(if stored.time() == window.start { stored } else { Accumulator::default() });
    }
    Ok(merge_panes(spec, store, group, window)?.accumulator)
}

pub fn merge_panes(spec: &WindowSpec, store: &StateStore, group: &[u8], window: Span) -> Result<MergedPanes> {
    if spec.has_single_panes() {
        let accumulator = PANES.entry(group, window.start).get(store)?;
        return Ok(MergedPanes { accumulator, first_start: window.start, last_start: window.start });
    }

    let mut merged = MergedPanes { accumulator: Accumulator::default(), first_start: i64::MAX, last_start: i64::MIN };
    PANES.scan(store, group, window.start, |start, pane| {
        if start >= window.end {
            return false;
        }
        spec.aggregates.merge(&mut merged.accumulator, pane);
        merged.first_start = merged.first_start.min(start);
        merged.last_start = start;
        true
    })?;
    Ok(merged)
}

/// The sessions of a group that overlap or touch `span`, in order.
pub fn sessions_touching(store: &StateStore, group: &[u8], span: Span) -> Result<Vec<Session>> {
    let mut sessions = Vec::new();
    PANES.scan(store, group, span.start, |end, accumulator| {
        let start = accumulator.time();
        if start > span.end {
            return false;
        }
        sessions.push(Session { span: Span { start, end }, accumulator: accumulator.to_owned() });
        true
    })?;
    Ok(sessions)
}

/// The cells of a raw result. A global window has no `span`.
pub fn raw_result(span: Option<Span>, group: &[u8], aggregates: &[u8]) -> Vec<u8> {
    let mut cells = Vec::with_capacity(128);
    if let Some(Span { start, end }) = span {
        cell::put_integer(start, &mut cells);
        cell::put_integer(end, &mut cells);
    }
    cells.extend_from_slice(group);
    cells.extend_from_slice(aggregates);
    cells
}
