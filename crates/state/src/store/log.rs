//! A store's changes in a file that only grows.
//!
//! After the line `pipeline-state 1` come frames: a length, the CRC-32 of that many bytes, and those bytes. They hold
//! entries: a key and a value, each after its length. Numbers have 32 bits, the high byte first.
//!
//! **Invariant.** An [`Extent`] ends at the end of a frame, and the bytes within it never change.
//!
//! **Crashes.** What was written after the extent of the last checkpoint may be torn. A replay cuts it off.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use pipeline_api::{Code, Error, Result};
use serde::{Deserialize, Serialize};

use crate::bytes::{Cursor, put_sized};

const HEADER: &[u8] = b"pipeline-state 1\n";
/// A frame's length and its checksum.
const FRAME_HEADER_BYTES: u64 = 8;
/// A frame is written once it is this large.
const FRAME_BYTES: usize = 1 << 20;
/// A log may hold this much beyond three times what it started with.
const SLACK_BYTES: u64 = 16 << 20;

/// The part of a log that a checkpoint covers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub file: String,
    pub length: u64,
    /// The log's length when it had each entry once.
    #[serde(rename = "base")]
    compacted_length: u64,
}

/// A log as a checkpoint takes it.
pub struct SealedLog {
    /// There is no extent if nothing has ever been logged.
    pub extent: Option<Extent>,
    /// This is `None` if nothing has been logged since the last checkpoint.
    pub unsynced: Option<UnsyncedLog>,
}

/// A log that must reach the disk before its checkpoint does.
pub struct UnsyncedLog {
    path: PathBuf,
    new_bytes: u64,
}

impl UnsyncedLog {
    /// Makes the log durable, and returns how many bytes it has gained.
    pub fn sync(&self) -> Result<u64> {
        // The file and its folder may both be new, so the two folders above the file are synced too.
        for path in self.path.ancestors().take(3) {
            if !path.as_os_str().is_empty() {
                let synced = File::open(path).and_then(|file| file.sync_all());
                synced.map_err(|cause| Error::io("write", &self.path, cause))?;
            }
        }
        Ok(self.new_bytes)
    }
}

pub struct Log {
    folder: PathBuf,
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
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), file: None, frame: Vec::new(), unsynced_bytes: 0 }
    }

    /// Gives `apply` each key and value within the extent, in order, and opens the log to go on from there.
    pub fn replay(folder: &Path, extent: &Extent, mut apply: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<Self> {
        let path = folder.join(&extent.file);
        let failed = |cause| replay_error(&path, cause);
        let handle = File::options().read(true).append(true).open(&path).map_err(failed)?;
        let mut reader = BufReader::new(&handle).take(extent.length);
        read_header(&mut reader).map_err(failed)?;

        let mut frame = Vec::new();
        while reader.limit() > 0 {
            read_frame(&mut reader, &mut frame).map_err(failed)?;
            let mut entries = Cursor::new(&frame);
            while !entries.is_empty() {
                let key = entries.sized();
                let value = entries.sized();
                apply(key, value)?;
            }
        }

        handle.set_len(extent.length).map_err(failed)?;
        Ok(Self { file: Some(LogFile { handle, extent: extent.clone() }), ..Self::new(folder) })
    }

    pub fn name(&self) -> Option<&str> {
        self.file.as_ref().map(|file| file.extent.file.as_str())
    }

    /// An empty value logs the key's removal.
    pub fn append(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        put_sized(&mut self.frame, key);
        put_sized(&mut self.frame, value);
        if self.frame.len() >= FRAME_BYTES {
            self.write_frame()?;
        }
        Ok(())
    }

    fn write_frame(&mut self) -> Result<()> {
        if self.frame.is_empty() {
            return Ok(());
        }
        let failed = |cause| Error::io("write window state in", &self.folder, cause);
        let file = match &mut self.file {
            Some(file) => file,
            absent => absent.insert(LogFile::create(&self.folder).map_err(failed)?),
        };

        let frame_header = [self.frame.len() as u32, crc32fast::hash(&self.frame)].map(u32::to_be_bytes);
        file.handle.write_all(frame_header.as_flattened()).map_err(failed)?;
        file.handle.write_all(&self.frame).map_err(failed)?;

        let written = FRAME_HEADER_BYTES + self.frame.len() as u64;
        file.extent.length += written;
        self.unsynced_bytes += written;
        self.frame.clear();
        Ok(())
    }

    /// Whether the log has grown so much since its last compaction that another one is worth its cost.
    pub fn needs_compaction(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.extent.length > 3 * file.extent.compacted_length + SLACK_BYTES)
    }

    /// Records that the log now has each entry once.
    pub fn mark_compacted(&mut self) -> Result<()> {
        self.write_frame()?;
        if let Some(file) = &mut self.file {
            file.extent.compacted_length = file.extent.length;
        }
        Ok(())
    }

    /// Writes all that has been appended, and returns what a checkpoint needs to cover it.
    pub fn seal(&mut self) -> Result<SealedLog> {
        self.write_frame()?;
        let new_bytes = std::mem::take(&mut self.unsynced_bytes);
        let Some(LogFile { extent, .. }) = &self.file else { return Ok(SealedLog { extent: None, unsynced: None }) };
        let unsynced = (new_bytes > 0).then(|| UnsyncedLog { path: self.folder.join(&extent.file), new_bytes });
        Ok(SealedLog { extent: Some(extent.clone()), unsynced })
    }
}

impl LogFile {
    fn create(folder: &Path) -> io::Result<Self> {
        let name = format!("{}.state", uuid::Uuid::new_v4());
        fs::create_dir_all(folder)?;
        let mut handle = File::create_new(folder.join(&name))?;
        handle.write_all(HEADER)?;
        Ok(Self { handle, extent: Extent { file: name, length: HEADER.len() as u64, compacted_length: 0 } })
    }
}

fn read_header(reader: &mut impl Read) -> io::Result<()> {
    let mut header = [0; HEADER.len()];
    reader.read_exact(&mut header)?;
    if header != HEADER {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(())
}

fn read_frame(reader: &mut impl Read, frame: &mut Vec<u8>) -> io::Result<()> {
    let mut frame_header = [[0; 4]; 2];
    reader.read_exact(frame_header.as_flattened_mut())?;
    let [length, checksum] = frame_header.map(u32::from_be_bytes);

    frame.clear();
    reader.take(length.into()).read_to_end(frame)?;
    if frame.len() != length as usize || crc32fast::hash(frame) != checksum {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(())
}

fn replay_error(path: &Path, cause: io::Error) -> Error {
    let error = |code, cause: &str| {
        let path = path.display();
        Error::new(code, format!("cannot read window state {path}: {cause}. Restore the state folder from a backup"))
    };
    match cause.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData => {
            error(Code::StateDamaged, "it is damaged, or from a newer release")
        }
        _ => error(Code::Io, &cause.to_string()),
    }
}
