//! Runs an as-of join, in which each left row looks up one right row, once.
//!
//! **Invariant.** A left row is stored while it waits: for the watermark to pass its time or, by arrival, for the right table
//! to be loaded. If its table has updates and deletes, it stays stored with the right row that it has found, so that its
//! result can be taken back.
//!
//! **Crashes.** Waiting rows are in the store. A sweep of them keeps its place in the checkpoint.

use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, DIGEST_BYTES, Key, Value, concat, digest, ordered, put_sized, successor};
use pipeline_state::{PageEntry, StateMap, StateValue, Timer};

use super::pairing::Pairing;
use super::side::Identity;
use super::versions::{DROP_OLD, Lookup, Versions};
use super::{LEFT, RIGHT};
use crate::cell;
use crate::operator::{
    Context, Expiry, InputRow, NetChanges, Operator, OperatorProperties, Outcome, ResultChange, TableRow, TimedRow,
};

/// The key is the row's id: its primary key, the digest of its values and then its arrival, or its arrival alone.
const LEFT_ROWS: StateMap<&[u8], LeftRow> = StateMap::new(4);
/// The action of the timer for a left row that waits. Its payload is the row's id.
const LOOK_UP: u8 = 0;
const SWEPT_AT_ONCE: usize = 1024;

/// One version of a left row.
#[derive(Clone, PartialEq)]
struct Probe {
    time: i64,
    key: Vec<u8>,
    columns: Vec<u8>,
}

/// A version of a left row, with the right row that it has found. That may not meet `on`.
struct Joined {
    probe: Probe,
    right: Option<Vec<u8>>,
}

#[derive(Default)]
struct LeftRow {
    generation: u32,
    waiting: Option<Probe>,
    joined: Option<Joined>,
}

#[derive(Debug, Clone)]
pub struct AsOfJoin {
    pairing: Pairing,
    versions: Versions,
    /// This is `None` if the left table has only inserts.
    left_identity: Option<Identity>,
    changes: NetChanges,
}

impl Operator for AsOfJoin {
    fn properties(&self) -> OperatorProperties {
        OperatorProperties {
            awaits_loads: !self.versions.is_by_event,
            looks_up: true,
            ..OperatorProperties::new(None, Expiry::Entries)
        }
    }

    fn apply(&mut self, context: &mut Context, input: &InputRow) -> Result<Outcome> {
        if input.input == RIGHT {
            if !cell::has_null(input.key) {
                self.versions.apply(context, input)?;
            }
            return Ok(Outcome::Done);
        }
        let row = TableRow::read(input.payload);
        self.changes.enter(row.transaction, &mut context.results);
        if input.sign < 0 {
            return self.take_out(context, input);
        }

        let (id, mut stored) = match self.left_identity {
            Some(Identity::Values) => {
                (concat(&[&digest_of_values(input), &context.next_arrival()]), LeftRow::default())
            }
            Some(_) => (Key::from_slice(row.id), LEFT_ROWS.entry(&[], row.id).get(&context.store)?),
            None => (Key::from_slice(&context.next_arrival()), LeftRow::default()),
        };
        stored.generation = context.generation(LEFT);
        stored.waiting = None;
        let probe = Probe { time: input.time, key: input.key.to_vec(), columns: row.columns.to_vec() };
        let outcome = self.add(context, &id, &mut stored, probe)?;
        if self.left_identity.is_some() || stored.waiting.is_some() {
            LEFT_ROWS.entry(&[], &id).put(&mut context.store, stored)?;
        }
        Ok(outcome)
    }

    fn on_timer(&mut self, context: &mut Context, timer: Timer) -> Result<()> {
        if timer.action == DROP_OLD {
            return self.versions.drop_old(&mut context.store, timer);
        }
        let stored = LEFT_ROWS.entry(&[], timer.payload).get(&context.store)?;
        // An update may have given the row another time since.
        if stored.waiting.as_ref().is_some_and(|probe| probe.time + 1 == timer.time) {
            self.release(context, timer.payload, stored)?;
        }
        Ok(())
    }

