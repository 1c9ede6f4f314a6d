//! What lets a promoted standby go on, and what tells when it cannot.

use pipeline_api::{Problem, Result, Warning};

use crate::client::Connection;
use crate::client::Session;
use crate::client::sql;
use crate::config::PostgresConfig;
use crate::lsn::Lsn;
use crate::snapshot::blocking;
use crate::state::State;

const VERSION: i32 = 170_000;

async fn command(config: &PostgresConfig, command: String) -> Result<Vec<String>> {
    let server = config.server.clone();
    blocking(move || Ok(Connection::open(&server, true)?.row(&command)?)).await
}

/// Has standbys keep a copy of the slot, where the server can.
pub async fn enable(session: &Session, config: &PostgresConfig) -> Result<()> {
    let query = "SELECT count(*) > 0 FROM pg_replication_slots WHERE slot_name = $1 AND NOT failover";
    if session.version >= VERSION && session.value(query, &[&config.slot]).await? {
        command(config, format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", sql::identifier(&config.slot))).await?;
    }
    Ok(())
}

pub async fn timeline(session: &Session) -> Result<u32> {
    let query = "SELECT ('x' || left(pg_walfile_name(pg_current_wal_insert_lsn()), 8))::bit(32)::int8";
    session.value::<i64>(query, &[]).await.map(|timeline| timeline as u32)
}

/// Why the position is not in this server's history, if it is not. Its log may well have grown past that number since.
pub async fn find_divergence(session: &Session, config: &PostgresConfig, state: &State) -> Result<Option<String>> {
    let now = timeline(session).await?;
    let Some(then) = state.details.timeline.filter(|then| *then != now) else { return Ok(None) };
    let history = if now > then { command(config, format!("TIMELINE_HISTORY {now}")).await?.pop() } else { None };
    let switch = |line: &str| line.strip_prefix(&format!("{then}\t"))?.split('\t').next()?.parse::<Lsn>().ok();
    let reached = state.position.partial.as_ref().map_or(state.position.lsn, |partial| Lsn(partial.commit.0 + 1));
    Ok(match history.unwrap_or_default().lines().find_map(switch) {
        Some(switch) if reached <= switch => None,
        Some(switch) => Some(format!("the server was promoted at {switch}, and lacks changes that the sinks have")),
        None => Some(format!(
            "the checkpoint is from timeline {then}, which this server's timeline {now} does not descend from"
        )),
    })
}

/// An error if the server holds its log back from us until a standby that is not there has received it.
pub async fn absent_standby(session: &Session, config: &PostgresConfig) -> Result<Option<Problem>> {
    if session.version < VERSION {
        return Ok(None);
    }
    let query = "
        SELECT min(name) FROM unnest(string_to_array(translate(current_setting('synchronized_standby_slots'), ' \"', ''), ',')) name
        WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = lower(name) AND active)
        AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND NOT failover)";
    let Some(name) = session.value::<Option<String>>(query, &[&config.slot]).await? else { return Ok(None) };
    let message = format!(
        "the server sends no changes, because synchronized_standby_slots names slot {name}, which is not in use"
    );
    let problem = Problem::error(message).fix("start that standby, or take its slot out of synchronized_standby_slots");
    Ok(Some(problem.about_writing().with_code(pipeline_api::Code::Busy)))
}

/// A warning if there is a standby that the pipeline may get ahead of.
pub async fn check(session: &Session) -> Result<Option<Problem>> {
    let query = "SELECT min(slot_name::text) FROM pg_replication_slots
                 WHERE slot_type = 'physical' AND active AND current_setting('synchronized_standby_slots', true) = ''";
    let standby: Option<String> = session.value(query, &[]).await?;
    let problem = Problem::warning(
        Warning::FailoverGap,
        "the pipeline may get ahead of the standbys, and could then not go on after a failover",
    );
    Ok(standby.map(|name| {
        problem.fix(format!(
            "ALTER SYSTEM SET synchronized_standby_slots = {}; SELECT pg_reload_conf();",
            sql::literal(&name)
        ))
    }))
}
