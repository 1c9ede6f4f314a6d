//! The bytes that keys and values are made of. Numbers are written so that their bytes sort as they do.

use std::cmp::Ordering;

use smallvec::SmallVec;

/// A key up to this length needs no allocation.
pub const INLINE_KEY_BYTES: usize = 32;

pub type Key = SmallVec<[u8; INLINE_KEY_BYTES]>;
pub type Value = SmallVec<[u8; 56]>;

pub const DIGEST_BYTES: usize = 16;

/// Bytes that sort as the number does.
#[inline]
pub fn ordered(number: i64) -> [u8; 8] {
    (number ^ i64::MIN).to_be_bytes()
}

/// Joins parts into a key. It is inlined, so that parts of a known length are copied without a call.
#[inline(always)]
pub fn concat(parts: &[&[u8]]) -> Key {
    let mut bytes = [0; INLINE_KEY_BYTES];
    let mut length = 0;
    for part in parts {
        let Some(target) = bytes.get_mut(length..length + part.len()) else { return Key::from_vec(parts.concat()) };
        target.copy_from_slice(part);
        length += part.len();
    }
    Key::from_buf_and_len(bytes, length)
}

/// Gives the same as `Ord`. That calls `memcmp`, which costs more than the comparison of two short keys.
#[inline]
pub fn compare(mut first: &[u8], mut second: &[u8]) -> Ordering {
    while let (Some((a, first_rest)), Some((b, second_rest))) = (first.split_first_chunk(), second.split_first_chunk())
    {
        if a != b {
            return u64::from_be_bytes(*a).cmp(&u64::from_be_bytes(*b));
        }
        (first, second) = (first_rest, second_rest);
    }
    let difference = (0..first.len().min(second.len())).find(|&index| first[index] != second[index]);
    difference.map_or(first.len().cmp(&second.len()), |index| first[index].cmp(&second[index]))
}

/// The least key after this one.
pub fn successor(key: &[u8]) -> Key {
    key.iter().copied().chain([0]).collect()
}

/// Adds `bytes` after their length.
#[inline]
pub fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}

/// Adds whatever `write` adds after its length, and returns that length.
#[inline]
pub fn write_sized(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) -> usize {
    let start = out.len() + 4;
    out.extend_from_slice(&[0; 4]);
    write(out);
    let length = out.len() - start;
    out[start - 4..start].copy_from_slice(&(length as u32).to_be_bytes());
    length
}

/// Stored keys hold these digests, so the function must never change.
pub fn digest(bytes: &[u8]) -> [u8; DIGEST_BYTES] {
    xxhash_rust::xxh3::xxh3_128(bytes).to_be_bytes()
}

/// Reads bytes that the pipeline itself wrote, and that a checksum has protected since. Past their end it reads zeros.
pub struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// The bytes that have not been read yet.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn take(&mut self, length: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(length.min(self.0.len()));
        self.0 = rest;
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

    /// Reads what [`ordered`] made.
    #[inline]
    pub fn ordered(&mut self) -> i64 {
        i64::from_be_bytes(self.array()) ^ i64::MIN
    }

    /// Reads what [`put_sized`] or [`write_sized`] added.
    #[inline]
    pub fn sized(&mut self) -> &'a [u8] {
        let length = u32::from_be_bytes(self.array());
        self.take(length as usize)
    }
}