    fn clear(&mut self, context: &mut Context, input: usize) -> Result<Outcome> {
        if input == RIGHT {
            return self.versions.clear(context);
        }
        self.sweep(context, |join, context, id, stored| match stored.generation == context.generation(LEFT) {
            true => Ok(()),
            false => join.remove(context, id, &stored),
        })
    }

    fn end_load(&mut self, context: &mut Context, input: usize) -> Result<Outcome> {
        if input == LEFT {
            return Ok(Outcome::Done);
        }
        self.sweep(context, |join, context, id, stored| match stored.waiting {
            Some(_) => join.release(context, id, stored),
            None => Ok(()),
        })
    }

    fn flush(&mut self, context: &mut Context) -> Result<()> {
        self.changes.flush(&mut context.results);
        Ok(())
    }
}

impl AsOfJoin {
    pub fn new(pairing: Pairing, versions: Versions, left_identity: Option<Identity>) -> Self {
        Self { pairing, versions, left_identity, changes: NetChanges::default() }
    }

    /// Joins a new version of a left row, or has it wait.
    fn add(&mut self, context: &mut Context, id: &[u8], stored: &mut LeftRow, probe: Probe) -> Result<Outcome> {
        let asks_the_same = |joined: &&Joined| match self.versions.is_by_event {
            true => (joined.probe.time, &joined.probe.key) == (probe.time, &probe.key),
            false => joined.probe == probe,
        };
        if let Some(right) = stored.joined.as_ref().filter(asks_the_same).map(|joined| joined.right.clone()) {
            self.show(context, id, stored, Joined { probe, right })?;
            return Ok(Outcome::Done);
        }

        if self.versions.is_by_event && probe.time >= context.watermark() {
            context.set_timer(Timer { time: probe.time + 1, action: LOOK_UP, payload: id })?;
        } else if !context.is_loading(RIGHT) {
            return self.look_up(context, id, stored, probe);
        }
        stored.waiting = Some(probe);
        Ok(Outcome::Done)
    }

    fn release(&mut self, context: &mut Context, id: &[u8], mut stored: LeftRow) -> Result<()> {
        if let Some(probe) = stored.waiting.take() {
            self.look_up(context, id, &mut stored, probe)?;
        }
        if self.left_identity.is_none() {
            stored.joined = None;
        }
        LEFT_ROWS.entry(&[], id).put(&mut context.store, stored)
    }

    fn look_up(&mut self, context: &mut Context, id: &[u8], stored: &mut LeftRow, probe: Probe) -> Result<Outcome> {
        match self.versions.look_up(&context.store, &probe.key, probe.time)? {
            Lookup::Known(right) => self.show(context, id, stored, Joined { probe, right }).map(|()| Outcome::Done),
            Lookup::Dropped => Ok(Outcome::Late),
        }
    }

    /// Replaces the row's result.
    fn show(&mut self, context: &mut Context, id: &[u8], stored: &mut LeftRow, joined: Joined) -> Result<()> {
        let old = self.result(context, stored.joined.as_ref(), false)?;
        let new = self.result(context, Some(&joined), true)?;
        self.change(context, id, ResultChange { old, new });
        stored.joined = Some(joined);
        Ok(())
    }

    fn take_out(&mut self, context: &mut Context, input: &InputRow) -> Result<Outcome> {
        let mut id = Key::from_slice(TableRow::read(input.payload).id);
        if self.left_identity == Some(Identity::Values) {
            let values = digest_of_values(input);
            LEFT_ROWS.scan(&context.store, &values, &[], |arrival, _| {
                id = concat(&[&values, arrival]);
                false
            })?;
            if id.is_empty() {
                return Ok(Outcome::Late);
            }
        }
        let stored = LEFT_ROWS.entry(&[], &id).get(&context.store)?;
        self.remove(context, &id, &stored).map(|()| Outcome::Done)
    }

