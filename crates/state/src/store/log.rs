//! The changes of the entries that are in memory, in a file that only grows.
//!
//! After the line `pipeline-state 1` come [frames](super::frames) of entries: a key and a value, each after its length.
//!
//! **Invariant.** An [`Extent`] ends at the end of a frame, and the bytes within it never change.
//!
//! **Crashes.** What was written after the extent of the last checkpoint may be torn. A replay cuts it off.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::PathBuf;

use pipeline_api::Result;
use serde::{Deserialize, Serialize};

use super::frames::{self, UnsyncedFile};
use crate::bytes::{Cursor, put_sized};
use crate::config::StateConfig;

const HEADER: &[u8] = b"pipeline-state 1\n";
/// A frame is written once it is this large.
const FRAME_BYTES: usize = 1 << 20;

/// The part of a log that a checkpoint covers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub file: String,
    pub length: u64,
}

pub struct Log {
    /// A store that takes no checkpoints has none, and logs nothing.
    folder: Option<PathBuf>,
    /// There is no file before the first frame.
    file: Option<LogFile>,
    /// The entries that have not been written yet.
    frame: Vec<u8>,
    unsynced_bytes: u64,
}

struct LogFile {
    handle: File,
    extent: Extent,
}

impl Log {
    pub fn new(config: &StateConfig) -> Self {
        let folder = config.is_checkpointed.then(|| config.folder.clone());
        Self { folder, file: None, frame: Vec::new(), unsynced_bytes: 0 }
    }

    /// Gives `apply` each key and value within the extent, in order, and opens the log to go on from there.
    pub fn replay(
        config: &StateConfig,
        extent: &Extent,
        mut apply: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<Self> {
        let path = config.folder.join(&extent.file);
        let failed = |cause| frames::read_error(&path, cause);
        let handle = File::options().read(true).append(true).open(&path).map_err(failed)?;
        let mut reader = BufReader::new(&handle).take(extent.length);
        frames::read_header(&mut reader, HEADER).map_err(failed)?;

        let mut frame = Vec::new();
        while reader.limit() > 0 {
            frames::read_frame(&mut reader, &mut frame).map_err(failed)?;
            let mut entries = Cursor::new(&frame);
            while !entries.is_empty() {
                let key = entries.sized();
                let value = entries.sized();
                apply(key, value)?;
            }
        }

        handle.set_len(extent.length).map_err(failed)?;
        Ok(Self { file: Some(LogFile { handle, extent: extent.clone() }), ..Self::new(config) })
    }

    /// What has been written so far. There is no extent if nothing has.
    pub fn extent(&self) -> Option<&Extent> {
        self.file.as_ref().map(|file| &file.extent)
    }

    /// An empty value logs the key's removal.
    pub fn append(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        if self.folder.is_none() {
            return Ok(());
        }
        put_sized(&mut self.frame, key);
        put_sized(&mut self.frame, value);
        if self.frame.len() >= FRAME_BYTES {
            self.write_frame()?;
        }
        Ok(())
    }

    fn write_frame(&mut self) -> Result<()> {
        let Some(folder) = self.folder.as_ref().filter(|_| !self.frame.is_empty()) else { return Ok(()) };
        let failed = |cause| frames::write_error(folder, cause);
        let file = match &mut self.file {
            Some(file) => file,
            absent => {
                let extent = Extent { file: format!("{}.state", uuid::Uuid::new_v4()), length: HEADER.len() as u64 };
                let handle = frames::create(folder, &extent.file, HEADER).map_err(failed)?;
                absent.insert(LogFile { handle, extent })
            }
        };

        let written = frames::write_frame(&mut file.handle, &self.frame).map_err(failed)?;
        file.extent.length += written;
        self.unsynced_bytes += written;
        self.frame.clear();
        Ok(())
    }

    /// Writes all that has been appended. Returns the file if it has grown since the last call.
    pub fn seal(&mut self) -> Result<Option<UnsyncedFile>> {
        self.write_frame()?;
        let new_bytes = std::mem::take(&mut self.unsynced_bytes);
        let path = self.folder.as_ref().zip(self.extent()).map(|(folder, extent)| folder.join(&extent.file));
        Ok(path.filter(|_| new_bytes > 0).map(|path| UnsyncedFile { path, new_bytes }))
    }
}
