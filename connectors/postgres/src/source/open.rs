//! Brings the source up: the publication, then the slot, then the log from the checkpoint's position.
//!
//! **Crashes.** The engine stores a checkpoint before this runs, and another before the first event. Between the two,
//! whatever was created is found again by its name, and nothing has been confirmed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use pipeline_api::{Result, Source, SourceContext};
use pipeline_cdc::{CaptureLoop, Purpose, Settings};
use tokio::sync::Notify;

use super::capture::Capture;
use super::finished::FinishedSource;
use super::first_start;
use super::handler::MessageHandler;
use super::heartbeat::Heartbeat;
use super::poller::CatalogPoller;
use super::reader::{Feeds, WalReader};
use super::tracker::{self, CatalogScan, TableTracker};
use super::watch::CatalogWatch;
use crate::client::Session;
use crate::config::PostgresConfig;
use crate::evolve;
use crate::log::Replication;
use crate::lsn::Lsn;
use crate::slot::{self, failover, history};
use crate::snapshot::TableReader;
use crate::state::{Details, State};

/// What a start has found in the checkpoint.
#[derive(Clone, Copy, PartialEq)]
enum StartMode {
    First,
    Resume,
    AfterAbandonedLog,
}

pub async fn open(config: &PostgresConfig, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
    let saved = State::load(context.saved)?;
    if let Some(state) = &saved
        && state.details.finished
    {
        tracing::info!("the snapshot was finished by an earlier run; there is nothing to do");
        return Ok(Box::new(FinishedSource { config: config.clone(), state: state.clone() }));
    }

    let session = Arc::new(Session::connect(&config.server).await?);
    let mode = match &saved {
        None => StartMode::First,
        Some(state) if state.details.abandoned => StartMode::AfterAbandonedLog,
        Some(_) => StartMode::Resume,
    };
    let state = match saved {
        Some(mut state) if mode == StartMode::Resume => {
            first_start::follow_append_only_edit(&session, config, &mut state).await?;
            state
        }
        abandoned => first_start::create_state(&session, config, abandoned).await?,
    };

    let confirmed = Arc::new(AtomicU64::new(0));
    let replication = start_replication(&session, config, &state, mode, confirmed.clone()).await?;
    let State { position, mut details } = state;
    details.timeline = failover::timeline(&session).await?;

    let captured = details.tables.iter().map(|table| table.oid).collect();
    let mut poller = CatalogPoller::new(config, captured).await?;
    let tables = poller.poll().await?;
    let scan = CatalogScan { tables, mark: session.mark_log().await? };

    let altered = Arc::new(Notify::new());
    let reads = Arc::new(TableReader::new(config.server.clone(), session.clone(), Some(altered.clone())));
    let settings = Settings::new(&context, &config.capture, config.startup.takes_snapshot());
    let mut capture = Capture::new(reads.clone(), settings, position, std::mem::take(&mut details.retired));
    restore_tables(config, &mut details, &mut capture)?;
    add_new_tables(config, &scan, mode, &mut capture)?;

    let stopped_at = slot::oldest_transaction(&session, &config.slot).await?;
    let watch = CatalogWatch::start(poller, altered.clone());
    let heartbeat = Heartbeat::start(session.clone(), config.clone(), confirmed.clone(), altered.clone());
    let feeds = Feeds { replication, confirmed, watch, heartbeat };
    let rereads = std::mem::take(&mut details.rereads);
    let after_placeholders = Lsn::default();
    let tracker = TableTracker { config: config.clone(), session, reads, rereads, after_placeholders, stopped_at };
    let reader = WalReader::new(MessageHandler::new(tracker, altered), feeds, details, scan, &mut capture);
    Ok(Box::new(CaptureLoop::new(reader, capture)))
}

/// Takes over the slot, and streams the log from the state's position. It fails if the log does not continue there.
async fn start_replication(
    session: &Session,
    config: &PostgresConfig,
    state: &State,
    mode: StartMode,
    confirmed: Arc<AtomicU64>,
) -> Result<Replication> {
    ensure_no_gap(session, config, state).await?;
    if mode != StartMode::First {
        slot::evict_predecessor(session, config).await?;
    }
    if state.details.made_slot {
        failover::enable(session, config).await?;
    }
    history::check(session, config, state).await?;

    let replication = Replication::start(config, &state.details, state.position.lsn, confirmed).await?;
    // The check is repeated, now that nothing else can move the slot.
    ensure_no_gap(session, config, state).await?;
    Ok(replication)
}

async fn ensure_no_gap(session: &Session, config: &PostgresConfig, state: &State) -> Result<()> {
    match slot::find_gap(session, config, &config.slot, state).await? {
        Some(gap) => Err(gap.into()),
        None => Ok(()),
    }
}

/// Takes the checkpoint's tables, and applies the edits of the file that concern them.
fn restore_tables(config: &PostgresConfig, details: &mut Details, capture: &mut Capture) -> Result<()> {
    let mut copies: BTreeMap<_, _> = details.copies.drain(..).collect();
    for mut table in details.tables.drain(..) {
        let stored = table.schema.clone();
        if !config.capture.takes(&stored.id) {
            capture.retire_table(&table);
            continue;
        }
        evolve::apply_exclusions(&mut table, config);
        for column in &mut Arc::make_mut(&mut table.schema).columns {
            column.ty = config.capture.column_type(&stored.id, &column.name, &column.ty);
        }
        capture.restore_table(table, &stored, copies.remove(&stored.id))?;
    }
    Ok(())
}

/// Starts to capture the scanned tables that the checkpoint does not have.
fn add_new_tables(config: &PostgresConfig, scan: &CatalogScan, mode: StartMode, capture: &mut Capture) -> Result<()> {
    let takes_snapshot = config.startup.takes_snapshot() || mode == StartMode::AfterAbandonedLog;
    let known = capture.tables_by_id();
    for found in &scan.tables {
        // A known table that has another name or oid now is dealt with when the log gets there.
        if known.contains_key(found.id()) || capture.table(&found.table.oid).is_some() {
            continue;
        }
        tracker::add_table(found, takes_snapshot.then_some(scan.mark), capture)?;
        if !takes_snapshot && mode != StartMode::First {
            capture.snapshot.recopy(found.table.schema.clone(), Purpose::Repair, "it was not captured until now")?;
        }
    }
    Ok(())
}
