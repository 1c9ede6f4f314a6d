//! Lets the pipeline go on with a standby that has been promoted, and detects when it cannot.

use pipeline_api::{Code, Problem, Result, Warning};

use crate::client::{Connection, Mode, Session, Statement, blocking, sql};
use crate::config::PostgresConfig;
use crate::hosting::{AppliesAt, Hosting};
use crate::lsn::Lsn;
use crate::state::State;

/// The first release whose standbys can keep a copy of a logical slot.
const FAILOVER_SLOTS_VERSION: i32 = 170_000;

/// Makes the standbys keep a copy of the slot, if the server can.
pub async fn enable(session: &Session, config: &PostgresConfig) -> Result<()> {
    if session.version < FAILOVER_SLOTS_VERSION || session.is_standby {
        return Ok(());
    }
    let query = "SELECT count(*) > 0 FROM pg_replication_slots WHERE slot_name = $1 AND NOT failover";
    let is_disabled: bool = session.value(query, &[&config.slot]).await?;
    if is_disabled {
        let command = format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", sql::identifier(&config.slot));
        run_replication_command(config, command).await?;
    }
    Ok(())
}

/// The server's timeline, which is a number that each promotion raises. It is `None` on a standby, whose slot is
/// its own, and so never meets another server's history.
pub async fn timeline(session: &Session) -> Result<Option<u32>> {
    if session.is_standby {
        return Ok(None);
    }
    // The name of a WAL file starts with its timeline, in hexadecimal.
    let query = "SELECT ('x' || left(pg_walfile_name(pg_current_wal_insert_lsn()), 8))::bit(32)::int8";
    let timeline: i64 = session.value(query, &[]).await?;
    Ok(Some(timeline as u32))
}

/// Why the state's position is not in this server's history, if it is not. The LSN alone cannot tell, because the
/// server's log may have grown past that number since.
pub async fn find_divergence(session: &Session, config: &PostgresConfig, state: &State) -> Result<Option<String>> {
    let Some(current) = timeline(session).await? else { return Ok(None) };
    let Some(stored) = state.details.timeline.filter(|stored| *stored != current) else { return Ok(None) };

    let Some(switch) = find_switch(config, stored, current).await? else {
        return Ok(Some(format!(
            "the checkpoint is from timeline {stored}, which this server's timeline {current} does not descend from"
        )));
    };
    // If a part of a transaction has been delivered, the server must have that transaction's commit too.
    let delivered = match &state.position.partial {
        Some(partial) => Lsn(partial.commit.0 + 1),
        None => state.position.lsn,
    };
    if delivered <= switch {
        return Ok(None);
    }
    Ok(Some(format!("the server was promoted at {switch}, and lacks changes that the sinks have")))
}

/// The position at which the history of the `current` timeline leaves the `earlier` one, if it descends from that.
async fn find_switch(config: &PostgresConfig, earlier: u32, current: u32) -> Result<Option<Lsn>> {
    if current <= earlier {
        return Ok(None);
    }
    let mut reply = run_replication_command(config, format!("TIMELINE_HISTORY {current}")).await?;
    let history = reply.pop().unwrap_or_default();

    // Each line has a timeline, the position at which it ended and a reason, with tabs between them.
    let prefix = format!("{earlier}\t");
    Ok(history.lines().find_map(|line| line.strip_prefix(&prefix)?.split('\t').next()?.parse().ok()))
}

/// An error if the server will not send us its log until a standby has received it, and that standby is not there.
pub async fn absent_standby(session: &Session, config: &PostgresConfig) -> Result<Option<Problem>> {
    if session.version < FAILOVER_SLOTS_VERSION || session.is_standby {
        return Ok(None);
    }
    let query = "
        SELECT min(name) FROM unnest(string_to_array(translate(current_setting('synchronized_standby_slots'), ' \"', ''), ',')) name
        WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = lower(name) AND active)
        AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND NOT failover)";
    let unused_slot: Option<String> = session.value(Statement::frequent(query), &[&config.slot]).await?;
    let Some(name) = unused_slot else { return Ok(None) };

    let message = format!(
        "the server sends no changes, because synchronized_standby_slots names slot {name}, which is not in use"
    );
    let problem = Problem::error(message).fix("start that standby, or take its slot out of synchronized_standby_slots");
    Ok(Some(problem.about_writing().with_code(Code::Busy)))
}

/// A warning if there is a standby that the pipeline may get ahead of.
pub async fn unsynchronized_standby(session: &Session) -> Result<Option<Problem>> {
    let query = "SELECT min(slot_name::text) FROM pg_replication_slots
                 WHERE slot_type = 'physical' AND active AND NOT pg_is_in_recovery()
                 AND current_setting('synchronized_standby_slots', true) = ''";
    let standby_slot: Option<String> = session.value(query, &[]).await?;
    let Some(name) = standby_slot else { return Ok(None) };

    let message = "the pipeline may get ahead of the standbys, and could then not go on after a failover";
    let fix = Hosting::find(session).await?.set("synchronized_standby_slots", &sql::literal(&name), AppliesAt::Reload);
    Ok(Some(Problem::warning(Warning::FailoverGap, message).fix(fix)))
}

/// Runs a command on a replication connection of its own, and returns the row that it gives.
async fn run_replication_command(config: &PostgresConfig, command: String) -> Result<Vec<String>> {
    let server = config.server.clone();
    blocking(move || {
        let mut connection = Connection::open(&server, Mode::Replication)?;
        Ok(connection.row(command)?)
    })
    .await
}