    fn remove(&mut self, context: &mut Context, id: &[u8], stored: &LeftRow) -> Result<()> {
        let old = self.result(context, stored.joined.as_ref(), false)?;
        self.change(context, id, ResultChange { old, new: None });
        LEFT_ROWS.entry(&[], id).remove(&mut context.store)
    }

    fn change(&mut self, context: &Context, id: &[u8], change: ResultChange) {
        let key = (self.left_identity == Some(Identity::PrimaryKey)).then(|| Key::from_slice(id));
        self.changes.add(key, change, &context.results);
    }

    /// A failure of `on` is reported only for a result that `is_new`.
    fn result(&self, context: &mut Context, joined: Option<&Joined>, is_new: bool) -> Result<Option<TimedRow>> {
        let Some(Joined { probe, right }) = joined else { return Ok(None) };
        let results = is_new.then_some(&mut context.results);
        let is_match = self.pairing.test(LEFT, &probe.columns, right.as_deref().into_iter(), results)? == [true];
        let right = right.as_deref().filter(|_| is_match).unwrap_or_default();
        let result = || TimedRow { cells: self.pairing.cells(None, [&probe.columns, right]), time: probe.time };
        Ok((is_match || self.pairing.join_type.keeps_unmatched(LEFT)).then(result))
    }

    /// Visits the next page of left rows.
    fn sweep(
        &mut self,
        context: &mut Context,
        visit: impl Fn(&mut Self, &mut Context, &[u8], LeftRow) -> Result<()>,
    ) -> Result<Outcome> {
        let page = LEFT_ROWS.page(&context.store, &context.resume_at, SWEPT_AT_ONCE)?;
        context.resume_at = page.last().map_or_else(Vec::new, |last| successor(last.entry.stored_key()).to_vec());
        for PageEntry { entry, value } in page {
            visit(self, context, LEFT_ROWS.untagged(entry.stored_key()), value)?;
        }
        self.changes.flush(&mut context.results);
        Ok(if context.resume_at.is_empty() { Outcome::Done } else { Outcome::Unfinished })
    }
}

/// The stored columns may lack the key and the time, which decide what the row has found.
fn digest_of_values(row: &InputRow) -> [u8; DIGEST_BYTES] {
    digest(&[row.key, &ordered(row.time), TableRow::read(row.payload).columns].concat())
}

/// A generation, and then each optional part after a byte that says whether it is there.
impl StateValue for LeftRow {
    type Ref<'a> = ();

    fn view_of(_: &[u8]) {}

    fn from_bytes(bytes: Value) -> Self {
        let probe = |bytes: &mut Cursor| {
            let is_there = bytes.byte() != 0;
            is_there.then(|| Probe {
                time: bytes.ordered(),
                key: bytes.sized().to_vec(),
                columns: bytes.sized().to_vec(),
            })
        };
        let mut bytes = Cursor::new(&bytes);
        let generation = u32::from_be_bytes(bytes.array());
        let (waiting, joined) = (probe(&mut bytes), probe(&mut bytes));
        let right = (bytes.byte() != 0).then(|| bytes.rest().to_vec());
        Self { generation, waiting, joined: joined.map(|probe| Joined { probe, right }) }
    }

    fn into_bytes(self) -> Value {
        if self.waiting.is_none() && self.joined.is_none() {
            return Value::new();
        }
        let (joined, right) = self.joined.map(|joined| (joined.probe, joined.right)).unzip();
        let mut bytes = self.generation.to_be_bytes().to_vec();
        for probe in [self.waiting, joined] {
            bytes.push(probe.is_some().into());
            if let Some(Probe { time, key, columns }) = probe {
                bytes.extend_from_slice(&ordered(time));
                put_sized(&mut bytes, &key);
                put_sized(&mut bytes, &columns);
            }
        }
        if let Some(right) = right.flatten() {
            bytes.push(1);
            bytes.extend_from_slice(&right);
        }
        Value::from_vec(bytes)
    }
}
