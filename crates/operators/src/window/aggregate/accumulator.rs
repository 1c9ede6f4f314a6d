//! The stored bytes that hold the running aggregates of one pane or session.
//!
//! They start with the number of rows, a time and a flag. A slot of a fixed size follows for each count and sum, and
//! then each extreme after its length. An accumulator without rows has no bytes at all.

use std::ops::Range;

use pipeline_state::StateValue;
use pipeline_state::bytes::{Cursor, Value};

const ROWS: usize = 0;
const TIME: usize = 8;
const MATCHED: usize = 16;
/// The offset of the first slot.
pub const HEADER_BYTES: usize = 17;
const LENGTH_BYTES: usize = 4;

/// A scan lends an `Accumulator<&[u8]>`.
#[derive(Default)]
pub struct Accumulator<Bytes = Value>(Bytes);

/// Where an extreme is: among those that follow the slots, which end at `slots_end`.
#[derive(Clone, Copy)]
pub struct ExtremePlace {
    pub slots_end: usize,
    pub number: usize,
}

impl<Bytes: AsRef<[u8]>> Accumulator<Bytes> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.as_ref().is_empty()
    }

    pub fn view(&self) -> Accumulator<&[u8]> {
        Accumulator(self.0.as_ref())
    }

    pub fn to_owned(&self) -> Accumulator {
        Accumulator(Value::from_slice(self.0.as_ref()))
    }

    /// The time of a pane's latest row, or the start of a session.
    #[inline]
    pub fn time(&self) -> i64 {
        self.count_at(TIME)
    }

    /// Whether a session has had its first match.
    pub fn has_matched(&self) -> bool {
        self.0.as_ref().get(MATCHED) == Some(&1)
    }

    #[inline]
    pub(super) fn rows(&self) -> i64 {
        self.count_at(ROWS)
    }

    #[inline]
    pub(super) fn count_at(&self, offset: usize) -> i64 {
        i64::from_le_bytes(Cursor::new(self.0.as_ref().get(offset..).unwrap_or_default()).array())
    }

    /// The bytes from a slot's start on.
    pub(super) fn slot(&self, offset: usize) -> &[u8] {
        &self.0.as_ref()[offset..]
    }

    /// The extreme's bytes, which are empty while it has no value.
    pub(super) fn extreme(&self, place: ExtremePlace) -> &[u8] {
        &self.0.as_ref()[self.extreme_range(place)]
    }

    fn extreme_range(&self, place: ExtremePlace) -> Range<usize> {
        let bytes = self.0.as_ref();
        let mut extremes = Cursor::new(&bytes[place.slots_end..]);
        for _ in 0..place.number {
            extremes.sized();
        }
        let length = extremes.sized().len();
        let end = bytes.len() - extremes.rest().len();
        end - length..end
    }
}

/// Only `start` and `clear` may be called on an empty accumulator.
impl Accumulator {
    /// Makes room for the slots and the extremes, all without a value.
    #[inline]
    pub(super) fn start(&mut self, slots_end: usize, extremes: usize) {
        self.0.resize(slots_end + LENGTH_BYTES * extremes, 0);
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    #[inline]
    pub fn set_time(&mut self, time: i64) {
        self.0[TIME..MATCHED].copy_from_slice(&time.to_le_bytes());
    }

    pub fn set_matched(&mut self) {
        self.0[MATCHED] = 1;
    }

    #[inline]
    pub(super) fn add_rows(&mut self, change: i64) {
        self.add_to_count(ROWS, change);
    }

    #[inline]
    pub(super) fn add_to_count(&mut self, offset: usize, change: i64) {
        let count = self.count_at(offset) + change;
        self.0[offset..offset + 8].copy_from_slice(&count.to_le_bytes());
    }

    #[inline]
    pub(super) fn slot_mut(&mut self, offset: usize) -> &mut [u8] {
        &mut self.0[offset..]
    }

    pub(super) fn set_extreme(&mut self, place: ExtremePlace, bytes: &[u8]) {
        let old = self.extreme_range(place);
        self.0[old.start - LENGTH_BYTES..old.start].copy_from_slice(&(bytes.len() as u32).to_be_bytes());
        self.0.drain(old.clone());
        self.0.insert_from_slice(old.start, bytes);
    }
}

impl StateValue for Accumulator {
    type Ref<'a> = Accumulator<&'a [u8]>;

    #[inline]
    fn view_of(bytes: &[u8]) -> Accumulator<&[u8]> {
        Accumulator(bytes)
    }

    #[inline]
    fn from_bytes(bytes: Value) -> Self {
        Self(bytes)
    }

    #[inline]
    fn into_bytes(self) -> Value {
        self.0
    }
}
