//! What a topic holds for each key, as digests, in bounded memory. In a table with no key, each distinct row is a key.
//!
//! **Crashes.** An index is a cache. It is made again from the topic, and from the claims in a journal.

use std::path::Path;

use pipeline_api::{Error, Result};
use pipeline_state::bytes::{Cursor, Value, ordered};
use pipeline_state::{KeyRange, StateConfig, StateStore};
use tempfile::TempDir;

use super::job::Digest;

/// The index keeps whole rows, for the `before` of updates, until they have taken this many bytes.
const MOST_ROW_BYTES: usize = 256 << 20;

/// The size of a [`Claim`] in a journal.
const CLAIM_BYTES: usize = 17;

#[derive(Debug, Default)]
pub struct Entry {
    /// How many rows the topic has with this key.
    pub rows: i64,
    /// How many of them the source is known to have.
    pub claimed: i64,
    /// The rest concerns the key's last record, and only in a table with a key.
    pub row_digest: Digest,
    pub place: Place,
    pub is_outdated: bool,
    /// A digest of the record's head.
    pub head: Digest,
    /// The row as the record holds it. It is empty if it has not been kept.
    pub encoded_row: Vec<u8>,
}

/// Where and when a record was written.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Place {
    pub partition: i32,
    pub offset: i64,
    pub millis: i64,
}

/// Says that the source has one more row with a key, or one fewer.
#[derive(Clone, Copy)]
pub struct Claim {
    pub key: Digest,
    pub change: i8,
}

impl Claim {
    pub fn encode_all(claims: &[Self]) -> Vec<u8> {
        claims.iter().flat_map(|claim| claim.key.into_iter().chain([claim.change as u8])).collect()
    }

    pub fn decode_all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        let (claims, _) = bytes.as_chunks::<CLAIM_BYTES>();
        claims.iter().map(|&[key @ .., change]| Self { key, change: change as i8 })
    }
}

impl Entry {
    /// How many rows the topic has and the source may lack.
    pub fn unclaimed(&self) -> i64 {
        self.rows - self.claimed
    }

    fn decode(bytes: &[u8]) -> Self {
        if bytes.is_empty() {
            return Self::default();
        }
        let mut bytes = Cursor::new(bytes);
        Self {
            rows: bytes.ordered(),
            claimed: bytes.ordered(),
            row_digest: bytes.array(),
            place: Place {
                partition: i32::from_be_bytes(bytes.array()),
                offset: bytes.ordered(),
                millis: bytes.ordered(),
            },
            is_outdated: bytes.byte() != 0,
            head: bytes.array(),
            encoded_row: bytes.rest().to_vec(),
        }
    }

    fn encode(&self) -> Value {
        let Place { partition, offset, millis } = self.place;
        let parts: [&[u8]; 9] = [
            &ordered(self.rows),
            &ordered(self.claimed),
            &self.row_digest,
            &partition.to_be_bytes(),
            &ordered(offset),
            &ordered(millis),
            &[self.is_outdated.into()],
            &self.head,
            &self.encoded_row,
        ];
        parts.concat().into()
    }
}

pub struct Index {
    store: StateStore,
    row_bytes: usize,
    _folder: TempDir,
}

impl Index {
    pub fn create(cache: &Path, memory: usize) -> Result<Self> {
        let folder = tempfile::tempdir_in(cache).map_err(|cause| Error::io("create a folder in", cache, cause))?;
        let store = StateStore::open(StateConfig::scratch(folder.path(), memory), None, None)?;
        Ok(Self { store, row_bytes: 0, _folder: folder })
    }

    pub fn get(&self, key: &Digest) -> Result<Entry> {
        Ok(Entry::decode(&self.store.get(key)?))
    }

    /// Changes a key's entry, and returns what `change` returns.
    pub fn update<T>(&mut self, key: &Digest, change: impl FnOnce(&mut Entry) -> T) -> Result<T> {
        let row_bytes = &mut self.row_bytes;
        self.store.update(key, |bytes| {
            let mut entry = Entry::decode(bytes);
            *row_bytes -= entry.encoded_row.len();
            let outcome = change(&mut entry);
            if *row_bytes + entry.encoded_row.len() > MOST_ROW_BYTES {
                entry.encoded_row.clear();
            }
            *row_bytes += entry.encoded_row.len();
            *bytes = entry.encode();
            outcome
        })
    }

    pub fn visit_all(&self, mut visit: impl FnMut(&Entry)) -> Result<()> {
        self.store.scan(KeyRange::with_prefix(&[]), |_, bytes| {
            visit(&Entry::decode(bytes));
            true
        })
    }
}
