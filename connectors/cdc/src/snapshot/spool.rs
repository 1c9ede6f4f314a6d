//! A queue of change batches in a file.
//!
//! The file is a series of frames, and the checkpoint that names it gives its version. A frame has a header of three
//! 32-bit little-endian words: a CRC-32 of all that follows it, the length of the body, and the length of the changes.
//! The body is the changes as JSON, and then the rows as an Arrow IPC stream.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use pipeline_api::{ChangeBatch, Code, Error, Result, TableSchema};
use serde::{Deserialize, Serialize};

pub const ROWS_EXTENSION: &str = "rows";
pub const CHANGES_EXTENSION: &str = "changes";

const HEADER_BYTES: usize = 12;
const CHECKSUM: Range<usize> = 0..4;
const BODY_LENGTH: Range<usize> = 4..8;
const CHANGES_LENGTH: Range<usize> = 8..12;

/// The part of a spool's file that has yet to be read.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Extent {
    /// Where the next frame starts.
    next: u64,
    /// Where the last frame ends.
    length: u64,
}

/// A batch, and where it lies in the file.
pub struct Frame {
    pub batch: ChangeBatch,
    pub start: u64,
    pub bytes: usize,
}

pub struct Spool {
    path: PathBuf,
    file: File,
    extent: Extent,
}

impl Spool {
    pub fn create(folder: &Path, name: &str, extension: &str) -> Result<Self> {
        let path = folder.join(format!("{name}.{extension}"));
        let failed = |cause: io::Error| Error::io("create", &path, cause);
        let file = File::create_new(&path).map_err(failed)?;
        File::open(folder).and_then(|folder| folder.sync_all()).map_err(failed)?;
        Ok(Self { path, file, extent: Extent::default() })
    }

    /// Opens a spool as a checkpoint has stored it, and cuts off what was appended later.
    pub fn open(folder: &Path, name: &str, extension: &str, extent: Extent) -> Result<Self> {
        let path = folder.join(format!("{name}.{extension}"));
        let file =
            File::options().read(true).write(true).open(&path).map_err(|cause| Error::io("open", &path, cause))?;
        file.set_len(extent.length).map_err(|cause| Error::io("write", &path, cause))?;
        Ok(Self { path, file, extent })
    }

    pub fn extent(&self) -> Extent {
        self.extent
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

        frame[BODY_LENGTH].copy_from_slice(&(body_bytes as u32).to_le_bytes());
        frame[CHANGES_LENGTH].copy_from_slice(&(changes_bytes as u32).to_le_bytes());
        let checksum = crc32fast::hash(&frame[CHECKSUM.end..]);
        frame[CHECKSUM].copy_from_slice(&checksum.to_le_bytes());

        self.file.write_all_at(&frame, self.extent.length).map_err(|cause| Error::io("write", &self.path, cause))?;
        self.extent.length += frame.len() as u64;
        Ok(())
    }

    /// Takes the next batch, or returns `None` if the spool is used up.
    pub fn next(&mut self, schema: &Arc<TableSchema>) -> Result<Option<Frame>> {
        let frame = self.frame_at(self.extent.next, schema)?;
        self.extent.next += frame.as_ref().map_or(0, |frame| frame.bytes as u64);
        Ok(frame)
    }

    /// Reads a batch, and leaves it in the spool. Returns `None` at the spool's end.
    pub fn frame_at(&self, start: u64, schema: &Arc<TableSchema>) -> Result<Option<Frame>> {
        if start >= self.extent.length {
            return Ok(None);
        }
        let header = self.read(start, HEADER_BYTES)?;
        let frame = self.read(start, HEADER_BYTES + header_word(&header, BODY_LENGTH) as usize)?;
        if crc32fast::hash(&frame[CHECKSUM.end..]) != header_word(&header, CHECKSUM) {
            return Err(self.damaged());
        }

        let changes_bytes = header_word(&header, CHANGES_LENGTH) as usize;
        let (changes, rows) = frame[HEADER_BYTES..].split_at_checked(changes_bytes).ok_or_else(|| self.damaged())?;
        let rows = StreamReader::try_new(rows, None)?.next().ok_or_else(|| self.damaged())??;
        let rows = RecordBatch::try_new(schema.arrow(), rows.columns().to_vec())?;
        let batch = ChangeBatch { schema: schema.clone(), rows, changes: serde_json::from_slice(changes)? };
        Ok(Some(Frame { batch, start, bytes: frame.len() }))
    }

    fn read(&self, start: u64, length: usize) -> Result<Vec<u8>> {
        if start + length as u64 > self.extent.length {
            return Err(self.damaged());
        }
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, start).map_err(|cause| Error::io("read", &self.path, cause))?;
        Ok(bytes)
    }

    fn damaged(&self) -> Error {
        let path = self.path.display();
        let message = format!("cannot read {path}: the file is damaged; restore the state folder from a backup");
        Error::new(Code::StateDamaged, message)
    }
}

fn header_word(header: &[u8], field: Range<usize>) -> u32 {
    let mut word = [0; 4];
    word.copy_from_slice(&header[field]);
    u32::from_le_bytes(word)
}

/// Removes every spool in `folder` but those with these names.
pub fn remove_others(folder: &Path, names: &[&str]) -> Result<()> {
    let failed = |cause: io::Error| Error::io("clean", folder, cause);
    for entry in fs::read_dir(folder).map_err(failed)? {
        let path = entry.map_err(failed)?.path();
        if !names.iter().any(|name| path.file_stem() == Some(name.as_ref())) {
            fs::remove_file(path).map_err(failed)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use arrow_array::{Array, Int32Array};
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

    fn first_batch(bytes: &[u8]) -> Result<ChangeBatch> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("keyless.rows"), bytes).unwrap();
        let columns = vec![Column::new(1, "a", ColumnType::Int32, true)];
        let schema = Arc::new(TableSchema { id: TableId::new(["t"]), columns, key: Vec::new() });
        let mut spool = Spool::open(folder.path(), "keyless", "rows", Extent { next: 0, length: bytes.len() as u64 })?;
        Ok(spool.next(&schema)?.unwrap().batch)
    }

    #[test]
    fn a_version_1_spool_opens_and_a_damaged_one_does_not() {
        let stored = include_bytes!("../../../../tests/fixtures/v1/keyless.rows");
        let batch = first_batch(stored).unwrap();
        assert_eq!(batch.iter().collect::<Vec<_>>(), [DELETE]);
        assert_eq!(batch.rows.column(0).to_data(), Int32Array::from(vec![42]).to_data());

        for index in 0..stored.len() {
            let mut damaged = stored.to_vec();
            damaged[index] ^= 1;
            assert!(first_batch(&damaged).is_err(), "byte {index}");
        }
    }
}
