//! An input's changes between their arrival and their turn. They are bytes, so that a checkpoint can hold those that wait.
//!
//! An item is a byte of flags, a sequence number, a watermark, and then the rows that the flags announce, the old one
//! first. A row is the fields of [`QueuedRow`] in order, the last three each after its length.

use pipeline_state::bytes::{Cursor, ordered};

/// The sequence number of an item that belongs to no change. It waits for the changes of all other inputs.
pub const NO_SEQUENCE: u64 = u64::MAX;

/// The bits of an item's first byte. An item with none of them only moves the watermark.
pub mod flag {
    pub const HAS_OLD: u8 = 1;
    pub const HAS_NEW: u8 = 2;
    pub const IS_READ: u8 = 4;
    pub const IS_UPDATE: u8 = 8;
    /// Every row of the input is gone.
    pub const CLEARS: u8 = 16;
    /// With [`CLEARS`], the rows of a re-snapshot follow.
    pub const STARTS_RECOUNT: u8 = 32;
    pub const ENDS_RECOUNT: u8 = 64;
    /// See [`crate::operator::Operator::end_load`].
    pub const ENDS_LOAD: u8 = 128;
}

/// An old or a new row, as far as its operator needs it.
#[derive(Clone, Copy)]
pub struct QueuedRow<'a> {
    pub time: i64,
    /// `max-ahead` sets the row aside.
    pub is_ahead: bool,
    pub key: &'a [u8],
    pub payload: &'a [u8],
    /// All columns, for the late table. This is empty if there is no such table, or if the row cannot be late.
    pub whole: &'a [u8],
}

impl<'a> QueuedRow<'a> {
    #[inline]
    fn read(bytes: &mut Cursor<'a>) -> Self {
        Self {
            time: bytes.ordered(),
            is_ahead: bytes.byte() != 0,
            key: bytes.sized(),
            payload: bytes.sized(),
            whole: bytes.sized(),
        }
    }
}

pub struct QueueItem<'a> {
    flags: u8,
    pub sequence: u64,
    /// The input's watermark after this item.
    pub watermark: i64,
    pub old: Option<QueuedRow<'a>>,
    pub new: Option<QueuedRow<'a>>,
    /// How many bytes of the queue the item takes.
    pub length: usize,
}

impl QueueItem<'_> {
    #[inline]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

#[derive(Default)]
pub struct Queue {
    bytes: Vec<u8>,
    /// Where the first item that waits begins.
    start: usize,
}

impl Queue {
    pub fn restore(waiting: &[u8]) -> Self {
        Self { bytes: waiting.to_vec(), start: 0 }
    }

    pub fn waiting(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    /// `rows` has the rows that `flags` announces.
    #[inline]
    pub fn push(&mut self, flags: u8, sequence: u64, watermark: i64, rows: &[u8]) {
        self.bytes.push(flags);
        self.bytes.extend_from_slice(&sequence.to_be_bytes());
        self.bytes.extend_from_slice(&ordered(watermark));
        self.bytes.extend_from_slice(rows);
    }

    pub fn push_watermark(&mut self, sequence: u64, watermark: i64) {
        self.push(0, sequence, watermark, &[]);
    }

    /// The sequence number of the first item, if there is one.
    #[inline]
    pub fn next_sequence(&self) -> Option<u64> {
        self.waiting().get(1..).map(|rest| u64::from_be_bytes(Cursor::new(rest).array()))
    }

    /// The first item. The queue must not be empty.
    #[inline]
    pub fn first(&self) -> QueueItem<'_> {
        let mut bytes = Cursor::new(self.waiting());
        let flags = bytes.byte();
        let sequence = u64::from_be_bytes(bytes.array());
        let watermark = bytes.ordered();
        let old = (flags & flag::HAS_OLD != 0).then(|| QueuedRow::read(&mut bytes));
        let new = (flags & flag::HAS_NEW != 0).then(|| QueuedRow::read(&mut bytes));
        QueueItem { flags, sequence, watermark, old, new, length: self.waiting().len() - bytes.rest().len() }
    }

    /// Removes the first item, which has this length.
    #[inline]
    pub fn pop(&mut self, length: usize) {
        self.start += length;
        if self.start >= self.bytes.len() {
            *self = Self::default();
        }
    }
}
