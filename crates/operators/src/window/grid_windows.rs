//! Tumbling, hopping and cumulating windows, which are made of panes.
//!
//! **Invariant.** With `on-close`, the first open window of every pane has a timer. Closing one sets the next.

use pipeline_api::Result;
use pipeline_state::Timer;

use super::emitter::Emitter;
use super::grid::Grid;
use super::panes::{Pane, PaneChange};
use super::span::Span;
use super::spec::Emit;
use super::state::{PANES, action, merge_panes};
use crate::operator::{Context, InputRow, Outcome};

#[derive(Debug, Clone)]
pub struct GridWindows {
    pub grid: Grid,
    /// The pane of the last row. Rows come in runs of one pane, and finding a pane takes a division.
    pane: Span,
    /// The end of the last window that holds that pane.
    last_window_end: i64,
}

impl GridWindows {
    pub fn new(grid: Grid) -> Self {
        Self { grid, pane: Span { start: 0, end: 0 }, last_window_end: 0 }
    }

    #[inline]
    pub fn apply(&mut self, emitter: &mut Emitter, context: &mut Context, row: &InputRow) -> Result<Outcome> {
        if !self.pane.contains(row.time) {
            self.pane = self.grid.pane(row.time);
            self.last_window_end = self.grid.last_window_end(self.pane);
        }
        if !emitter.spec.takes_rows(self.last_window_end, context.watermark()) {
            return Ok(Outcome::Late);
        }
        if emitter.spec.emit != Emit::OnClose || self.pane.end <= context.watermark() {
            self.will_change_pane(emitter, context, row.key, self.pane)?;
        }

        let spec = &emitter.spec;
        let pane = Pane::new(row.key, self.pane.start);
        match pane.apply(spec, &mut context.store, row)? {
            PaneChange::Updated => return Ok(Outcome::Done),
            PaneChange::RowMissing => return Ok(Outcome::Late),
            PaneChange::Created => {}
        }

        if spec.emit == Emit::OnClose
            && let Some(first_open) = self.grid.windows(self.pane, context.watermark()).next()
        {
            context.set_timer(Timer { time: first_open.end, action: action::CLOSE, payload: row.key })?;
        }
        if !spec.expires_on_close()
            && let Some(time) = spec.expiry_time(self.last_window_end)
        {
            context.set_timer(Timer { time, action: action::EXPIRE, payload: pane.entry.stored_key() })?;
        }
        Ok(Outcome::Done)
    }

    /// Tells the emitter of each window of this pane whose result can have gone out, and can still be revised.
    pub fn will_change_pane(&self, emitter: &mut Emitter, context: &Context, group: &[u8], pane: Span) -> Result<()> {
        let expired_until = context.watermark().saturating_sub(emitter.spec.lateness);
        let mut last_end = self.grid.last_window_end(pane);
        if emitter.spec.emit == Emit::OnClose {
            last_end = last_end.min(context.watermark());
        }
        match self.grid.ending_between(expired_until.max(pane.start) + 1, last_end + 1) {
            Some(windows) => emitter.will_change_pane(context, group, pane, windows),
            None => Ok(()),
        }
    }

    /// Closes the window that ends at `end`.
    pub fn close(&self, emitter: &Emitter, context: &mut Context, group: &[u8], end: i64) -> Result<()> {
        let spec = &emitter.spec;
        let window = self.grid.window_after(end - 1);
        if spec.has_single_panes() && spec.expires_on_close() {
            let accumulator = PANES.entry(group, window.start).take(&mut context.store)?;
            emitter.push_closed(context, group, window, &accumulator)?;
            return spec.aggregates.forget_values(&mut context.store, group, window);
        }

        let panes = merge_panes(spec, &context.store, group, window)?;
        emitter.push_closed(context, group, window, &panes.accumulator)?;
        let next_window = self.grid.window_after(end);
        if panes.last_start >= next_window.start {
            context.set_timer(Timer { time: next_window.end, action: action::CLOSE, payload: group })?;
        }

        if spec.expires_on_close() && panes.first_start < next_window.start {
            let expired = Span { start: panes.first_start, end: next_window.start };
            PANES.remove_range(&mut context.store, group, expired.start..expired.end)?;
            spec.aggregates.forget_values(&mut context.store, group, expired)?;
        }
        Ok(())
    }
}
