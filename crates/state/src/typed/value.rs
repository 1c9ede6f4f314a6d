//! How the values of a [`crate::StateMap`] are stored.

use crate::bytes::{Cursor, Value};

/// A value of a map.
///
/// A key that has no entry reads as the value that empty bytes give, and a value whose bytes are empty is removed.
/// Checkpoints hold the bytes, so an encoding must never change. A type that wraps its bytes is never copied when it is
/// updated.
pub trait StateValue {
    /// The value as a scan lends it.
    type Ref<'a>;

    fn view_of(bytes: &[u8]) -> Self::Ref<'_>;

    fn from_bytes(bytes: Value) -> Self;

    fn into_bytes(self) -> Value;
}

/// Plain bytes.
impl StateValue for Value {
    type Ref<'a> = &'a [u8];

    fn view_of(bytes: &[u8]) -> &[u8] {
        bytes
    }

    fn from_bytes(bytes: Value) -> Self {
        bytes
    }

    fn into_bytes(self) -> Value {
        self
    }
}

/// The value of a map that is a set: all that counts is whether a key is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Marker {
    Absent,
    Present,
}

impl StateValue for Marker {
    type Ref<'a> = Self;

    fn view_of(bytes: &[u8]) -> Self {
        if bytes.is_empty() { Self::Absent } else { Self::Present }
    }

    fn from_bytes(bytes: Value) -> Self {
        Self::view_of(&bytes)
    }

    fn into_bytes(self) -> Value {
        match self {
            Self::Absent => Value::new(),
            Self::Present => Value::from_slice(&[1]),
        }
    }
}

/// How often something has been added and not taken out again, followed by that thing if its key does not tell it.
pub struct Counted(Value);

#[derive(Clone, Copy)]
pub struct CountedRef<'a> {
    pub count: i64,
    pub payload: &'a [u8],
}

impl Counted {
    #[inline]
    pub fn view(&self) -> CountedRef<'_> {
        Self::view_of(&self.0)
    }

    /// Adds `change` to the count, replaces the payload, and returns the new count. A count of zero or less is not
    /// stored, so a negative result means that something was taken out which had not been added.
    #[inline]
    pub fn add(&mut self, change: i64, payload: &[u8]) -> i64 {
        let count = self.view().count + change;
        self.0.clear();
        if count > 0 {
            self.0.extend_from_slice(&count.to_be_bytes());
            self.0.extend_from_slice(payload);
        }
        count
    }
}

impl StateValue for Counted {
    type Ref<'a> = CountedRef<'a>;

    #[inline]
    fn view_of(bytes: &[u8]) -> CountedRef<'_> {
        let mut bytes = Cursor::new(bytes);
        CountedRef { count: i64::from_be_bytes(bytes.array()), payload: bytes.rest() }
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
