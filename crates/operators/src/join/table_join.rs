//! Runs a table join, which holds both tables whole.
//!
//! **Invariant.** Between two changes, the results that have gone out are the pairs of stored rows that match, and the rows
//! that are marked as padded. A row is padded if its side keeps unmatched rows, it has no match, and the other side has
//! been loaded.
//!
//! **Crashes.** A row with many matches takes several pieces of work. It is stored, or removed, only in the last of them,
//! and the checkpoint holds how far its matches have gone out. A sweep of a side starts again, and finds done what it did.

use pipeline_api::Result;
use pipeline_state::Timer;
use pipeline_state::bytes::{Cursor, Key, successor};

use super::pairing::{Pairing, halves};
use super::side::{Header, Identity, JOIN_KEYS, RowPlace, Side, StoredRow};
use crate::cell;
use crate::operator::{
    Context, Expiry, InputRow, NetChanges, Operator, OperatorProperties, Outcome, ResultChange, TableRow, TimedRow,
};
use crate::time::{BEGINNING, TimeDomain};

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

/// An update can take a row from one match to another, and `primary-keys` may give both pairs one key. So the pairs that
/// end go out in a pass of their own, before the others.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Ending = 0,
    Rest = 1,
}

/// What happens to one row in one place. In a table with no key, it is one copy that comes or goes.
#[derive(Clone, Copy)]
struct Revision<'a> {
    side: Side,
    place: RowPlace<'a>,
    /// The header as it is stored now.
    header: Option<Header>,
    old: Option<&'a [u8]>,
    new: Option<&'a [u8]>,
    time: i64,
}

impl Revision<'_> {
    fn may_end_some_pairs(&self, pairing: &Pairing) -> bool {
        self.old.is_some() && self.new.is_some() && pairing.condition.is_some()
    }
}

/// A row of one side as a part of results: what identifies it, and its columns before and after.
#[derive(Clone, Copy, Default)]
struct Half<'a> {
    identifier: &'a [u8],
    old: Option<&'a [u8]>,
    new: Option<&'a [u8]>,
}

impl Operator for TableJoin {
    fn properties(&self) -> OperatorProperties {
        let expiry = if self.ttl.is_some() { Expiry::Entries } else { Expiry::Never };
        let awaits_loads = self.ttl.is_some() || self.sides.iter().any(|side| self.keeps_unmatched(*side));
        OperatorProperties {
            awaits_loads,
            closes_at_end: false,
            ..OperatorProperties::new(Some(JOIN_KEYS.tag()), expiry)
        }
    }

