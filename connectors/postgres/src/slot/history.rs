//! Evidence that the server's log up to a position is the one that was read.
//!
//! A database that is restored from a copy of its folder has the same system id, timeline and slot, and its new writes
//! reuse the LSNs of those that were lost. But its slot is as old as the copy, so it can still send the log from before our
//! position. That must hold the last transaction that we read, and no other after it.

use std::sync::Arc;

use pipeline_api::Result;
use serde::{Deserialize, Serialize};

use crate::client::Session;
use crate::client::split_message;
use crate::config::PostgresConfig;
use crate::log::Replication;
use crate::log::pgoutput::{self, Message};
use crate::lsn::Lsn;
use crate::slot;
use crate::state::State;

/// The last transaction before a position. The server sent no other between the two.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LastCommit {
    pub commit: Lsn,
    /// Of its commit, in microseconds since 1970.
    pub time: i64,
}

/// Fails if the log has another history than the one in which `state` was reached. It confirms nothing, so a refusal lasts.
pub async fn check(session: &Session, config: &PostgresConfig, state: &State) -> Result<()> {
    let position = state.position.lsn;
    let confirmed = slot::find(session, &config.slot).await?.and_then(|slot| slot.confirmed);
    let (Some(witness), Some(confirmed)) = (state.position.last_commit, confirmed) else { return Ok(()) };
    // Only we confirm the slot, so this history holds everything before its confirmed position.
    if confirmed >= position {
        return Ok(());
    }
    // The mark makes sure that the stream goes past the position.
    session.mark_log().await?;
    let mut replication = Replication::start(config, state, witness.commit.max(confirmed), Arc::default()).await?;
    let is_same = replay(&mut replication, position, (confirmed <= witness.commit).then_some(witness)).await?;
    replication.close().await;
    if is_same {
        return Ok(());
    }
    Err(super::continuity::log_lost(
        position,
        "the server's log before it is not the one that was read, as after a restore",
    )
    .into())
}

/// Whether `expected` is all that commits before `position`.
async fn replay(replication: &mut Replication, position: Lsn, mut expected: Option<LastCommit>) -> Result<bool> {
    loop {
        let chunk = replication.next().await?;
        let mut unread = &chunk[..];
        while let Some((tag, body, rest)) = split_message(unread) {
            unread = rest;
            match (tag == b'd').then(|| pgoutput::parse(body)).transpose()? {
                Some(Message::Begin { commit: reached, .. } | Message::Keepalive { position: reached })
                    if reached >= position =>
                {
                    return Ok(expected.is_none());
                }
                Some(Message::Begin { commit, committed_at: time, .. })
                    if expected.take() != Some(LastCommit { commit, time }) =>
                {
                    return Ok(false);
                }
                _ => {}
            }
        }
    }
}
