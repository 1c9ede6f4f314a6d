//! Unpacks a record in which the Kinesis Producer Library (KPL) has put many.
//!
//! Such a record is four fixed bytes, a Protobuf message, and that message's MD5.

use std::ops::RangeInclusive;

use md5::{Digest, Md5};
use prost::Message;

const MAGIC: [u8; 4] = [0xf3, 0x89, 0x9a, 0xc2];
const DIGEST_BYTES: usize = 16;

/// What becomes of an aggregated record that holds keys of another shard. The KPL sends all of it again after a
/// reshard, but other producers pack keys of any shard and send them once. Nothing in the record tells which it was.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WrongShard {
    Fail,
    Skip,
    Keep,
}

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
    /// `None` for any other record. A damaged one counts as such, and then fails in its table's format.
    pub fn parse(data: &[u8]) -> Option<Self> {
        let (message, digest) = data.strip_prefix(&MAGIC)?.split_last_chunk::<DIGEST_BYTES>()?;
        if Md5::digest(message)[..] != digest[..] {
            return None;
        }
        Self::decode(message).ok()
    }

    /// Each record's partition key and data.
    pub fn records(&self) -> impl Iterator<Item = (Option<&str>, &[u8])> {
        self.parts.iter().map(|part| (self.partition_key(part), &part.data[..]))
    }

    fn partition_key(&self, part: &Part) -> Option<&str> {
        self.partition_keys.get(usize::try_from(part.partition_key).ok()?).map(String::as_str)
    }

    pub fn belongs_to(&self, hash_keys: &RangeInclusive<u128>) -> bool {
        self.parts.iter().all(|part| self.hash_key(part).is_none_or(|key| hash_keys.contains(&key)))
    }

    fn hash_key(&self, part: &Part) -> Option<u128> {
        match part.hash_key {
            Some(index) => self.hash_keys.get(usize::try_from(index).ok()?)?.parse().ok(),
            None => Some(u128::from_be_bytes(Md5::digest(self.partition_key(part)?).into())),
        }
    }
}
