//! Everything that must hold on the server before a run, each with the statement that makes it hold.

use std::collections::HashMap;

use mysql_async::prelude::Queryable;
use pipeline_api::{FoundTable, Inspection, Problem, Result, SourceState, TableId, Warning};

use crate::binlog::stream::gap;
use crate::catalog::discover::{self as catalog, CatalogTable};
use crate::client::session::{self as connect, Session, identifier, table_name};
use crate::config::MysqlConfig;
use crate::ddl::tokens::{Cursor, tokenize};
use crate::snapshot::visibility;
use crate::state::State;

/// A variable that the server lacks is empty.
pub struct Variables(HashMap<String, String>);

/// Each setting that must have a certain value wherever it exists.
const REQUIRED: &[(&str, &str)] = &[
    ("binlog_format", "ROW"),
    ("binlog_row_image", "FULL"),
    ("binlog_row_metadata", "FULL"),
    ("binlog_row_value_options", ""),
    ("log_bin_compress", "OFF"),
    ("binlog_alter_two_phase", "OFF"),
];

impl Variables {
    pub async fn read(session: &mut Session) -> Result<Self> {
        let query =
            "SHOW GLOBAL VARIABLES WHERE Variable_name REGEXP '^(binlog_|log_bin|gtid_mode|lower_case|version$)'";
        Ok(Self(
            session
                .rows::<(String, Option<String>)>(query)
                .await?
                .into_iter()
                .map(|(name, value)| (name, value.unwrap_or_default()))
                .collect(),
        ))
    }

    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// MariaDB always has them.
    pub fn has_gtids(&self) -> bool {
        matches!(self.get("gtid_mode"), "ON" | "")
    }

    fn version(&self) -> Vec<u32> {
        self.get("version").split(['.', '-']).map_while(|part| part.parse().ok()).collect()
    }
}

pub async fn inspect(config: &MysqlConfig, saved: Option<&SourceState>, inspection: &mut Inspection) -> Result<()> {
    let problems = &mut inspection.problems;
    let state = saved.map(State::load).transpose()?.flatten();
    let mut session = Session::connect(&config.login).await?;
    let variables = Variables::read(&mut session).await?;
    if variables.version() < if session.is_mariadb { vec![10, 6] } else { vec![8, 0, 1] } {
        problems.push(Problem::error(format!("{} must be MySQL 8.0 or MariaDB 10.6, or later", config.login)));
        return Ok(());
    }
    let (user, host) = session
        .value::<String>("SELECT CURRENT_USER()")
        .await?
        .rsplit_once('@')
        .map(|(user, host)| (identifier(user), identifier(host)))
        .unwrap_or_default();
    let account = format!("{user}@{host}");
    problems.extend(setting_problems(&variables, session.is_mariadb));
    problems.extend(
        grant_problems(&mut session, config, &variables, &account).await?.into_iter().map(Problem::about_writing),
    );

    let (ids, tables) = catalog::discover(&mut session, config).await?;
    inspection.elsewhere = ids.iter().filter(|id| config.selects(id) && !config.captures(id)).cloned().collect();
    if !problems.iter().any(Problem::is_error) {
        problems.extend(filtered_databases(&mut session, &tables).await?);
        problems.extend(crate::binlog::replica::find_unlogged_replication(&mut session).await?);
        if let Some(state) = state.as_ref().filter(|state| !state.details.abandoned) {
            problems.extend(find_gap(&mut session, &variables, state).await?);
        }
    }
    let known = state.iter().flat_map(|state| state.details.tables.iter().chain(&state.details.retired));
    for mut problem in
        config.capture.unmatched_patterns(&ids, "", &known.map(|table| &table.schema.id).collect::<Vec<_>>())
    {
        problem.fix.get_or_insert_with(|| {
            format!("a table is seen only with a grant on it: GRANT SELECT ON DATABASE.* TO {account};")
        });
        problems.push(problem);
    }
    for found in &tables {
        let id = found.id();
        let mut own = table_problems(found);
        let mut cascading = Vec::new();
        match session.conn.query_drop(format!("SELECT * FROM {} LIMIT 0", table_name(id))).await {
            Err(denied) if matches!(connect::code(&denied), Some(1142 | 1143)) => {
                own.push(
                    Problem::error(format!("{account} may not read all of {id}"))
                        .fix(format!("GRANT SELECT ON {} TO {account};", table_name(id))),
                );
            }
            Err(error) if connect::code(&error) == Some(crate::snapshot::lock_guard::WAIT_TIMED_OUT) => {}
            Err(error) if !connect::is_altered(&error) => return Err(connect::failed(&session.login, error)),
            Err(_) => {}
            Ok(()) => cascading = cascades(&mut session, id).await?,
        }
        for constraint in cascading {
            let warning = format!(
                "foreign key {constraint} of {id} cascades, and the binlog leaves out the rows that it changes"
            );
            own.push(
                Problem::warning(Warning::CascadingKey, warning).fix(format!(
                    "change those rows in the application, or `pipeline resnapshot FILE {id}` now and then"
                )),
            );
        }
        let is_new =
            state.as_ref().is_some_and(|state| !state.details.tables.iter().any(|table| table.schema.id == *id));
        if config.capture.admit(id, is_new && !config.capture.names_outright(id), own, problems) {
            let schema = found.table.schema.with_logical_types(found.table.logical_types_with_collations());
            let estimated_rows = Some(found.estimated_rows);
            inspection.tables.push(FoundTable { schema, estimated_rows, old_rows_fix: None });
        }
    }
    session.close().await;
    Ok(())
}

