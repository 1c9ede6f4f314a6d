//! Decides when the catalog is polled, and keeps the latest result.
//!
//! **Invariant.** The digests are read before the poll that they stand for, so a change during a poll leads to another.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pipeline_api::{HeldBack, Result, lock};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::poller::CatalogPoller;
use crate::catalog::{CatalogTable, catalog_digest, partitions_digest, transactions_digest};

/// The time between two looks at the catalog's digest.
const INTERVAL: Duration = Duration::from_secs(5);
/// The longest time between two polls, for whatever the digest does not cover.
const LONGEST_INTERVAL: Duration = Duration::from_secs(300);
/// A look at the partitions is followed by a rest this many times as long, which bounds its share of the server's time.
const REST_FACTOR: u32 = 200;
const SHORTEST_REST: Duration = Duration::from_millis(20);
/// A quiet time counts as rest, up to this much. The statements of one migration are then each looked at promptly.
const MOST_SAVED_REST: Duration = Duration::from_secs(3);

/// Runs a [`CatalogPoller`] in the background until it is dropped, and keeps its latest result.
pub struct CatalogWatch {
    latest: Arc<Mutex<LatestPoll>>,
    /// This is notified after each poll.
    polled: Arc<Notify>,
    hints: Arc<Hints>,
    _task: AbortOnDropHandle<()>,
}

struct LatestPoll {
    /// This is `None` once it has been taken. No poll follows an error.
    tables: Option<Result<Vec<CatalogTable>>>,
    held_back: Vec<HeldBack>,
}

impl CatalogWatch {
    /// Notifying `altered` brings the next poll forward.
    pub fn start(poller: CatalogPoller, altered: Arc<Notify>) -> Self {
        let latest = Arc::new(Mutex::new(LatestPoll { tables: None, held_back: poller.held_back.clone() }));
        let polled = Arc::new(Notify::new());
        let hints = Arc::new(Hints { altered, log_moved: Notify::new(), is_doubted: AtomicBool::new(true) });
        let watcher = Watcher {
            poller,
            hints: hints.clone(),
            catalog: String::new(),
            partitions: String::new(),
            transactions: String::new(),
            saved_rest: MOST_SAVED_REST,
            saving_since: Instant::now(),
        };
        let task = tokio::spawn(watcher.poll_until_error(latest.clone(), polled.clone()));
        Self { latest, polled, hints, _task: AbortOnDropHandle::new(task) }
    }

    pub fn note_log_moved(&self) {
        self.hints.log_moved.notify_one();
    }

    /// Returns after a poll, and may return early. The call is safe to cancel.
    pub async fn polled(&self) {
        self.polled.notified().await;
    }

    /// Whether [`Self::take`] has something to give.
    pub fn has_poll(&self) -> bool {
        lock(&self.latest).tables.is_some()
    }

    /// Makes the next look a poll even if the catalog is unchanged, since the captured tables may differ from it now.
    pub fn doubt(&self) {
        self.hints.is_doubted.store(true, Ordering::Relaxed);
    }

    /// Waits for a result that has not been taken, and takes it.
    pub async fn next(&self) -> Result<Vec<CatalogTable>> {
        loop {
            match self.take()? {
                Some(tables) => return Ok(tables),
                None => self.polled.notified().await,
            }
        }
    }

    /// Takes the latest result, unless that has been taken already.
    pub fn take(&self) -> Result<Option<Vec<CatalogTable>>> {
        lock(&self.latest).tables.take().transpose()
    }

    pub fn held_back(&self) -> Vec<HeldBack> {
        lock(&self.latest).held_back.clone()
    }
}

/// What the source tells the watcher.
struct Hints {
    altered: Arc<Notify>,
    log_moved: Notify,
    is_doubted: AtomicBool,
}

struct Watcher {
    poller: CatalogPoller,
    hints: Arc<Hints>,
    /// The digests as of the last poll.
    catalog: String,
    partitions: String,
    /// The digest of transactions as of the last look at the catalog.
    transactions: String,
    /// The rest that was left over at the last look at the partitions, and from when on more is saved.
    saved_rest: Duration,
    saving_since: Instant,
}

impl Watcher {
    async fn poll_until_error(mut self, latest: Arc<Mutex<LatestPoll>>, polled: Arc<Notify>) {
        loop {
            let tables = self.next_poll().await;
            let has_failed = tables.is_err();
            *lock(&latest) = LatestPoll { tables: Some(tables), held_back: self.poller.held_back.clone() };
            polled.notify_one();
            if has_failed {
                return;
            }
        }
    }

    async fn next_poll(&mut self) -> Result<Vec<CatalogTable>> {
        self.await_cause().await?;
        self.hints.is_doubted.store(false, Ordering::Relaxed);
        self.catalog = catalog_digest(&self.poller.session).await?;
        self.partitions = partitions_digest(&self.poller.session).await?;
        self.poller.poll().await
    }

    /// Returns once a poll may find something new.
    async fn await_cause(&mut self) -> Result<()> {
        let hints = self.hints.clone();
        let polled_at = Instant::now();
        let mut next_look = polled_at + INTERVAL;
        let mut rested_at = polled_at;
        loop {
            let log_moved = async {
                sleep_until(rested_at).await;
                hints.log_moved.notified().await;
            };
            tokio::select! {
                biased;
                () = hints.altered.notified() => return Ok(()),
                () = sleep_until(next_look) => {
                    if polled_at.elapsed() >= LONGEST_INTERVAL || self.may_have_changed().await? {
                        return Ok(());
                    }
                    self.poller.check_slot().await?;
                    next_look = Instant::now() + INTERVAL;
                }
                () = log_moved, if self.poller.has_partitions => {
                    let started = Instant::now();
                    if self.have_partitions_changed().await? {
                        return Ok(());
                    }
                    rested_at = self.rest_after_look(started);
                }
            }
        }
    }

    /// When the next look at the partitions may start, after one that has just ended.
    fn rest_after_look(&mut self, started: Instant) -> Instant {
        let saved = MOST_SAVED_REST.min(self.saved_rest + started.saturating_duration_since(self.saving_since));
        let owed = REST_FACTOR * started.elapsed();
        self.saved_rest = saved.saturating_sub(owed);
        self.saving_since = Instant::now() + owed.saturating_sub(saved);
        self.saving_since.max(Instant::now() + SHORTEST_REST)
    }

    async fn may_have_changed(&mut self) -> Result<bool> {
        if self.poller.has_met_lock || self.hints.is_doubted.load(Ordering::Relaxed) {
            return Ok(true);
        }
        // The catalog's digest costs more with each table, so an idle server is spared it.
        let transactions = transactions_digest(&self.poller.session).await?;
        if std::mem::replace(&mut self.transactions, transactions) == self.transactions {
            return Ok(false);
        }
        Ok(catalog_digest(&self.poller.session).await? != self.catalog)
    }

    async fn have_partitions_changed(&self) -> Result<bool> {
        Ok(partitions_digest(&self.poller.session).await? != self.partitions)
    }
}
