//! Checks the server's version and settings, and the global grants of our account.

use pipeline_api::{Code, Problem, Result};

use super::hosting::Hosting;
use crate::catalog::CatalogTable;
use crate::client::{Head, Product, Session, Variables, sql};
use crate::config::{MysqlConfig, Startup};
use crate::snapshot;

const MIN_MYSQL_VERSION: &[u32] = &[8, 0, 1];
const MIN_MARIADB_VERSION: &[u32] = &[10, 6];

/// Each of these settings must have the value beside it, if the server has the setting at all.
const REQUIRED_SETTINGS: &[(&str, &str)] = &[
    ("binlog_format", "ROW"),
    ("binlog_row_image", "FULL"),
    ("binlog_row_metadata", "FULL"),
    ("log_bin_compress", "OFF"),
    ("binlog_alter_two_phase", "OFF"),
];

/// A global privilege that a run needs.
struct Privilege {
    name: &'static str,
    /// Any of these does as well.
    substitutes: &'static [&'static str],
}

const REQUIRED_PRIVILEGES: &[Privilege] = &[
    Privilege { name: "REPLICATION SLAVE", substitutes: &["ALL PRIVILEGES"] },
    Privilege { name: "REPLICATION CLIENT", substitutes: &["BINLOG MONITOR", "SUPER", "ALL PRIVILEGES"] },
];

pub fn version_problem(session: &Session, variables: &Variables) -> Option<Problem> {
    let min_version = if session.is_mariadb() { MIN_MARIADB_VERSION } else { MIN_MYSQL_VERSION };
    if variables.version().as_slice() >= min_version {
        return None;
    }
    Some(wrong_setting(format!("{} must be MySQL 8.0 or MariaDB 10.6, or later", session.login)))
}

/// Our account, quoted for a GRANT.
pub async fn current_account(session: &mut Session) -> Result<String> {
    let account: String = session.value("SELECT CURRENT_USER()").await?;
    Ok(match account.rsplit_once('@') {
        Some((user, host)) => format!("{}@{}", sql::identifier(user), sql::identifier(host)),
        None => "@".to_owned(),
    })
}

pub fn setting_problems(variables: &Variables, product: Product) -> Vec<Problem> {
    let mut problems = Vec::new();
    if variables.get("log_bin") != "ON" {
        let fix = Hosting::of(variables, product).write_binlog();
        problems.push(wrong_setting("the server writes no binlog").fix(fix));
    }
    problems.extend(row_format_problems(variables, product));
    problems
}

/// The settings that keep whole rows out of the binlog. The fix of each is a statement.
pub fn row_format_problems(variables: &Variables, product: Product) -> Vec<Problem> {
    let mut problems = Vec::new();
    for &(name, required) in REQUIRED_SETTINGS {
        let value = variables.get(name);
        if value.is_empty() || value == required {
            continue;
        }
        let fix = Hosting::of(variables, product).set(name, required);
        problems.push(wrong_setting(format!("{name} is {value}, and must be '{required}'")).fix(fix));
    }
    problems
}

/// The grants that a run needs and the account lacks. A dry run needs none of them.
pub async fn grant_problems(
    session: &mut Session,
    config: &MysqlConfig,
    variables: &Variables,
    account: &str,
) -> Result<Vec<Problem>> {
    let denied = |message: String| Problem::error(message).about_writing().with_code(Code::PermissionDenied);
    let grants: Vec<String> = session.rows("SHOW GRANTS").await?;
    let global_grants: String = grants.iter().filter_map(|grant| Some(grant.split_once(" ON *.* ")?.0)).collect();

    let mut problems = Vec::new();
    for Privilege { name, substitutes } in REQUIRED_PRIVILEGES {
        let is_granted = global_grants.contains(name) || substitutes.iter().any(|other| global_grants.contains(other));
        if !is_granted {
            problems.push(denied(format!("{account} lacks {name}")).fix(format!("GRANT {name} ON *.* TO {account};")));
        }
    }

    let is_by_offset = !variables.has_gtids() || matches!(config.startup, Startup::At { .. });
    let needs_commit_locks = config.startup.takes_snapshot() && is_by_offset && !session.is_mariadb();
    if needs_commit_locks && !snapshot::can_see_committers(session).await? {
        let message =
            "without GTIDs, a snapshot must see the server's commit locks in the performance schema, which must be on";
        let fix = format!("GRANT SELECT ON performance_schema.metadata_locks TO {account};");
        problems.push(denied(message.to_owned()).fix(fix));
    }
    Ok(problems)
}

/// An error if the server's filters keep one of the tables out of the binlog.
pub async fn find_unlogged_database(session: &mut Session, tables: &[CatalogTable]) -> Result<Option<Problem>> {
    let head = session.head().await?;
    let Some(unlogged) = tables.iter().find(|found| !is_logged(&head, &found.id().parts()[0])) else { return Ok(None) };
    let problem = wrong_setting(format!("the binlog leaves out the database of {}", unlogged.id()));
    Ok(Some(problem.fix("change binlog-do-db or binlog-ignore-db, and restart the server")))
}

fn is_logged(head: &Head, database: &str) -> bool {
    let is_in = |list: &str| list.split(',').any(|listed| listed == database);
    if head.only_databases.is_empty() { !is_in(&head.ignored_databases) } else { is_in(&head.only_databases) }
}

fn wrong_setting(message: impl Into<String>) -> Problem {
    Problem::error(message).with_code(Code::ServerSetting)
}
