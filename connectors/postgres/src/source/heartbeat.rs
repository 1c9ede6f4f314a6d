//! Asks the server twice a second what the replication stream does not tell: how far its log has come, and whether the
//! pipeline has begun to stand in the application's way.
//!
//! **Invariant.** With `*` in `synchronous_standby_names`, the server takes any replication connection for a synchronous
//! standby. The stream confirms a position only if, after that position became durable, a poll has found no such `*`. So we
//! never release a commit in a standby's place. A stream that confirms nothing is no candidate, so no commit waits for us
//! either.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, Result, lock};
use serde::Deserialize;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::client::{Session, Statement, sql};
use crate::config::PostgresConfig;
use crate::lsn::Lsn;
use crate::slot::failover;

const INTERVAL: Duration = Duration::from_millis(500);
/// A silence or a lag that lasts this long is no longer a matter of timing.
const NOTABLE_DELAY: Duration = Duration::from_secs(2);
const MAX_SAMPLES: usize = 10_000;
const WAL_PAGE_BYTES: u64 = 8192;

/// The server's answer to one poll.
#[derive(Deserialize)]
struct Reply {
    /// The end of the WAL that the server has flushed.
    flushed: Lsn,
    is_standby: bool,
    /// The server is a standby that is not connected to its primary, and so cannot tell what it lacks.
    is_cut_off: bool,
    /// `synchronous_standby_names` has a `*`.
    takes_any_standby: bool,
    /// The sum of the oids of the published tables that have no replica identity. It is `None` if the log has not moved,
    /// since nothing can have been altered then.
    without_identity: Option<i64>,
}

/// `$1` is the publication, and `$2` is the end of the log at the last poll.
const POLL: &str = "
    SELECT /* end */ AS flushed, pg_is_in_recovery() AS is_standby,
           pg_is_in_recovery() AND NOT EXISTS (SELECT FROM pg_stat_wal_receiver) AS is_cut_off,
           strpos(current_setting('synchronous_standby_names'), '*') > 0 AS takes_any_standby,
           CASE WHEN /* end */ <> $2::text::pg_lsn THEN (
            SELECT COALESCE(sum(c.oid::int8), 0)::int8
            FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid JOIN pg_class c ON c.oid = prrelid
            WHERE pubname = $1 AND relreplident <> 'f' AND NOT EXISTS (
                SELECT FROM pg_index WHERE indrelid = c.oid
                AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)) END AS without_identity";

/// Polls in the background until it is dropped.
pub struct Heartbeat {
    poller: Arc<Poller>,
    _task: AbortOnDropHandle<()>,
}

impl Heartbeat {
    /// Each poll sets `confirmed` to what the replication stream may confirm, or to zero. `altered` is notified when a
    /// published table has lost or gained its replica identity.
    pub fn start(
        session: Arc<Session>,
        config: PostgresConfig,
        confirmed: Arc<AtomicU64>,
        altered: Arc<Notify>,
    ) -> Self {
        let poller = Arc::new(Poller { session, config, status: Mutex::new(Status::new()), confirmed, altered });
        let task = tokio::spawn(poller.clone().run());
        Self { poller, _task: AbortOnDropHandle::new(task) }
    }

    /// How long ago the server's log went past `position`, as far as there is evidence. It fails if a poll has failed.
    pub fn lag(&self, position: Lsn) -> Result<Duration> {
        let mut status = lock(&self.poller.status);
        if let Some(failure) = status.failure.take() {
            return Err(failure);
        }
        while status.unreached.front().is_some_and(|sample| sample.end <= position) {
            status.unreached.pop_front();
        }
        Ok(status.lag())
    }

    /// Every sink has committed the log up to `position`. The next poll passes that on to the stream.
    pub fn confirm(&self, position: Lsn) {
        lock(&self.poller.status).durable = position;
    }

    /// Polls at once, to pass the last confirmation on to the stream.
    pub async fn beat(&self) -> Result<()> {
        self.poller.poll().await
    }

    /// The position that the slot must be advanced to by SQL, if the stream may not confirm it.
    pub fn position_to_advance_by_sql(&self) -> Option<Lsn> {
        let status = lock(&self.poller.status);
        status.takes_any_standby.then_some(status.durable)
    }

    /// What keeps the server from sending its log, if that is known.
    pub fn obstacle(&self) -> Option<String> {
        lock(&self.poller.status).obstacle.clone()
    }
}

