//! Asks the server twice a second what the replication stream does not tell: how far its log has come, and whether the
//! pipeline has begun to stand in the application's way.
//!
//! **Invariant.** The stream confirms a position only if, after that position was reached, the server did not take every
//! replication connection for a synchronous standby. So no commit is ever released by us in a standby's place. A stream
//! that confirms nothing is no candidate, so no commit waits for us either.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pipeline_api::{Error, Result, lock};
use serde::Deserialize;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::client::Session;
use crate::config::PostgresConfig;
use crate::lsn::Lsn;
use crate::slot::failover;

const INTERVAL: Duration = Duration::from_millis(500);
/// A silence or a lag that lasts this long is no longer a matter of timing.
const NOTABLE_DELAY: Duration = Duration::from_secs(2);
const MOST_SAMPLES: usize = 10_000;
const WAL_PAGE_BYTES: u64 = 8192;

#[derive(Deserialize)]
struct Beat {
    flushed: Lsn,
    takes_any_standby: bool,
    /// The tables of the publication that have no replica identity, by the sum of their oids. `None` if the log
    /// has not moved, and so nothing has been altered.
    without_identity: Option<i64>,
}

/// `$1` is the publication, and `$2` the last beat's end of the log.
const BEAT: &str = "
    SELECT pg_current_wal_flush_lsn() AS flushed,
           strpos(current_setting('synchronous_standby_names'), '*') > 0 AS takes_any_standby,
           CASE WHEN pg_current_wal_flush_lsn() <> $2::text::pg_lsn THEN (
            SELECT COALESCE(sum(c.oid::int8), 0)::int8
            FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid JOIN pg_class c ON c.oid = prrelid
            WHERE pubname = $1 AND relreplident <> 'f' AND NOT EXISTS (
                SELECT FROM pg_index WHERE indrelid = c.oid
                AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)) END AS without_identity";

struct Heard {
    /// Ends of the server's log that the source has yet to reach, each with when it was first seen.
    unreached: VecDeque<(Lsn, Instant)>,
    at: Instant,
    flushed: Lsn,
    /// Every sink has committed the log up to here.
    durable: Lsn,
    takes_any_standby: bool,
    without_identity: i64,
    obstacle: Option<String>,
    failure: Option<Error>,
}

struct Listener {
    session: Arc<Session>,
    config: PostgresConfig,
    heard: Mutex<Heard>,
    confirmed: Arc<AtomicU64>,
    /// Brings the next survey forward.
    hurry: Arc<Notify>,
}

pub struct Heartbeat {
    listener: Arc<Listener>,
    _task: AbortOnDropHandle<()>,
}

impl Heartbeat {
    /// It sets `confirmed` to what the replication stream may confirm, or to zero.
    pub fn start(session: Arc<Session>, config: PostgresConfig, confirmed: Arc<AtomicU64>, hurry: Arc<Notify>) -> Self {
        let heard = Mutex::new(Heard {
            unreached: VecDeque::new(),
            at: Instant::now(),
            flushed: Lsn::default(),
            durable: Lsn::default(),
            takes_any_standby: false,
            without_identity: 0,
            obstacle: None,
            failure: None,
        });
        let listener = Arc::new(Listener { session, config, heard, confirmed, hurry });
        Self { _task: AbortOnDropHandle::new(tokio::spawn(listener.clone().run())), listener }
    }

    /// How long ago the server's log went past `position`, as far as there is evidence.
    pub fn lag(&self, position: Lsn) -> Result<Duration> {
        let mut heard = lock(&self.listener.heard);
        if let Some(failure) = heard.failure.take() {
            return Err(failure);
        }
        while heard.unreached.pop_front_if(|(end, _)| *end <= position).is_some() {}
        Ok(heard.lag())
    }

    pub fn confirm(&self, position: Lsn) {
        lock(&self.listener.heard).durable = position;
    }

    /// Passes the last confirmation on to the stream now.
    pub async fn beat(&self) -> Result<()> {
        self.listener.beat().await
    }

    /// The position that the slot must be advanced to by SQL, if the stream may not confirm it.
    pub fn position_to_advance_by_sql(&self) -> Option<Lsn> {
        let heard = lock(&self.listener.heard);
        heard.takes_any_standby.then_some(heard.durable)
    }

    pub fn obstacle(&self) -> Option<String> {
        lock(&self.listener.heard).obstacle.clone()
    }
}

impl Heard {
    fn lag(&self) -> Duration {
        let silence = Some(self.at.elapsed()).filter(|silence| *silence > NOTABLE_DELAY);
        self.unreached.front().map(|(_, seen)| seen.elapsed()).or(silence).unwrap_or_default()
    }
}

impl Listener {
    async fn run(self: Arc<Self>) {
        loop {
            if let Err(failure) = self.beat().await {
                self.confirmed.store(0, Ordering::Release);
                lock(&self.heard).failure = Some(failure);
                return;
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn beat(&self) -> Result<()> {
        let (durable, flushed, is_behind) = {
            let heard = lock(&self.heard);
            (heard.durable, heard.flushed.to_string(), heard.lag() > NOTABLE_DELAY)
        };
        let Some(beat) = self.session.select::<Beat>(BEAT, &[&self.config.publication, &flushed]).await?.pop() else {
            return Ok(());
        };
        self.confirmed.store(if beat.takes_any_standby { 0 } else { durable.0 }, Ordering::Release);
        let obstacle = if is_behind { failover::absent_standby(&self.session, &self.config).await? } else { None };
        let obstacle = obstacle.map(|problem| Error::from(problem).to_string());

        let mut heard = lock(&self.heard);
        heard.at = Instant::now();
        heard.flushed = beat.flushed;
        // The server flushes whole pages in the background, and cannot send the record that such a page ends in.
        let is_record_end = !beat.flushed.0.is_multiple_of(WAL_PAGE_BYTES);
        let is_news = heard.unreached.back().is_none_or(|(end, _)| *end < beat.flushed);
        if is_record_end && is_news && heard.unreached.len() < MOST_SAMPLES {
            heard.unreached.push_back((beat.flushed, Instant::now()));
        }
        if beat.takes_any_standby && !heard.takes_any_standby {
            tracing::warn!(
                "synchronous_standby_names has `*`, which would make this pipeline a synchronous standby. So it \
                 confirms nothing on its stream, and reconnects now and then to advance its slot"
            );
        }
        heard.takes_any_standby = beat.takes_any_standby;
        if let Some(sum) = beat.without_identity.filter(|sum| *sum != heard.without_identity) {
            heard.without_identity = sum;
            self.hurry.notify_one();
        }
        if let Some(obstacle) = obstacle.as_ref().filter(|_| heard.obstacle.is_none()) {
            tracing::warn!("{obstacle}");
        }
        heard.obstacle = obstacle;
        Ok(())
    }
}
