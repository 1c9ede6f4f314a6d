//! Looks after the tables beside the stream: compaction, expiry of snapshots, and the removal of our own orphans.
//!
//! **Invariant.** It changes no row and no marker. It commits under the table's [`Committer`], between two checkpoints'
//! commits, and a file is deleted only once no snapshot has it.
//!
//! **Crashes** leave unused files, which a later sweep removes. No checkpoint knows of any of this.

mod compact;
mod expire;

pub use crate::table::hourly_tags as hourly;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pipeline_api::{Result, TableId};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use crate::catalog::Table;
use crate::commit::Committer;
use crate::settings::Settings;

/// A table that has had no commit for this long is tidied: what is cheap to rewrite becomes one file without deletes.
const QUIET: Duration = Duration::from_secs(300);

/// Tells of a table that has been started, or has had a commit.
pub struct Chore {
    pub table: TableId,
    pub uuid: Uuid,
    pub is_merged: bool,
    /// Set if a round of upkeep is due. Every file that was written before then has been committed, or never will be.
    pub due: Option<SystemTime>,
    pub committer: Arc<Mutex<Committer>>,
}

/// It ends when it is dropped.
pub struct Upkeep {
    pub chores: mpsc::UnboundedSender<Chore>,
    task: AbortOnDropHandle<()>,
}

impl Upkeep {
    pub fn start(settings: Arc<Settings>) -> Self {
        let (chores, waiting) = mpsc::unbounded_channel();
        Self { chores, task: AbortOnDropHandle::new(tokio::spawn(work(settings, waiting))) }
    }

    /// Waits for the chores so far, and tidies every table.
    pub async fn finish(self) {
        drop(self.chores);
        let _ = self.task.await;
    }
}

impl Chore {
    /// `None` if the table has been dropped or replaced.
    async fn load(&self, committer: &Committer) -> Result<Option<Table>> {
        Ok(committer.catalog.load(&self.table).await?.filter(|table| table.metadata().uuid() == self.uuid))
    }
}

async fn work(settings: Arc<Settings>, mut waiting: mpsc::UnboundedReceiver<Chore>) {
    let (mut untidy, mut is_open) = (BTreeMap::<TableId, (Instant, Chore)>::new(), true);
    while is_open {
        let mut chores = Vec::new();
        let wake = untidy.values().map(|(quiet_at, _)| *quiet_at).min();
        let received = timeout_at(wake.unwrap_or(Instant::now() + QUIET), waiting.recv_many(&mut chores, usize::MAX));
        is_open = received.await != Ok(0);
        let mut due = BTreeMap::new();
        for chore in chores {
            due.extend(chore.due.map(|since| (chore.table.clone(), since)));
            untidy.insert(chore.table.clone(), (Instant::now() + QUIET, chore));
        }
        for (id, since) in due {
            let (_, chore) = &untidy[&id];
            let compacted = compact::compact(chore, &settings, false).await;
            report(chore, compacted.and(expire::expire(chore, since).await));
        }
        let now = Instant::now();
        for (_, (_, chore)) in
            untidy.extract_if(.., |_, (quiet_at, _)| !is_open || *quiet_at <= now).collect::<Vec<_>>()
        {
            report(&chore, compact::compact(&chore, &settings, true).await);
        }
    }
}

fn report(Chore { table, .. }: &Chore, outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(
            "the upkeep of Iceberg table {table} has failed, and is tried again after further commits: {error}"
        );
    }
}

/// The items that are worth merging. One that outweighs all the smaller ones together is left out, so that it is written
/// again only after as much has come since; but not if the whole is `cheap`.
pub fn smallest<T>(mut items: Vec<T>, weight: impl Fn(&T) -> u64, cheap: u64) -> Vec<T> {
    items.sort_by_key(&weight);
    let mut total: u64 = items.iter().map(&weight).sum();
    while let Some(largest) = items.pop_if(|largest| total > cheap && 2 * weight(largest) > total) {
        total -= weight(&largest);
    }
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_the_smallest_keeps_both_the_count_and_the_rewriting_low() {
        let mut sizes = Vec::<u64>::new();
        let mut rewritten = 0;
        let mut most = 0;
        for _ in 0..100_000 {
            sizes.push(1);
            sizes.sort_unstable();
            let merged = smallest(sizes.clone(), |size| *size, 0);
            if merged.len() >= 10 {
                rewritten += merged.iter().sum::<u64>();
                sizes.splice(..merged.len(), [merged.iter().sum()]);
            }
            most = most.max(sizes.len());
        }
        assert!(most < 30 && rewritten < 20 * 100_000, "{most} {rewritten}");
    }
}
