//! Interval joins. Side 0 is the left.
//!
//! **Invariant.** Every pair of held rows that match has gone out, once. A left row is held until no right row that is on
//! time can match it, and a right row for as long as a held left row could.

use std::sync::Arc;

use pipeline_api::{Result, TableSchema};

use pipeline_state::bytes::{self, Cursor, add_count, ordered, split_count, tag};
use super::cell;
use super::queue::Image;
use super::state::{Outcome, State};
use pipeline_state::store::{Key, successor};

const IDENTITY_BYTES: usize = 16;

#[derive(Debug, Clone)]
pub struct Join {
    is_left: bool,
    before: i64,
    pub after: i64,
    schemas: [Arc<TableSchema>; 2],
    /// No row before this key is left of a side that is being cleared.
    cleared: Key,
}

/// The key of a held row, in its parts.
#[derive(Clone, Copy)]
struct Held<'a> {
    side: usize,
    key: &'a [u8],
    time: i64,
}

impl<'a> Held<'a> {
    fn read(stored: &'a [u8]) -> Self {
        let (key, time) = bytes::split_timed(&stored[..stored.len().saturating_sub(IDENTITY_BYTES)]);
        Self { side: usize::from(stored.first() != Some(&tag::HELD)), key, time }
    }

    /// As in SQL, NULL equals nothing.
    fn can_match(&self) -> bool {
        let mut cells = Cursor(self.key);
        std::iter::from_fn(|| Some(cell::next(&mut cells)).filter(|cell| !cell.is_empty()))
            .all(|cell| cell != [cell::NULL])
    }
}

impl Join {
    pub fn new(is_left: bool, before: i64, after: i64, schemas: [Arc<TableSchema>; 2]) -> Self {
        Self { is_left, before, after, schemas, cleared: Key::new() }
    }

    pub fn take(&self, state: &mut State, side: usize, image: &Image, sign: i64) -> Result<Outcome> {
        let expiry = image.time.saturating_add(self.after + if side == 0 { 1 } else { self.before + 1 });
        if expiry <= state.watermark {
            return Ok(Outcome::Late);
        }
        let mut payload = Cursor(image.payload);
        let stored =
            bytes::key(&[&[tag::HELD + side as u8], image.key, &ordered(image.time), payload.take(IDENTITY_BYTES)]);
        if !(Held::read(&stored).can_match() || (side == 0 && self.is_left)) {
            return Ok(Outcome::Done);
        }
        if sign < 0 {
            return self.take_out(state, &stored);
        }
        let outcome = self.pair_up(state, Held::read(&stored), payload.0, 1)?;
        if outcome == Outcome::Done {
            state.store.update(&stored, |value| add_count(value, 1, payload.0))?;
            state.set_timer(expiry, side as u8, &stored)?;
        }
        Ok(outcome)
    }

    fn take_out(&self, state: &mut State, stored: &[u8]) -> Result<Outcome> {
        let value = state.store.get(stored)?;
        let (1.., row) = split_count(&value) else { return Ok(Outcome::Late) };
        let outcome = self.pair_up(state, Held::read(stored), row, -1)?;
        if outcome == Outcome::Done {
            state.store.update(stored, |value| add_count(value, -1, row))?;
        }
        Ok(outcome)
    }

    /// The first key of the other side's rows that match, and their latest time.
    fn matches(&self, Held { side, key, time }: Held) -> (Key, i64) {
        let [back, on] = if side == 0 { [self.before, self.after] } else { [self.after, self.before] };
        (bytes::timed_key(tag::HELD + 1 - side as u8, key, time - back), time + on)
    }

    /// Inserts, or deletes, the pairs that a row makes.
    fn pair_up(&self, state: &mut State, own: Held, row: &[u8], sign: i64) -> Result<Outcome> {
        let ((first, latest), resume) = (self.matches(own), std::mem::take(&mut state.resume));
        let from = if resume.is_empty() { &first[..] } else { &resume };
        let stamp = state.stamp(0, self.after);
        state.store.scan(&first[..first.len() - 8], from, |stored, value| {
            let (time, (count, other)) = (Held::read(stored).time, split_count(value));
            if time > latest {
                return false;
            }
            if state.results.is_full() {
                state.resume = stored.to_vec();
                return false;
            }
            let (pair, time) =
                if own.side == 0 { (self.pair(row, other), own.time) } else { (self.pair(other, row), time) };
            let [old, new] = [sign < 0, sign > 0].map(|is_given| is_given.then_some(&pair[..]));
            (0..count).for_each(|_| state.results.push(old, new, super::Stamp { time, ..stamp }, state.sequence));
            true
        })?;
        Ok(if state.resume.is_empty() { Outcome::Done } else { Outcome::Unfinished })
    }

    fn pair(&self, left: &[u8], right: &[u8]) -> Vec<u8> {
        let mut cells = Vec::new();
        cell::spread_row(left, &self.schemas[0].columns, &mut cells);
        cell::spread_row(right, &self.schemas[1].columns, &mut cells);
        cells
    }

    /// Frees a row. A left row that has no match by now never will.
    pub fn fire(&self, state: &mut State, stored: &[u8]) -> Result<()> {
        let own = Held::read(stored);
        let value = state.store.update(stored, std::mem::take)?;
        if own.side == 0 && self.is_left && !value.is_empty() {
            let ((first, latest), (count, row)) = (self.matches(own), split_count(&value));
            if state
                .store
                .page(&first[..first.len() - 8], &first, 1, |other, _| Held::read(other).time <= latest)?
                .is_empty()
            {
                let padded = self.pair(row, &[]);
                let stamp = state.stamp(own.time, self.after);
                (0..count).for_each(|_| state.results.push(None, Some(&padded), stamp, state.sequence));
            }
        }
        Ok(())
    }

    /// Takes out a side's first row.
    pub fn clear(&mut self, state: &mut State, side: usize) -> Result<Outcome> {
        let prefix = [tag::HELD + side as u8];
        let from = if self.cleared.is_empty() { &prefix[..] } else { &self.cleared };
        let Some((stored, value)) = state.store.page(&prefix, from, 1, |_, _| true)?.pop() else {
            self.cleared.clear();
            return Ok(Outcome::Done);
        };
        if self.take_out(state, &stored)? == Outcome::Done && split_count(&value).0 == 1 {
            self.cleared = successor(&stored);
        }
        Ok(Outcome::Unfinished)
    }
}
