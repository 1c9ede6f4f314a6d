//! An input's changes between their coming and their turn, as bytes, so that a checkpoint can hold those that wait.

use pipeline_state::bytes::{Cursor, ordered};

/// The bits of an item's first byte. One with no row only moves the watermark.
pub mod flag {
    pub const HAS_OLD: u8 = 1;
    pub const HAS_NEW: u8 = 2;
    pub const IS_READ: u8 = 4;
    pub const IS_UPDATE: u8 = 8;
    /// Every row of the input is gone.
    pub const CLEARS: u8 = 16;
}

/// An old or a new row, as far as its operator needs it.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    pub time: i64,
    /// `max-ahead` sets it aside.
    pub is_ahead: bool,
    /// The cells of its group, or of its join key.
    pub key: &'a [u8],
    /// A window's arguments. For a join, the row's identity and its columns.
    pub payload: &'a [u8],
    /// For the late table, if the row may be late.
    pub whole: &'a [u8],
}

pub struct Item<'a> {
    pub flags: u8,
    pub sequence: u64,
    /// The input's watermark after it.
    pub watermark: i64,
    pub old: Option<Image<'a>>,
    pub new: Option<Image<'a>>,
    pub length: usize,
}

#[derive(Default)]
pub struct Queue {
    bytes: Vec<u8>,
    start: usize,
}

impl Queue {
    pub fn restore(waiting: &[u8]) -> Self {
        Self { bytes: waiting.to_vec(), start: 0 }
    }

    pub fn waiting(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    /// The images that `flags` announces must follow, the old one first.
    #[inline]
    pub fn push(&mut self, flags: u8, sequence: u64, watermark: i64, images: &[u8]) {
        self.bytes.push(flags);
        self.bytes.extend_from_slice(&sequence.to_be_bytes());
        self.bytes.extend_from_slice(&ordered(watermark));
        self.bytes.extend_from_slice(images);
    }

    /// The sequence number of the first item.
    #[inline]
    pub fn next_sequence(&self) -> Option<u64> {
        self.waiting().get(1..).map(|rest| u64::from_be_bytes(Cursor(rest).array()))
    }

    #[inline]
    pub fn first(&self) -> Item<'_> {
        let mut bytes = Cursor(self.waiting());
        let flags = bytes.byte();
        let sequence = u64::from_be_bytes(bytes.array());
        let watermark = bytes.ordered();
        let mut image = |flag: u8| {
            (flags & flag != 0).then(|| Image {
                time: bytes.ordered(),
                is_ahead: bytes.byte() != 0,
                key: bytes.sized(),
                payload: bytes.sized(),
                whole: bytes.sized(),
            })
        };
        let old = image(flag::HAS_OLD);
        let new = image(flag::HAS_NEW);
        Item { flags, sequence, watermark, old, new, length: self.waiting().len() - bytes.0.len() }
    }

    #[inline]
    pub fn pop(&mut self, length: usize) {
        self.start += length;
        if self.start >= self.bytes.len() {
            *self = Self::default();
        }
    }
}
