//! How far the event time of one partition has come, and whether the table's watermark must wait for it.

use std::time::Instant;

use pipeline_api::Partition;

use crate::time::BEGINNING;

/// A partition as the source reports it.
#[derive(Clone, Copy)]
pub struct IndexedPartition<'a> {
    /// The [`pipeline_api::Change::partition`] of its changes.
    pub index: u32,
    pub partition: &'a Partition,
}

#[derive(Debug)]
pub struct PartitionTime {
    /// The name is empty for a table that is one log.
    pub name: String,
    /// The latest event time that the partition has shown.
    pub latest: i64,
    pub has_backlog: bool,
    pub has_ended: bool,
    pub is_idle: bool,
    pub is_paused: bool,
    /// There have been rows since the source was last observed.
    pub has_new_rows: bool,
    /// See [`Partition::looked_at`].
    pub looked_at: Option<Instant>,
    /// When the partition last had rows, a backlog, or a pause to excuse its silence.
    pub active_at: Instant,
}

impl PartitionTime {
    pub fn new(now: Instant) -> Self {
        Self {
            name: String::new(),
            latest: BEGINNING,
            has_backlog: false,
            has_ended: false,
            is_idle: false,
            is_paused: false,
            has_new_rows: false,
            looked_at: None,
            active_at: now,
        }
    }

    pub fn observe(&mut self, partition: &Partition) {
        self.name.clone_from(&partition.name);
        self.has_backlog = partition.has_backlog;
        self.has_ended = partition.has_ended;
        self.looked_at = partition.looked_at;
    }

    pub fn holds_watermark(&self) -> bool {
        !self.is_idle && !self.has_ended
    }
}
