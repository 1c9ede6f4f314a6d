//! Sends documents in bulk requests, and reads the answer to each.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use pipeline_api::json::token;
use pipeline_api::{Code, Error, Op, RejectedRow, Result, TableSchema};
use reqwest::{Method, StatusCode};
use serde::Deserialize;

use crate::client::{Client, Reason, Request};
use crate::config::ElasticsearchConfig;
use crate::document::fields;
use crate::step::Document;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);
const QUERY: [(&str, &str); 2] = [("require_alias", "true"), ("filter_path", "errors,items.*.status,items.*.error")];

/// Whether the documents have yet to go through their index's default ingest pipeline.
#[derive(Clone, Copy, PartialEq)]
pub enum Ingest {
    Due,
    Done,
}

pub struct Rejected<'a> {
    pub document: Document<'a>,
    pub cause: String,
}

#[derive(Deserialize)]
struct Answers {
    items: Vec<Answer>,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(alias = "delete")]
    index: Item,
}

#[derive(Deserialize)]
struct Item {
    status: u16,
    error: Option<Reason>,
}

/// `aliases` has one for each table. Returns the documents that the server will never take as they are.
pub async fn send<'a>(
    client: &Client,
    config: &ElasticsearchConfig,
    aliases: &[String],
    documents: Vec<Document<'a>>,
    ingest: Ingest,
) -> Result<Vec<Rejected<'a>>> {
    let mut bulks = vec![Vec::new()];
    let mut bytes = 0;
    for document in documents {
        let size = document.id.len() + document.source.len();
        if bulks.last().is_some_and(|last: &Vec<_>| {
            last.len() >= config.most_bulk_documents || (!last.is_empty() && bytes + size > config.most_bulk_bytes)
        }) {
            bulks.push(Vec::new());
            bytes = 0;
        }
        bytes += size;
        bulks.last_mut().into_iter().for_each(|last| last.push(document));
    }
    let sends = Vec::from_iter(bulks.into_iter().map(|bulk| send_until_answered(client, aliases, bulk, ingest)));
    stream::iter(sends).buffer_unordered(config.most_requests).try_concat().await
}

/// The pauses keep this request's place among those under way, so a busy server slows the whole sink down.
async fn send_until_answered<'a>(
    client: &Client,
    aliases: &[String],
    documents: Vec<Document<'a>>,
    ingest: Ingest,
) -> Result<Vec<Rejected<'a>>> {
    let mut query = QUERY.to_vec();
    if ingest == Ingest::Done {
        query.push(("pipeline", "_none"));
    }
    let mut rejected = Vec::new();
    let mut waiting = vec![documents];
    let mut pause = FIRST_PAUSE;
    let mut warned_at = Instant::now();
    while let Some(mut documents) = waiting.pop() {
        if documents.is_empty() {
            continue;
        }
        let request =
            Request { body: body(aliases, &documents).into(), ..Request::new(Method::POST, &["_bulk"]).query(&query) };
        let reply = client.send(request).await?;
        let is_too_large = matches!(reply.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::PAYLOAD_TOO_LARGE);
        let busy_cause = if is_too_large && documents.len() > 1 {
            // A server also answers 429 to a request that is larger than all its memory for writes.
            waiting.push(documents.split_off(documents.len() / 2));
            Some(reply.reason())
        } else if reply.status == StatusCode::TOO_MANY_REQUESTS {
            Some(reply.reason())
        } else if reply.status == StatusCode::PAYLOAD_TOO_LARGE {
            let cause = "its document is larger than any request that the server, or a proxy before it, takes";
            rejected.extend(documents.drain(..).map(|document| Rejected { document, cause: cause.to_owned() }));
            None
        } else {
            read_answers(client, client.parse(&reply)?, &mut documents, &mut rejected)?
        };
        waiting.push(documents);

        let Some(cause) = busy_cause else {
            pause = FIRST_PAUSE;
            continue;
        };
        if warned_at.elapsed() > WARNING_INTERVAL {
            warned_at = Instant::now();
            tracing::warn!("{client} keeps asking the sink to slow down: {cause}");
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
    Ok(rejected)
}

/// Leaves `documents` those that must be sent again, and returns why.
fn read_answers<'a>(
    client: &Client,
    answers: Answers,
    documents: &mut Vec<Document<'a>>,
    rejected: &mut Vec<Rejected<'a>>,
) -> Result<Option<Reason>> {
    if answers.items.len() < documents.len() {
        return Err(Error::new(Code::BadReply, format!("{client} has not answered for each document")));
    }
    let mut busy_cause = None;
    for (document, Answer { index: Item { status, error } }) in std::mem::take(documents).into_iter().zip(answers.items)
    {
        let Some(reason) = error else { continue };
        match status {
            // The index has this version already, or a later one.
            409 => {}
            429 => {
                documents.push(document);
                busy_cause = Some(reason);
            }
            400 if reason.kind != "index_closed_exception" => {
                rejected.push(Rejected { document, cause: reason.to_string() })
            }
            _ => return Err(client.refusal(StatusCode::from_u16(status).unwrap_or_default(), &reason)),
        }
    }
    Ok(busy_cause)
}

fn body(aliases: &[String], documents: &[Document]) -> Vec<u8> {
    let mut body =
        Vec::with_capacity(documents.iter().map(|document| 160 + document.id.len() + document.source.len()).sum());
    let mut only_deleted = BTreeSet::from_iter(
        documents.iter().filter(|document| document.source.is_empty()).map(|document| document.table),
    );
    for Document { table, version, id, source } in documents {
        body.extend_from_slice(if source.is_empty() { br#"{"delete":{"_index":"# } else { br#"{"index":{"_index":"# });
        token::string(&aliases[*table], &mut body);
        body.extend_from_slice(br#","_id":"#);
        token::string(id, &mut body);
        body.extend_from_slice(br#","version_type":"external","version":"#);
        token::integer(*version, &mut body);
        body.extend_from_slice(b"}}\n");
        if !source.is_empty() {
            body.extend_from_slice(source);
            body.push(b'\n');
            only_deleted.remove(table);
        }
    }
    // For a delete, the server would create an index in place of a missing alias. A write beside it prevents that, and this
    // one always fails, since no shard reaches its term.
    for table in only_deleted {
        body.extend_from_slice(br#"{"index":{"_id":"-","if_seq_no":0,"if_primary_term":2000000000,"_index":"#);
        token::string(&aliases[table], &mut body);
        body.extend_from_slice(b"}}\n{}\n");
    }
    body
}

pub fn rejected_row(schema: &TableSchema, document: &Document, server: String, cause: String) -> RejectedRow {
    let fields = fields(document.source);
    let value = |name: &String| match fields.get(name) {
        Some(json) => serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().to_owned()),
        None => document.id.to_owned(),
    };
    let key = schema.key_columns().map(|column| value(&column.name)).collect();
    if document.source.is_empty() {
        return RejectedRow::new(schema, key, Op::Delete, server, cause);
    }
    RejectedRow::new(schema, key, Op::Insert, server, cause)
        .with_row(String::from_utf8_lossy(document.source).into_owned())
}
