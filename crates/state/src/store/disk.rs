//! The entries that have left memory, in fjall. Nothing here outlasts the process.

use std::path::PathBuf;

use fjall::config::{CompressionPolicy, PinningPolicy};
use fjall::{Database, Keyspace, KeyspaceCreateOptions, Slice};
use pipeline_api::{Error, Result};

use super::{StateConfig, Value};

pub struct Disk {
    entries: Keyspace,
    _database: Database,
    folder: PathBuf,
}

impl Disk {
    pub fn create(room: &StateConfig) -> Result<Self> {
        let folder = room.cache.join(format!("state-{}", uuid::Uuid::new_v4()));
        let failed = |cause| Error::io("keep window state in", &folder, cause);
        let builder = Database::builder(&folder).cache_size(room.memory as u64 / 5).manual_journal_persist(true);
        let database = builder.worker_threads(1).temporary(true).open().map_err(failed)?;
        // Each new key is looked for in every table file. A filter that had to be read for that would cost a thousandfold.
        let options = || {
            KeyspaceCreateOptions::default()
                .filter_block_pinning_policy(PinningPolicy::all(true))
                .index_block_pinning_policy(PinningPolicy::all(true))
                .filter_block_partitioning_policy(fjall::config::PartitioningPolicy::all(false))
                .data_block_compression_policy(CompressionPolicy::disabled())
        };
        let entries = database.keyspace("state", options).map_err(failed)?;
        Ok(Self { entries, _database: database, folder })
    }

    fn failed(&self, cause: fjall::Error) -> Error {
        Error::io("keep window state in", &self.folder, cause)
    }

    pub fn get(&self, key: &[u8]) -> Result<Value> {
        let found = self.entries.get(key).map_err(|cause| self.failed(cause))?;
        Ok(found.map_or_else(Value::new, |value| Value::from_slice(&value)))
    }

    pub fn range(&self, prefix: &[u8], from: &[u8]) -> impl Iterator<Item = Result<(Slice, Slice)>> {
        let mut end = prefix.to_vec();
        while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
        match end.last_mut() {
            Some(byte) => *byte += 1,
            // No key starts with this.
            None => end.push(u8::MAX),
        }
        self.entries.range(from.to_vec()..end).map(|entry| entry.into_inner().map_err(|cause| self.failed(cause)))
    }

    /// `entries` are in order. They go straight to a table file, past the journal.
    pub fn ingest(&self, entries: &[(&[u8], &[u8])]) -> Result<()> {
        let ingest = || {
            let mut ingestion = self.entries.start_ingestion()?;
            for &(key, value) in entries {
                if value.is_empty() { ingestion.write_tombstone(key) } else { ingestion.write(key, value) }?;
            }
            ingestion.finish()
        };
        ingest().map_err(|cause| self.failed(cause))
    }
}
