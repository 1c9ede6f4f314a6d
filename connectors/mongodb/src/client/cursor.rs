//! Reads a command's results in batches. The driver's own cursors cannot vary how long each request waits.

use std::time::Duration;

use mongodb::ClientSession;
use mongodb::bson::{Document, RawDocument, RawDocumentBuf, doc};
use pipeline_api::Result;

use super::connection::Connection;
use super::errors::bad_reply;
use super::time::ClusterTime;

/// The server also ends a batch at 16 MiB.
const BATCH_DOCUMENTS: i32 = 4096;

/// One reply.
pub struct Batch(RawDocumentBuf);

impl Batch {
    fn cursor(&self) -> Result<&RawDocument> {
        self.0.get_document("cursor").map_err(bad_reply)
    }

    pub fn documents(&self) -> Result<Vec<&RawDocument>> {
        let cursor = self.cursor()?;
        let items = cursor.get_array("nextBatch").or_else(|_| cursor.get_array("firstBatch")).map_err(bad_reply)?;
        let documents = items.into_iter().map(|item| item.ok()?.as_document());
        documents.collect::<Option<_>>().ok_or_else(|| bad_reply("a result is not a document"))
    }

    /// The reply holds no write after this time.
    pub fn operation_time(&self) -> Result<ClusterTime> {
        Ok(self.0.get_timestamp("operationTime").map_err(bad_reply)?.into())
    }

    /// How far a change stream has read the oplog.
    pub fn scanned_through(&self) -> Result<ClusterTime> {
        let token = self.cursor()?.get_document("postBatchResumeToken").map_err(bad_reply)?;
        let time = ClusterTime::of_resume_token(token.get_str("_data").map_err(bad_reply)?);
        time.ok_or_else(|| bad_reply("a resume token has no time"))
    }
}

pub struct Cursor {
    connection: Connection,
    session: ClientSession,
    database: String,
    collection: String,
    /// This is zero once the server has closed the cursor.
    id: i64,
    first_batch: Option<Batch>,
}

impl Cursor {
    pub async fn open(connection: &Connection, database: &str, command: Document) -> Result<Self> {
        let mut session = connection.session().await?;
        let batch = Batch(connection.run_in(&mut session, database, command).await?);
        let cursor = batch.cursor()?;
        let namespace = cursor.get_str("ns").map_err(bad_reply)?;
        Ok(Self {
            connection: connection.clone(),
            session,
            database: database.to_owned(),
            collection: namespace.split_once('.').map_or(namespace, |(_, name)| name).to_owned(),
            id: cursor.get_i64("id").map_err(bad_reply)?,
            first_batch: Some(batch),
        })
    }

    /// Runs a command whose results are few and small.
    pub async fn read_all(connection: &Connection, database: &str, command: Document) -> Result<Vec<RawDocumentBuf>> {
        let mut cursor = Self::open(connection, database, command).await?;
        let mut documents = Vec::new();
        while let Some(batch) = cursor.next().await? {
            documents.extend(batch.documents()?.into_iter().map(ToOwned::to_owned));
        }
        Ok(documents)
    }

    pub async fn next(&mut self) -> Result<Option<Batch>> {
        self.get_more(Document::new()).await
    }

    /// For a change stream, which gives an empty batch if no event comes within `wait`.
    pub async fn next_within(&mut self, wait: Duration) -> Result<Option<Batch>> {
        self.get_more(doc! { "maxTimeMS": wait.as_millis() as i64 }).await
    }

    async fn get_more(&mut self, options: Document) -> Result<Option<Batch>> {
        if self.first_batch.is_some() || self.id == 0 {
            return Ok(self.first_batch.take());
        }
        let mut command = doc! { "getMore": self.id, "collection": &self.collection, "batchSize": BATCH_DOCUMENTS };
        command.extend(options);
        let batch = Batch(self.connection.run_in(&mut self.session, &self.database, command).await?);
        self.id = batch.cursor()?.get_i64("id").map_err(bad_reply)?;
        Ok(Some(batch))
    }

    /// The server closes a cursor that is merely dropped after ten minutes, so a failure here does not matter.
    pub async fn close(mut self) {
        if self.id != 0 {
            let command = doc! { "killCursors": &self.collection, "cursors": [self.id] };
            if let Err(error) = self.connection.run_in(&mut self.session, &self.database, command).await {
                tracing::debug!("a cursor stays open: {error}");
            }
        }
    }
}
