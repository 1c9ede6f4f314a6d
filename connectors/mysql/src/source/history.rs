//! Looks for evidence that the server's binlog up to a position is not the one that was read.
//!
//! A server that is restored from a copy of its folder has the same UUID, and gives its new transactions the GTIDs of those
//! that were lost. But it starts a new binlog file. So the position's file is then missing, shorter, or of a later date.

use pipeline_api::{Problem, Result};

use crate::binlog;
use crate::client::Session;
use crate::config::MysqlConfig;
use crate::position::ordinal;
use crate::state::State;

/// Why this is not the binlog in which `state` was reached, if it is not. Another server's binlog tells nothing of that.
pub async fn find_restore(session: &mut Session, config: &MysqlConfig, state: &State) -> Result<Option<Problem>> {
    let position = &state.position;
    if state.details.server != session.server || state.details.finished || position.file.is_empty() {
        return Ok(None);
    }
    let Some(finding) = check_file(session, config, state).await? else { return Ok(None) };

    // A server whose binlog was reset, and that was told what it had executed, vouches for our transactions itself.
    if !session.is_mariadb()
        && let Some(gtids) = &position.gtids
        && session.value(format!("SELECT GTID_SUBSET('{gtids}', @@global.gtid_purged)")).await?
    {
        return Ok(None);
    }
    Ok(Some(binlog::log_lost(position, &format!("{} {finding}, as after a restore or a reset", position.file))))
}

/// What is wrong with the position's file, if anything is.
async fn check_file(session: &mut Session, config: &MysqlConfig, state: &State) -> Result<Option<&'static str>> {
    let position = &state.position;
    let Some(size) = session.binlog_file_size(&position.file).await? else {
        // A file before the first has been purged, and the GTIDs tell whether that matters.
        let head = session.head().await?;
        let is_ahead = stem(&head.file) == stem(&position.file) && ordinal(&position.file, 0) >= head.ordinal();
        return Ok(is_ahead.then_some("is not there yet"));
    };

    if position.offset > size {
        return Ok(Some("is shorter than it was"));
    }
    if let Some(created) = position.file_created
        && binlog::creation_time(config, &session.server, &position.file).await? != created
    {
        return Ok(Some("is not the file that was read"));
    }
    Ok(None)
}

/// A binlog file's name without its number.
fn stem(file: &str) -> Option<&str> {
    file.rsplit_once('.').map(|(stem, _)| stem)
}
