//! Checks that the server keeps its binlog for long enough, since it keeps none for the pipeline's sake.

use pipeline_api::{Code, Problem, Result, Warning};

use super::hosting::Hosting;
use crate::client::{Session, Variables};
use crate::config::{MysqlConfig, Startup};

const MIN_HOURS: u64 = 24;
/// A fix asks for enough to outlast a weekend.
const ADVISED_HOURS: u64 = 72;
const CONSEQUENCE: &str = "so a pipeline that is stopped for longer loses its place, and must take a new snapshot";

const RDS_SETTING: &str = "binlog retention hours";
/// Each gives rows of a name and a value. The account may have been granted either.
const RDS_QUERIES: [&str; 2] = ["CALL mysql.rds_show_configuration", "SELECT name, value FROM mysql.rds_configuration"];

/// The fix of the warning is a statement.
pub async fn find_short_retention(
    session: &mut Session,
    config: &MysqlConfig,
    variables: &Variables,
    account: &str,
) -> Result<Option<Problem>> {
    if config.startup == Startup::Snapshot || variables.get("log_bin") != "ON" {
        return Ok(None);
    }
    match Hosting::of(variables, session.product) {
        Hosting::Rds | Hosting::Aurora => rds_warning(session, account).await,
        hosting => Ok(expiry_warning(variables, hosting)),
    }
}

fn expiry_warning(variables: &Variables, hosting: Hosting) -> Option<Problem> {
    let seconds: u64 = variables.get("binlog_expire_logs_seconds").parse().ok()?;
    let never_expires = seconds == 0 || variables.get("binlog_expire_logs_auto_purge") == "OFF";
    if never_expires || seconds >= MIN_HOURS * 3600 {
        return None;
    }
    let message = format!("binlog_expire_logs_seconds is {seconds}, {CONSEQUENCE}");
    let fix = hosting.set("binlog_expire_logs_seconds", &(ADVISED_HOURS * 3600).to_string());
    Some(Problem::warning(Warning::BinlogRetention, message).fix(fix))
}

/// RDS purges the binlog by a setting of its own, whatever the server's variables say.
async fn rds_warning(session: &mut Session, account: &str) -> Result<Option<Problem>> {
    let Some(value) = read_rds_setting(session).await? else {
        let message = format!("{account} may not read `{RDS_SETTING}`, without which the binlog is soon purged");
        let fix = format!("GRANT EXECUTE ON PROCEDURE mysql.rds_show_configuration TO {account};");
        return Ok(Some(Problem::warning(Warning::BinlogRetention, message).fix(fix)));
    };

    let message = match value.parse::<u64>() {
        Ok(hours) if hours >= MIN_HOURS => return Ok(None),
        Ok(hours) => format!("`{RDS_SETTING}` is {hours}, {CONSEQUENCE}"),
        Err(_) => format!("`{RDS_SETTING}` is not set, so the binlog may be purged before the pipeline has read it"),
    };
    let fix = format!("CALL mysql.rds_set_configuration('{RDS_SETTING}', {ADVISED_HOURS});");
    Ok(Some(Problem::warning(Warning::BinlogRetention, message).fix(fix)))
}

/// The value is empty if it is not set, and `None` if the server will not show it.
async fn read_rds_setting(session: &mut Session) -> Result<Option<String>> {
    for query in RDS_QUERIES {
        let rows = match session.texts(query).await {
            Ok(rows) => rows,
            Err(error) if error.code() == Code::ServerRefused => continue,
            Err(error) => return Err(error),
        };
        let row = rows.into_iter().find(|row| row.first().is_some_and(|name| name == RDS_SETTING));
        return Ok(Some(row.and_then(|row| row.into_iter().nth(1)).unwrap_or_default()));
    }
    Ok(None)
}
