//! Finds a table's indexes, and reads their documents.

use std::collections::BTreeMap;

use pipeline_api::{Code, Error, Result, TableId};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::client::{Client, Request};

/// The server allows 255 bytes, and the sink's own aliases add to a name.
const LONGEST_NAME: usize = 200;
const WRITER_ALIAS: &str = "-writer-";
/// A date with its time, as people put it in a name, has fewer digits.
const LEAST_STEP: u64 = 1_000_000_000_000_000;
const MOST_PAGE_DOCUMENTS: usize = 1000;
const PAGE_BYTES: usize = 8 << 20;
/// The largest of so many documents decides how many a page has.
const SAMPLED_DOCUMENTS: usize = 8;
const SCROLL_PATIENCE: &str = "10m";

/// What readers search for this table.
pub fn name_of(id: &TableId) -> String {
    id.to_string().to_lowercase()
}

/// Why an index cannot have this name, if that is so.
pub fn check_name(name: &str) -> Option<&'static str> {
    if name.is_empty() || name.len() > LONGEST_NAME {
        Some("must have 1 to 200 bytes")
    } else if name.starts_with(['-', '_', '+', '.']) {
        Some("cannot start with `-`, `_`, `+` or `.`")
    } else if name.contains(|character: char| character.is_control() || r#"\/*?"<>|,#: "#.contains(character)) {
        Some(r#"cannot have a space or any of \ / * ? " < > | , # :"#)
    } else {
        None
    }
}

/// The sink writes only through such an alias, of which each connection makes its own.
pub fn new_writer_alias(name: &str) -> String {
    format!("{name}{WRITER_ALIAS}{}", Uuid::new_v4().simple())
}

pub fn is_writer_alias(name: &str, alias: &str) -> bool {
    alias
        .strip_prefix(name)
        .and_then(|rest| rest.strip_prefix(WRITER_ALIAS))
        .is_some_and(|id| Uuid::try_parse(id).is_ok())
}

/// The name of an index that is built aside. Step numbers start at the clock's microseconds.
pub fn aside_name(name: &str, step: u64) -> String {
    format!("{name}-{step}")
}

fn is_built_aside(name: &str, index: &str) -> bool {
    let step = index.strip_prefix(name).and_then(|rest| rest.strip_prefix('-')?.parse::<u64>().ok());
    step.is_some_and(|step| step >= LEAST_STEP)
}

/// Who writes an index. It is in the mapping's `_meta`, and every later release must be able to read it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub writer: String,
    pub lineage: Uuid,
}

#[derive(Debug, Clone, Deserialize)]
pub struct Index {
    #[serde(skip)]
    pub name: String,
    pub aliases: BTreeMap<String, Value>,
    pub mappings: Value,
    /// Their names are flat, such as `index.number_of_shards`.
    pub settings: BTreeMap<String, Value>,
}

impl Index {
    /// The index that has this name or alias.
    pub async fn find(client: &Client, name: &str) -> Result<Option<Self>> {
        let mut found = Self::matching(client, name).await?;
        if found.len() > 1 {
            let message = format!("{name} is an alias of {} indexes, and a table has one", found.len());
            return Err(Error::new(Code::UnsupportedTable, message).with_fix("`route` the table to another name"));
        }
        Ok(found.pop())
    }

    async fn matching(client: &Client, pattern: &str) -> Result<Vec<Self>> {
        let query = [("flat_settings", "true"), ("expand_wildcards", "all")];
        let found: BTreeMap<String, Self> =
            client.find(Request::get(&[pattern]).query(&query)).await?.unwrap_or_default();
        Ok(found.into_iter().map(|(name, index)| Self { name, ..index }).collect())
    }

    /// The indexes that have an alias through which this table has been written. A backup that someone has restored
    /// under another name has such an alias too, and is left out.
    pub async fn written(client: &Client, name: &str) -> Result<Vec<Self>> {
        let mut found = Self::matching(client, &format!("{name}{WRITER_ALIAS}*")).await?;
        found.retain(|index| index.aliases.keys().any(|alias| is_writer_alias(name, alias)));
        found.retain(|index| {
            index.name == name || index.aliases.contains_key(name) || is_built_aside(name, &index.name)
        });
        Ok(found)
    }

    pub fn owner(&self) -> Option<Owner> {
        Owner::deserialize(&self.mappings["_meta"]["pipeline"]).ok()
    }

    /// The server replaces `_meta` whole, so the user's part goes with ours.
    pub async fn set_owner(&self, client: &Client, owner: &Owner) -> Result<()> {
        let mut meta = self.mappings["_meta"].as_object().cloned().unwrap_or_default();
        meta.insert("pipeline".to_owned(), json!(owner));
        client
            .call::<Value>(Request::new(Method::PUT, &[&self.name, "_mapping"]).json(&json!({"_meta": meta})))
            .await
            .map(drop)
    }
}

