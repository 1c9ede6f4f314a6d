//! The rows that a sink keeps on purpose although the source has lost them, and what a re-snapshot may therefore remove.

use serde::{Deserialize, Serialize};

use crate::{Event, Membership, RowSet, Scalar};

/// Which rows the file tells a sink to keep.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub truncated_rows: bool,
    pub dropped_partitions: bool,
    /// A rule keeps the deleted rows of a table with no key. With a key, the sink hears of no re-snapshot at all.
    pub deleted_rows: bool,
}

/// What a sink has kept of one origin so far. Its part of a checkpoint stores this.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeptRows {
    /// A TRUNCATE has been skipped, so any row that the source lacks may be a kept one.
    #[serde(rename = "has_truncated_rows")]
    pub truncated: bool,
    #[serde(rename = "dropped_partitions", default, skip_serializing_if = "RowSet::is_empty")]
    pub partitions: RowSet,
}

impl KeptRows {
    pub fn is_empty(&self) -> bool {
        !self.truncated && self.partitions.is_empty()
    }

    /// Takes the origin's next event.
    pub fn note(&mut self, event: &Event) {
        match event {
            Event::TruncateSkipped(_) => self.truncated = true,
            Event::PartitionsDropped { rows, .. } => self.partitions.add(rows),
            _ => {}
        }
    }

    /// The kept rows that the file still asks for.
    pub fn rows(&self, retention: Retention) -> RowSet {
        if retention.deleted_rows || (self.truncated && retention.truncated_rows) {
            RowSet::all()
        } else if retention.dropped_partitions {
            self.partitions.clone()
        } else {
            RowSet::default()
        }
    }

    /// What a re-snapshot of these rows may remove.
    pub fn sweep(&self, read: RowSet, retention: Retention) -> Sweep {
        Sweep { read, kept: self.rows(retention) }
    }
}

/// The rows that go if a re-snapshot has not found them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sweep {
    pub read: RowSet,
    pub kept: RowSet,
}

impl Sweep {
    pub fn all() -> Self {
        Self { read: RowSet::all(), kept: RowSet::default() }
    }

    pub fn takes_all(&self) -> bool {
        self.read.is_all() && self.kept.is_empty()
    }

    /// Whether it is sure to take no row. It may take none even if this is false.
    pub fn takes_none(&self) -> bool {
        self.read.is_empty() || self.kept.is_all()
    }

    /// A row stays if there is any doubt. `value_of` gives its value for a column's id.
    pub fn takes<'a>(&self, value_of: impl Fn(u32) -> Scalar<'a>) -> bool {
        self.read.membership(&value_of) == Membership::Inside && self.kept.membership(&value_of) == Membership::Outside
    }
}
