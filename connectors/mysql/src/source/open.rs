//! Brings the source up from a checkpoint, or from the startup mode. Nothing is ever created on the server.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{Code, Error, Result, Source, SourceContext, TableId, Warning};
use pipeline_cdc::{CaptureLoop, Progress, Purpose, Settings};

use super::capture::Capture;
use super::handler::EventHandler;
use super::history;
use super::reader::BinlogReader;
use super::schemas::{self, Dialect, SchemaTracker};
use crate::binlog::{self, Binlog};
use crate::cascade::{self, Workspace};
use crate::catalog::Table;
use crate::client::{Session, Variables, sql};
use crate::config::{MysqlConfig, Startup};
use crate::position::{FIRST_OFFSET, Position};
use crate::snapshot::TableReader;
use crate::state::{Details, State};
use crate::store::{Space, Store};

/// What a run starts from.
#[derive(Debug, Clone, Copy, PartialEq)]
enum StartKind {
    First,
    Checkpoint,
    /// A checkpoint whose position counts for nothing.
    AbandonedLog,
}

/// Whether the checkpoint's offsets hold in the server's binlog.
#[derive(Clone, Copy, PartialEq)]
enum Offsets {
    Valid,
    /// This is another server, or its binlog has a new name, so only the GTIDs hold.
    Invalid,
}

pub async fn open(config: &MysqlConfig, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
    let mut session = Session::connect(&config.login).await?;
    let saved = State::load(context.saved)?;
    let variables = Variables::read(&mut session).await?;
    let start = match &saved {
        None => StartKind::First,
        Some(state) if state.details.abandoned => StartKind::AbandonedLog,
        Some(_) => StartKind::Checkpoint,
    };
    let state = starting_state(&mut session, &variables, config, saved).await?;
    tracing::debug!("starting at {}:{} ({start:?})", state.position.file, state.position.offset);
    ensure_log_continues(&mut session, &variables, config, &state).await?;

    let State { position, mut details } = state;
    let has_moved = details.server != session.server || session.head().await?.ordinal() < position.ordinal();
    let offsets = if has_moved { Offsets::Invalid } else { Offsets::Valid };
    details.server.clone_from(&session.server);
    let dialect = Dialect {
        product: session.product,
        ignores_case_of_tables: variables.get("lower_case_table_names") != "0",
        leaves_out_cascades: config.follows_cascades && !cascade::is_logged_by_server(&variables),
    };
    let reads = TableReader::new(config.clone(), details.server.clone(), position.gtids.clone(), context.budget);
    let reads = Arc::new(reads);
    reads.pool.release(session);

    let settings = Settings::new(&context, &config.capture, config.startup.takes_snapshot());
    let mut capture = Capture::new(reads.clone(), settings, position, std::mem::take(&mut details.retired));
    restore_tables(config, &mut details, offsets, &mut capture)?;
    if offsets == Offsets::Invalid {
        tracing::info!("continuing by GTID in another binlog, that of {}", details.server);
        capture.position.file.clear();
        capture.position.offset = 0;
        capture.position.file_created = None;
    }

    if !config.follows_cascades {
        details.cascades = Default::default();
    }
    let used: Vec<Space> = details.cascades.spaces().chain(details.prepared.values().map(|kept| kept.space)).collect();
    let work = Workspace::new(Store::open(&context, details.store.clone(), &used)?, reads.clone());
    let mut tracker = SchemaTracker::new(config.clone(), reads, dialect);
    tracker.accepts_statements = context.acknowledged.contains(&Warning::StatementLogging);
    let mut handler = EventHandler::new(tracker, details, work);
    let binlog = if handler.details.finished {
        tracing::info!("the snapshot was finished by an earlier run; there is nothing to do");
        None
    } else {
        handler.scan(&mut capture).await?;
        add_new_tables(config, start, &mut handler, &mut capture)?;
        Some(Binlog::start(config, &handler.details.server, &capture.position).await?)
    };
    Ok(Box::new(CaptureLoop::new(BinlogReader::new(handler, binlog), capture)))
}

async fn starting_state(
    session: &mut Session,
    variables: &Variables,
    config: &MysqlConfig,
    saved: Option<State>,
) -> Result<State> {
    let mut details = Details { server: session.server.clone(), ..Details::default() };
    let startup = match saved {
        Some(state) if !state.details.abandoned => return Ok(state),
        Some(abandoned) => {
            details.retired = abandoned.details.retired;
            &Startup::Initial
        }
        None => &config.startup,
    };
    if let Startup::Since(time) = startup {
        // MariaDB logs whole seconds.
        let unit = if session.is_mariadb() { 1_000_000 } else { 1 };
        details.skip_before = Some(time / unit * unit);
    }
    Ok(State { position: first_position(session, variables, startup).await?, details })
}

