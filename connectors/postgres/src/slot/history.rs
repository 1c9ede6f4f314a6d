//! Checks that the server's log up to a position is the one that was read.
//!
//! A database that is restored from a copy of its files has the same system id, timeline and slot, and its new writes
//! reuse the LSNs of those that were lost. But its slot is as old as the copy, so it can still send the log from before our
//! position. That log must have the last transaction that we read, and no other after it.

use std::sync::Arc;

use pipeline_api::Result;

use super::{continuity, lifecycle};
use crate::client::{Session, wire};
use crate::config::PostgresConfig;
use crate::log::Replication;
use crate::log::pgoutput::{self, Message};
use crate::lsn::Lsn;
use crate::state::{LastCommit, State};

/// Fails if the log has another history than the one in which `state` was reached. It confirms nothing, so the next start
/// fails in the same way.
pub async fn check(session: &Session, config: &PostgresConfig, state: &State) -> Result<()> {
    let position = state.position.lsn;
    let slot = lifecycle::find(session, &config.slot).await?;
    let Some(confirmed) = slot.and_then(|slot| slot.confirmed) else { return Ok(()) };
    let Some(last_commit) = state.position.last_commit else { return Ok(()) };
    // Only we confirm the slot, so the server's history agrees with ours up to the confirmed position.
    if confirmed >= position {
        return Ok(());
    }

    let from = last_commit.commit.max(confirmed);
    let expected = if confirmed <= last_commit.commit { Some(last_commit) } else { None };
    tracing::debug!("comparing the log from {from} to {position} with the checkpoint");

    // The mark makes sure that the stream goes past the position.
    session.mark_log().await?;
    let mut replication = Replication::start(config, &state.details, from, Arc::default()).await?;
    let is_same = has_only_commit(&mut replication, expected, position).await?;
    replication.close().await;

    if !is_same {
        let cause = "the server's log before it is not the one that was read, as after a restore";
        return Err(continuity::log_lost(position, cause).into());
    }
    Ok(())
}

/// Whether the stream has the `expected` commit before `end`, if one is expected, and no other.
async fn has_only_commit(replication: &mut Replication, mut expected: Option<LastCommit>, end: Lsn) -> Result<bool> {
    loop {
        let chunk = replication.next().await?;
        let mut unread = &chunk[..];
        while let Some(frame) = wire::split_frame(unread) {
            unread = frame.rest;
            if frame.tag != wire::COPY_DATA {
                continue;
            }
            match pgoutput::parse(frame.body)? {
                Message::Begin { commit: position, .. } | Message::Keepalive { position } if position >= end => {
                    return Ok(expected.is_none());
                }
                Message::Begin { commit, committed_at, .. } => {
                    let found = LastCommit { commit, time: committed_at };
                    if expected.take() != Some(found) {
                        return Ok(false);
                    }
                }
                _ => {}
            }
        }
    }
}
