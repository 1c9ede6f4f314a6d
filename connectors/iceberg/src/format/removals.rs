//! The rows that a commit must delete, kept in a file beside the table until that commit is done.
//!
//! Format, versioned by the checkpoint that names the file: for each removal a digest, then how many rows the commit had
//! added before it (64 bits, little endian).

use bytes::Bytes;
use iceberg::io::{FileIO, FileRead, FileWrite};
use pipeline_api::{Error, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use crate::files::Home;
use crate::keys::Digest;
use crate::{OrFatal, files};

const RECORD_BYTES: usize = Digest::BYTES + 8;
const BUFFER_BYTES: usize = 256 << 10;
const PART_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Removal {
    pub digest: Digest,
    /// It applies to the table's older rows, and to this many of the commit's own.
    pub rows_before: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RemovalsFile {
    pub path: String,
    pub bytes: u64,
    checksum: u64,
}

#[derive(Default)]
pub struct RemovalsWriter {
    buffer: Vec<u8>,
    file: Option<(Box<dyn FileWrite>, RemovalsFile)>,
    checksum: Xxh3Default,
}

impl RemovalsWriter {
    pub fn push(&mut self, removal: Removal) {
        removal.digest.write(&mut self.buffer);
        self.buffer.extend_from_slice(&removal.rows_before.to_le_bytes());
    }

    pub fn is_full(&self) -> bool {
        self.buffer.len() >= BUFFER_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty() && self.file.is_none()
    }

    pub async fn flush(&mut self, home: &Home) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let (writer, file) = match &mut self.file {
            Some(open) => open,
            closed => {
                let path = home.new_path("pending", "removals");
                let writer = home.io.new_output(&path).or_fatal()?.writer().await.or_fatal()?;
                closed.insert((writer, RemovalsFile { path, bytes: 0, checksum: 0 }))
            }
        };
        self.checksum.update(&self.buffer);
        file.bytes += self.buffer.len() as u64;
        writer.write(Bytes::from(std::mem::take(&mut self.buffer))).await.or_fatal()
    }

    pub async fn finish(mut self, home: &Home) -> Result<Option<RemovalsFile>> {
        self.flush(home).await?;
        let Some((mut writer, file)) = self.file else { return Ok(None) };
        writer.close().await.or_fatal()?;
        files::sync_with_folders(&file.path, 2)?;
        Ok(Some(RemovalsFile { checksum: self.checksum.digest(), ..file }))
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
    pub async fn open(file_io: &FileIO, file: &'a RemovalsFile) -> Result<Self> {
        let reader = file_io.new_input(&file.path).or_fatal()?.reader().await.or_fatal()?;
        Ok(Self { file, reader, offset: 0, checksum: Xxh3Default::new() })
    }

    pub async fn next(&mut self) -> Result<Option<Vec<Removal>>> {
        if self.offset == self.file.bytes {
            let is_intact = self.checksum.digest() == self.file.checksum;
            return if is_intact { Ok(None) } else { Err(Error::fatal(format!("{} is damaged", self.file.path))) };
        }
        let end = self.file.bytes.min(self.offset + PART_BYTES);
        let bytes = self.reader.read(self.offset..end).await.or_fatal()?;
        self.checksum.update(&bytes);
        self.offset = end;
        let parse = |record: &[u8; RECORD_BYTES]| {
            Some(Removal {
                digest: Digest::read(record.first_chunk()?),
                rows_before: u64::from_le_bytes(*record.last_chunk()?),
            })
        };
        Ok(Some(bytes.as_chunks().0.iter().filter_map(parse).collect()))
    }
}
