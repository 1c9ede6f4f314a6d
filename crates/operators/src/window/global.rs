//! The global window: one pane for each group, which holds all of its rows.
//!
//! **Invariant.** With a `ttl`, every group has a timer at or before the time when it expires.

use pipeline_api::Result;
use pipeline_state::Timer;

use super::emitter::Emitter;
use super::panes::{Pane, PaneChange};
use super::span::Span;
use super::spec::Emit;
use super::state::{MATCHED, PANES, action};
use crate::operator::{Context, InputRow, Outcome};

const WINDOW: Span = Span::ALL_TIME;

#[derive(Debug, Clone)]
pub struct GlobalWindow {
    /// How long after its latest row a group is removed.
    pub ttl: Option<i64>,
}

impl GlobalWindow {
    pub fn apply(&self, emitter: &mut Emitter, context: &mut Context, row: &InputRow) -> Result<Outcome> {
        emitter.will_change(context, row.key, WINDOW)?;
        let pane = Pane::new(row.key, WINDOW.start);
        match pane.apply(&emitter.spec, &mut context.store, row)? {
            PaneChange::Updated => return Ok(Outcome::Done),
            PaneChange::RowMissing => return Ok(Outcome::Late),
            PaneChange::Created => {}
        }

        if let Some(ttl) = self.ttl {
            context.set_timer(Timer {
                time: row.time + ttl,
                action: action::EXPIRE,
                payload: pane.entry.stored_key(),
            })?;
        } else if emitter.spec.emit == Emit::OnClose {
            context.set_timer(Timer { time: WINDOW.end, action: action::CLOSE, payload: row.key })?;
        }
        Ok(Outcome::Done)
    }

    /// Removes a group. With `on-close`, this is when its result goes out.
    pub fn close(&self, emitter: &Emitter, context: &mut Context, group: &[u8]) -> Result<()> {
        let pane = Pane::new(group, WINDOW.start);
        if emitter.spec.emit == Emit::OnClose {
            let accumulator = pane.entry.get(&context.store)?;
            emitter.push_closed(context, group, WINDOW, &accumulator)?;
        }
        MATCHED.entry(group, WINDOW.end).remove(&mut context.store)?;
        pane.remove(&emitter.spec, &mut context.store)
    }

    /// A row does not move its group's timer. The timer moves on here, when it finds that there have been later rows.
    pub fn expire(&self, emitter: &Emitter, context: &mut Context, timer: Timer) -> Result<()> {
        let accumulator = PANES.entry_at(timer.payload).get(&context.store)?;
        let expires_at = accumulator.time() + self.ttl.unwrap_or(0);
        if !accumulator.is_empty() && expires_at > timer.time {
            return context.set_timer(Timer { time: expires_at, ..timer });
        }
        self.close(emitter, context, PANES.split(timer.payload).group)
    }
}