fn setting_problems(variables: &Variables, is_mariadb: bool) -> Vec<Problem> {
    let is_wrong = |(name, required): &&(&str, &str)| !["", required].contains(&variables.get(name));
    let problem = |(name, required): &(&str, &str)| {
        let (scope, note) =
            if is_mariadb { ("GLOBAL", " -- and in the server's option file") } else { ("PERSIST", "") };
        let problem = Problem::error(format!("{name} is {}, and must be '{required}'", variables.get(name)));
        problem.fix(format!("SET {scope} {name} = '{required}';{note}"))
    };
    let no_log = Problem::error("the server writes no binlog").fix("put `log_bin` in its option file, and restart it");
    (variables.get("log_bin") != "ON")
        .then_some(no_log)
        .into_iter()
        .chain(REQUIRED.iter().filter(is_wrong).map(problem))
        .collect()
}

async fn grant_problems(
    session: &mut Session,
    config: &MysqlConfig,
    variables: &Variables,
    account: &str,
) -> Result<Vec<Problem>> {
    let grants: Vec<String> = session.rows("SHOW GRANTS").await?;
    let global: String = grants.iter().filter_map(|grant| Some(grant.split_once(" ON *.* ")?.0)).collect();
    let mut problems = Vec::new();
    for names in [&["REPLICATION SLAVE"][..], &["REPLICATION CLIENT", "BINLOG MONITOR", "SUPER"]] {
        if !names.iter().chain(&["ALL PRIVILEGES"]).any(|name| global.contains(name)) {
            problems.push(
                Problem::error(format!("{account} lacks {}", names[0]))
                    .fix(format!("GRANT {} ON *.* TO {account};", names[0])),
            );
        }
    }
    let is_by_offset = !variables.has_gtids() || matches!(config.startup, crate::config::Startup::File(..));
    if config.startup.takes_snapshot()
        && is_by_offset
        && !session.is_mariadb
        && visibility::committers(session).await?.is_none()
    {
        let problem =
            "without GTIDs, a snapshot must see the server's commit locks in the performance schema, which must be on";
        problems.push(
            Problem::error(problem).fix(format!("GRANT SELECT ON performance_schema.metadata_locks TO {account};")),
        );
    }
    Ok(problems)
}

async fn filtered_databases(session: &mut Session, tables: &[CatalogTable]) -> Result<Option<Problem>> {
    let head = session.head().await?;
    let lists = |list: &str, found: &CatalogTable| list.split(',').any(|database| database == found.id().parts()[0]);
    let is_left_out = |found: &&CatalogTable| {
        if head.only_databases.is_empty() {
            lists(&head.ignored_databases, found)
        } else {
            !lists(&head.only_databases, found)
        }
    };
    Ok(tables.iter().find(is_left_out).map(|found| {
        Problem::error(format!("the binlog leaves out the database of {}", found.id()))
            .fix("change binlog-do-db or binlog-ignore-db, and restart the server")
    }))
}

