//! The rows that a commit must delete, kept in a file beside the table until that commit is done. A few are kept in
//! the checkpoint itself, which saves three requests.
//!
//! For each removal the file has a digest, and then how many rows the commit had added before it (64 bits, little
//! endian). The version of this format is that of the checkpoint which names the file.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use iceberg::io::{FileIO, FileWrite};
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

const MOST_INLINE_BYTES: usize = 32 * RECORD_BYTES;

/// Finished removals, as a checkpoint has them.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Removals {
    File(RemovalsFile),
    /// This has in base64 what a file would hold.
    Inline {
        records: String,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RemovalsFile {
    pub path: String,
    pub bytes: u64,
    checksum: u64,
}

impl Removals {
    pub fn file(&self) -> Option<&RemovalsFile> {
        match self {
            Self::File(file) => Some(file),
            Self::Inline { .. } => None,
        }
    }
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
                let path = factory.new_removals_path();
                let writer = factory.open_writer(&path).await?;
                self.open.insert(OpenFile { writer, path, bytes: 0 })
            }
        };

        self.checksum.update(&self.buffer);
        file.bytes += self.buffer.len() as u64;
        file.writer.write(Bytes::from(std::mem::take(&mut self.buffer))).await.or_code(Code::Io)
    }

    /// Makes the removals durable. Returns `None` if there was none.
    pub async fn finish(mut self, factory: &FileFactory) -> Result<Option<Removals>> {
        if self.open.is_none() && (1..=MOST_INLINE_BYTES).contains(&self.buffer.len()) {
            return Ok(Some(Removals::Inline { records: BASE64_STANDARD.encode(&self.buffer) }));
        }
        self.flush(factory).await?;
        let Some(OpenFile { mut writer, path, bytes }) = self.open else {
            return Ok(None);
        };
        writer.close().await.or_code(Code::Io)?;
        sync_with_folders(&path, 2)?;
        Ok(Some(Removals::File(RemovalsFile { path, bytes, checksum: self.checksum.digest() })))
    }
}

/// Gives the removals in parts of bounded size, in the order in which they were made.
pub struct RemovalsReader<'a> {
    io: &'a FileIO,
    removals: &'a Removals,
    offset: u64,
    checksum: Xxh3Default,
}

impl<'a> RemovalsReader<'a> {
    pub fn new(io: &'a FileIO, removals: &'a Removals) -> Self {
        Self { io, removals, offset: 0, checksum: Xxh3Default::new() }
    }

    /// A file's checksum is compared at its end, so no part may take effect until this has returned `None`.
    pub async fn next_part(&mut self) -> Result<Option<Vec<Removal<Digest>>>> {
        let bytes = match self.removals {
            Removals::Inline { .. } if self.offset > 0 => return Ok(None),
            Removals::Inline { records } => BASE64_STANDARD.decode(records).or_code(Code::StateDamaged)?.into(),
            Removals::File(file) if self.offset < file.bytes => {
                let reader = self.io.new_input(&file.path).or_code(Code::Io)?.reader().await.or_code(Code::Io)?;
                reader.read(self.offset..file.bytes.min(self.offset + PART_BYTES)).await.or_code(Code::Io)?
            }
            Removals::File(file) if self.checksum.digest() == file.checksum => return Ok(None),
            Removals::File(file) => {
                return Err(Error::new(Code::DestinationDamaged, format!("{} is damaged", file.path)));
            }
        };
        self.checksum.update(&bytes);
        self.offset += bytes.len().max(1) as u64;

        let (records, _) = bytes.as_chunks();
        Ok(Some(records.iter().filter_map(parse_record).collect()))
    }
}

fn parse_record(record: &[u8; RECORD_BYTES]) -> Option<Removal<Digest>> {
    Some(Removal { key: Digest::read(record.first_chunk()?), rows_before: u64::from_le_bytes(*record.last_chunk()?) })
}
