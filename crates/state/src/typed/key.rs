//! How the keys of a [`crate::StateMap`] are stored.

use crate::bytes::{Cursor, DIGEST_BYTES, INLINE_KEY_BYTES, Key, ordered};

/// A key within one group of a map.
///
/// Scans visit keys in the order of their bytes. Checkpoints hold those bytes, so an encoding must never change.
pub trait StateKey {
    /// The key, with the lifetime of the bytes that it borrows. It is `Self` for a key that borrows nothing.
    type Ref<'a>: Copy;

    /// Returns [`KeyPrefix::followed_by`] the key's bytes. The whole must stay below 64 KiB.
    fn encode(prefix: KeyPrefix, key: Self::Ref<'_>) -> Key;

    /// Reads the bytes that [`Self::encode`] put after the prefix.
    fn decode(bytes: &[u8]) -> Self::Ref<'_>;
}

/// A key that always has the same length, so that it can be told from its group without knowing that group.
pub trait FixedKey: StateKey {
    const BYTES: usize;
}

/// What all keys of one group start with.
#[derive(Clone, Copy)]
pub struct KeyPrefix<'a> {
    pub(super) tag: u8,
    pub(super) group: &'a [u8],
}

impl KeyPrefix<'_> {
    #[inline]
    pub(super) fn len(self) -> usize {
        1 + self.group.len()
    }

    /// This is inlined, so that parts of a known length are copied without a call.
    #[inline(always)]
    pub fn followed_by(self, parts: &[&[u8]]) -> Key {
        let length = self.len() + parts.iter().map(|part| part.len()).sum::<usize>();
        if length > INLINE_KEY_BYTES {
            let mut bytes = Vec::with_capacity(length);
            bytes.push(self.tag);
            bytes.extend_from_slice(self.group);
            for part in parts {
                bytes.extend_from_slice(part);
            }
            return Key::from_vec(bytes);
        }

        let mut bytes = [0; INLINE_KEY_BYTES];
        let mut end = self.len();
        bytes[0] = self.tag;
        bytes[1..end].copy_from_slice(self.group);
        for part in parts {
            bytes[end..end + part.len()].copy_from_slice(part);
            end += part.len();
        }
        Key::from_buf_and_len(bytes, length)
    }
}

/// The key of a map that has one value for each group.
impl StateKey for () {
    type Ref<'a> = ();

    #[inline(always)]
    fn encode(prefix: KeyPrefix, (): ()) -> Key {
        prefix.followed_by(&[])
    }

    fn decode(_: &[u8]) {}
}

impl FixedKey for () {
    const BYTES: usize = 0;
}

/// Bytes of any length, such as cells.
impl StateKey for &[u8] {
    type Ref<'a> = &'a [u8];

    #[inline]
    fn encode(prefix: KeyPrefix, key: &[u8]) -> Key {
        prefix.followed_by(&[key])
    }

    #[inline]
    fn decode(bytes: &[u8]) -> &[u8] {
        bytes
    }
}

/// A time, or any other number.
impl StateKey for i64 {
    type Ref<'a> = i64;

    #[inline(always)]
    fn encode(prefix: KeyPrefix, key: i64) -> Key {
        prefix.followed_by(&[&ordered(key)])
    }

    #[inline]
    fn decode(bytes: &[u8]) -> i64 {
        Cursor::new(bytes).ordered()
    }
}

impl FixedKey for i64 {
    const BYTES: usize = 8;
}

/// The key of a row: its time, and a [`crate::bytes::digest`] that tells it from the other rows of that time.
#[derive(Debug, Clone, Copy)]
pub struct TimedId<'a> {
    pub time: i64,
    pub id: &'a [u8],
}

impl TimedId<'_> {
    /// A bound for scans, which comes just before all rows of this time.
    #[inline]
    pub fn start_of(time: i64) -> Self {
        Self { time, id: &[] }
    }
}

impl StateKey for TimedId<'_> {
    type Ref<'a> = TimedId<'a>;

    #[inline(always)]
    fn encode(prefix: KeyPrefix, key: TimedId<'_>) -> Key {
        prefix.followed_by(&[&ordered(key.time), key.id])
    }

    #[inline]
    fn decode(bytes: &[u8]) -> TimedId<'_> {
        let mut bytes = Cursor::new(bytes);
        TimedId { time: bytes.ordered(), id: bytes.rest() }
    }
}

impl FixedKey for TimedId<'_> {
    const BYTES: usize = 8 + DIGEST_BYTES;
}
