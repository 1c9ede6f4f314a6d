//! Tells the reads, which run on tasks of their own, how far the source has come in the log.
//!
//! **Invariant.** Each logged batch is noted before the position passes it. So once the position has reached some ordinal,
//! every transaction of a watched table up to that ordinal is known.
//!
//! **Crashes.** Nothing here is stored. A read that was under way starts again.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use pipeline_api::{ChangeBatch, TableId};
use tokio::sync::watch;

use crate::position::GtidSet;

pub struct LogProgress {
    shared: watch::Sender<Progress>,
}

/// What the source has taken from the log, as of its last step.
#[derive(Default)]
struct Progress {
    position: u64,
    gtids: Option<GtidSet>,
    /// Where the latest transaction with rows starts. It may still be open.
    latest_start: u64,
    /// For each watched table, where its transactions start.
    starts: HashMap<TableId, Vec<u64>>,
}

impl LogProgress {
    pub(super) fn new(gtids: Option<GtidSet>) -> Self {
        Self { shared: watch::Sender::new(Progress { gtids, ..Progress::default() }) }
    }

    /// The source calls this with each logged batch, before it advances past that batch.
    pub fn note_batch(&self, batch: &ChangeBatch) {
        self.shared.send_if_modified(|progress| {
            let starts = || batch.iter().map(|change| change.position);
            progress.latest_start = starts().fold(progress.latest_start, u64::max);
            if let Some(known) = progress.starts.get_mut(&batch.schema.id) {
                known.extend(starts());
                known.dedup();
            }
            // Reads wait only for the position, so none is woken.
            false
        });
    }

    /// The source calls this between transactions.
    pub fn advance(&self, position: u64, gtids: Option<GtidSet>) {
        self.shared.send_modify(|progress| {
            progress.position = position;
            progress.gtids = gtids;
        });
    }

    pub(super) fn position(&self) -> u64 {
        self.shared.borrow().position
    }

    pub(super) fn gtids(&self) -> Option<GtidSet> {
        self.shared.borrow().gtids.clone()
    }

    /// Begins to record the table's transactions afresh, and returns the position at which it has begun.
    pub(super) fn watch(&self, id: &TableId) -> u64 {
        let mut position = 0;
        self.shared.send_modify(|progress| {
            // The latest transaction counts too, since it may still be open and may have written to the table.
            progress.starts.insert(id.clone(), vec![progress.latest_start]);
            position = progress.position;
        });
        position
    }

    pub(super) fn unwatch(&self, id: &TableId) {
        self.shared.send_modify(|progress| {
            progress.starts.remove(id);
        });
    }

    /// Waits until the log has reached the end of `span`, and returns whether a transaction of the table may start in it.
    pub(super) async fn may_have_changed(&self, id: &TableId, span: RangeInclusive<u64>) -> bool {
        let mut receiver = self.shared.subscribe();
        let Ok(progress) = receiver.wait_for(|progress| progress.position >= *span.end()).await else { return false };
        progress.starts.get(id).is_none_or(|starts| starts.iter().any(|start| span.contains(start)))
    }
}
