//! Runs a `top`.
//!
//! **Invariant.** No result is stored. Those that have gone out are the first rows of each group, so they are read just
//! before a transaction first changes the group, and compared with the first rows after it. Where rows can leave, all
//! rows are stored. Otherwise only the first ones are.
//!
//! **Crashes.** No group is changing after a flush, which comes before every checkpoint.

use ahash::HashSet;
use pipeline_api::Result;
use pipeline_state::bytes::{Cursor, Key, Value, digest, ordered, put_sized, successor};
use pipeline_state::{PageEntry, StateMap, StateStore, Timer};

use super::order::Order;
use crate::cell;
use crate::operator::{
    Context, Expiry, InputRow, Operator, OperatorProperties, Outcome, ResultChange, RowLayout, TableRow, TimedRow,
};

/// The rows of each group, by their sort keys. Each has a generation, its copies and its time before its columns.
const ROWS: StateMap<&[u8], Value> = StateMap::new(1);
/// The group and the sort key of each row that is found by its id.
const PLACES: StateMap<(), Value> = StateMap::new(2);
/// The sort key of the last of the first rows, for each group that has as many as the limit.
const CUTOFFS: StateMap<(), Value> = StateMap::new(3);

/// A transaction that changes more is settled in parts.
const MOST_HELD_BYTES: usize = 2 << 20;
const CLEARED_AT_ONCE: usize = 256;

/// What can happen to the input's rows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rows {
    /// They only come.
    Inserted,
    /// They only come, and all of one group have the same time. Its results go out once, when the watermark has passed that.
    OfWindows,
    /// They come, change and go, and have a primary key.
    ByKey,
    ByValue,
}

#[derive(Debug, Clone)]
pub struct Top {
    layout: RowLayout,
    order: Order,
    limit: usize,
    has_rank: bool,
    rows: Rows,
    transaction: u64,
    /// The groups that the transaction has changed, each with its first rows before that.
    changing: Vec<(Key, Vec<Ranked>)>,
    changing_groups: HashSet<Key>,
    held_bytes: usize,
    /// That of the results when the first of those groups changed.
    watermark: i64,
}

/// One copy of a stored row.
#[derive(Debug, Clone, PartialEq)]
struct Ranked {
    time: i64,
    columns: Vec<u8>,
}

#[derive(Clone, Copy)]
struct StoredRow<'a> {
    generation: u32,
    copies: u32,
    time: i64,
    columns: &'a [u8],
}

impl<'a> StoredRow<'a> {
    /// Empty bytes give no copies.
    fn read(bytes: &'a [u8]) -> Self {
        let mut bytes = Cursor::new(bytes);
        let (generation, copies) = (u32::from_be_bytes(bytes.array()), u32::from_be_bytes(bytes.array()));
        Self { generation, copies, time: bytes.ordered(), columns: bytes.rest() }
    }

    fn to_value(self) -> Value {
        let parts = [&self.generation.to_be_bytes()[..], &self.copies.to_be_bytes(), &ordered(self.time), self.columns];
        if self.copies == 0 { Value::new() } else { Value::from_vec(parts.concat()) }
    }
}

impl Operator for Top {
    fn properties(&self) -> OperatorProperties {
        let expiry = if self.rows == Rows::OfWindows { Expiry::Windows } else { Expiry::Never };
        OperatorProperties::new(Some(CUTOFFS.tag()), expiry)
    }

    fn apply(&mut self, context: &mut Context, input: &InputRow) -> Result<Outcome> {
        let row = TableRow::read(input.payload);
        if row.transaction != self.transaction || self.held_bytes > MOST_HELD_BYTES {
            self.flush(context)?;
            self.transaction = row.transaction;
        }
        self.note_watermark(context);
        let stored = StoredRow { generation: context.generation(0), copies: 1, time: input.time, columns: row.columns };
        match self.rows {
            Rows::OfWindows if input.time < context.watermark() => Ok(Outcome::Late),
            Rows::Inserted | Rows::OfWindows => self.insert(context, input, &row, stored).map(|()| Outcome::Done),
            Rows::ByKey => self.apply_by_key(context, input, &row, stored).map(|()| Outcome::Done),
            Rows::ByValue => self.apply_by_value(context, input, &row, stored),
        }
    }

