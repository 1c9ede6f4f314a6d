//! A queue of change batches in a file.
//!
//! Format, versioned by the checkpoint that names the file: frames of a CRC-32 and two lengths (32 bits each, little
//! endian), the changes as JSON, and the rows as an Arrow IPC stream.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use pipeline_api::{ChangeBatch, Error, Result, TableSchema};
use serde::{Deserialize, Serialize};

const HEADER_BYTES: usize = 12;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Extent {
    next: u64,
    length: u64,
}

pub struct Spool {
    path: PathBuf,
    file: File,
    extent: Extent,
}

impl Spool {
    pub fn create(folder: &Path, name: &str, part: &str) -> Result<Self> {
        let path = folder.join(format!("{name}.{part}"));
        let create = || {
            let file = File::create_new(&path)?;
            File::open(folder)?.sync_all()?;
            Ok(file)
        };
        let file = create().map_err(|cause: io::Error| Error::io("create", &path, cause))?;
        Ok(Self { path, file, extent: Extent::default() })
    }

    pub fn open(folder: &Path, name: &str, part: &str, extent: Extent) -> Result<Self> {
        let path = folder.join(format!("{name}.{part}"));
        let file =
            File::options().read(true).write(true).open(&path).map_err(|cause| Error::io("open", &path, cause))?;
        file.set_len(extent.length).map_err(|cause| Error::io("write", &path, cause))?;
        Ok(Self { path, file, extent })
    }

    pub fn extent(&self) -> Extent {
        self.extent
    }

    pub fn is_used_up(&self) -> bool {
        self.extent.next >= self.extent.length
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| Error::io("write", &self.path, cause))
    }

    pub fn append(&mut self, batch: &ChangeBatch) -> Result<()> {
        let mut frame = vec![0; HEADER_BYTES];
        serde_json::to_writer(&mut frame, &batch.changes)?;
        let changes_bytes = frame.len() - HEADER_BYTES;
        let mut writer = StreamWriter::try_new(&mut frame, &batch.rows.schema())?;
        writer.write(&batch.rows)?;
        writer.finish()?;
        let body_bytes = frame.len() - HEADER_BYTES;
        frame[4..8].copy_from_slice(&(body_bytes as u32).to_le_bytes());
        frame[8..12].copy_from_slice(&(changes_bytes as u32).to_le_bytes());
        let checksum = crc32fast::hash(&frame[4..]);
        frame[..4].copy_from_slice(&checksum.to_le_bytes());
        self.file.write_all_at(&frame, self.extent.length).map_err(|cause| Error::io("write", &self.path, cause))?;
        self.extent.length += frame.len() as u64;
        Ok(())
    }

    /// The next batch, and the bytes that it took in the file.
    pub fn next(&mut self, schema: &Arc<TableSchema>) -> Result<Option<(ChangeBatch, usize)>> {
        if self.is_used_up() {
            return Ok(None);
        }
        let damaged = || Error::io("read", &self.path, "the file is damaged; restore the state folder from a backup");
        let read = |bytes: usize| {
            if self.extent.next + bytes as u64 > self.extent.length {
                return Err(damaged());
            }
            let mut frame = vec![0; bytes];
            self.file
                .read_exact_at(&mut frame, self.extent.next)
                .map_err(|cause| Error::io("read", &self.path, cause))?;
            Ok(frame)
        };
        let header = read(HEADER_BYTES)?;
        let [checksum, body_bytes, changes_bytes] =
            [0, 1, 2].map(|word| u32::from_le_bytes(header.as_chunks().0[word]));
        let frame = read(HEADER_BYTES + body_bytes as usize)?;
        if crc32fast::hash(&frame[4..]) != checksum {
            return Err(damaged());
        }
        let (changes, rows) = frame[HEADER_BYTES..].split_at_checked(changes_bytes as usize).ok_or_else(damaged)?;
        let rows = StreamReader::try_new(rows, None)?.next().ok_or_else(damaged)??;
        let rows = RecordBatch::try_new(schema.arrow(), rows.columns().to_vec())?;
        self.extent.next += frame.len() as u64;
        Ok(Some((ChangeBatch { schema: schema.clone(), rows, changes: serde_json::from_slice(changes)? }, frame.len())))
    }
}

/// Removes every spool in `folder` but those with these names.
pub fn remove_others(folder: &Path, names: &[&str]) -> Result<()> {
    let remove = || {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if !names.iter().any(|name| path.file_stem() == Some(name.as_ref())) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    };
    remove().map_err(|cause: io::Error| Error::io("clean", folder, cause))
}

#[cfg(test)]
mod tests {
    use arrow_array::Int32Array;
    use pipeline_api::{Change, Column, ColumnType, Op, TableId};

    use super::*;

    const DELETE: Change = Change {
        unknown_columns: 0,
        op: Op::Delete,
        old: Some(0),
        new: None,
        position: 77,
        transaction: 9,
        time: 5,
        is_partial: false,
        precedes_read: false,
        may_replace: false,
        moves_key: false,
        sequence: 0,
        partition: 0,
    };

    fn first_batch(bytes: &[u8]) -> Result<(Vec<Change>, RecordBatch)> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("keyless.rows"), bytes).unwrap();
        let columns = vec![Column::new(1, "a", ColumnType::Int32, true)];
        let schema = Arc::new(TableSchema { id: TableId::new(["t"]), columns, key: Vec::new() });
        let mut spool = Spool::open(folder.path(), "keyless", "rows", Extent { next: 0, length: bytes.len() as u64 })?;
        let (batch, _) = spool.next(&schema)?.unwrap();
        Ok((batch.iter().collect(), batch.rows))
    }

    #[test]
    fn a_version_1_spool_opens_and_a_damaged_one_does_not() {
        let stored = include_bytes!("../../../tests/fixtures/v1/keyless.rows");
        let (changes, rows) = first_batch(stored).unwrap();
        assert_eq!((changes, rows.column(0).to_data()), (vec![DELETE], Int32Array::from(vec![42]).into()));
        for index in 0..stored.len() {
            let mut damaged = stored.to_vec();
            damaged[index] ^= 1;
            assert!(first_batch(&damaged).is_err(), "byte {index}");
        }
    }
}
