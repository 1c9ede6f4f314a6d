//! What a change of one stored row does to the results of a table join.

use pipeline_api::Result;
use pipeline_state::Timer;
use pipeline_state::bytes::{Cursor, Key};

use super::TableJoin;
use crate::join::pairing::{Pairing, halves};
use crate::join::side::{Header, Identity, RowPlace, Side, StoredRow};
use crate::operator::{Context, Outcome, ResultChange, TimedRow};
use crate::time::BEGINNING;

/// An update can take a row from one match to another, and `primary-keys` may give both pairs one key. So the pairs that
/// end go out in a pass of their own, before the others.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Ending = 0,
    Rest = 1,
}

/// What happens to one row in one place. In a table with no key, it is one copy that comes or goes.
#[derive(Clone, Copy)]
pub struct Revision<'a> {
    pub side: Side,
    pub place: RowPlace<'a>,
    /// The header as it is stored now.
    pub header: Option<Header>,
    pub old: Option<&'a [u8]>,
    pub new: Option<&'a [u8]>,
    pub time: i64,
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

impl TableJoin {
    /// For a row that has waited for the other side's load.
    pub(super) fn pad_if_unmatched(
        &mut self,
        context: &mut Context,
        side: Side,
        place: RowPlace,
        row: &StoredRow,
    ) -> Result<()> {
        if row.header.matches > 0 || row.header.is_padded {
            return Ok(());
        }
        let half = Half { identifier: side.identifier(place), old: None, new: Some(row.columns()) };
        self.change_padded(context, side, half, row.header.copies);
        side.replace(&mut context.store, place, Header { is_padded: true, ..row.header }, row.columns())
    }

    /// Whether a row of this side with so many matches is a result by itself.
    fn is_padded(&self, context: &Context, side: Side, matches: u32) -> bool {
        matches == 0 && self.keeps_unmatched(side) && !context.is_loading(1 - side.index)
    }

    pub(super) fn take_out(&mut self, context: &mut Context, side: Side, place: RowPlace) -> Result<Outcome> {
        let Some(stored) = side.get(&context.store, place)? else {
            // A delete by key may be of a row that a filter has never let through.
            return Ok(if side.identity == Identity::Values { Outcome::Late } else { Outcome::Done });
        };
        let (header, old) = (Some(stored.header), Some(stored.columns()));
        self.revise(context, Revision { side, place, header, old, new: None, time: stored.header.time })
    }

    /// Changes the results that a row has with one page of the other side, and stores the row after the last page.
    pub(super) fn revise(&mut self, context: &mut Context, revision: Revision) -> Result<Outcome> {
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
