//! Brings the source up: publication, then slot, then the log from the checkpoint's position.
//!
//! **Crashes.** The engine stores a checkpoint before this runs, and another before the first event. Between the two,
//! whatever was created is found again by its name, and nothing has been confirmed.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use async_trait::async_trait;
use pipeline_api::{
    CopyProgress, Error, Output, Result, Source, SourceContext, SourceState, Step, TableId, TableSchema,
};
use pipeline_cdc::{Purpose, Settings, Snapshot};
use tokio::sync::Notify;

use crate::client::Session;
use crate::config::{PostgresConfig, Startup};
use crate::log::Replication;
use crate::publication;
use crate::slot;
use crate::slot::failover;
use crate::slot::history;
use crate::snapshot::TableReader;
use crate::source::capture::Capture;
use crate::source::heartbeat::Heartbeat;
use crate::source::reader::{Feeds, PostgresSource};
use crate::source::watch::{CatalogPoller, CatalogWatch};
use crate::state::{Details, Position, State};

pub async fn open(config: &PostgresConfig, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
    let saved = State::load(context.saved)?;
    if let Some(state) = saved.clone().filter(|state| state.details.finished) {
        tracing::info!("the snapshot was finished by an earlier run; there is nothing to do");
        return Ok(Box::new(Finished { config: config.clone(), state }));
    }
    let session = Arc::new(Session::connect(&config.server).await?);
    let copies = config.startup.copies() || saved.as_ref().is_some_and(|state| state.details.abandoned);
    let is_first_start = saved.is_none();
    let mut state = match saved {
        Some(state) if !state.details.abandoned => state,
        abandoned => start_afresh(&session, config, abandoned).await?,
    };
    ensure_no_gap(&session, config, &state).await?;
    if !is_first_start {
        slot::evict_predecessor(&session, config).await?;
    }
    if state.details.made_slot {
        failover::enable(&session, config).await?;
    }
    history::check(&session, config, &state).await?;
    let confirmed = Arc::new(AtomicU64::new(0));
    let replication = Replication::start(config, &state, state.position.lsn, confirmed.clone()).await?;
    // Again, now that nothing else can move the slot.
    ensure_no_gap(&session, config, &state).await?;

    state.details.timeline = Some(failover::timeline(&session).await?);

    let accepted = state.details.tables.iter().map(|table| table.schema.id.clone()).collect();
    let mut surveyor = CatalogPoller::new(config, accepted).await?;
    let survey = surveyor.survey().await?;
    let mark = session.mark_log().await?;

    let altered = Arc::new(Notify::new());
    let reads = Arc::new(TableReader::new(config.server.clone(), session.clone(), altered.clone()));
    let settings = Settings::new(&context, &config.capture, config.startup.copies());
    let mut capture = Capture {
        config: config.clone(),
        session,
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
    // A known table that has another name or oid now is dealt with when the log gets there.
    let known = capture.sorted();
    for found in survey.iter().filter(|found| !known.contains_key(found.id())) {
        if !capture.tables.contains_key(&found.table.oid) {
            capture.add(found, copies.then_some(mark))?;
            if !copies && !is_first_start {
                capture.snapshot.recopy(
                    found.table.schema.clone(),
                    Purpose::Repair,
                    "it was not captured until now",
                )?;
            }
        }
    }
    let watch = CatalogWatch::start(surveyor, altered.clone());
    let heartbeat = Heartbeat::start(capture.session.clone(), config.clone(), confirmed.clone(), altered.clone());
    let feeds = Feeds { replication, confirmed, watch, heartbeat, altered };
    Ok(Box::new(PostgresSource::new(capture, feeds, state, survey, mark)))
}

async fn ensure_no_gap(session: &Session, config: &PostgresConfig, state: &State) -> Result<()> {
    slot::find_gap(session, config, &config.slot, state).await?.map_or(Ok(()), |gap| Err(gap.into()))
}

/// The publication comes first, because the server decodes each change with the catalog of its time.
pub async fn start_afresh(session: &Session, config: &PostgresConfig, abandoned: Option<State>) -> Result<State> {
    let origin = slot::origin(session, config).await?;
    if let Some(Details { origin: old, made_slot, .. }) = abandoned.as_ref().map(|state| &state.details) {
        if old.system == origin.system && (*made_slot || old.slot == config.slot) {
            slot::drop(session, &old.slot).await?;
        } else {
            tracing::warn!(
                "slot {} of system {} is no longer read, and keeps WAL there until it is dropped",
                old.slot,
                old.system
            );
        }
    }
    if publication::find(session, config).await?.is_none() {
        publication::create(session, config).await?;
    }
    let (lsn, made_slot) = match slot::find(session, &config.slot).await? {
        None => {
            // Without a snapshot, a table's changes must be published from the slot's first moment.
            CatalogPoller::new(config, HashSet::new()).await?.survey().await?;
            (slot::create(session, config).await?, true)
        }
        Some(_) if config.startup == Startup::LatestOffset => (session.mark_log().await?, !config.slot_is_named),
        Some(slot) => {
            let unready = || Error::transient(format!("slot {} is still being created", config.slot));
            (slot.confirmed.ok_or_else(unready)?, !config.slot_is_named)
        }
    };
    pipeline_api::fault::point("slot-created");
    let details = Details {
        origin,
        made_slot,
        timeline: None,
        finished: false,
        abandoned: false,
        tables: Vec::new(),
        retired: abandoned.map(|state| state.details.retired).unwrap_or_default(),
        copies: Vec::new(),
        inherited_spans: Vec::new(),

        rereads: Default::default(),
    };
    Ok(State { position: Position { lsn, ..Position::default() }, details })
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
            capture.snapshot.copy(table.schema.clone(), details.copies.swap_remove(index).1)?;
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

/// Drops what a finished snapshot no longer needs. Its slot would make the server keep WAL for ever.
pub async fn clean_up(config: &PostgresConfig, made_slot: bool) -> Result<()> {
    if made_slot {
        let session = Session::connect(&config.server).await?;
        slot::drop(&session, &config.slot).await?;
        publication::drop_if_ours(&session, config).await?;
    }
    Ok(())
}

/// A snapshot that ended in an earlier run, which may have been killed before it cleaned up.
struct Finished {
    config: PostgresConfig,
    state: State,
}

#[async_trait]
impl Source for Finished {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.state.details.tables.iter().map(|table| table.schema.clone()).collect()
    }

    async fn step(&mut self, _: &mut dyn Output, _: Instant) -> Result<Step> {
        Ok(Step { caught_up: true, finished: true, ..Step::default() })
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        self.state.store()
    }

    fn confirm(&mut self) -> Result<()> {
        Ok(())
    }

    fn copy_again(&mut self, _: &TableId) -> Result<()> {
        Err(Error::fatal("the snapshot has finished; `pipeline resnapshot FILE --skip-log` takes it again"))
    }

    fn copies(&self) -> Vec<CopyProgress> {
        Vec::new()
    }

    async fn close(self: Box<Self>) -> Result<()> {
        clean_up(&self.config, self.state.details.made_slot).await
    }
}
