//! Unpacks a record in which the Kinesis Producer Library (KPL) has put many.
//!
//! Such a record is four fixed bytes, a Protobuf message, and that message's MD5.

use std::ops::RangeInclusive;

use md5::{Digest, Md5};
use prost::Message;

const MAGIC: [u8; 4] = [0xf3, 0x89, 0x9a, 0xc2];
const DIGEST_BYTES: usize = 16;

/// What becomes of a record that is aggregated in another shard than its key's. That happens just after a reshard, and
/// the KPL then sends it again. Other producers pack keys of any shard and send them once. Nothing tells which it was.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WrongShard {
    Fail,
    Skip,
    Keep,
}

/// A record as the application has sent it.
pub struct UserRecord<'a> {
    pub partition_key: Option<&'a str>,
    pub data: &'a [u8],
    pub is_in_wrong_shard: bool,
}

pub struct Damaged;

#[derive(Message)]
pub struct Aggregate {
    #[prost(string, repeated, tag = "1")]
    partition_keys: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    hash_keys: Vec<String>,
    #[prost(message, repeated, tag = "3")]
    parts: Vec<Part>,
}

#[derive(Message)]
struct Part {
    #[prost(uint64, tag = "1")]
    partition_key: u64,
    #[prost(uint64, optional, tag = "2")]
    hash_key: Option<u64>,
    #[prost(bytes = "vec", tag = "3")]
    data: Vec<u8>,
}

impl Aggregate {
    /// `None` for a record that is not aggregated.
    pub fn parse(data: &[u8]) -> Option<Result<Self, Damaged>> {
        let is_whole = |(message, digest): &(&[u8], &[u8; DIGEST_BYTES])| Md5::digest(message)[..] == digest[..];
        let message = data.strip_prefix(&MAGIC)?.split_last_chunk().filter(is_whole);
        Some(message.and_then(|(message, _)| Self::decode(message).ok()).ok_or(Damaged))
    }

    /// `hash_keys` are those of the shard that it was read from.
    pub fn records<'a>(&'a self, hash_keys: &RangeInclusive<u128>) -> Vec<UserRecord<'a>> {
        let record = |part: &'a Part| UserRecord {
            partition_key: self.partition_key(part),
            data: &part.data,
            is_in_wrong_shard: self.hash_key(part).is_some_and(|key| !hash_keys.contains(&key)),
        };
        self.parts.iter().map(record).collect()
    }

    fn partition_key(&self, part: &Part) -> Option<&str> {
        self.partition_keys.get(usize::try_from(part.partition_key).ok()?).map(String::as_str)
    }

    fn hash_key(&self, part: &Part) -> Option<u128> {
        match part.hash_key {
            Some(index) => self.hash_keys.get(usize::try_from(index).ok()?)?.parse().ok(),
            None => Some(u128::from_be_bytes(Md5::digest(self.partition_key(part)?).into())),
        }
    }
}