/// An end of the server's log, and when a poll first saw it.
struct Sample {
    end: Lsn,
    seen_at: Instant,
}

/// What the polls have found. The fields that [`Reply`] has too are from the latest reply.
struct Status {
    /// The samples that the source has yet to reach, oldest first.
    unreached: VecDeque<Sample>,
    replied_at: Instant,
    flushed: Lsn,
    /// Every sink has committed the log up to here.
    durable: Lsn,
    takes_any_standby: bool,
    without_identity: i64,
    obstacle: Option<String>,
    /// The error that has ended the polling, until the source takes it.
    failure: Option<Error>,
}

impl Status {
    fn new() -> Self {
        Self {
            unreached: VecDeque::new(),
            replied_at: Instant::now(),
            flushed: Lsn::default(),
            durable: Lsn::default(),
            takes_any_standby: false,
            without_identity: 0,
            obstacle: None,
            failure: None,
        }
    }

    fn lag(&self) -> Duration {
        if let Some(oldest) = self.unreached.front() {
            return oldest.seen_at.elapsed();
        }
        // While the server does not reply, there is no evidence that the source has caught up.
        let silence = self.replied_at.elapsed();
        if silence > NOTABLE_DELAY { silence } else { Duration::ZERO }
    }

    fn record_log_end(&mut self, end: Lsn) {
        self.replied_at = Instant::now();
        self.flushed = end;

        // The server flushes whole pages in the background, and cannot send the record that such a page ends in.
        let is_record_end = !end.0.is_multiple_of(WAL_PAGE_BYTES);
        let is_new = self.unreached.back().is_none_or(|sample| sample.end < end);
        if is_record_end && is_new && self.unreached.len() < MAX_SAMPLES {
            self.unreached.push_back(Sample { end, seen_at: Instant::now() });
        }
    }
}

struct Poller {
    session: Arc<Session>,
    config: PostgresConfig,
    status: Mutex<Status>,
    confirmed: Arc<AtomicU64>,
    altered: Arc<Notify>,
}

impl Poller {
    async fn run(self: Arc<Self>) {
        loop {
            if let Err(failure) = self.poll().await {
                self.confirmed.store(0, Ordering::Release);
                lock(&self.status).failure = Some(failure);
                return;
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn poll(&self) -> Result<()> {
        // The invariant needs the durable position to be read before the server is asked.
        let durable = lock(&self.status).durable;
        let last_end = lock(&self.status).flushed.to_string();
        let is_behind = lock(&self.status).lag() > NOTABLE_DELAY;

        let query = POLL.replace("/* end */", &sql::log_end("pg_current_wal_flush_lsn()"));
        let mut replies: Vec<Reply> =
            self.session.select(Statement::frequent(query), &[&self.config.publication, &last_end]).await?;
        let Some(reply) = replies.pop() else { return Ok(()) };
        if reply.is_standby != self.session.is_standby {
            return Err(Error::new(Code::Conflict, format!("{} has been promoted", self.config.server)));
        }
        self.confirmed.store(if reply.takes_any_standby { 0 } else { durable.0 }, Ordering::Release);

        let problem = if is_behind { failover::absent_standby(&self.session, &self.config).await? } else { None };
        let cut_off = (reply.is_cut_off && is_behind).then(|| "the standby is not connected to its primary".to_owned());
        self.record(&reply, cut_off.or(problem.map(|problem| Error::from(problem).to_string())));
        Ok(())
    }

    /// Updates the status, and acts on what differs from the last poll.
    fn record(&self, reply: &Reply, obstacle: Option<String>) {
        let mut status = lock(&self.status);
        if !reply.is_cut_off {
            status.record_log_end(reply.flushed);
        }

        if reply.takes_any_standby && !status.takes_any_standby {
            tracing::warn!(
                "synchronous_standby_names has `*`, which would make this pipeline a synchronous standby. So it \
                 confirms nothing on its stream, and reconnects now and then to advance its slot"
            );
        }
        status.takes_any_standby = reply.takes_any_standby;

        if let Some(sum) = reply.without_identity
            && sum != status.without_identity
        {
            status.without_identity = sum;
            self.altered.notify_one();
        }

        if let Some(obstacle) = &obstacle
            && status.obstacle.is_none()
        {
            tracing::warn!("{obstacle}");
        }
        status.obstacle = obstacle;
    }
}
