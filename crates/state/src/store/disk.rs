//! The entries that have left memory, in fjall. Nothing here outlasts the process.

use std::path::{Path, PathBuf};

use fjall::config::{CompressionPolicy, PartitioningPolicy, PinningPolicy};
use fjall::{Database, Keyspace, KeyspaceCreateOptions, Slice};
use pipeline_api::{Error, Result};

use crate::bytes::Value;
use crate::config::StateConfig;

pub struct Disk {
    entries: Keyspace,
    _database: Database,
    folder: PathBuf,
}

impl Disk {
    pub fn create(config: &StateConfig) -> Result<Self> {
        let folder = config.cache.join(format!("state-{}", uuid::Uuid::new_v4()));
        let database = Database::builder(&folder)
            .cache_size(config.memory as u64 / 5)
            .manual_journal_persist(true)
            .worker_threads(1)
            .temporary(true)
            .open()
            .map_err(|cause| disk_error(&folder, cause))?;
        let entries = database.keyspace("state", keyspace_options).map_err(|cause| disk_error(&folder, cause))?;
        Ok(Self { entries, _database: database, folder })
    }

    pub fn get(&self, key: &[u8]) -> Result<Value> {
        let found = self.entries.get(key).map_err(|cause| disk_error(&self.folder, cause))?;
        Ok(found.map_or_else(Value::new, |value| Value::from_slice(&value)))
    }

    /// The keys and values that have `prefix`, in order, starting at `from`.
    pub fn range(&self, prefix: &[u8], from: &[u8]) -> impl Iterator<Item = Result<(Slice, Slice)>> {
        let entries = self.entries.range(from.to_vec()..end_of_prefix(prefix));
        entries.map(|entry| entry.into_inner().map_err(|cause| disk_error(&self.folder, cause)))
    }

    /// Writes keys and values, which must be in order. They go straight to a table file, past the journal.
    pub fn ingest(&self, entries: &[(&[u8], &[u8])]) -> Result<()> {
        let failed = |cause| disk_error(&self.folder, cause);
        let mut ingestion = self.entries.start_ingestion().map_err(failed)?;
        for &(key, value) in entries {
            if value.is_empty() {
                ingestion.write_tombstone(key).map_err(failed)?;
            } else {
                ingestion.write(key, value).map_err(failed)?;
            }
        }
        ingestion.finish().map_err(failed)
    }
}

/// Each new key is looked for in every table file. A filter that had to be read for that would cost a thousandfold, so
/// filters and indexes stay in memory.
fn keyspace_options() -> KeyspaceCreateOptions {
    KeyspaceCreateOptions::default()
        .filter_block_pinning_policy(PinningPolicy::all(true))
        .index_block_pinning_policy(PinningPolicy::all(true))
        .filter_block_partitioning_policy(PartitioningPolicy::all(false))
        .data_block_compression_policy(CompressionPolicy::disabled())
}

/// The least key after all those that have this prefix.
fn end_of_prefix(prefix: &[u8]) -> Vec<u8> {
    let mut end = prefix.to_vec();
    while end.last() == Some(&u8::MAX) {
        end.pop();
    }
    match end.last_mut() {
        Some(byte) => *byte += 1,
        // No key starts with this byte.
        None => end.push(u8::MAX),
    }
    end
}

fn disk_error(folder: &Path, cause: fjall::Error) -> Error {
    Error::io("keep window state in", folder, cause)
}
