//! What every type of window has in common: when its result goes out, and how that is revised.
//!
//! **Invariant.** No result is stored. One that has gone out is what its window's state gives, so it is computed again
//! just before that state changes, and compared with what the state gives afterwards.
//!
//! **Crashes.** The lists here are empty after [`Emitter::flush`], which comes before every checkpoint.

use ahash::HashSet;
use pipeline_api::Result;
use pipeline_state::bytes::Key;
use pipeline_state::{Marker, StateStore, Timer};

use super::aggregate::Accumulator;
use super::overlaps::Overlaps;
use super::span::{Span, WindowRange};
use super::spec::{Emit, Layout, WindowSpec};
use super::state::{GroupWindow, MATCHED, PANES, action, raw_result, sessions_touching, window_accumulator};
use crate::operator::Context;

#[derive(Debug, Clone)]
struct Revision {
    window: GroupWindow,
    /// The result that had gone out before the window changed.
    old_result: Option<Vec<u8>>,
}

#[derive(Debug, Clone)]
pub struct Emitter {
    pub spec: WindowSpec,
    /// The windows that are changing, in the order of their first change.
    revisions: Vec<Revision>,
    /// The windows of `revisions`.
    changing: HashSet<GroupWindow>,
    /// With `first-match`, the window of each result that `having` has not seen yet.
    candidates: Vec<GroupWindow>,
    /// Where windows share panes, this takes the place of `revisions`.
    overlaps: Option<Overlaps>,
}

impl Emitter {
    pub fn new(spec: WindowSpec) -> Self {
        let overlaps = spec.overlapping_grid().map(Overlaps::new);
        Self { spec, revisions: Vec::new(), changing: HashSet::default(), candidates: Vec::new(), overlaps }
    }

    /// This must be called before a pane of a grid changes, with its windows whose results can be revised.
    pub fn will_change_pane(
        &mut self,
        context: &Context,
        group: &[u8],
        pane: Span,
        windows: WindowRange,
    ) -> Result<()> {
        match &mut self.overlaps {
            Some(overlaps) => overlaps.will_change(&self.spec, context, group, pane.start, windows),
            None => self.will_change(context, group, pane),
        }
    }

    /// This must be called before the state of a window changes.
    pub fn will_change(&mut self, context: &Context, group: &[u8], span: Span) -> Result<()> {
        let is_visible = match self.spec.emit {
            Emit::OnClose => span.end <= context.watermark(),
            Emit::OnChange => true,
            Emit::FirstMatch => MATCHED.entry(group, span.end).get(&context.store)? == Marker::Absent,
        };
        if !is_visible {
            return Ok(());
        }

        let window = GroupWindow { group: Key::from_slice(group), span };
        if self.changing.insert(window.clone()) {
            let old_result = match self.spec.emit {
                Emit::FirstMatch => None,
                Emit::OnClose | Emit::OnChange => self.current_result(&context.store, &window)?,
            };
            self.revisions.push(Revision { window, old_result });
        }
        Ok(())
    }

    /// How many windows have changed since their results were last pushed.
    #[inline]
    pub fn pending_revisions(&self) -> usize {
        self.overlaps.as_ref().map_or(self.revisions.len(), Overlaps::pending_revisions)
    }

    /// Pushes an insert, an update or a delete for each window that has changed.
    pub fn push_revisions(&mut self, context: &mut Context) -> Result<()> {
        if let Some(overlaps) = &mut self.overlaps {
            return overlaps.push_revisions(&self.spec, context, &mut self.candidates);
        }
        for Revision { window, old_result } in std::mem::take(&mut self.revisions) {
            let new_result = self.current_result(&context.store, &window)?;
            context.results.push(old_result.as_deref(), new_result.as_deref(), window.span.end - 1);
            self.changing.remove(&window);
            if self.spec.emit == Emit::FirstMatch && new_result.is_some() {
                self.candidates.push(window);
            }
        }
        Ok(())
    }

    /// Gives the results of the windows that were to change again, as they are.
    pub fn restate(&mut self, context: &mut Context) {
        if let Some(overlaps) = &mut self.overlaps {
            return overlaps.restate(context);
        }
        self.changing.clear();
        for Revision { window, old_result } in self.revisions.drain(..) {
            if let Some(result) = old_result {
                context.results.restate(&result, window.span.end - 1);
            }
        }
    }

    /// Pushes the result of a window that closes.
    pub fn push_closed(
        &self,
        context: &mut Context,
        group: &[u8],
        span: Span,
        accumulator: &Accumulator,
    ) -> Result<()> {
        let result = self.result(&context.store, group, span, accumulator)?;
        context.results.push(None, result.as_deref(), span.end - 1);
        Ok(())
    }

    pub fn flush(&mut self, context: &mut Context) -> Result<()> {
        self.push_all(context)?;
        self.decide_matches(context)
    }

    fn push_all(&mut self, context: &mut Context) -> Result<()> {
        self.push_revisions(context)?;
        let Some(overlaps) = &mut self.overlaps else { return Ok(()) };
        overlaps.push_waiting(&self.spec, context, &mut self.candidates)
    }

    /// With `first-match`, puts the results so far through `having`, and keeps the first match of each window. This must
    /// be called before a change that could hide which windows have had their match.
    pub fn decide_matches(&mut self, context: &mut Context) -> Result<()> {
        if self.spec.emit != Emit::FirstMatch {
            return Ok(());
        }
        self.push_all(context)?;
        let candidates = std::mem::take(&mut self.candidates);
        context.finish_batch(|context, number| match candidates.get(number) {
            Some(window) => self.record_match(context, window),
            None => Ok(true),
        })
    }

    /// Returns whether this is the window's first match.
    fn record_match(&self, context: &mut Context, window: &GroupWindow) -> Result<bool> {
        let GroupWindow { group, span } = window;
        if let Layout::Sessions { .. } = self.spec.layout {
            // The session may have grown since its result was pushed.
            let Some(session) = sessions_touching(&context.store, group, *span)?.pop() else { return Ok(false) };
            PANES.entry(group, session.span.end).update(&mut context.store, Accumulator::set_matched)?;
            return Ok(!session.accumulator.has_matched());
        }

        let entry = MATCHED.entry(group, span.end);
        if entry.get(&context.store)? == Marker::Present {
            return Ok(false);
        }
        entry.put(&mut context.store, Marker::Present)?;
        if let Layout::Grid(_) = self.spec.layout
            && let Some(time) = self.spec.expiry_time(span.end)
        {
            context.set_timer(Timer { time, action: action::FORGET_MATCH, payload: entry.stored_key() })?;
        }
        Ok(true)
    }

    fn current_result(&self, store: &StateStore, window: &GroupWindow) -> Result<Option<Vec<u8>>> {
        let accumulator = window_accumulator(&self.spec, store, &window.group, window.span)?;
        self.result(store, &window.group, window.span, &accumulator)
    }

    /// The cells of a window's raw result. A window without rows has none.
    fn result(
        &self,
        store: &StateStore,
        group: &[u8],
        span: Span,
        accumulator: &Accumulator,
    ) -> Result<Option<Vec<u8>>> {
        if accumulator.is_empty() {
            return Ok(None);
        }
        let bounds = (!matches!(self.spec.layout, Layout::Global { .. })).then_some(span);
        let mut cells = raw_result(bounds, group, &[]);
        self.spec.aggregates.put_results(store, accumulator, group, span, &mut cells)?;
        Ok(Some(cells))
    }
}
