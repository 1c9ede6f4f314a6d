//! The window operator. It hands each row and timer to the code for its type of window.

use pipeline_api::Result;
use pipeline_state::bytes::successor;
use pipeline_state::{GroupKey, PageEntry, StateStore, Timer};

use super::aggregate::Accumulator;
use super::emitter::Emitter;
use super::global::GlobalWindow;
use super::grid_windows::GridWindows;
use super::panes::Pane;
use super::sessions::SessionWindows;
use super::span::Span;
use super::spec::{Emit, FOREVER, Layout, WindowSpec};
use super::state::{MATCHED, PANES, action};
use crate::operator::{
    ChangeEnd, Context, Expiry, InputRow, Operator, OperatorProperties, Outcome, Recounting, StateHistory,
};

/// A snapshot's rows revise a result once, and not once each, up to this many results.
const MAX_PENDING_REVISIONS: usize = 4096;
const PANES_CLEARED_AT_ONCE: usize = 64;

#[derive(Debug, Clone)]
pub struct WindowOperator {
    emitter: Emitter,
    windows: Windows,
}

#[derive(Debug, Clone)]
enum Windows {
    Grid(GridWindows),
    Sessions(SessionWindows),
    Global(GlobalWindow),
}

impl WindowOperator {
    pub fn new(spec: WindowSpec) -> Self {
        let windows = match spec.layout {
            Layout::Grid(grid) => Windows::Grid(GridWindows::new(grid)),
            Layout::Sessions { gap } => Windows::Sessions(SessionWindows::new(gap)),
            Layout::Global { ttl } => Windows::Global(GlobalWindow { ttl }),
        };
        Self { emitter: Emitter::new(spec), windows }
    }

    /// Tells the emitter of the windows of a pane or a session.
    fn will_change(&mut self, context: &Context, stored_key: &[u8], accumulator: &Accumulator) -> Result<()> {
        let GroupKey { group, key: time } = PANES.split(stored_key);
        let emitter = &mut self.emitter;
        match &self.windows {
            Windows::Grid(windows) => windows.will_change_pane(emitter, context, group, windows.grid.pane(time)),
            Windows::Sessions(_) => emitter.will_change(context, group, Span { start: accumulator.time(), end: time }),
            Windows::Global(_) => emitter.will_change(context, group, Span::ALL_TIME),
        }
    }

    /// Removes a pane or a session, with all that belongs to it.
    fn remove(&self, store: &mut StateStore, stored_key: &[u8]) -> Result<()> {
        let GroupKey { group, key: time } = PANES.split(stored_key);
        match &self.windows {
            Windows::Sessions(sessions) => sessions.remove(&self.emitter.spec, store, group, time),
            Windows::Grid(_) | Windows::Global(_) => Pane::new(group, time).remove(&self.emitter.spec, store),
        }
    }
}

impl Operator for WindowOperator {
    fn properties(&self) -> OperatorProperties {
        let spec = &self.emitter.spec;
        let expiry = match spec.layout {
            Layout::Global { .. } => Expiry::Entries,
            _ if spec.lateness == FOREVER => Expiry::Never,
            _ => Expiry::Windows,
        };
        let recounting = match spec.layout {
            // Only the session itself records that it has had its match.
            Layout::Sessions { .. } if spec.emit == Emit::FirstMatch => Recounting::Impossible,
            Layout::Sessions { .. } => Recounting::LatestFirst,
            Layout::Grid(_) | Layout::Global { .. } => Recounting::AnyOrder,
        };
        let hashed_tag = spec.has_single_panes().then_some(PANES.tag());
        OperatorProperties { recounting, ..OperatorProperties::new(hashed_tag, expiry) }
    }

    fn start(&mut self, history: StateHistory) {
        let spec = &mut self.emitter.spec;
        let revises_runs = spec.emit != Emit::OnClose && spec.overlapping_grid().is_some();
        if history.has_wide_sums && (spec.aggregates.retracts() || revises_runs) {
            spec.aggregates.widen_sums();
        }
        // With a `ttl`, rows outlast the state that has counted them.
        if history.has_missed_rows || matches!(spec.layout, Layout::Global { ttl: Some(_) }) {
            spec.aggregates.record_every_row();
        }
    }

    #[inline]
    fn apply(&mut self, context: &mut Context, row: &InputRow) -> Result<Outcome> {
        match &mut self.windows {
            Windows::Grid(windows) => windows.apply(&mut self.emitter, context, row),
            Windows::Sessions(sessions) => sessions.apply(&mut self.emitter, context, row),
            Windows::Global(window) => window.apply(&mut self.emitter, context, row),
        }
    }

    #[inline]
    fn end_change(&mut self, context: &mut Context, change: ChangeEnd) -> Result<()> {
        if let Windows::Sessions(sessions) = &mut self.windows {
            sessions.end_change();
        }
        let pending = self.emitter.pending_revisions();
        let can_wait = change.is_snapshot_row
            && !change.moves_watermark
            && self.emitter.spec.emit != Emit::FirstMatch
            && pending < MAX_PENDING_REVISIONS;
        if pending == 0 || can_wait { Ok(()) } else { self.emitter.push_revisions(context) }
    }

    fn on_timer(&mut self, context: &mut Context, timer: Timer) -> Result<()> {
        let emitter = &self.emitter;
        match (timer.action, &self.windows) {
            (action::FORGET_MATCH, _) => MATCHED.entry_at(timer.payload).remove(&mut context.store),
            (action::CLOSE, Windows::Grid(windows)) => windows.close(emitter, context, timer.payload, timer.time),
            (action::CLOSE, Windows::Sessions(sessions)) => sessions.close(emitter, context, timer.payload, timer.time),
            (action::CLOSE, Windows::Global(window)) => window.close(emitter, context, timer.payload),
            (_, Windows::Global(window)) => window.expire(emitter, context, timer),
            (_, Windows::Grid(_) | Windows::Sessions(_)) => self.remove(&mut context.store, timer.payload),
        }
    }

    /// Removes some panes. The results that can still be revised go with them, and a first match stays.
    fn clear(&mut self, context: &mut Context, _input: usize) -> Result<Outcome> {
        self.emitter.decide_matches(context)?;
        context.store.stop_hashing()?;
        let page = PANES.page(&context.store, &context.resume_at, PANES_CLEARED_AT_ONCE)?;

        for PageEntry { entry, value: accumulator } in &page {
            if self.emitter.spec.emit != Emit::FirstMatch {
                self.will_change(context, entry.stored_key(), accumulator)?;
            }
            self.remove(&mut context.store, entry.stored_key())?;
        }

        context.resume_at = page.last().map_or_else(Vec::new, |last| successor(last.entry.stored_key()).to_vec());
        self.emitter.push_revisions(context)?;
        Ok(if page.is_empty() { Outcome::Done } else { Outcome::Unfinished })
    }

    /// A window of several panes may be restated more than once, which does no harm.
    fn restate(&mut self, context: &mut Context, from: &[u8]) -> Result<Option<Vec<u8>>> {
        context.store.stop_hashing()?;
        let page = PANES.page(&context.store, from, PANES_CLEARED_AT_ONCE)?;
        for PageEntry { entry, value: accumulator } in &page {
            self.will_change(context, entry.stored_key(), accumulator)?;
        }
        self.emitter.restate(context);
        Ok(page.last().map(|last| successor(last.entry.stored_key()).to_vec()))
    }

    fn flush(&mut self, context: &mut Context) -> Result<()> {
        self.emitter.flush(context)
    }
}
