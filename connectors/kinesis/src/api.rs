//! The four calls of the Kinesis API that the source makes. Times are in milliseconds since 1970.

use std::ops::RangeInclusive;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pipeline_api::{Code, Result};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::client::Client;

#[derive(Debug, Clone, Deserialize)]
pub struct StreamSummary {
    #[serde(rename = "StreamARN")]
    pub arn: String,
    #[serde(rename = "StreamCreationTimestamp", deserialize_with = "millis")]
    pub created: i64,
    #[serde(rename = "RetentionPeriodHours")]
    pub retention_hours: u32,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Shard {
    #[serde(rename = "ShardId")]
    pub id: String,
    parent_shard_id: Option<String>,
    adjacent_parent_shard_id: Option<String>,
    hash_key_range: HashKeyRange,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HashKeyRange {
    #[serde(deserialize_with = "hash_key")]
    starting_hash_key: u128,
    #[serde(deserialize_with = "hash_key")]
    ending_hash_key: u128,
}

impl Shard {
    /// A split gives a shard one parent, and a merge two.
    pub fn parents(&self) -> impl Iterator<Item = &String> {
        self.parent_shard_id.iter().chain(&self.adjacent_parent_shard_id)
    }

    pub fn hash_keys(&self) -> RangeInclusive<u128> {
        self.hash_key_range.starting_hash_key..=self.hash_key_range.ending_hash_key
    }

    /// The number at the end of its id, as in `shardId-000000000007`.
    pub fn number(&self) -> u32 {
        self.id.rsplit('-').next().and_then(|digits| digits.parse().ok()).unwrap_or(0)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Page {
    pub records: Vec<Record>,
    /// There is none after the last record of a shard that has been split or merged.
    pub next_shard_iterator: Option<String>,
    /// An empty page says nothing of what follows, unless this is zero.
    #[serde(default)]
    pub millis_behind_latest: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Record {
    pub sequence_number: String,
    #[serde(rename = "ApproximateArrivalTimestamp", deserialize_with = "millis")]
    pub arrived: i64,
    #[serde(deserialize_with = "bytes")]
    pub data: Vec<u8>,
    pub partition_key: Option<String>,
}

/// Where an iterator starts.
#[derive(Debug, Clone, PartialEq)]
pub enum Start {
    Oldest,
    Latest,
    At(i64),
    AfterSequence(String),
}

fn millis<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    f64::deserialize(deserializer).map(|seconds| (seconds * 1000.0).round() as i64)
}

fn hash_key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u128, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

fn bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)
}

/// A stream of another account can be named only by its ARN.
fn naming(stream: &str) -> Value {
    if stream.starts_with("arn:") { json!({ "StreamARN": stream }) } else { json!({ "StreamName": stream }) }
}

impl Client {
    pub async fn describe(&self, stream: &str) -> Result<StreamSummary> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Reply {
            stream_description_summary: StreamSummary,
        }
        Ok(self.call::<Reply>("DescribeStreamSummary", &naming(stream)).await?.stream_description_summary)
    }

    /// The open shards, and the closed ones whose records have not all expired.
    pub async fn shards(&self, stream: &str) -> Result<Vec<Shard>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Reply {
            shards: Vec<Shard>,
            next_token: Option<String>,
        }
        let mut shards = Vec::new();
        let mut input = naming(stream);
        loop {
            let reply: Reply = self.call("ListShards", &input).await?;
            shards.extend(reply.shards);
            let Some(token) = reply.next_token else { return Ok(shards) };
            // Kinesis refuses a token beside a name.
            if let Some(fields) = input.as_object_mut() {
                fields.remove("StreamName");
            }
            input["NextToken"] = token.into();
        }
    }

    async fn iterator(&self, stream: &str, shard: &str, start: &Start) -> Result<String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Reply {
            shard_iterator: String,
        }
        let mut input = naming(stream);
        input["ShardId"] = shard.into();
        input["ShardIteratorType"] = match start {
            Start::Oldest => "TRIM_HORIZON".into(),
            Start::Latest => "LATEST".into(),
            Start::At(millis) => {
                input["Timestamp"] = (*millis as f64 / 1000.0).into();
                "AT_TIMESTAMP".into()
            }
            Start::AfterSequence(number) => {
                input["StartingSequenceNumber"] = number.as_str().into();
                "AFTER_SEQUENCE_NUMBER".into()
            }
        };
        Ok(self.call_once::<Reply>("GetShardIterator", &input).await??.shard_iterator)
    }

    /// The first page of a new iterator.
    pub async fn first_page(&self, stream: &str, shard: &str, start: &Start, limit: usize) -> Result<Page> {
        let iterator = self.iterator(stream, shard, start).await?;
        let page = self.records(stream, &iterator, limit).await?;
        page.ok_or_else(|| pipeline_api::Error::new(Code::Busy, "a new iterator of Kinesis has expired"))
    }

    /// `None` if the iterator has expired, which it does after five minutes.
    pub async fn records(&self, stream: &str, iterator: &str, limit: usize) -> Result<Option<Page>> {
        let mut input = json!({ "ShardIterator": iterator, "Limit": limit });
        if stream.starts_with("arn:") {
            input["StreamARN"] = stream.into();
        }
        match self.call_once("GetRecords", &input).await? {
            Err(refusal) if refusal.exception == "ExpiredIteratorException" => Ok(None),
            answer => Ok(Some(answer?)),
        }
    }
}
