//! The rows that a commit must delete, kept in a file beside the table until that commit is done.
//!
//! For each removal the file has a digest, and then how many rows the commit had added before it (64 bits, little
//! endian). The version of this format is that of the checkpoint which names the file.

use bytes::Bytes;
use iceberg::io::{FileIO, FileRead, FileWrite};
use pipeline_api::{Code, Error, Result};
use pipeline_tables::{Digest, Removal};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use super::file_factory::FileFactory;
use crate::error::OrCode;
use crate::storage::sync_with_folders;

const RECORD_BYTES: usize = Digest::BYTES + 8;
const BUFFER_BYTES: usize = 256 << 10;
/// A reader takes this much at a time. It is a whole number of records.
const PART_BYTES: u64 = 16 << 20;

/// A finished file, as a checkpoint names it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RemovalsFile {
    pub path: String,
    pub bytes: u64,
    checksum: u64,
}

#[derive(Default)]
pub struct RemovalsWriter {
    buffer: Vec<u8>,
    open: Option<OpenFile>,
    checksum: Xxh3Default,
}

struct OpenFile {
    writer: Box<dyn FileWrite>,
    path: String,
    bytes: u64,
}

impl RemovalsWriter {
    /// The file's path, once it has been created.
    pub fn path(&self) -> Option<&str> {
        Some(&self.open.as_ref()?.path)
    }

    pub fn push(&mut self, removal: Removal<Digest>) {
        removal.key.write(&mut self.buffer);
        self.buffer.extend_from_slice(&removal.rows_before.to_le_bytes());
    }

    pub fn is_full(&self) -> bool {
        self.buffer.len() >= BUFFER_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty() && self.open.is_none()
    }

    /// Moves the buffer to the file, which is created the first time.
    pub async fn flush(&mut self, factory: &FileFactory) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let file = match &mut self.open {
            Some(file) => file,
            None => {
                let path = factory.new_path("pending", "removals");
                let writer = factory.open_writer(&path).await?;
                self.open.insert(OpenFile { writer, path, bytes: 0 })
            }
        };

        self.checksum.update(&self.buffer);
        file.bytes += self.buffer.len() as u64;
        file.writer.write(Bytes::from(std::mem::take(&mut self.buffer))).await.or_code(Code::Io)
    }

    /// Makes the file durable. Returns `None` if there was no removal.
    pub async fn finish(mut self, factory: &FileFactory) -> Result<Option<RemovalsFile>> {
        self.flush(factory).await?;
        let Some(OpenFile { mut writer, path, bytes }) = self.open else {
            return Ok(None);
        };
        writer.close().await.or_code(Code::Io)?;
        sync_with_folders(&path, 2)?;
        Ok(Some(RemovalsFile { path, bytes, checksum: self.checksum.digest() }))
    }
}

/// Gives the removals in parts of bounded size, in the order in which they were made.
pub struct RemovalsReader<'a> {
    file: &'a RemovalsFile,
    reader: Box<dyn FileRead>,
    offset: u64,
    checksum: Xxh3Default,
}

impl<'a> RemovalsReader<'a> {
    pub async fn open(io: &FileIO, file: &'a RemovalsFile) -> Result<Self> {
        let reader = io.new_input(&file.path).or_code(Code::Io)?.reader().await.or_code(Code::Io)?;
        Ok(Self { file, reader, offset: 0, checksum: Xxh3Default::new() })
    }

    /// The checksum is compared at the end, so no part may take effect until this has returned `None`.
    pub async fn next_part(&mut self) -> Result<Option<Vec<Removal<Digest>>>> {
        if self.offset == self.file.bytes {
            if self.checksum.digest() != self.file.checksum {
                return Err(Error::new(Code::DestinationDamaged, format!("{} is damaged", self.file.path)));
            }
            return Ok(None);
        }

        let end = self.file.bytes.min(self.offset + PART_BYTES);
        let bytes = self.reader.read(self.offset..end).await.or_code(Code::Io)?;
        self.checksum.update(&bytes);
        self.offset = end;

        let (records, _) = bytes.as_chunks();
        Ok(Some(records.iter().filter_map(parse_record).collect()))
    }
}

fn parse_record(record: &[u8; RECORD_BYTES]) -> Option<Removal<Digest>> {
    Some(Removal { key: Digest::read(record.first_chunk()?), rows_before: u64::from_le_bytes(*record.last_chunk()?) })
}
