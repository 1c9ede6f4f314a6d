//! The task that decides when each table has its turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::{StreamExt, stream};
use pipeline_api::{Result, TableId};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::compact::compact;
use super::compaction_plan::Occasion;
use super::expire::expire;
use super::target::Target;
use crate::table::Settings;

/// A table that has had no commit for this long is quiet. What is cheap to rewrite then becomes one file without
/// deletes.
const QUIET_AFTER: Duration = Duration::from_secs(300);
const MOST_CONCURRENT_TABLES: usize = 8;

/// The task ends when this is dropped.
pub struct Upkeep {
    notifier: Notifier,
    task: AbortOnDropHandle<()>,
}

/// Tells the task about tables. It never waits, and does nothing once the task has ended.
#[derive(Clone)]
pub struct Notifier(mpsc::UnboundedSender<Notice>);

struct Notice {
    target: Target,
    /// This is set if a round of upkeep is due. Every file that was written before this time has been committed, or
    /// never will be.
    round: Option<SystemTime>,
}

/// A table that has not been compacted as a quiet one since its last notice.
struct Active {
    target: Target,
    quiet_at: Instant,
}

impl Upkeep {
    pub fn start(settings: Arc<Settings>) -> Self {
        let (sender, notices) = mpsc::unbounded_channel();
        Self { notifier: Notifier(sender), task: AbortOnDropHandle::new(tokio::spawn(work(settings, notices))) }
    }

    pub fn notifier(&self) -> &Notifier {
        &self.notifier
    }

    /// Waits for the rounds that are due, and compacts every table as a quiet one.
    pub async fn finish(self) {
        drop(self.notifier);
        let _ = self.task.await;
    }
}

impl Notifier {
    /// Tells of a table that has been started, or has had a commit.
    pub fn touch(&self, target: Target) {
        let _ = self.0.send(Notice { target, round: None });
    }

    /// Tells of a commit after which a round is due. `prepared_at` is when that commit was prepared.
    pub fn request_round(&self, target: Target, prepared_at: SystemTime) {
        let _ = self.0.send(Notice { target, round: Some(prepared_at) });
    }
}

async fn work(settings: Arc<Settings>, mut receiver: mpsc::UnboundedReceiver<Notice>) {
    let mut active = BTreeMap::<TableId, Active>::new();
    let mut is_closed = false;
    while !is_closed {
        let wake_at = active.values().map(|table| table.quiet_at).min().unwrap_or(Instant::now() + QUIET_AFTER);
        let mut notices = Vec::new();
        is_closed = timeout_at(wake_at, receiver.recv_many(&mut notices, usize::MAX)).await == Ok(0);

        let mut rounds = BTreeMap::new();
        for Notice { target, round } in notices {
            if let Some(prepared_at) = round {
                rounds.insert(target.id.clone(), prepared_at);
            }
            active.insert(target.id.clone(), Active { target, quiet_at: Instant::now() + QUIET_AFTER });
        }

        let settings = &settings;
        let due: Vec<_> =
            rounds.into_iter().map(|(id, prepared_at)| round(&active[&id].target, settings, prepared_at)).collect();
        stream::iter(due).buffer_unordered(MOST_CONCURRENT_TABLES).collect::<()>().await;

        let now = Instant::now();
        let quiet = active.extract_if(.., |_, table| is_closed || table.quiet_at <= now);
        let quiet: Vec<_> = quiet.map(|(_, table)| tidy(table.target, settings)).collect();
        stream::iter(quiet).buffer_unordered(MOST_CONCURRENT_TABLES).collect::<()>().await;
    }
}

async fn round(target: &Target, settings: &Settings, prepared_at: SystemTime) {
    let compacted = compact(target, settings, Occasion::Round).await;
    let expired = expire(target, prepared_at).await;
    warn_of_failure(target, compacted.and(expired));
}

async fn tidy(target: Target, settings: &Settings) {
    warn_of_failure(&target, compact(&target, settings, Occasion::Quiet).await);
}

fn warn_of_failure(target: &Target, outcome: Result<()>) {
    if let Err(error) = outcome {
        let id = &target.id;
        tracing::warn!(
            "the upkeep of Iceberg table {id} has failed, and is tried again after further commits: {error}"
        );
    }
}
