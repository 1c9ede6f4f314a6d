//! Runs a `deduplicate` on a table of inserts.
//!
//! **Invariant.** Each key has the time of the row that is kept, and that row too if a later one can replace it. With a
//! `ttl`, it has a timer at or before the time when it expires.

use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, Value, ordered};
use pipeline_state::{StateMap, Timer};

use super::rule::Keep;
use crate::operator::{
    Context, Expiry, InOrder, InputRow, Operator, OperatorProperties, Outcome, ResultChange, RowLayout, TableRow,
    TimedRow,
};

/// The group is the key. The value is a [`Kept`].
const KEYS: StateMap<(), Value> = StateMap::new(1);

/// The actions of timers.
const RELEASE: u8 = 0;
/// The payload is the key.
const EXPIRE: u8 = 1;

#[derive(Debug, Clone)]
pub struct Deduplicate {
    pub layout: RowLayout,
    pub keep: Keep,
    pub ttl: Option<i64>,
    /// Otherwise rows count in the order of their arrival.
    pub is_by_event: bool,
}

#[derive(Clone, Copy)]
struct Kept<'a> {
    time: i64,
    columns: &'a [u8],
}

impl<'a> Kept<'a> {
    fn of(input: &InputRow<'a>) -> Self {
        Self { time: input.time, columns: TableRow::read(input.payload).columns }
    }

    fn read(bytes: &'a [u8]) -> Option<Self> {
        let mut cursor = Cursor::new(bytes);
        (!bytes.is_empty()).then(|| Self { time: cursor.ordered(), columns: cursor.rest() })
    }

    fn store(self, context: &mut Context, key: &[u8]) -> Result<()> {
        let mut bytes = Value::from_slice(&ordered(self.time));
        bytes.extend_from_slice(self.columns);
        KEYS.entry(key, ()).put(&mut context.store, bytes)
    }
}

impl Operator for Deduplicate {
    fn properties(&self) -> OperatorProperties {
        OperatorProperties { closes_at_end: false, ..OperatorProperties::new(Some(KEYS.tag()), Expiry::Entries) }
    }

    fn apply(&mut self, context: &mut Context, input: &InputRow) -> Result<Outcome> {
        let stored = KEYS.entry(input.key, ()).get(&context.store)?;
        let (kept, row) = (Kept::read(&stored), Kept::of(input));
        // Its key may have had a row and been forgotten.
        if kept.is_none() && self.expiry(row).is_some_and(|expiry| expiry <= context.watermark()) {
            return Ok(Outcome::Late);
        }
        match (self.keep, kept) {
            (Keep::First, Some(kept)) if row.time < kept.time => return Ok(Outcome::Late),
            (Keep::First, Some(kept)) if self.covers(kept, row) => {}
            (Keep::First, _) if self.is_by_event && row.time >= context.watermark() => {
                return InOrder::hold(context, input, RELEASE);
            }
            (Keep::First, _) => self.give_first(context, input.key, row)?,
            (Keep::Last, Some(kept)) if row.time < kept.time => {}
            (Keep::Last, kept) => self.give_last(context, input.key, kept, row)?,
        }
        Ok(Outcome::Done)
    }

    fn on_timer(&mut self, context: &mut Context, timer: Timer) -> Result<()> {
        if timer.action == RELEASE {
            return self.release(context, timer);
        }
        let entry = KEYS.entry(timer.payload, ());
        match Kept::read(&entry.get(&context.store)?).and_then(|kept| self.expiry(kept)) {
            Some(time) if time > timer.time => context.set_timer(Timer { time, ..timer }),
            _ => entry.remove(&mut context.store),
        }
    }
}

impl Deduplicate {
    /// A row at the very end of the `ttl` is still a duplicate.
    fn covers(&self, kept: Kept, later: Kept) -> bool {
        self.ttl.is_none_or(|ttl| later.time <= kept.time + ttl)
    }

    /// When the key is forgotten. The last rows that it covers are released a microsecond after their time, and must find it.
    fn expiry(&self, kept: Kept) -> Option<i64> {
        self.ttl.map(|ttl| kept.time + ttl + 2)
    }

    fn set_expiry(&self, context: &mut Context, key: &[u8], row: Kept) -> Result<()> {
        self.expiry(row).map_or(Ok(()), |time| context.set_timer(Timer { time, action: EXPIRE, payload: key }))
    }

    /// Gives those rows of one time that no earlier row has come before.
    fn release(&self, context: &mut Context, timer: Timer) -> Result<()> {
        let page = InOrder::due(context, timer)?;
        for waiting in &page.rows {
            let input = waiting.as_input();
            let (stored, row) = (KEYS.entry(input.key, ()).get(&context.store)?, Kept::of(&input));
            if !Kept::read(&stored).is_some_and(|kept| self.covers(kept, row)) {
                self.give_first(context, input.key, row)?;
            }
            waiting.release(context)?;
        }
        page.go_on(context, timer)
    }

    fn give_first(&self, context: &mut Context, key: &[u8], row: Kept) -> Result<()> {
        context.results.push(None, Some(&self.layout.cells(key, row.columns)), row.time);
        Kept { columns: &[], ..row }.store(context, key)?;
        self.set_expiry(context, key, row)
    }

    fn give_last(&self, context: &mut Context, key: &[u8], former: Option<Kept>, row: Kept) -> Result<()> {
        // The clock's time is no part of a result, so an equal row is no change.
        let result = |row: Kept| TimedRow {
            cells: self.layout.cells(key, row.columns),
            time: if self.is_by_event { row.time } else { 0 },
        };
        context.results.push_together([ResultChange { old: former.map(result), new: Some(result(row)) }]);
        row.store(context, key)?;
        if former.is_none() { self.set_expiry(context, key, row) } else { Ok(()) }
    }
}
