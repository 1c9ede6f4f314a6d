//! The sink's own document in `marker.index`, which tells how far the journals have been sent.
//!
//! **Invariant.** Each write names the version that its writer has last seen. So once another instance has written the
//! document, an earlier one can record no step, and begins no further one.

use pipeline_api::{Code, Error, Marker, RejectedRow, Result};
use reqwest::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::client::{Client, Request};
use crate::index::{Index, Scroll};

const VERSION: u32 = 1;

/// Every later release must be able to read this.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Progress {
    version: u32,
    /// It is chosen when the document is made, and so tells this destination from any other.
    pub destination: Uuid,
    /// Each connection of a run raises it.
    pub fence: u64,
    /// The process that has raised it last.
    pub instance: Uuid,
    /// The number of the last step that is done.
    pub step: u64,
    /// The marker of the commit that has that step. It has no basis unless that step is the commit's last.
    pub marker: Option<Marker>,
    /// The documents that the server has refused and that no checkpoint may know of, each with its step.
    pub rejected: Vec<(u64, RejectedRow)>,
}

#[derive(Deserialize)]
struct Stored {
    #[serde(rename = "_seq_no")]
    sequence: u64,
    #[serde(rename = "_primary_term")]
    term: u64,
    #[serde(rename = "_source")]
    source: Option<Value>,
}

/// The document, as its writer has last seen it.
pub struct ProgressDocument {
    index: String,
    id: String,
    /// It is absent until the document has been made.
    stored: Option<Stored>,
    pub progress: Progress,
}

impl ProgressDocument {
    pub async fn read(client: &Client, index: &str, writer: &str) -> Result<Self> {
        let mut stored: Option<Stored> = client.find(Request::get(&[index, "_doc", writer])).await?;
        let progress = match stored.as_mut().and_then(|stored| stored.source.take()) {
            Some(source) => parse(index, source)?,
            None => Progress {
                version: VERSION,
                destination: Uuid::new_v4(),
                fence: 0,
                instance: Uuid::nil(),
                step: 0,
                marker: None,
                rejected: Vec::new(),
            },
        };
        Ok(Self { index: index.to_owned(), id: writer.to_owned(), stored, progress })
    }

    pub fn exists(&self) -> bool {
        self.stored.is_some()
    }

    /// Fails with [`Code::Conflict`] if anyone has written the document since it was read.
    pub async fn store(&mut self, client: &Client) -> Result<()> {
        let numbers =
            self.stored.as_ref().map(|stored| [stored.sequence, stored.term].map(|number| number.to_string()));
        let query = match &numbers {
            Some([sequence, term]) => vec![("if_seq_no", sequence.as_str()), ("if_primary_term", term)],
            None => {
                create_index(client, &self.index).await?;
                vec![("op_type", "create")]
            }
        };
        let body = json!(self.progress);
        self.stored = Some(
            client.call(Request::new(Method::PUT, &[&self.index, "_doc", &self.id]).query(&query).json(&body)).await?,
        );
        Ok(())
    }
}

fn parse(index: &str, source: Value) -> Result<Progress> {
    let foreign =
        || Error::new(Code::StateTooNew, format!("index {index} was written by a newer release or by another program"));
    serde_json::from_value(source).ok().filter(|progress: &Progress| progress.version == VERSION).ok_or_else(foreign)
}

async fn create_index(client: &Client, index: &str) -> Result<()> {
    let definition =
        json!({"settings": {"number_of_shards": 1, "auto_expand_replicas": "0-2"}, "mappings": {"enabled": false}});
    let reply = client.send(Request::new(Method::PUT, &[index]).json(&definition)).await?;
    if reply.status == StatusCode::BAD_REQUEST && reply.reason().kind == "resource_already_exists_exception" {
        return Ok(());
    }
    client.parse::<Value>(&reply).map(drop)
}

/// Each writer's name and progress.
pub async fn of_all_writers(client: &Client, index: &str) -> Result<Vec<(String, Progress)>> {
    let mut all = Vec::new();
    if Index::find(client, index).await?.is_none() {
        return Ok(all);
    }
    let mut scroll = Scroll::new(client, index);
    while let Some(hits) = scroll.next_page().await? {
        for hit in hits {
            all.push((hit.id.clone(), parse(index, serde_json::from_str(hit.source(index)?)?)?));
        }
    }
    Ok(all)
}
