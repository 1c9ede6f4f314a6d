//! The source's part of a checkpoint, and how a run starts from it. Nothing is ever created on the server.

use std::sync::Arc;

use pipeline_api::{Code, ColumnType, Error, Result, SourceContext, SourceState};
use pipeline_cdc::{Purpose, Settings, Snapshot, unsettled};

use crate::binlog::stream::Binlog;
use crate::client::session::{Session, string};
use crate::inspect::{self, Variables};
use crate::position::offset::Position;
use crate::settings::{MysqlConfig, Startup};
use crate::snapshot::reads::Reads;
use crate::source::capture::Capture;
use crate::source::history;
use crate::source::reader::MysqlSource;
use crate::source::state::{Details, State};

pub async fn open(config: &MysqlConfig, context: SourceContext<'_>) -> Result<MysqlSource> {
    let mut session = Session::connect(&config.login).await?;
    let saved = State::load(context.saved)?;
    let variables = Variables::read(&mut session).await?;
    let is_first_start = saved.is_none();
    let is_abandoned = saved.as_ref().is_some_and(|state| state.details.abandoned);
    let mut state = match saved {
        Some(state) if !is_abandoned => state,
        abandoned => {
            let startup = if is_abandoned { &Startup::Initial } else { &config.startup };
            // MariaDB logs whole seconds.
            let unit = if session.is_mariadb { 1_000_000 } else { 1 };
            let skip_before = if let Startup::Since(time) = startup { Some(time / unit * unit) } else { None };
            let retired = abandoned.map(|state| state.details.retired).unwrap_or_default();
            let details = Details { server: session.server.clone(), skip_before, retired, ..Details::default() };
            State { position: first_position(&mut session, &variables, startup).await?, details }
        }
    };
    if let Some(gap) = inspect::find_gap(&mut session, &variables, &state).await? {
        return Err(gap.into());
    }

    if let Some(restore) = history::find_restore(&mut session, config, &state).await? {
        return Err(restore.into());
    }
    // After a new name for its binlog, a server's offsets are no more the old ones than another's are.
    let server = session.server.clone();
    let has_moved = state.details.server != server || session.head().await?.ordinal() < state.position.ordinal();
    let reads =
        Arc::new(Reads::new(config.clone(), server.clone(), state.position.gtids.clone(), Some(context.budget)));
    let mut capture = Capture {
        config: config.clone(),
        snapshot: Snapshot::new(reads.clone(), Settings::new(&context, &config.capture, config.startup.copies())),
        reads,
        is_mariadb: session.is_mariadb,
        folds_case: variables.get("lower_case_table_names") != "0",
        tables: Default::default(),
        retired: state.details.retired.drain(..).map(|table| (table.schema.id.clone(), table)).collect(),
        estimates: Default::default(),
        charsets: Default::default(),
        warned: Default::default(),
        held_back: Vec::new(),
        disputed_layouts: Default::default(),
        has_changed: false,
        wants_survey: false,
    };
    capture.reads.pool.release(session);
    restore_tables(&mut capture, &mut state, &server, has_moved)?;
    if state.details.finished {
        tracing::info!("the snapshot was finished by an earlier run; there is nothing to do");
        return Ok(MysqlSource::new(capture, None, state, None));
    }
    let survey = capture.survey().await?;
    let copies = config.startup.copies() || is_abandoned;
    for found in &survey.tables {
        if !capture.tables.contains_key(found.id()) {
            state.details.harmless_xids.clear();
            capture.add(found, copies.then_some(survey.mark))?;
            if !copies && !is_first_start && config.capture.names_outright(found.id()) {
                capture.snapshot.recopy(
                    found.table.schema.clone(),
                    Purpose::Repair,
                    "it was not captured until now",
                )?;
            }
        }
    }
    let binlog = Binlog::start(config, &server, &state.position).await?;
    Ok(MysqlSource::new(capture, Some(binlog), state, Some(survey)))
}

