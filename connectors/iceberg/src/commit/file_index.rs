//! Where each key is in one data file.
//!
//! A data file never changes, so its index is never out of date. It is built when a removal first falls within the
//! file's bounds, and lies in the cache folder. It has sorted runs of digests with their positions, and is read a block
//! at a time.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use futures::StreamExt;
use pipeline_api::{Code, Error, Result};
use pipeline_tables::Digest;
use tempfile::TempPath;

use crate::format::{RowIdentity, SizedPath, WantedField, read_fields};
use crate::snapshot::listing::ListedFile;
use crate::storage::log_name;
use crate::table::Table;
use crate::table::fills;

const ENTRY_BYTES: usize = Digest::BYTES + 4;
const BLOCK_ENTRIES: usize = 512;
/// A run is sorted in memory, so it ends once it has this many rows.
const RUN_ROWS: usize = 512 << 10;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    digest: Digest,
    /// The row's number within its run.
    row: u32,
}

/// The sorted entries of consecutive rows of the data file.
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
    /// About how much memory it takes to build a file's index.
    pub fn memory_for(file: &ListedFile) -> u64 {
        (128 << 10) + file.bytes.min(8 << 20) + file.rows.min(RUN_ROWS as u64) * 2 * ENTRY_BYTES as u64
    }

    pub async fn build(table: &Table, data_file: SizedPath<'_>, identity: &RowIdentity, cache: &Path) -> Result<Self> {
        tracing::debug!("indexing {}", log_name(data_file.path));
        let fields = identity.fields.iter().map(|id| wanted_field(table, *id)).collect::<Result<_>>()?;
        let failed = |cause| Error::io("write an index in", cache, cause);
        let (mut file, path) = tempfile::NamedTempFile::new_in(cache).map_err(failed)?.into_parts();

        let mut batches = read_fields(table.io(), data_file, fields).await?;
        let mut runs = Vec::new();
        let mut entries = Vec::new();
        let mut first_row = 0;
        while let Some(columns) = batches.next().await.transpose()? {
            let rows = entries.len() as u32..;
            entries
                .extend(identity.digests(&columns)?.into_iter().zip(rows).map(|(digest, row)| Entry { digest, row }));
            if entries.len() >= RUN_ROWS {
                runs.push(write_run(&mut file, &mut entries, first_row).map_err(failed)?);
                first_row += entries.len() as u64;
                entries.clear();
            }
        }
        if !entries.is_empty() {
            runs.push(write_run(&mut file, &mut entries, first_row).map_err(failed)?);
        }
        Ok(Self { path, runs })
    }

    /// Searches for the digests in `wanted`, which must be sorted. For each row that has one, it calls `found` with the
    /// digest's index in `wanted` and the row's position. The rows of one digest come in order.
    pub fn find(&self, wanted: &[Digest], mut found: impl FnMut(usize, u64)) -> Result<()> {
        let failed = |cause| Error::io("read", &self.path, cause);
        let file = File::open(&self.path).map_err(failed)?;
        let mut buffer = vec![0; BLOCK_ENTRIES * ENTRY_BYTES];

        for run in &self.runs {
            let mut next = wanted.partition_point(|digest| *digest < run.first);
            let mut block = 0;
            while let Some(digest) = wanted.get(next) {
                block += run.block_ends[block..].partition_point(|end| end < digest);
                if block == run.block_ends.len() {
                    break;
                }

                for entry in run.read_block(&file, block, &mut buffer).map_err(failed)? {
                    while wanted.get(next).is_some_and(|wanted| *wanted < entry.digest) {
                        next += 1;
                    }
                    if wanted.get(next) == Some(&entry.digest) {
                        found(next, run.first_row + u64::from(entry.row));
                    }
                }
                block += 1;
            }
        }
        Ok(())
    }
}

impl Run {
    fn read_block(&self, file: &File, block: usize, buffer: &mut [u8]) -> std::io::Result<impl Iterator<Item = Entry>> {
        let first_entry = block * BLOCK_ENTRIES;
        let bytes = &mut buffer[..(self.rows - first_entry).min(BLOCK_ENTRIES) * ENTRY_BYTES];
        file.read_exact_at(bytes, (self.first_row + first_entry as u64) * ENTRY_BYTES as u64)?;

        let (entries, _) = bytes.as_chunks();
        Ok(entries.iter().filter_map(parse_entry))
    }
}

#[inline]
fn parse_entry(bytes: &[u8; ENTRY_BYTES]) -> Option<Entry> {
    Some(Entry { digest: Digest::read(bytes.first_chunk()?), row: u32::from_le_bytes(*bytes.last_chunk()?) })
}

fn wanted_field(table: &Table, id: i32) -> Result<WantedField> {
    let Some(field) = table.metadata().current_schema().field_by_id(id) else {
        return Err(Error::new(Code::DestinationChanged, format!("field {id} has been dropped")));
    };
    fills::wanted_field(table, field)
}

fn write_run(file: &mut File, entries: &mut [Entry], first_row: u64) -> std::io::Result<Run> {
    // The stable sort is quick on what is mostly in order already, as a snapshot's rows are.
    entries.sort();

    let mut block_ends = Vec::new();
    let mut bytes = Vec::new();
    for block in entries.chunks(BLOCK_ENTRIES) {
        bytes.clear();
        for entry in block {
            entry.digest.write(&mut bytes);
            bytes.extend_from_slice(&entry.row.to_le_bytes());
        }
        file.write_all(&bytes)?;
        block_ends.push(block[block.len() - 1].digest);
    }

    let first = entries.first().map(|entry| entry.digest).unwrap_or_default();
    Ok(Run { first_row, rows: entries.len(), first, block_ends })
}
