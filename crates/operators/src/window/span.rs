//! A span of event time.

use crate::time::{BEGINNING, END};

/// `[start, end)`, in microseconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Span {
    pub start: i64,
    pub end: i64,
}

impl Span {
    /// The global window, and its one pane.
    pub const ALL_TIME: Self = Self { start: BEGINNING, end: END };

    /// The span that holds this time and no other.
    pub fn instant(time: i64) -> Self {
        Self { start: time, end: time + 1 }
    }

    #[inline]
    pub fn contains(self, time: i64) -> bool {
        self.start <= time && time < self.end
    }

    /// Whether the two overlap, or one ends where the other starts.
    pub fn touches(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }

    /// The least span that holds both.
    pub fn union(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

/// The windows of a grid from `first` on that end before `until`.
#[derive(Debug, Clone, Copy)]
pub struct WindowRange {
    pub first: Span,
    pub until: i64,
}