    /// Gives the results of a window's group, and forgets it.
    fn on_timer(&mut self, context: &mut Context, timer: Timer) -> Result<()> {
        let group = timer.payload;
        for (rank, row) in self.first_rows(&context.store, group)?.0.iter().enumerate() {
            context.results.push(None, Some(&self.result(group, rank, row).cells), row.time);
        }
        ROWS.remove_if(&mut context.store, group, |_| true)?;
        CUTOFFS.entry(group, ()).remove(&mut context.store)
    }

    fn clear(&mut self, context: &mut Context, _input: usize) -> Result<Outcome> {
        self.note_watermark(context);
        let generation = context.generation(0);
        let is_stale = |row: &[u8]| StoredRow::read(row).generation != generation;
        let page = match self.rows {
            Rows::ByKey => PLACES.page(&context.store, &context.resume_at, CLEARED_AT_ONCE)?,
            _ => ROWS.page(&context.store, &context.resume_at, CLEARED_AT_ONCE)?,
        };
        for PageEntry { entry, value } in &page {
            let (group, sort_key) = match self.rows {
                Rows::ByKey => split_place(value),
                _ => cell::split_after(ROWS.untagged(entry.stored_key()), self.layout.groups.len()),
            };
            if is_stale(&ROWS.entry(group, sort_key).get(&context.store)?) {
                self.will_change(&context.store, group, sort_key)?;
                ROWS.entry(group, sort_key).remove(&mut context.store)?;
                entry.remove(&mut context.store)?;
            }
        }
        self.flush(context)?;
        context.resume_at = page.last().map_or_else(Vec::new, |last| successor(last.entry.stored_key()).to_vec());
        Ok(if page.is_empty() { Outcome::Done } else { Outcome::Unfinished })
    }

    /// Compares the first rows of each group that has changed with what they were.
    fn flush(&mut self, context: &mut Context) -> Result<()> {
        let mut changes = Vec::new();
        for (group, before) in std::mem::take(&mut self.changing) {
            self.changing_groups.remove(&group);
            let (after, cutoff) = self.first_rows(&context.store, &group)?;
            if !cutoff.is_empty() && matches!(self.rows, Rows::Inserted | Rows::OfWindows) {
                ROWS.remove_from(&mut context.store, &group, &successor(&cutoff))?;
            }
            CUTOFFS.entry(&group, ()).put(&mut context.store, Value::from_slice(&cutoff))?;

            if let (Rows::OfWindows, Some(row)) = (self.rows, after.first()) {
                context.set_timer(Timer { time: row.time + 1, action: 0, payload: &group })?;
                continue;
            }
            for rank in (0..before.len().max(after.len())).filter(|&rank| before.get(rank) != after.get(rank)) {
                let [old, new] = [&before, &after].map(|rows| Some(self.result(&group, rank, rows.get(rank)?)));
                changes.push(ResultChange { old, new });
            }
        }
        self.held_bytes = 0;
        context.results.push_together_at(changes, self.watermark);
        Ok(())
    }
}

impl Top {
    pub fn new(layout: RowLayout, order: Order, limit: usize, has_rank: bool, rows: Rows) -> Self {
        let (transaction, changing, changing_groups, held_bytes, watermark) = Default::default();
        Self { layout, order, limit, has_rank, rows, transaction, changing, changing_groups, held_bytes, watermark }
    }

    /// A later step would take the first rows of a transaction as late if they came with the watermark of its last.
    fn note_watermark(&mut self, context: &Context) {
        if self.changing.is_empty() {
            self.watermark = context.results.watermark();
        }
    }

    /// Of rows that are otherwise equal, the one that came first ranks first.
    fn insert(&mut self, context: &mut Context, input: &InputRow, row: &TableRow, stored: StoredRow) -> Result<()> {
        let sort_key = self.order.sort_key(row.arguments, input.time, &context.next_arrival());
        if !is_within_cutoff(&context.store, input.key, &sort_key)? {
            return Ok(());
        }
        self.remember(&context.store, input.key)?;
        self.held_bytes += row.columns.len();
        ROWS.entry(input.key, &sort_key).put(&mut context.store, stored.to_value())
    }