/// From the table's definition, since MariaDB's catalog hides foreign keys from a user who may only read.
async fn cascades(session: &mut Session, id: &TableId) -> Result<Vec<String>> {
    let definition =
        session.texts(&format!("SHOW CREATE TABLE {}", table_name(id))).await?.concat().pop().unwrap_or_default();
    let cascading = |line: &str| {
        let tokens = tokenize(line);
        let mut line = Cursor(&tokens);
        (line.eat("CONSTRAINT") && (line.has("CASCADE") || line.has("SET NULL")))
            .then(|| line.name().map(str::to_owned))?
    };
    Ok(definition.lines().filter_map(cascading).collect())
}

pub fn table_problems(found: &CatalogTable) -> Vec<Problem> {
    let id = found.id();
    let mut problems = Vec::new();
    if found.engine != "InnoDB" {
        let problem = Problem::error(format!(
            "table {id} uses {}, which cannot be read without blocking its writers",
            found.engine
        ));
        problems.push(problem.fix(format!("ALTER TABLE {} ENGINE = InnoDB;", table_name(id))));
    }
    if found.is_versioned {
        problems.push(
            Problem::error(format!("table {id} is system-versioned, which is not supported"))
                .fix("add it to `tables.exclude`"),
        );
    }
    for name in &found.unreadable {
        let problem =
            Problem::error(format!("column {name} of {id} has a type or a character set that is not supported"));
        problems.push(problem.fix("change the column, or add the table to `tables.exclude`"));
    }
    problems
}

/// Why the log cannot be continued from `state`, if that can be told before asking for it.
pub async fn find_gap(session: &mut Session, variables: &Variables, state: &State) -> Result<Option<Problem>> {
    let position = &state.position;
    let was = &state.details.server;
    let cause = match &position.gtids {
        _ if state.details.finished => return Ok(None),
        Some(_) if session.is_mariadb => return Ok(None),
        Some(_) if !variables.has_gtids() => "gtid_mode is no longer ON".to_owned(),
        Some(gtids) => {
            let query = format!(
                "SELECT GTID_SUBTRACT(@@global.gtid_purged, '{gtids}'), GTID_SUBTRACT('{gtids}', @@global.gtid_executed)"
            );
            match session.value::<(String, String)>(&query).await? {
                (purged, _) if !purged.is_empty() => format!("the server has purged {purged}"),
                // A transaction is in the binlog a moment before it counts as executed.
                (_, lacking)
                    if !lacking.is_empty()
                        && session
                            .value::<bool>(&format!("SELECT WAIT_FOR_EXECUTED_GTID_SET('{gtids}', 5)"))
                            .await? =>
                {
                    format!("the sinks hold {lacking}, which this server does not have")
                }
                _ => return Ok(None),
            }
        }
        None if *was != session.server => {
            format!("they are in the binlog of {was}, this is {}, and there are no GTIDs", session.server)
        }
        None => {
            let files = session.texts("SHOW BINARY LOGS").await?;
            let size = files
                .iter()
                .find(|file| file.first() == Some(&position.file))
                .and_then(|file| file.get(1)?.parse::<u64>().ok());
            match size {
                None => "the server has purged that file".to_owned(),
                Some(size) if size < position.offset => {
                    "that file is shorter, as after a reset or a restore".to_owned()
                }
                Some(_) => return Ok(None),
            }
        }
    };
    Ok(Some(gap(position, &cause)))
}

pub async fn log_status(config: &MysqlConfig, position: &serde_json::Value) -> Result<pipeline_api::LogStatus> {
    let mut session = Session::connect(&config.login).await?;
    let logs = session.texts("SHOW BINARY LOGS").await?;
    session.close().await;
    let sizes: Vec<(&String, u64)> =
        logs.iter().filter_map(|log| Some((log.first()?, log.get(1)?.parse().ok()?))).collect();
    let total = |sizes: &[(&String, u64)]| sizes.iter().map(|(_, size)| size).sum::<u64>();
    let mut status =
        pipeline_api::LogStatus { retained: [("binlog".to_owned(), total(&sizes))].into(), ..Default::default() };
    if let Some(position) = serde_json::from_value::<Option<crate::position::offset::Position>>(position.clone())?
        .filter(|position| !position.file.is_empty())
    {
        status.lag_bytes = sizes
            .iter()
            .position(|(name, _)| **name == position.file)
            .map(|at| total(&sizes[at..]).saturating_sub(position.offset));
        status.warnings.extend(
            status.lag_bytes.is_none().then(|| format!("the server no longer has binlog file {}", position.file)),
        );
    }
    Ok(status)
}
