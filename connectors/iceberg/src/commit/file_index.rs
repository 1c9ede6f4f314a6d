//! Where each key is in one data file.
//!
//! A data file never changes, so its index is never out of date. It is built when a removal first falls within the file's
//! bounds, and lies in the cache folder: sorted runs of digests with their positions, read a block at a time.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use arrow_schema::DataType;
use futures::StreamExt;
use iceberg::io::FileIO;
use pipeline_api::{Error, Result};
use tempfile::TempPath;

use crate::keys::{Digest, Identity};

const ENTRY_BYTES: usize = Digest::BYTES + 4;
const BLOCK_ENTRIES: usize = 512;
/// A run is sorted in memory.
const RUN_ROWS: usize = 512 << 10;

/// Consecutive rows of the data file.
struct Run {
    first_row: u64,
    rows: usize,
    first: Digest,
    /// The last digest of each block.
    block_ends: Vec<Digest>,
}

pub struct FileIndex {
    path: TempPath,
    runs: Vec<Run>,
}

impl FileIndex {
    /// `types` has one for each field of `identity`.
    pub async fn build(
        file_io: &FileIO,
        data_file: &str,
        identity: &Identity,
        types: &[DataType],
        cache: &Path,
    ) -> Result<Self> {
        let failed = |cause| Error::io("write an index in", cache, cause);
        let (mut file, path) = tempfile::NamedTempFile::new_in(cache).map_err(failed)?.into_parts();
        let fields = identity.fields.iter().copied().zip(types.iter().cloned()).collect();
        let mut batches = crate::parquet_reader::read_fields(file_io, data_file, fields).await?;
        let mut runs = Vec::<Run>::new();
        let mut entries = Vec::<(Digest, u32)>::new();
        let mut is_read = false;
        while !is_read {
            match batches.next().await.transpose()? {
                Some(columns) => {
                    let first = entries.len() as u32;
                    entries.extend(identity.digests(&columns)?.into_iter().zip(first..));
                }
                None => is_read = true,
            }
            if entries.len() >= RUN_ROWS || (is_read && !entries.is_empty()) {
                let first_row = runs.last().map_or(0, |run| run.first_row + run.rows as u64);
                runs.push(write_run(&mut file, &mut entries, first_row).map_err(failed)?);
                entries.clear();
            }
        }
        Ok(Self { path, runs })
    }

    /// Calls `found` with the index in `wanted`, which is sorted, and the position of each row that has one of its digests.
    /// The rows of one digest come in order.
    pub fn find(&self, wanted: &[Digest], mut found: impl FnMut(usize, u64)) -> Result<()> {
        let failed = |cause| Error::io("read", &self.path, cause);
        let file = File::open(&self.path).map_err(failed)?;
        let mut bytes = vec![0; BLOCK_ENTRIES * ENTRY_BYTES];
        for run in &self.runs {
            let mut next = wanted.partition_point(|digest| *digest < run.first);
            let mut block = 0;
            while let Some(digest) = wanted.get(next) {
                block += run.block_ends[block..].partition_point(|end| end < digest);
                if block == run.block_ends.len() {
                    break;
                }
                let bytes = &mut bytes[..(run.rows - block * BLOCK_ENTRIES).min(BLOCK_ENTRIES) * ENTRY_BYTES];
                file.read_exact_at(bytes, (run.first_row + (block * BLOCK_ENTRIES) as u64) * ENTRY_BYTES as u64)
                    .map_err(failed)?;
                for entry in bytes.as_chunks::<ENTRY_BYTES>().0 {
                    let (Some(digest), Some(row)) = (entry.first_chunk().map(Digest::read), entry.last_chunk()) else {
                        continue;
                    };
                    while wanted.get(next).is_some_and(|wanted| *wanted < digest) {
                        next += 1;
                    }
                    if wanted.get(next) == Some(&digest) {
                        found(next, run.first_row + u64::from(u32::from_le_bytes(*row)));
                    }
                }
                block += 1;
            }
        }
        Ok(())
    }
}

fn write_run(file: &mut File, entries: &mut [(Digest, u32)], first_row: u64) -> std::io::Result<Run> {
    // The stable sort is quick on what is mostly in order already, as a snapshot's rows are.
    entries.sort();
    let mut block_ends = Vec::new();
    let mut bytes = Vec::new();
    for block in entries.chunks(BLOCK_ENTRIES) {
        bytes.clear();
        for (digest, row) in block {
            digest.write(&mut bytes);
            bytes.extend_from_slice(&row.to_le_bytes());
        }
        file.write_all(&bytes)?;
        block_ends.extend(block.last().map(|(digest, _)| *digest));
    }
    Ok(Run {
        first_row,
        rows: entries.len(),
        first: entries.first().map(|(digest, _)| *digest).unwrap_or_default(),
        block_ends,
    })
}
