//! Holds rows until the watermark has passed them, so that an operator gets them in the order of their times.
//!
//! **Invariant.** Each time at which a row waits has a timer just after it.

use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, Key, Value, ordered, put_sized};
use pipeline_state::{StateMap, Timer};

use super::context::Context;
use super::contract::Outcome;
use super::input::InputRow;

/// The group is the time, and the key the row's arrival.
const WAITING: StateMap<&[u8], Value> = StateMap::new(12);
const PAGE_ROWS: usize = 256;
const PAGE_BYTES: usize = 1 << 20;

/// Some of the rows of one time, in the order of their arrival.
pub struct InOrder {
    pub rows: Vec<WaitingRow>,
    /// Where the next page of this time starts, if there is one.
    pub next: Option<Key>,
}

pub struct WaitingRow {
    time: i64,
    arrival: Key,
    stored: Value,
}

impl InOrder {
    /// Holds a row, unless it is late. Its timer has this action.
    pub fn hold(context: &mut Context, row: &InputRow, action: u8) -> Result<Outcome> {
        if row.time < context.watermark() {
            return Ok(Outcome::Late);
        }
        let mut stored = Vec::with_capacity(4 + row.key.len() + row.payload.len());
        put_sized(&mut stored, row.key);
        stored.extend_from_slice(row.payload);
        context.standing.latest_held = context.standing.latest_held.max(Some(row.time));
        let arrival = context.next_arrival();
        WAITING.entry(&ordered(row.time), &arrival).put(&mut context.store, Value::from_vec(stored))?;
        context.set_timer(Timer { time: row.time + 1, action, payload: &[] })?;
        Ok(Outcome::Done)
    }

    /// The rows that a timer is for. Its payload is empty, or an earlier page's [`Self::next`].
    pub fn due(context: &Context, timer: Timer) -> Result<Self> {
        let time = timer.time - 1;
        let mut page = Self { rows: Vec::new(), next: None };
        let mut bytes = 0;
        WAITING.scan(&context.store, &ordered(time), timer.payload, |arrival, stored| {
            if page.rows.len() == PAGE_ROWS || bytes >= PAGE_BYTES {
                page.next = Some(Key::from_slice(arrival));
                return false;
            }
            bytes += stored.len();
            page.rows.push(WaitingRow { time, arrival: Key::from_slice(arrival), stored: Value::from_slice(stored) });
            true
        })?;
        Ok(page)
    }

    /// Has the timer fire again for the next page, if there is one.
    pub fn go_on(&self, context: &mut Context, timer: Timer) -> Result<()> {
        self.next.as_ref().map_or(Ok(()), |next| context.set_timer(Timer { payload: next, ..timer }))
    }
}

impl WaitingRow {
    pub fn as_input(&self) -> InputRow<'_> {
        let mut stored = Cursor::new(&self.stored);
        InputRow { input: 0, key: stored.sized(), time: self.time, payload: stored.rest(), sign: 1, is_update: false }
    }

    pub fn release(&self, context: &mut Context) -> Result<()> {
        WAITING.entry(&ordered(self.time), &self.arrival).remove(&mut context.store)
    }
}
