//! A queue of frames in a file that only grows.
//!
//! A frame is its body's length and CRC-32, as 32-bit big-endian words, and then that body. The checkpoint that names
//! the file gives its version.
//!
//! **Crashes.** A checkpoint holds the file's length. Whatever lies past that is cut off.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Code, Error, Result};

const HEADER_BYTES: u64 = 8;

/// The part of a journal that has yet to be taken.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub file: String,
    next: u64,
    length: u64,
}

impl Extent {
    /// The file's length, with the frames that have been taken.
    pub fn length(&self) -> u64 {
        self.length
    }
}

pub struct Journal {
    path: PathBuf,
    file: File,
    extent: Extent,
    synced_length: u64,
}

impl Journal {
    pub fn create(folder: &Path) -> Result<Self> {
        let name = uuid::Uuid::new_v4().to_string();
        let path = folder.join(&name);
        let failed = |cause| Error::io("create", &path, cause);
        let file = File::create_new(&path).map_err(failed)?;
        File::open(folder).and_then(|folder| folder.sync_all()).map_err(failed)?;
        Ok(Self { path, file, extent: Extent { file: name, next: 0, length: 0 }, synced_length: 0 })
    }

    pub fn open(folder: &Path, extent: &Extent) -> Result<Self> {
        let path = folder.join(&extent.file);
        let failed = |cause| Error::io("open", &path, cause);
        let file = File::options().read(true).write(true).open(&path).map_err(failed)?;
        file.set_len(extent.length).map_err(failed)?;
        Ok(Self { path, file, extent: extent.clone(), synced_length: extent.length })
    }

    /// A reader from the frame at byte `next` on. Another journal may go on appending to the file.
    pub fn read_from(folder: &Path, extent: &Extent, next: u64) -> Result<Self> {
        let path = folder.join(&extent.file);
        let file = File::open(&path).map_err(|cause| Error::io("open", &path, cause))?;
        Ok(Self { path, file, extent: Extent { next, ..extent.clone() }, synced_length: extent.length })
    }

    /// A reader of the frames so far, which takes none of them from this journal.
    pub fn reader(&self) -> Result<Self> {
        let file = self.file.try_clone().map_err(|cause| Error::io("open", &self.path, cause))?;
        Ok(Self { path: self.path.clone(), file, extent: self.extent.clone(), synced_length: self.synced_length })
    }

    pub fn name(&self) -> &str {
        &self.extent.file
    }

    /// How many bytes have yet to be taken.
    pub fn bytes(&self) -> u64 {
        self.extent.length - self.extent.next
    }

    pub fn append(&mut self, body: &[u8]) -> Result<()> {
        let header = [body.len() as u32, crc32fast::hash(body)].map(u32::to_be_bytes);
        let failed = |cause| Error::io("write", &self.path, cause);
        self.file.write_all_at(header.as_flattened(), self.extent.length).map_err(failed)?;
        self.file.write_all_at(body, self.extent.length + HEADER_BYTES).map_err(failed)?;
        self.extent.length += HEADER_BYTES + body.len() as u64;
        Ok(())
    }

    /// The next frame's body. It stays the next one until it is [passed](Self::pass).
    pub fn peek(&self) -> Result<Option<Vec<u8>>> {
        if self.bytes() == 0 {
            return Ok(None);
        }
        let failed = |cause| Error::io("read", &self.path, cause);
        let mut header = [[0; 4]; 2];
        self.file.read_exact_at(header.as_flattened_mut(), self.extent.next).map_err(failed)?;
        let [length, checksum] = header.map(u32::from_be_bytes);
        if HEADER_BYTES + u64::from(length) > self.bytes() {
            return Err(self.damaged());
        }

        let mut body = vec![0; length as usize];
        self.file.read_exact_at(&mut body, self.extent.next + HEADER_BYTES).map_err(failed)?;
        if crc32fast::hash(&body) != checksum {
            return Err(self.damaged());
        }
        Ok(Some(body))
    }

    pub fn pass(&mut self, body: &[u8]) {
        self.extent.next += HEADER_BYTES + body.len() as u64;
    }

    /// Makes the journal durable, and returns what a checkpoint stores of it.
    pub fn seal(&mut self) -> Result<Extent> {
        if self.synced_length < self.extent.length {
            self.file.sync_data().map_err(|cause| Error::io("write", &self.path, cause))?;
            self.synced_length = self.extent.length;
        }
        Ok(self.extent.clone())
    }

    fn damaged(&self) -> Error {
        let message = format!("cannot read {}: the file is damaged", self.path.display());
        Error::new(Code::StateDamaged, message).with_fix("restore the state folder from a backup")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_goes_on_from_its_extent_and_forgets_what_came_later() {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = Journal::create(folder.path()).unwrap();
        journal.append(b"taken").unwrap();
        journal.append(b"waiting").unwrap();
        journal.pass(b"taken");
        let extent = journal.seal().unwrap();
        journal.append(b"lost").unwrap();

        let mut journal = Journal::open(folder.path(), &extent).unwrap();
        assert_eq!(journal.peek().unwrap().unwrap(), b"waiting");
        journal.pass(b"waiting");
        assert_eq!(journal.peek().unwrap(), None);
    }

    #[test]
    fn a_changed_byte_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = Journal::create(folder.path()).unwrap();
        journal.append(b"body").unwrap();
        journal.file.write_all_at(b"x", HEADER_BYTES).unwrap();
        assert_eq!(journal.peek().unwrap_err().code(), Code::StateDamaged);
    }
}
