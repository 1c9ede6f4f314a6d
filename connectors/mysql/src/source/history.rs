//! Evidence that the server's binlog up to a position is the one that was read.
//!
//! A server that is restored from a copy of its folder has the same UUID, and gives its new transactions the GTIDs of those
//! that were lost. But it starts a new binlog file. So the position's file is then missing, shorter, or of a later date.

use pipeline_api::{Problem, Result};

use crate::binlog::stream::{self as binlog, gap};
use crate::client::session::Session;
use crate::position::offset::ordinal;
use crate::settings::MysqlConfig;
use crate::source::state::State;

/// Why this is not the binlog in which `state` was reached, if it is not. Another server's tells nothing of that.
pub async fn find_restore(session: &mut Session, config: &MysqlConfig, state: &State) -> Result<Option<Problem>> {
    let position = &state.position;
    if state.details.server != session.server || state.details.finished || position.file.is_empty() {
        return Ok(None);
    }
    let files = session.texts("SHOW BINARY LOGS").await?;
    let size =
        files.iter().find(|file| file.first() == Some(&position.file)).and_then(|file| file.get(1)?.parse().ok());
    let known = state.details.file.as_ref().filter(|file| file.name == position.file);
    let finding = match size {
        Some(size) if position.offset > size => "is shorter than it was",
        Some(_) => match known {
            Some(known) if binlog::creation_time(config, &session.server, &known.name).await? != known.created => {
                "is not the file that was read"
            }
            _ => return Ok(None),
        },
        None => {
            let stem = |name: &str| name.rsplit_once('.').map(|(stem, _)| stem.to_owned());
            let head = session.head().await?;
            // A file before the first has been purged, and the GTIDs tell whether that matters.
            if stem(&head.file) != stem(&position.file) || ordinal(&position.file, 0) < head.ordinal() {
                return Ok(None);
            }
            "is not there yet"
        }
    };
    // A server whose binlog was reset, and that was told what it had executed, vouches for our transactions itself.
    if let Some(gtids) = position.gtids.as_ref().filter(|_| !session.is_mariadb)
        && session.value(&format!("SELECT GTID_SUBSET('{gtids}', @@global.gtid_purged)")).await?
    {
        return Ok(None);
    }
    Ok(Some(gap(position, &format!("{} {finding}, as after a restore or a reset", position.file))))
}
