//! Finds out whether a server's oplog continues a stored position.

use std::ops::RangeInclusive;
use std::time::Duration;

use mongodb::bson::doc;
use pipeline_api::{Code, Error, Result, TableId};
use pipeline_cdc::SKIP_LOG;
use uuid::Uuid;

use super::event::ChangeEvent;
use super::stream::Scope;
use crate::catalog;
use crate::client::{ClusterTime, Connection, Cursor};
use crate::config::MongodbConfig;
use crate::state::{LastChange, State};

const RENAMES_WAIT: Duration = Duration::from_millis(100);

/// Without a state, this only checks the right to watch.
pub async fn check(connection: &Connection, config: &MongodbConfig, state: Option<&State>) -> Result<()> {
    let head = connection.head().await?;
    let state = state.filter(|state| !state.details.abandoned && !state.details.finished);
    let start = state.map_or(head, |state| state.position.next.previous());
    if start > head {
        return Err(replaced(connection, &format!("its oplog ends before {start}")));
    }

    let scope = times_of(catalog::only_database(connection, config).await?);
    has_event_at(connection, &scope, start).await?;
    let Some(State { position, .. }) = state else { return Ok(()) };
    if let Some(change) = &position.last_change
        && !may_have(connection, change).await?
    {
        return Err(replaced(
            connection,
            &format!("its oplog lacks the change at {} that was delivered last", change.time),
        ));
    }
    if let Some(time) = position.snapshot_entry
        && !may_have_entry(connection, time).await?
    {
        return Err(replaced(connection, &format!("its oplog lacks the entry at {time} that a snapshot has seen")));
    }
    Ok(())
}

/// A change stream does not show every entry, so this needs the right to read the oplog itself.
async fn may_have_entry(connection: &Connection, time: ClusterTime) -> Result<bool> {
    let first_time = async |filter| -> Result<Option<ClusterTime>> {
        let command = doc! { "find": "oplog.rs", "filter": filter, "projection": { "ts": 1 }, "limit": 1 };
        let entries = Cursor::read_all(connection, "local", command).await?;
        Ok(entries.first().and_then(|entry| entry.get_timestamp("ts").ok()).map(ClusterTime::from))
    };
    match first_time(doc! { "ts": time }).await {
        Ok(Some(_)) => Ok(true),
        Ok(None) => Ok(first_time(doc! {}).await? > Some(time)),
        Err(error) if error.code() == Code::PermissionDenied => Ok(true),
        Err(error) => Err(error),
    }
}

/// Nothing can be told of a change that has left the oplog, or whose database the user may no longer read.
async fn may_have(connection: &Connection, change: &LastChange) -> Result<bool> {
    match has_event_at(connection, &times_of(Some(change.database.clone())), change.time).await {
        Err(error) if matches!(error.code(), Code::LogLost | Code::PermissionDenied) => Ok(true),
        outcome => outcome,
    }
}

/// This fails if the oplog begins after that time.
async fn has_event_at(connection: &Connection, scope: &Scope, time: ClusterTime) -> Result<bool> {
    let mut cursor = scope.open(connection, doc! { "startAtOperationTime": time }).await?;
    let first_batch = cursor.next().await?;
    cursor.close().await;
    let events = first_batch.as_ref().map(|batch| batch.documents()).transpose()?.unwrap_or_default();
    Ok(events.first().map(|event| ChangeEvent::parse(event)).transpose()?.is_some_and(|event| event.time == time))
}

/// The uuid and the old name of each collection that was renamed at these times.
pub async fn renames(
    connection: &Connection,
    config: &MongodbConfig,
    times: RangeInclusive<ClusterTime>,
) -> Result<Vec<(Uuid, TableId)>> {
    let stages = vec![doc! { "$match": { "operationType": "rename" } }];
    let scope = Scope { database: catalog::only_database(connection, config).await?, stages };
    let mut cursor = scope.open(connection, doc! { "startAtOperationTime": *times.start() }).await?;
    let mut renames = Vec::new();
    while let Some(batch) = cursor.next_within(RENAMES_WAIT).await? {
        let events = batch.documents()?.into_iter().map(ChangeEvent::parse).collect::<Result<Vec<_>>>()?;
        let reached = events.last().map_or_else(|| batch.scanned_through(), |last| Ok(last.time))?;
        renames.extend(events.into_iter().filter_map(|event| event.uuid.zip(event.collection)));
        if reached >= *times.end() {
            cursor.close().await;
            break;
        }
    }
    Ok(renames)
}

pub fn replaced(connection: &Connection, evidence: &str) -> Error {
    let message = format!("{} has been restored or replaced, since {evidence}", connection.name());
    Error::new(Code::SourceReplaced, message).with_fix(format!("check `uri`; if it is right, {SKIP_LOG}"))
}

/// A stream whose events have only their times, so that none is too large.
fn times_of(database: Option<String>) -> Scope {
    Scope { database, stages: vec![doc! { "$project": { "clusterTime": 1 } }] }
}