/// A new shard starts where the hindmost of the former ones stood, and each table skips what its own has delivered.
pub fn inherit(config: &MysqlConfig, saved: &[SourceState]) -> Result<SourceState> {
    let mut formers = Vec::new();
    for saved in saved {
        let is_settled = |State { position, details }: &State| {
            position.partial.is_none()
                && position.ordinal() > 0
                && details.copies.is_empty()
                && !details.abandoned
                && !details.finished
        };
        let mut state = State::load(saved)?.filter(is_settled).ok_or_else(unsettled)?;
        state.details.tables.retain(|table| config.captures(&table.schema.id));
        state.details.tables.iter_mut().for_each(|table| table.since = table.since.max(state.position.ordinal()));
        // One that gives no table counts too: a table may have been created since.
        formers.push(state);
    }
    let first = formers.iter().min_by_key(|state| state.position.ordinal()).ok_or_else(unsettled)?;
    if formers.iter().any(|state| state.details.server != first.details.server) {
        return Err(unsettled());
    }
    let tables = formers.iter().flat_map(|state| state.details.tables.clone()).collect();
    let details = Details {
        server: first.details.server.clone(),
        skip_before: first.details.skip_before,
        tables,
        ..Details::default()
    };
    State { position: first.position.clone(), details }.store()
}

async fn first_position(session: &mut Session, variables: &Variables, startup: &Startup) -> Result<Position> {
    let head = session.head().await?;
    let (file, offset, gtids) = match startup {
        Startup::Initial | Startup::Snapshot | Startup::LatestOffset => (head.file, head.offset, Some(head.gtids)),
        Startup::Since(_) => {
            let oldest = session.texts("SHOW BINARY LOGS").await?.concat().into_iter().next().unwrap_or(head.file);
            (
                oldest,
                4,
                if session.is_mariadb { None } else { Some(session.value("SELECT @@global.gtid_purged").await?) },
            )
        }
        Startup::File(file, offset) => (file.clone(), *offset, None),
        Startup::After(gtids) if variables.has_gtids() => {
            return Ok(Position { gtids: Some(gtids.clone()), ..Position::default() });
        }
        Startup::After(_) => {
            return Err(Error::new(Code::ServerSetting, "starting from a GTID set needs gtid_mode = ON"));
        }
    };
    let gtids = match gtids {
        _ if session.is_mariadb => {
            session.value(&format!("SELECT BINLOG_GTID_POS({}, {offset})", string(&file))).await?
        }
        gtids => gtids.filter(|_| variables.has_gtids()),
    };
    Ok(Position { file, offset, gtids: gtids.map(|gtids: String| gtids.parse()).transpose()?, partial: None })
}

/// Takes the checkpoint's tables, and applies the edits of the file that concern them.
fn restore_tables(capture: &mut Capture, state: &mut State, server: &str, has_moved: bool) -> Result<()> {
    let details = &mut state.details;
    server.clone_into(&mut details.server);
    for mut table in details.tables.drain(..) {
        let id = table.schema.id.clone();
        let progress = details
            .copies
            .iter()
            .position(|(copied, _)| *copied == id)
            .map(|index| details.copies.swap_remove(index).1);
        // These two are cut from the log by an offset. They are added again, with a new copy.
        let needs_offsets =
            table.since > state.position.ordinal() || (progress.is_some() && table.schema.key.is_empty());
        if !capture.config.captures(&id) || (has_moved && needs_offsets) {
            capture.retire(&table);
            continue;
        }
        if let Some(progress) = progress {
            capture.snapshot.copy(table.schema.clone(), progress)?;
        }
        table.since = if table.since > state.position.ordinal() { table.since } else { 0 };
        let stored = table.schema.clone();
        for index in 0..table.attributes.len() {
            let declared = table.declared(index);
            let decoded = table.attributes[index].decoded.clone();
            let plain = if declared.is_some() && decoded == ColumnType::Boolean { ColumnType::Int16 } else { decoded };
            table.attributes[index].decoded = capture.config.decoded_type(plain, declared);
            let column = &mut Arc::make_mut(&mut table.schema).columns[index];
            column.ty = capture.config.capture.column_type(&id, &column.name, &table.attributes[index].decoded);
        }
        if table.schema != stored {
            capture.snapshot.reshape(table.schema.clone(), true)?;
        }
        capture.insert(table);
    }
    if has_moved {
        tracing::info!("continuing by GTID in another binlog, that of {}", details.server);
        (state.position.file, state.position.offset) = (String::new(), 0);
    }
    Ok(())
}
