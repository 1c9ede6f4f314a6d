//! Runs an interval join.
//!
//! **Invariant.** Every pair of stored rows that match has gone out, once. A left row is stored until no right row that is
//! on time can match it, and a right row for as long as a stored left row could.
//!
//! **Crashes.** A row with many matches takes several pieces of work. It is stored, or removed, only in the last of them,
//! and the checkpoint holds how far its matches have gone out.

use std::ops::RangeInclusive;
use std::sync::Arc;

use pipeline_api::{Result, TableSchema};
use pipeline_state::bytes::{Cursor, DIGEST_BYTES, Key, successor};
use pipeline_state::{Counted, CountedRef, Entry, GroupKey, PageEntry, StateMap, TimedId, Timer};

use crate::cell;
use crate::operator::{Context, Expiry, InputRow, Operator, OperatorProperties, Outcome, Recounting};

pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;

/// The rows of each side. The group is the join key, and the payload is the row.
const ROWS: [StateMap<TimedId, Counted>; 2] = [StateMap::new(9), StateMap::new(10)];

#[derive(Debug, Clone)]
pub struct IntervalJoin {
    pub keeps_unmatched_left: bool,
    pub before: i64,
    pub after: i64,
    pub schemas: [Arc<TableSchema>; 2],
    /// While a side is being cleared, it has no row left before this stored key.
    pub cleared_until: Key,
}

/// All that decides which rows a row matches.
#[derive(Clone, Copy)]
struct JoinRow<'a> {
    side: usize,
    key: &'a [u8],
    time: i64,
}

impl<'a> JoinRow<'a> {
    fn stored_at(side: usize, stored_key: &'a [u8]) -> Self {
        let GroupKey { group, key } = ROWS[side].split(stored_key);
        Self { side, key: group, time: key.time }
    }
}

impl Operator for IntervalJoin {
    fn properties(&self) -> OperatorProperties {
        // A pair has the time of its left row, which waits this long for right rows.
        OperatorProperties {
            hashed_tag: None,
            result_lag: self.after,
            expiry: Expiry::Entries,
            recounting: Recounting::AnyOrder,
        }
    }

    fn apply(&mut self, context: &mut Context, row: &InputRow) -> Result<Outcome> {
        let side = row.input;
        let lifetime = if side == LEFT { self.after + 1 } else { self.after + self.before + 1 };
        let expires_at = row.time.saturating_add(lifetime);
        if expires_at <= context.watermark() {
            return Ok(Outcome::Late);
        }
        // As in SQL, NULL equals nothing.
        if cell::has_null(row.key) && !self.gives_unmatched(side) {
            return Ok(Outcome::Done);
        }

        let mut payload = Cursor::new(row.payload);
        let id = payload.take(DIGEST_BYTES);
        let columns = payload.rest();
        let own = JoinRow { side, key: row.key, time: row.time };
        let entry = ROWS[side].entry(row.key, TimedId { time: row.time, id });
        if row.sign < 0 {
            return self.take_out(context, own, &entry);
        }

        let outcome = self.push_pairs(context, own, columns, 1)?;
        if outcome == Outcome::Done {
            entry.update(&mut context.store, |stored| stored.add(1, columns))?;
            context.set_timer(Timer { time: expires_at, action: side as u8, payload: entry.stored_key() })?;
        }
        Ok(outcome)
    }

    /// Removes a row that has expired. If it has no match by now, it never will.
    fn on_timer(&mut self, context: &mut Context, timer: Timer) -> Result<()> {
        let side = if timer.action == LEFT as u8 { LEFT } else { RIGHT };
        let own = JoinRow::stored_at(side, timer.payload);
        let stored = ROWS[side].entry_at(timer.payload).take(&mut context.store)?;
        let CountedRef { count, payload: columns } = stored.view();

        if count > 0 && self.gives_unmatched(side) && !self.has_match(context, own)? {
            let padded = self.pair(columns, &[]);
            for _ in 0..count {
                context.results.push(None, Some(&padded), own.time);
            }
        }
        Ok(())
    }

    /// Takes out the side's first row.
    fn clear(&mut self, context: &mut Context, side: usize) -> Result<Outcome> {
        let Some(PageEntry { entry, value }) = ROWS[side].page(&context.store, &self.cleared_until, 1)?.pop() else {
            self.cleared_until.clear();
            return Ok(Outcome::Done);
        };
        let own = JoinRow::stored_at(side, entry.stored_key());
        if self.take_out(context, own, &entry)? == Outcome::Done && value.view().count == 1 {
            self.cleared_until = successor(entry.stored_key());
        }
        Ok(Outcome::Unfinished)
    }
}

impl IntervalJoin {
    /// Whether a row of this side that has no match goes out by itself.
    fn gives_unmatched(&self, side: usize) -> bool {
        side == LEFT && self.keeps_unmatched_left
    }

    fn take_out(&self, context: &mut Context, own: JoinRow, entry: &Entry<Counted>) -> Result<Outcome> {
        let stored = entry.get(&context.store)?;
        let CountedRef { count, payload: columns } = stored.view();
        if count < 1 {
            return Ok(Outcome::Late);
        }
        let outcome = self.push_pairs(context, own, columns, -1)?;
        if outcome == Outcome::Done {
            entry.update(&mut context.store, |stored| stored.add(-1, columns))?;
        }
        Ok(outcome)
    }

    /// The times of the other side's rows that match.
    fn matching_times(&self, own: JoinRow) -> RangeInclusive<i64> {
        if own.side == LEFT {
            own.time - self.before..=own.time + self.after
        } else {
            own.time - self.after..=own.time + self.before
        }
    }

    fn has_match(&self, context: &Context, own: JoinRow) -> Result<bool> {
        let times = self.matching_times(own);
        let mut has_match = false;
        ROWS[1 - own.side].scan(&context.store, own.key, TimedId::start_of(*times.start()), |first, _| {
            has_match = first.time <= *times.end();
            false
        })?;
        Ok(has_match)
    }

    /// Inserts the pairs that a row makes or, with a `sign` of -1, deletes them.
    fn push_pairs(&self, context: &mut Context, own: JoinRow, columns: &[u8], sign: i64) -> Result<Outcome> {
        let others = &ROWS[1 - own.side];
        let times = self.matching_times(own);
        let resume_at = std::mem::take(&mut context.resume_at);
        let from = if resume_at.is_empty() { TimedId::start_of(*times.start()) } else { others.split(&resume_at).key };

        others.scan(&context.store, own.key, from, |other, stored| {
            if other.time > *times.end() {
                return false;
            }
            if context.results.is_full() {
                context.resume_at = others.entry(own.key, other).stored_key().to_vec();
                return false;
            }

            let is_left = own.side == LEFT;
            let pair = if is_left { self.pair(columns, stored.payload) } else { self.pair(stored.payload, columns) };
            let left_time = if is_left { own.time } else { other.time };
            for _ in 0..stored.count {
                if sign > 0 {
                    context.results.push(None, Some(&pair), left_time);
                } else {
                    context.results.push(Some(&pair), None, left_time);
                }
            }
            true
        })?;
        Ok(if context.resume_at.is_empty() { Outcome::Done } else { Outcome::Unfinished })
    }

    /// The cells of a result, from two stored rows.
    fn pair(&self, left: &[u8], right: &[u8]) -> Vec<u8> {
        let mut cells = Vec::new();
        cell::put_row_cells(left, &self.schemas[LEFT].columns, &mut cells);
        cell::put_row_cells(right, &self.schemas[RIGHT].columns, &mut cells);
        cells
    }
}
