//! Runs an interval join.
//!
//! **Invariant.** Every pair of stored rows that match has gone out, once. A left row is stored until no right row that is
//! on time can match it, and a right row for as long as a stored left row could.
//!
//! **Crashes.** A row with many matches takes several pieces of work. It is stored, or removed, only in the last of them,
//! and the checkpoint holds how far its matches have gone out.

use std::ops::RangeInclusive;

use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, DIGEST_BYTES, Key, successor};
use pipeline_state::{Counted, CountedRef, Entry, GroupKey, PageEntry, StateMap, TimedId, Timer};

use super::pairing::{Pairing, halves};
use super::{LEFT, RIGHT};
use crate::cell;
use crate::operator::{Context, Expiry, InputRow, Operator, OperatorProperties, Outcome};

const PAGE_ROWS: usize = 1024;
const PAGE_BYTES: usize = 1 << 20;

/// The rows of each side. The group is the join key, and the payload is the row.
const ROWS: [StateMap<TimedId, Counted>; 2] = [StateMap::new(9), StateMap::new(10)];

#[derive(Debug, Clone)]
pub struct IntervalJoin {
    pairing: Pairing,
    before: i64,
    after: i64,
    /// While a side is being cleared, it has no row left before this stored key.
    cleared_until: Key,
}

/// A row of the other side whose key and time match.
struct Candidate {
    time: i64,
    count: i64,
    columns: Vec<u8>,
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
        OperatorProperties { result_lag: self.after, ..OperatorProperties::new(None, Expiry::Entries) }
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

        if count > 0 && self.gives_unmatched(side) && !self.has_match(context, own, columns)? {
            let padded = self.pairing.cells(None, [columns, &[]]);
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
    /// `before` and `after` say how far from a left row's time a right row's may be.
    pub fn new(pairing: Pairing, before: i64, after: i64) -> Self {
        Self { pairing, before, after, cleared_until: Key::new() }
    }

    fn gives_unmatched(&self, side: usize) -> bool {
        self.pairing.join_type.keeps_unmatched(side)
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

    /// Up to `limit` candidates from the stored key `from` on, or from the first if that is empty. It also returns the stored
    /// key of the next one, which is empty if there is none.
    fn candidates(
        &self,
        context: &Context,
        own: JoinRow,
        from: &[u8],
        limit: usize,
    ) -> Result<(Vec<Candidate>, Vec<u8>)> {
        let others = &ROWS[1 - own.side];
        let times = self.matching_times(own);
        let from = if from.is_empty() { TimedId::start_of(*times.start()) } else { others.split(from).key };
        let (mut page, mut bytes, mut next) = (Vec::new(), 0, Vec::new());
        others.scan(&context.store, own.key, from, |other, stored| {
            if other.time > *times.end() {
                return false;
            }
            if page.len() == limit || bytes >= PAGE_BYTES {
                next = others.entry(own.key, other).stored_key().to_vec();
                return false;
            }
            bytes += stored.payload.len();
            page.push(Candidate { time: other.time, count: stored.count, columns: stored.payload.to_vec() });
            true
        })?;
        Ok((page, next))
    }

    fn has_match(&self, context: &Context, own: JoinRow, columns: &[u8]) -> Result<bool> {
        let limit = if self.pairing.condition.is_some() { PAGE_ROWS } else { 1 };
        let mut from = Vec::new();
        loop {
            let (page, next) = self.candidates(context, own, &from, limit)?;
            let others = page.iter().map(|other| &other.columns[..]);
            let has_match = self.pairing.test(own.side, columns, others, None)?.contains(&true);
            if has_match || next.is_empty() {
                return Ok(has_match);
            }
            from = next;
        }
    }

    /// Inserts some of the pairs that a row makes or, with a `sign` of -1, deletes them.
    fn push_pairs(&self, context: &mut Context, own: JoinRow, columns: &[u8], sign: i64) -> Result<Outcome> {
        let (page, next) = self.candidates(context, own, &context.resume_at, PAGE_ROWS)?;
        let others = page.iter().map(|other| &other.columns[..]);
        let matches = self.pairing.test(own.side, columns, others, (sign > 0).then_some(&mut context.results))?;

        for (other, _) in page.iter().zip(matches).filter(|(_, is_match)| *is_match) {
            let pair = self.pairing.cells(None, halves(own.side, columns, &other.columns));
            let left_time = if own.side == LEFT { own.time } else { other.time };
            let (old, new) = if sign > 0 { (None, Some(&pair[..])) } else { (Some(&pair[..]), None) };
            (0..other.count).for_each(|_| context.results.push(old, new, left_time));
        }
        context.resume_at = next;
        Ok(if context.resume_at.is_empty() { Outcome::Done } else { Outcome::Unfinished })
    }
}
