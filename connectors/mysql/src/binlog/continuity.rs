//! Tells whether the server can still give its binlog from a checkpoint's position.

use pipeline_api::{Code, Problem, Result};
use pipeline_cdc::SKIP_LOG;

use crate::client::{Session, Variables};
use crate::position::{GtidSet, Position};
use crate::state::State;

/// Why the log cannot be continued from `state`, if that can be told before asking for it.
pub async fn find_gap(session: &mut Session, variables: &Variables, state: &State) -> Result<Option<Problem>> {
    if state.details.finished {
        return Ok(None);
    }
    let cause = match &state.position.gtids {
        // MariaDB tells of a gap in its GTIDs only when it is asked for the binlog.
        Some(_) if session.is_mariadb() => None,
        Some(_) if !variables.has_gtids() => Some("gtid_mode is no longer ON".to_owned()),
        Some(gtids) => gap_by_gtids(session, gtids).await?,
        None => gap_by_offset(session, state).await?,
    };
    Ok(cause.map(|cause| log_lost(&state.position, &cause)))
}

/// A rewind passes over problems with [`Code::LogLost`], so no other problem may have that code.
pub fn log_lost(position: &Position, cause: &str) -> Problem {
    Problem::error(format!("the changes after {position} cannot be read: {cause}"))
        .fix(SKIP_LOG)
        .with_code(Code::LogLost)
}

async fn gap_by_gtids(session: &mut Session, gtids: &GtidSet) -> Result<Option<String>> {
    let query = format!(
        "SELECT GTID_SUBTRACT(@@global.gtid_purged, '{gtids}'), GTID_SUBTRACT('{gtids}', @@global.gtid_executed)"
    );
    let (purged, lacking): (String, String) = session.value(query).await?;
    if !purged.is_empty() {
        return Ok(Some(format!("the server has purged {purged}")));
    }

    if !lacking.is_empty() {
        // A transaction is in the binlog a moment before it counts as executed.
        let has_timed_out: bool = session.value(format!("SELECT WAIT_FOR_EXECUTED_GTID_SET('{gtids}', 5)")).await?;
        if has_timed_out {
            return Ok(Some(format!("the sinks hold {lacking}, which this server does not have")));
        }
    }
    Ok(None)
}

async fn gap_by_offset(session: &mut Session, state: &State) -> Result<Option<String>> {
    let stored = &state.details.server;
    if *stored != session.server {
        return Ok(Some(format!(
            "they are in the binlog of {stored}, this is {}, and there are no GTIDs",
            session.server
        )));
    }

    Ok(match session.binlog_file_size(&state.position.file).await? {
        None => Some("the server has purged that file".to_owned()),
        Some(size) if size < state.position.offset => {
            Some("that file is shorter, as after a reset or a restore".to_owned())
        }
        Some(_) => None,
    })
}