async fn first_position(session: &mut Session, variables: &Variables, startup: &Startup) -> Result<Position> {
    let head = session.head().await?;
    let mut position = Position::default();
    let mut mysql_gtids: Option<String> = None;
    match startup {
        Startup::Initial | Startup::Snapshot | Startup::LatestOffset => {
            position.file = head.file;
            position.offset = head.offset;
            mysql_gtids = Some(head.gtids);
        }
        Startup::Since(_) => {
            let oldest_file = session.texts("SHOW BINARY LOGS").await?.concat().into_iter().next();
            position.file = oldest_file.unwrap_or(head.file);
            position.offset = FIRST_OFFSET;
            if !session.is_mariadb() {
                mysql_gtids = Some(session.value("SELECT @@global.gtid_purged").await?);
            }
        }
        Startup::At { file, offset } => {
            position.file.clone_from(file);
            position.offset = *offset;
        }
        Startup::After(gtids) if variables.has_gtids() => {
            return Ok(Position { gtids: Some(gtids.clone()), ..position });
        }
        Startup::After(_) => {
            return Err(Error::new(Code::ServerSetting, "starting from a GTID set needs gtid_mode = ON"));
        }
    }

    let gtids: Option<String> = if session.is_mariadb() {
        session.value(format!("SELECT BINLOG_GTID_POS({}, {})", sql::literal(&position.file), position.offset)).await?
    } else {
        mysql_gtids.filter(|_| variables.has_gtids())
    };
    position.gtids = gtids.map(|gtids| gtids.parse()).transpose()?;
    Ok(position)
}

async fn ensure_log_continues(
    session: &mut Session,
    variables: &Variables,
    config: &MysqlConfig,
    state: &State,
) -> Result<()> {
    if let Some(gap) = binlog::find_gap(session, variables, state).await? {
        return Err(gap.into());
    }
    if let Some(restore) = history::find_restore(session, config, state).await? {
        return Err(restore.into());
    }
    Ok(())
}

/// Moves the checkpoint's tables into `capture`, and applies the edits of the file that concern them.
fn restore_tables(config: &MysqlConfig, details: &mut Details, offsets: Offsets, capture: &mut Capture) -> Result<()> {
    let mut copies: BTreeMap<TableId, Progress> = details.copies.drain(..).collect();
    for mut table in details.tables.drain(..) {
        let progress = copies.remove(&table.schema.id);
        let skips_log = table.since > capture.position.ordinal();
        let is_spooling = progress.as_ref().is_some_and(Progress::has_view);

        // An offset tells which changes such a table skips. Without one, it is added again, with a re-snapshot.
        let has_lost_offset = offsets == Offsets::Invalid && (skips_log || is_spooling);
        if has_lost_offset || !config.captures(&table.schema.id) {
            capture.retire_table(&table);
            continue;
        }

        if offsets == Offsets::Invalid {
            table.since = 0;
        }
        let stored = table.schema.clone();
        if table.apply_exclusions(&config.capture) {
            table.require_resnapshot(Purpose::Backfill, "a column is no longer excluded");
        }
        if table.is_append_only && !config.capture.is_append_only(&stored.id) {
            table.require_resnapshot(Purpose::Repair, "it is no longer append-only");
        }
        table.is_append_only = config.capture.is_append_only(&stored.id);
        apply_type_options(config, &mut table);
        capture.restore_table(table, &stored, progress)?;
    }
    Ok(())
}

/// Gives each column the type that the file's options ask for now.
fn apply_type_options(config: &MysqlConfig, table: &mut Table) {
    let id = table.schema.id.clone();
    for index in 0..table.attributes.len() {
        let declared = table.declared(index);
        let logged = table.logged_type(index);
        let attribute = &mut table.attributes[index];
        attribute.decoded = config.decoded_type(logged, declared);

        let column = &mut Arc::make_mut(&mut table.schema).columns[index];
        column.ty = config.capture.column_type(&id, &column.name, &attribute.decoded);
    }
    table.apply_integers();
}

/// Adds the tables that the start's scan of the catalog has found and that the checkpoint lacks.
fn add_new_tables(
    config: &MysqlConfig,
    start: StartKind,
    handler: &mut EventHandler,
    capture: &mut Capture,
) -> Result<()> {
    let Some(scan) = handler.reviewer.pending() else { return Ok(()) };
    let takes_snapshots = config.startup.takes_snapshot() || start == StartKind::AbandonedLog;
    // A new name may be that of a table which has gone from the catalog. The log tells, and the review adds the others.
    let has_lost_table = capture.tables().any(|table| scan.tables.iter().all(|found| *found.id() != table.schema.id));
    let may_be_renamed = has_lost_table && takes_snapshots && start != StartKind::AbandonedLog;
    for found in &scan.tables {
        if capture.table(found.id()).is_some() || (may_be_renamed && !config.capture.names_outright(found.id())) {
            continue;
        }
        // A prepared XA transaction may hold rows of this table.
        handler.details.known_xids.clear();
        schemas::add_table(found, takes_snapshots.then_some(scan.position), capture)?;
        if !takes_snapshots && start != StartKind::First && config.capture.names_outright(found.id()) {
            capture.snapshot.recopy(found.table.schema.clone(), Purpose::Repair, "it was not captured until now")?;
        }
    }
    Ok(())
}