    fn apply_by_key(
        &mut self,
        context: &mut Context,
        input: &InputRow,
        row: &TableRow,
        stored: StoredRow,
    ) -> Result<()> {
        let mut place = Vec::new();
        let sort_key = self.order.sort_key(row.arguments, input.time, row.id);
        if input.sign > 0 {
            put_sized(&mut place, input.key);
            place.extend_from_slice(&sort_key);
        }
        let entry = PLACES.entry(row.id, ());
        let former = entry.get(&context.store)?;
        if former[..] != place {
            entry.put(&mut context.store, Value::from_vec(place))?;
            if !former.is_empty() {
                let (group, sort_key) = split_place(&former);
                self.will_change(&context.store, group, sort_key)?;
                ROWS.entry(group, sort_key).remove(&mut context.store)?;
            }
        }
        if input.sign < 0 {
            return Ok(());
        }
        self.will_change(&context.store, input.key, &sort_key)?;
        ROWS.entry(input.key, &sort_key).put(&mut context.store, stored.to_value())
    }

    fn apply_by_value(
        &mut self,
        context: &mut Context,
        input: &InputRow,
        row: &TableRow,
        stored: StoredRow,
    ) -> Result<Outcome> {
        let values = digest(&[&ordered(input.time), row.columns].concat());
        let sort_key = self.order.sort_key(row.arguments, input.time, &values);
        self.will_change(&context.store, input.key, &sort_key)?;
        ROWS.entry(input.key, &sort_key).update(&mut context.store, |value| {
            let Some(copies) = StoredRow::read(value).copies.checked_add_signed(input.sign as i32) else {
                return Outcome::Late;
            };
            *value = StoredRow { copies, ..stored }.to_value();
            Outcome::Done
        })
    }

    /// This must be called before the row with this sort key changes.
    fn will_change(&mut self, store: &StateStore, group: &[u8], sort_key: &[u8]) -> Result<()> {
        if is_within_cutoff(store, group, sort_key)? { self.remember(store, group) } else { Ok(()) }
    }

    fn remember(&mut self, store: &StateStore, group: &[u8]) -> Result<()> {
        if self.changing_groups.insert(Key::from_slice(group)) {
            let before = if self.rows == Rows::OfWindows { Vec::new() } else { self.first_rows(store, group)?.0 };
            self.held_bytes +=
                size_of::<(Key, Vec<Ranked>)>() + before.iter().map(|row| row.columns.len()).sum::<usize>();
            self.changing.push((Key::from_slice(group), before));
        }
        Ok(())
    }

    /// The group's first rows, and its [cutoff](CUTOFFS), which is empty if it has none.
    fn first_rows(&self, store: &StateStore, group: &[u8]) -> Result<(Vec<Ranked>, Key)> {
        let (mut rows, mut cutoff) = (Vec::new(), Key::new());
        ROWS.scan(store, group, &[], |sort_key, stored| {
            let StoredRow { copies, time, columns, .. } = StoredRow::read(stored);
            let copies = (copies as usize).min(self.limit - rows.len());
            rows.extend(std::iter::repeat_n(Ranked { time, columns: columns.to_vec() }, copies));
            if rows.len() == self.limit {
                cutoff = Key::from_slice(sort_key);
            }
            rows.len() < self.limit
        })?;
        Ok((rows, cutoff))
    }

    /// `rank` counts from 0.
    fn result(&self, group: &[u8], rank: usize, row: &Ranked) -> TimedRow {
        let mut cells = self.layout.cells(group, &row.columns);
        if self.has_rank {
            cell::put_integer(rank as i64 + 1, &mut cells);
        }
        TimedRow { cells, time: row.time }
    }
}

/// Whether a row with this sort key was among the first, or would have been, when its group was last settled.
fn is_within_cutoff(store: &StateStore, group: &[u8], sort_key: &[u8]) -> Result<bool> {
    let cutoff = CUTOFFS.entry(group, ()).get(store)?;
    Ok(cutoff.is_empty() || *sort_key <= cutoff[..])
}

/// Takes a value of [`PLACES`] apart.
fn split_place(place: &[u8]) -> (&[u8], &[u8]) {
    let mut place = Cursor::new(place);
    (place.sized(), place.rest())
}