    fn apply(&mut self, context: &mut Context, input: &InputRow) -> Result<Outcome> {
        let side = self.sides[input.input];
        let row = TableRow::read(input.payload);
        self.changes.enter(row.transaction, &mut context.results);
        let id = side.id(&row);

        let former_key = side.former_join_key(&context.store, &id)?;
        let has_stayed = input.sign > 0 && former_key.as_deref() == Some(input.key);
        if let Some(join_key) = former_key.as_deref().filter(|_| !has_stayed)
            && self.take_out(context, side, RowPlace { join_key, id: &id })? == Outcome::Unfinished
        {
            return Ok(Outcome::Unfinished);
        }
        if cell::has_null(input.key) && !self.keeps_unmatched(side) {
            return Ok(Outcome::Done);
        }

        let place = RowPlace { join_key: input.key, id: &id };
        match (input.sign > 0, side.identity) {
            (false, Identity::PrimaryKey) => Ok(Outcome::Done),
            (false, _) => self.take_out(context, side, place),
            (true, identity) => {
                let may_be_stored = has_stayed || identity != Identity::PrimaryKey;
                let stored = if may_be_stored { side.get(&context.store, place)? } else { None };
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

    /// Whether a row of this side with so many matches is a result by itself.
    fn is_padded(&self, context: &Context, side: Side, matches: u32) -> bool {
        matches == 0 && self.keeps_unmatched(side) && !context.is_loading(1 - side.index)
    }

    /// For a row that has waited for the other side's load.
    fn pad_if_unmatched(&mut self, context: &mut Context, side: Side, place: RowPlace, row: &StoredRow) -> Result<()> {
        if row.header.matches > 0 || row.header.is_padded {
            return Ok(());
        }
        let half = Half { identifier: side.identifier(place), old: None, new: Some(row.columns()) };
        self.change_padded(context, side, half, row.header.copies);
        side.replace(&mut context.store, place, Header { is_padded: true, ..row.header }, row.columns())
    }

    fn end_sweep_if(&mut self, has_ended: bool) -> Outcome {
        if !has_ended {
            return Outcome::Unfinished;
        }
        self.swept_until.clear();
        Outcome::Done
    }

    fn take_out(&mut self, context: &mut Context, side: Side, place: RowPlace) -> Result<Outcome> {
        let Some(stored) = side.get(&context.store, place)? else {
            // A delete by key may be of a row that a filter has never let through.
            return Ok(if side.identity == Identity::Values { Outcome::Late } else { Outcome::Done });
        };
        let (header, old) = (Some(stored.header), Some(stored.columns()));
        self.revise(context, Revision { side, place, header, old, new: None, time: stored.header.time })
    }

    /// Changes the results that a row has with one page of the other side, and stores the row after the last page.
    fn revise(&mut self, context: &mut Context, revision: Revision) -> Result<Outcome> {
        let Revision { side, place, header, old, new, time } = revision;
        let generation = context.generation(side.index);
        if let Some((header, columns)) = header.zip(new).filter(|_| old == new) {
            let renewed = Header { generation, time, ..header };
            if renewed != header {
                side.replace(&mut context.store, place, renewed, columns)?;
            }
            return Ok(Outcome::Done);
        }

        let Some(matches) = self.revise_next_pairs(context, revision)? else { return Ok(Outcome::Unfinished) };

        let was_padded = header.is_some_and(|header| header.is_padded);
        let other_copies = header.map_or(0, |header| header.copies - u32::from(old.is_some()));
        // All copies of a row are padded, or none is.
        let is_padded = if other_copies > 0 { was_padded } else { self.is_padded(context, side, matches) };
        let padded = Half {
            identifier: side.identifier(place),
            old: old.filter(|_| was_padded && matches == 0),
            new: new.filter(|_| is_padded),
        };
        self.change_padded(context, side, padded, 1);

        let revised = Header { generation, copies: other_copies + 1, matches, is_padded, time };
        match (header, old, new) {
            (Some(_), _, Some(columns)) => side.replace(&mut context.store, place, revised, columns)?,
            (None, _, Some(columns)) => self.insert(context, revision, revised, columns)?,
            (Some(header), Some(columns), None) if other_copies > 0 => {
                side.replace(&mut context.store, place, Header { copies: other_copies, ..header }, columns)?;
            }
            _ => side.remove(&mut context.store, place)?,
        }
        Ok(Outcome::Done)
    }

    fn insert(&self, context: &mut Context, revision: Revision, header: Header, columns: &[u8]) -> Result<()> {
        let Revision { side, place, .. } = revision;
        side.insert(&mut context.store, place, header, columns)?;
        let Some(ttl) = self.ttl else { return Ok(()) };
        let entry = side.entry(place);
        context.set_timer(Timer {
            time: header.time + ttl.micros,
            action: side.index as u8,
            payload: entry.stored_key(),
        })
    }

    /// Returns how many rows the new row matches, once the last page is done.
    fn revise_next_pairs(&mut self, context: &mut Context, revision: Revision) -> Result<Option<u32>> {
        // The resume point has the pass, the matches so far, and then the id of the next row to match.
        let resume_at = std::mem::take(&mut context.resume_at);
        let mut resume_at = Cursor::new(&resume_at);
        let (pass, matches) = (resume_at.byte(), u32::from_be_bytes(resume_at.array()));
        let mut from = resume_at.rest();

        if revision.may_end_some_pairs(&self.pairing) && pass == Pass::Ending as u8 {
            if let (_, Some(next)) = self.revise_pairs(context, revision, Pass::Ending, 0, from)? {
                context.resume_at = [&[Pass::Ending as u8], &[0; 4][..], &next].concat();
                return Ok(None);
            }
            from = &[];
        }
        let (matches, next) = self.revise_pairs(context, revision, Pass::Rest, matches, from)?;
        let Some(next) = next else { return Ok(Some(matches)) };
        context.resume_at = [&[Pass::Rest as u8], &matches.to_be_bytes()[..], &next].concat();
        Ok(None)
    }

    /// Returns how many rows the new row has matched so far, and the id of the next page's first row.
    fn revise_pairs(
        &mut self,
        context: &mut Context,
        revision: Revision,
        pass: Pass,
        mut matches: u32,
        from: &[u8],
    ) -> Result<(u32, Option<Key>)> {
        let Revision { side, place, header, old, new, .. } = revision;
        let others = self.sides[1 - side.index];
        let page = others.rows_with(&context.store, place.join_key, from)?;
        let test = |own: Option<&[u8]>, results| match own {
            Some(own) => self.pairing.test(side.index, own, page.rows.iter().map(|(_, row)| row.columns()), results),
            None => Ok(vec![false; page.rows.len()]),
        };
        let matched = test(old, None)?;
        let matching = test(new, (pass == Pass::Rest).then_some(&mut context.results))?;

        let identifier = side.identifier(place);
        // A padded row and a pair may have one key, so the one always goes before the other comes.
        let was_padded = header.is_some_and(|header| header.is_padded);
        if pass == Pass::Rest && was_padded && matches == 0 && matching.contains(&true) {
            self.change_padded(context, side, Half { identifier, old, new: None }, 1);
        }
        let has_two_passes = revision.may_end_some_pairs(&self.pairing);
        for (index, (id, other)) in page.rows.iter().enumerate() {
            if has_two_passes && matching[index] != (pass == Pass::Rest) {
                continue;
            }
            let own = Half { identifier, old: old.filter(|_| matched[index]), new: new.filter(|_| matching[index]) };
            self.revise_pair(context, side, own, RowPlace { id, ..place }, other)?;
            matches = matches.saturating_add(if matching[index] { other.header.copies } else { 0 });
        }
        if page.next.is_some() {
            self.changes.flush(&mut context.results);
        }
        Ok((matches, page.next))
    }

    /// Changes the pair of a row and another, and pads that other row if it needs that now.
    fn revise_pair(
        &mut self,
        context: &mut Context,
        side: Side,
        own: Half,
        place: RowPlace,
        other: &StoredRow,
    ) -> Result<()> {
        let others = self.sides[1 - side.index];
        let Header { copies, is_padded: was_padded, .. } = other.header;
        let whole =
            Half { identifier: others.identifier(place), old: Some(other.columns()), new: Some(other.columns()) };
        let gained = i32::from(own.new.is_some()) - i32::from(own.old.is_some());
        if gained == 0 || !self.keeps_unmatched(others) {
            self.change(context, side, own, whole, copies);
            return Ok(());
        }

        let matches = other.header.matches.saturating_add_signed(gained);
        let is_padded = self.is_padded(context, others, matches);
        if was_padded && !is_padded {
            self.change_padded(context, others, Half { new: None, ..whole }, copies);
        }
        self.change(context, side, own, whole, copies);
        if is_padded && !was_padded {
            self.change_padded(context, others, Half { old: None, ..whole }, copies);
        }
        others.replace(&mut context.store, place, Header { matches, is_padded, ..other.header }, other.columns())
    }

    /// Changes the result that a row is by itself.
    fn change_padded(&mut self, context: &Context, side: Side, own: Half, copies: u32) {
        self.change(context, side, own, Half { identifier: &[], old: Some(&[]), new: Some(&[]) }, copies);
    }

    fn change(&mut self, context: &Context, side: Side, own: Half, other: Half, copies: u32) {
        if own.old.is_none() && own.new.is_none() {
            return;
        }
        let key = self.pairing.key(halves(side.index, own.identifier, other.identifier));
        let result = |(own, other)| TimedRow {
            cells: self.pairing.cells(key.as_ref(), halves(side.index, own, other)),
            time: BEGINNING,
        };
        let change = ResultChange { old: own.old.zip(other.old).map(result), new: own.new.zip(other.new).map(result) };
        for change in std::iter::repeat_n(change, copies as usize) {
            self.changes.add(key.clone(), change, &context.results);
        }
    }
}
