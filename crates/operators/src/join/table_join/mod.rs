//! Runs a table join, which holds both tables whole.
//!
//! **Invariant.** Between two changes, the results that have gone out are the pairs of stored rows that match, and the rows
//! that are marked as padded. A row is padded if its side keeps unmatched rows, it has no match, and the other side has
//! been loaded.
//!
//! **Crashes.** A row with many matches takes several pieces of work. It is stored, or removed, only in the last of them,
//! and the checkpoint holds how far its matches have gone out. A sweep of a side starts again, and finds done what it did.

mod revision;

use pipeline_api::Result;
use pipeline_state::Timer;
use pipeline_state::bytes::{Key, successor};

use self::revision::Revision;
use super::pairing::Pairing;
use super::side::{Identity, RowPlace, Side, StoredRow};
use crate::cell;
use crate::operator::{Context, Expiry, InputRow, NetChanges, Operator, OperatorProperties, Outcome, TableRow};
use crate::time::TimeDomain;

#[derive(Debug, Clone)]
pub struct TableJoin {
    pairing: Pairing,
    sides: [Side; 2],
    ttl: Option<Ttl>,
    changes: NetChanges,
    /// A sweep has nothing left to do before this stored key.
    swept_until: Key,
}

/// How long after its latest change a row is forgotten.
#[derive(Debug, Clone, Copy)]
pub struct Ttl {
    pub micros: i64,
    pub time: TimeDomain,
}

impl Operator for TableJoin {
    fn properties(&self) -> OperatorProperties {
        let expiry = if self.ttl.is_some() { Expiry::Entries } else { Expiry::Never };
        let awaits_loads = self.ttl.is_some() || self.sides.iter().any(|side| self.keeps_unmatched(*side));
        OperatorProperties { awaits_loads, closes_at_end: false, ..OperatorProperties::new(None, expiry) }
    }

    fn apply(&mut self, context: &mut Context, input: &InputRow) -> Result<Outcome> {
        let side = self.sides[input.input];
        let row = TableRow::read(input.payload);
        self.changes.enter(row.transaction, &mut context.results);
        let id = side.id(&row);
        let place = RowPlace { join_key: input.key, id: &id };

        // Most updates leave the join key as it is. One lookup then finds the row, and tells that.
        let is_replacement = input.is_update && input.sign > 0 && side.identity == Identity::PrimaryKey;
        let mut stored = if is_replacement { side.get(&context.store, place)? } else { None };
        let former_key = if stored.is_some() { None } else { side.former_join_key(&context.store, &id)? };
        let has_stayed = input.sign > 0 && former_key.as_deref() == Some(input.key);
        if let Some(join_key) = former_key.as_deref().filter(|_| !has_stayed)
            && self.take_out(context, side, RowPlace { join_key, id: &id })? == Outcome::Unfinished
        {
            return Ok(Outcome::Unfinished);
        }
        if cell::has_null(input.key) && !self.keeps_unmatched(side) {
            return Ok(Outcome::Done);
        }

        match (input.sign > 0, side.identity) {
            (false, Identity::PrimaryKey) => Ok(Outcome::Done),
            (false, _) => self.take_out(context, side, place),
            (true, identity) => {
                if has_stayed || identity != Identity::PrimaryKey {
                    stored = side.get(&context.store, place)?;
                }
                let old = stored.as_ref().filter(|_| identity != Identity::Values).map(StoredRow::columns);
                let header = stored.as_ref().map(|stored| stored.header);
                self.revise(context, Revision { side, place, header, old, new: Some(row.columns), time: input.time })
            }
        }
    }

    /// Forgets a row, and leaves its results as they are. A change does not move its row's timer, which moves on here.
    fn on_timer(&mut self, context: &mut Context, timer: Timer) -> Result<()> {
        let side = self.sides[usize::from(timer.action != 0)];
        let place = side.place_of(timer.payload);
        let Some((stored, ttl)) = side.get(&context.store, place)?.zip(self.ttl) else { return Ok(()) };
        // However long a load takes by the clock, the rows that it brings were there from the start.
        let awaits_load = ttl.time == TimeDomain::Processing && context.is_loading(1 - side.index);
        let expires_at = if awaits_load { timer.time } else { stored.header.time } + ttl.micros;
        if expires_at > timer.time {
            return context.set_timer(Timer { time: expires_at, ..timer });
        }
        if self.keeps_unmatched(side) {
            self.changes.enter(0, &mut context.results);
            self.pad_if_unmatched(context, side, place, &stored)?;
            self.changes.flush(&mut context.results);
        }
        side.remove(&mut context.store, place)
    }

    fn clear(&mut self, context: &mut Context, input: usize) -> Result<Outcome> {
        let side = self.sides[input];
        let page = side.page(&context.store, &self.swept_until)?;
        for (stored_key, row) in &page {
            self.changes.enter(0, &mut context.results);
            if row.header.generation != context.generation(input)
                && (context.results.is_full()
                    || self.take_out(context, side, side.place_of(stored_key))? == Outcome::Unfinished
                    || row.header.copies > 1)
            {
                return Ok(Outcome::Unfinished);
            }
            self.swept_until = successor(stored_key);
        }
        Ok(self.end_sweep_if(page.is_empty()))
    }

    /// Pads the rows of the other side that have found no match.
    fn end_load(&mut self, context: &mut Context, input: usize) -> Result<Outcome> {
        let side = self.sides[1 - input];
        let page = if self.keeps_unmatched(side) { side.page(&context.store, &self.swept_until)? } else { Vec::new() };
        self.changes.enter(0, &mut context.results);
        for (stored_key, row) in &page {
            self.pad_if_unmatched(context, side, side.place_of(stored_key), row)?;
            self.swept_until = successor(stored_key);
        }
        Ok(self.end_sweep_if(page.is_empty()))
    }

    fn flush(&mut self, context: &mut Context) -> Result<()> {
        self.changes.flush(&mut context.results);
        Ok(())
    }
}

impl TableJoin {
    pub fn new(pairing: Pairing, sides: [Side; 2], ttl: Option<Ttl>) -> Self {
        Self { pairing, sides, ttl, changes: NetChanges::default(), swept_until: Key::new() }
    }

    fn keeps_unmatched(&self, side: Side) -> bool {
        self.pairing.join_type.keeps_unmatched(side.index)
    }

    fn end_sweep_if(&mut self, has_ended: bool) -> Outcome {
        if !has_ended {
            return Outcome::Unfinished;
        }
        self.swept_until.clear();
        Outcome::Done
    }
}
