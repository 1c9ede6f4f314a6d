//! Brings the source up: the publication, then the slot, then the log from the checkpoint's position.
//!
//! **Crashes.** The engine stores a checkpoint before this runs, and another before the first event. Between the two,
//! whatever was created is found again by its name, and nothing has been confirmed.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use pipeline_api::{Result, Source, SourceContext};
use pipeline_cdc::{Purpose, Settings, Snapshot};
use tokio::sync::Notify;

use super::capture::Capture;
use super::finished::FinishedSource;
use super::first_start;
use super::heartbeat::Heartbeat;
use super::reader::{Feeds, PostgresSource};
use super::watch::{CatalogPoller, CatalogWatch};
use crate::catalog::CatalogTable;
use crate::client::Session;
use crate::config::PostgresConfig;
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
    let mut state = match saved {
        Some(state) if mode == StartMode::Resume => state,
        abandoned => first_start::create_state(&session, config, abandoned).await?,
    };

    let confirmed = Arc::new(AtomicU64::new(0));
    let replication = start_replication(&session, config, &state, mode, confirmed.clone()).await?;
    state.details.timeline = Some(failover::timeline(&session).await?);

    let captured = state.details.tables.iter().map(|table| table.schema.id.clone()).collect();
    let mut poller = CatalogPoller::new(config, captured).await?;
    let polled = poller.poll().await?;
    let mark = session.mark_log().await?;

    let altered = Arc::new(Notify::new());
    let reads = Arc::new(TableReader::new(config.server.clone(), session.clone(), altered.clone()));
    let settings = Settings::new(&context, &config.capture, config.startup.takes_snapshot());
    let mut capture = Capture {
        config: config.clone(),
        session: session.clone(),
        snapshot: Snapshot::new(reads.clone(), settings),
        reads,
        tables: Default::default(),
        retired: state.details.retired.drain(..).map(|table| (table.schema.id.clone(), table)).collect(),
        estimates: Default::default(),
        has_changed: false,
        rereads: std::mem::take(&mut state.details.rereads),
        open_transaction: None,
        after_placeholders: Default::default(),
    };
    restore_tables(&mut capture, &mut state.details)?;
    add_new_tables(&mut capture, &polled, mark, mode)?;

    let watch = CatalogWatch::start(poller, altered.clone());
    let heartbeat = Heartbeat::start(session, config.clone(), confirmed.clone(), altered.clone());
    let feeds = Feeds { replication, confirmed, watch, heartbeat, altered };
    Ok(Box::new(PostgresSource::new(capture, feeds, state, polled, mark)))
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

    let replication = Replication::start(config, state, state.position.lsn, confirmed).await?;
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
fn restore_tables(capture: &mut Capture, details: &mut Details) -> Result<()> {
    for mut table in details.tables.drain(..) {
        let id = table.schema.id.clone();
        if !capture.config.capture.takes(&id) {
            capture.retire(&table);
            continue;
        }
        if let Some(index) = details.copies.iter().position(|(copied, _)| *copied == id) {
            let (_, progress) = details.copies.swap_remove(index);
            capture.snapshot.copy(table.schema.clone(), progress)?;
        }

        let stored = table.schema.clone();
        for column in &mut Arc::make_mut(&mut table.schema).columns {
            column.ty = capture.config.capture.column_type(&id, &column.name, &column.ty);
        }
        if table.schema != stored {
            capture.snapshot.reshape(table.schema.clone(), true)?;
        }
        capture.insert(table);
    }
    Ok(())
}

/// Starts to capture the polled tables that the checkpoint does not have. `mark` was written after the poll.
fn add_new_tables(capture: &mut Capture, polled: &[CatalogTable], mark: Lsn, mode: StartMode) -> Result<()> {
    let takes_snapshot = capture.config.startup.takes_snapshot() || mode == StartMode::AfterAbandonedLog;
    let known = capture.sorted();
    for found in polled {
        // A known table that has another name or oid now is dealt with when the log gets there.
        if known.contains_key(found.id()) || capture.tables.contains_key(&found.table.oid) {
            continue;
        }
        capture.add(found, takes_snapshot.then_some(mark))?;
        if !takes_snapshot && mode != StartMode::First {
            capture.snapshot.recopy(found.table.schema.clone(), Purpose::Repair, "it was not captured until now")?;
        }
    }
    Ok(())
}
