//! Numbers and keys as bytes that sort as they do.

use super::store::{INLINE_KEY_BYTES, Key, Value};

/// The first byte of each key in a store.
pub mod tag {
    /// A group and a time, with an accumulator: a pane by its start, or a session by its end.
    pub const PANE: u8 = 1;
    /// A group, a time and a digest, with a row's count and arguments. Sessions are made again from these.
    pub const ROW: u8 = 2;
    /// A group, a pane, an aggregate and a value, with its count.
    pub const PANE_VALUE: u8 = 3;
    /// A group, an aggregate, a value and a pane, with its count.
    pub const GROUP_VALUE: u8 = 4;
    /// A group and the end of a window that has had its first match.
    pub const MATCHED: u8 = 5;
    /// A time, and what is due then.
    pub const TIMER: u8 = 6;
    /// An input's items that were waiting at the checkpoint.
    pub const QUEUE: u8 = 7;
    /// The digest of a row that `max-ahead` has set aside, with its count.
    pub const AHEAD: u8 = 8;
    /// A join's key, a time and a row's identity, with the row. The right side's tag is the next.
    pub const HELD: u8 = 9;
}

#[inline]
pub fn ordered(number: i64) -> [u8; 8] {
    (number ^ i64::MIN).to_be_bytes()
}

/// Inlined, so that parts of a known length are copied without a call.
#[inline(always)]
pub fn key(parts: &[&[u8]]) -> Key {
    let mut bytes = [0; INLINE_KEY_BYTES];
    let mut length = 0;
    for part in parts {
        let Some(room) = bytes.get_mut(length..length + part.len()) else { return Key::from_vec(parts.concat()) };
        room.copy_from_slice(part);
        length += part.len();
    }
    Key::from_buf_and_len(bytes, length)
}

#[inline]
pub fn timed_key(tag: u8, group: &[u8], time: i64) -> Key {
    key(&[&[tag], group, &ordered(time)])
}

/// The group and the time of a [`timed_key`].
pub fn split_timed(key: &[u8]) -> (&[u8], i64) {
    let mut parts = Cursor(key);
    parts.take(1);
    (parts.take(key.len().saturating_sub(9)), parts.ordered())
}

#[inline]
pub fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}

/// The same for what `write` adds. Returns its length.
#[inline]
pub fn write_sized(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) -> usize {
    let start = out.len() + 4;
    out.extend_from_slice(&[0; 4]);
    write(out);
    let length = out.len() - start;
    out[start - 4..start].copy_from_slice(&(length as u32).to_be_bytes());
    length
}

pub fn digest(bytes: &[u8]) -> [u8; 16] {
    xxhash_rust::xxh3::xxh3_128(bytes).to_be_bytes()
}

/// Reads bytes that this module's neighbours wrote, and a checksum has kept. Past their end it reads zeros.
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn take(&mut self, length: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(length.min(self.0.len()));
        taken
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        self.take(N).try_into().unwrap_or([0; N])
    }

    #[inline]
    pub fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    #[inline]
    pub fn ordered(&mut self) -> i64 {
        i64::from_be_bytes(self.array()) ^ i64::MIN
    }

    #[inline]
    pub fn sized(&mut self) -> &'a [u8] {
        let length = u32::from_be_bytes(self.array());
        self.take(length as usize)
    }
}

/// A value that is a count, and then what is counted.
pub fn split_count(value: &[u8]) -> (i64, &[u8]) {
    let mut value = Cursor(value);
    (i64::from_be_bytes(value.array()), value.0)
}

/// Returns the new count. The value is empty while that is zero or less.
pub fn add_count(value: &mut Value, change: i64, counted: &[u8]) -> i64 {
    let count = split_count(value).0 + change;
    value.clear();
    if count > 0 {
        value.extend_from_slice(&count.to_be_bytes());
        value.extend_from_slice(counted);
    }
    count
}
