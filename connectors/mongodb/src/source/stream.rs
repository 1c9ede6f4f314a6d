//! Receives a change stream on a task of its own, so that the server works while events are decoded.
//!
//! **Invariant.** Events come whole and in order. [`Item::Drained`] comes only when the server has nothing more up to its
//! time, so it never falls inside a transaction.

use std::collections::VecDeque;
use std::time::Duration;

use mongodb::bson::{Document, RawDocument, RawDocumentBuf, doc};
use pipeline_api::{Code, Error, Result};
use tokio::sync::mpsc;

use super::event::{ChangeEvent, Operation};
use crate::catalog;
use crate::client::{Batch, ClusterTime, Connection, Cursor, bad_reply};
use crate::config::MongodbConfig;

/// No event marks a transaction's end, so after any event the server is asked at once whether more are to come.
const WAIT_AFTER_EVENTS: Duration = Duration::from_millis(1);
/// Writes to other collections do not end a wait, and the snapshot needs to learn that the stream has passed them.
const WAIT_WHILE_IDLE: Duration = Duration::from_millis(100);

pub enum Item {
    Event(RawDocumentBuf),
    /// Every event up to and including this time has come.
    Drained(ClusterTime),
}

/// Which events the server is asked for.
#[derive(Clone)]
pub struct Scope {
    /// `None` for every database, which needs more rights.
    pub database: Option<String>,
    /// The stages that follow `$changeStream`.
    pub stages: Vec<Document>,
}

impl Scope {
    pub async fn of(connection: &Connection, config: &MongodbConfig) -> Result<Self> {
        let mut stages = Vec::new();
        if let Some(names) = config.collection_names() {
            // These names have no character that a regular expression takes for more than itself.
            let is_named = doc! { "ns.coll": { "$regex": format!("^(?:{})$", names.join("|")), "$options": "i" } };
            let is_no_write = doc! { "operationType": { "$nin": ["insert", "update", "replace", "delete"] } };
            stages.push(doc! { "$match": { "$or": [is_named, is_no_write] } });
        }
        // Both images of a large document do not fit one reply.
        stages.push(doc! { "$changeStreamSplitLargeEvent": {} });
        Ok(Self { database: catalog::only_database(connection, config).await?, stages })
    }

    /// `options` say where the stream starts, and what else it shows.
    pub async fn open(&self, connection: &Connection, mut options: Document) -> Result<Cursor> {
        options.insert("showExpandedEvents", true);
        if self.database.is_none() {
            options.insert("allChangesForCluster", true);
        }
        let stages = [&[doc! { "$changeStream": options }], &self.stages[..]].concat();
        let command = doc! { "aggregate": 1, "pipeline": stages, "cursor": { "batchSize": 1 } };
        Cursor::open(connection, self.database.as_deref().unwrap_or("admin"), command).await
    }
}

pub struct ChangeStream {
    batches: mpsc::Receiver<Result<VecDeque<Item>>>,
}

impl ChangeStream {
    /// Starts with the events at `start`. The task ends after this is dropped.
    pub fn start(connection: Connection, scope: Scope, start: ClusterTime) -> Self {
        let (sender, batches) = mpsc::channel(1);
        tokio::spawn(async move {
            let mut receiver = Receiver { connection, scope, sender, fragments: None, invalidated_at: None };
            if let Err(error) = receiver.run(start).await {
                receiver.sender.send(Err(error)).await.ok();
            }
        });
        Self { batches }
    }

    pub fn is_drained(&self) -> bool {
        self.batches.is_empty()
    }

    /// It is safe to cancel.
    pub async fn receive(&mut self) -> Result<VecDeque<Item>> {
        self.batches.recv().await.unwrap_or_else(|| Err(Error::task_failed("the change stream has ended")))
    }
}

struct Receiver {
    connection: Connection,
    scope: Scope,
    sender: mpsc::Sender<Result<VecDeque<Item>>>,
    /// The fields so far of an event that comes in parts.
    fragments: Option<RawDocumentBuf>,
    /// The resume token of the event with which the server has ended the stream.
    invalidated_at: Option<Document>,
}

impl Receiver {
    async fn run(&mut self, start: ClusterTime) -> Result<()> {
        let mut options = doc! { "startAtOperationTime": start };
        loop {
            // With `required`, a collection that is not captured could stop the stream.
            options.extend(doc! { "fullDocument": "whenAvailable", "fullDocumentBeforeChange": "whenAvailable" });
            let mut cursor = self.scope.open(&self.connection, options).await?;
            self.follow(&mut cursor).await?;
            if self.sender.is_closed() {
                cursor.close().await;
                return Ok(());
            }
            let closed = || Error::new(Code::Busy, format!("{} has closed the change stream", self.connection.name()));
            options = doc! { "startAfter": self.invalidated_at.take().ok_or_else(closed)? };
        }
    }

    /// Returns when the server has closed the cursor, or nobody listens.
    async fn follow(&mut self, cursor: &mut Cursor) -> Result<()> {
        let mut wait = WAIT_AFTER_EVENTS;
        while let Some(batch) = cursor.next_within(wait).await? {
            let items = self.items(&batch)?;
            wait = if matches!(items.back(), Some(Item::Drained(_))) { WAIT_WHILE_IDLE } else { WAIT_AFTER_EVENTS };
            if self.sender.send(Ok(items)).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    fn items(&mut self, batch: &Batch) -> Result<VecDeque<Item>> {
        let events = batch.documents()?;
        let Some(last) = events.last() else {
            return Ok([Item::Drained(batch.scanned_through()?)].into());
        };
        if !is_fragment(last) && ChangeEvent::parse(last)?.operation == Operation::Invalidate {
            self.invalidated_at = Some(last.get_document("_id").and_then(Document::try_from).map_err(bad_reply)?);
        }

        let mut items = VecDeque::with_capacity(events.len());
        for event in events {
            if is_fragment(event) {
                items.extend(self.add_fragment(event)?.map(Item::Event));
            } else {
                items.push_back(Item::Event(event.to_owned()));
            }
        }
        Ok(items)
    }

    /// Returns the whole event after its last part.
    fn add_fragment(&mut self, fragment: &RawDocument) -> Result<Option<RawDocumentBuf>> {
        let event = self.fragments.get_or_insert_default();
        for field in fragment {
            let (name, value) = field.map_err(bad_reply)?;
            event.append(name, value);
        }
        let split = fragment.get_document("splitEvent").map_err(bad_reply)?;
        let is_last = split.get_i32("fragment").map_err(bad_reply)? == split.get_i32("of").map_err(bad_reply)?;
        Ok(self.fragments.take_if(|_| is_last))
    }
}

fn is_fragment(event: &RawDocument) -> bool {
    event.get_document("splitEvent").is_ok()
}