/// Makes every document that has been written searchable.
pub async fn refresh(client: &Client, index: &str) -> Result<()> {
    let reply: Value = client.call(Request::new(Method::POST, &[index, "_refresh"])).await?;
    check_shards(client, index, &reply["_shards"])
}

pub async fn is_empty(client: &Client, index: &str) -> Result<bool> {
    refresh(client, index).await?;
    let reply: Value = client.call(Request::get(&[index, "_count"])).await?;
    check_shards(client, index, &reply["_shards"])?;
    Ok(reply["count"] == 0)
}

/// A reply that lacks a shard has status 200 all the same.
fn check_shards(client: &Client, index: &str, shards: &Value) -> Result<()> {
    if shards["failed"].as_u64().is_some_and(|failed| failed > 0) {
        return Err(Error::new(Code::Busy, format!("{client}: some shards of {index} have not answered")));
    }
    Ok(())
}

#[derive(Deserialize)]
pub struct Hit {
    #[serde(rename = "_id")]
    pub id: String,
    #[serde(rename = "_version")]
    pub version: u64,
    #[serde(rename = "_source")]
    source: Option<Box<RawValue>>,
}

impl Hit {
    pub fn source(&self, index: &str) -> Result<&str> {
        let lacking = || {
            Error::new(
                Code::UnsupportedTable,
                format!("index {index} keeps no `_source`, so its documents cannot be read"),
            )
        };
        self.source
            .as_deref()
            .map(RawValue::get)
            .ok_or_else(|| lacking().with_fix("`pipeline resnapshot FILE TABLE` builds it anew from the source"))
    }
}

#[derive(Deserialize)]
struct Page {
    #[serde(rename = "_scroll_id")]
    scroll_id: Option<String>,
    #[serde(rename = "_shards")]
    shards: Value,
    timed_out: bool,
    hits: Hits,
}

#[derive(Deserialize)]
struct Hits {
    total: Value,
    hits: Vec<Hit>,
}

/// Reads all documents that an index has at one moment, a page at a time.
pub struct Scroll<'a> {
    client: &'a Client,
    index: &'a str,
    id: Option<String>,
    unread: u64,
}

impl<'a> Scroll<'a> {
    pub fn new(client: &'a Client, index: &'a str) -> Self {
        Self { client, index, id: None, unread: 0 }
    }

    /// Returns `None` after the last page.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Hit>>> {
        let Self { client, index, .. } = *self;
        let page: Page = match &self.id {
            Some(id) => {
                client
                    .call(
                        Request::new(Method::POST, &["_search", "scroll"])
                            .json(&json!({"scroll": SCROLL_PATIENCE, "scroll_id": id})),
                    )
                    .await?
            }
            None => {
                refresh(client, index).await?;
                let sampled = sample(client, index, SAMPLED_DOCUMENTS).await?;
                let largest = sampled.iter().filter_map(|hit| Some(hit.source.as_ref()?.get().len())).max();
                let size = (PAGE_BYTES / largest.unwrap_or(1)).clamp(1, MOST_PAGE_DOCUMENTS);
                let search = json!({"size": size, "sort": ["_doc"], "version": true, "track_total_hits": true});
                let query = [("scroll", SCROLL_PATIENCE), ("allow_partial_search_results", "false")];
                let page: Page =
                    client.call(Request::new(Method::POST, &[index, "_search"]).query(&query).json(&search)).await?;
                self.unread = page.hits.total["value"].as_u64().unwrap_or_default();
                page
            }
        };
        check_shards(client, index, &page.shards)?;
        if page.timed_out || (page.hits.hits.is_empty() && self.unread > 0) {
            return Err(Error::new(Code::Busy, format!("{client}: a read of {index} has ended early")));
        }
        self.unread = self.unread.saturating_sub(page.hits.hits.len() as u64);
        self.id = page.scroll_id;
        if !page.hits.hits.is_empty() {
            return Ok(Some(page.hits.hits));
        }
        client.send(Request::new(Method::DELETE, &["_search", "scroll"]).json(&json!({"scroll_id": self.id}))).await?;
        Ok(None)
    }
}

/// Up to `limit` documents, whichever the server finds first.
pub async fn sample(client: &Client, index: &str, limit: usize) -> Result<Vec<Hit>> {
    let search = json!({"size": limit.min(10_000), "version": true});
    let page: Page = client.call(Request::new(Method::POST, &[index, "_search"]).json(&search)).await?;
    Ok(page.hits.hits)
}
