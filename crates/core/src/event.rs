//! The items of the stream that flows from a source to the sinks.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{ChangeBatch, RowSet, TableId, TableSchema};

/// An item of the stream. One table's events keep their order.
#[derive(Debug, Clone)]
pub enum Event {
    Changes(ChangeBatch),
    Truncate {
        schema: Arc<TableSchema>,
        time: i64,
        /// See [`crate::Change::position`]. It is zero if the log has no such record.
        position: u64,
    },
    /// This comes in place of a TRUNCATE for a sink that is set to keep its rows. Their keys may now be inserted again.
    TruncateSkipped(Arc<TableSchema>),
    /// Partitions have been dropped, detached or truncated, and a re-snapshot of these rows follows. A sink gets this only
    /// if it is set to keep them. Where the partitions cannot be told by their values, the set has all rows.
    PartitionsDropped {
        schema: Arc<TableSchema>,
        rows: RowSet,
    },
    /// The source has dropped the table. No event of it follows before a checkpoint.
    Dropped(Arc<TableSchema>),
    /// The table has a new name, under which it is copied as a new table. Sinks do not get it.
    Renamed {
        schema: Arc<TableSchema>,
        to: TableId,
    },
    /// A re-snapshot of a table that the sinks hold has started. This is its table's first event after a checkpoint. Until
    /// the re-snapshot ends, reads and inserts replace the row with their key.
    RecopyStarted(Recopy),
    /// This comes in place of [`Event::RecopyStarted`] for a table with no key, just before the first read. The rows so far
    /// are void, since no read can replace them. Since the last checkpoint, none of them has had a change, unless the
    /// sink needs every change.
    Reset(Recopy),
    /// The re-snapshot's rows that were not written since its start are no longer in the source.
    RecopyEnded(Arc<TableSchema>),
}

/// A re-snapshot.
#[derive(Debug, Clone)]
pub struct Recopy {
    pub schema: Arc<TableSchema>,
    pub cause: RecopyCause,
    /// The rows that are read. The others stay as they are, and their changes go on.
    pub rows: RowSet,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecopyCause {
    /// It only fills a column. A sink that keeps changes, and not rows, hears nothing of it.
    Backfill,
    /// Rows may have changed in a way that the log does not show. A sink needs only those that differ.
    Repair,
    /// The user has asked for every row.
    Request,
    /// The rows come again as changes, and not as reads. So do a window's results, and the records of a topic.
    Restart,
}

impl Recopy {
    pub fn whole(schema: Arc<TableSchema>, cause: RecopyCause) -> Self {
        Self { schema, cause, rows: RowSet::all() }
    }
}

impl Event {
    pub fn schema(&self) -> &Arc<TableSchema> {
        match self {
            Self::Changes(ChangeBatch { schema, .. })
            | Self::Truncate { schema, .. }
            | Self::TruncateSkipped(schema)
            | Self::PartitionsDropped { schema, .. }
            | Self::Dropped(schema)
            | Self::Renamed { schema, .. }
            | Self::RecopyStarted(Recopy { schema, .. })
            | Self::Reset(Recopy { schema, .. })
            | Self::RecopyEnded(schema) => schema,
        }
    }

    pub fn schema_mut(&mut self) -> &mut Arc<TableSchema> {
        match self {
            Self::Changes(ChangeBatch { schema, .. })
            | Self::Truncate { schema, .. }
            | Self::TruncateSkipped(schema)
            | Self::PartitionsDropped { schema, .. }
            | Self::Dropped(schema)
            | Self::Renamed { schema, .. }
            | Self::RecopyStarted(Recopy { schema, .. })
            | Self::Reset(Recopy { schema, .. })
            | Self::RecopyEnded(schema) => schema,
        }
    }
}
