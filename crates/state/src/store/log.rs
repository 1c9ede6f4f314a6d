//! A store's changes in a file that only grows.
//!
//! After the line `pipeline-state 1` come frames: a length, the CRC-32 of that many bytes, and those bytes. They hold
//! entries: a key and a value, each after its length. Numbers have 32 bits, the high byte first.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use pipeline_api::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::bytes::{Cursor, put_sized};

const HEADER: &[u8] = b"pipeline-state 1\n";
const FRAME_BYTES: usize = 1 << 20;
/// A log may hold this much beyond three times what it started with.
const SLACK_BYTES: u64 = 16 << 20;

/// The part of a log that a checkpoint covers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub file: String,
    pub length: u64,
    /// Its length when it held each entry once.
    base: u64,
}

/// A log that must reach the disk before its checkpoint does.
pub struct UnsyncedLog(PathBuf, u64);

impl UnsyncedLog {
    /// Returns how many bytes the log has gained.
    pub fn sync(&self) -> Result<u64> {
        // The file and its folder may both be new.
        let mut paths = self.0.ancestors().take(3).filter(|path| !path.as_os_str().is_empty());
        paths.try_for_each(|path| File::open(path)?.sync_all()).map_err(|cause| Error::io("write", &self.0, cause))?;
        Ok(self.1)
    }
}

pub struct Log {
    folder: PathBuf,
    /// There is no file before the first frame.
    open: Option<(File, Extent)>,
    frame: Vec<u8>,
    unsynced_bytes: u64,
}

impl Log {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), open: None, frame: Vec::new(), unsynced_bytes: 0 }
    }

    pub fn replay(folder: &Path, extent: &Extent, mut apply: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<Self> {
        let path = folder.join(&extent.file);
        let failed = |cause: io::Error| {
            let is_damage = matches!(cause.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData);
            let cause = if is_damage { "it is damaged, or from a newer release".to_owned() } else { cause.to_string() };
            Error::io("read window state", &path, format!("{cause}. Restore the state folder from a backup"))
        };
        let file = File::options().read(true).append(true).open(&path).map_err(failed)?;
        let mut reader = BufReader::new(&file).take(extent.length);
        let mut frame = vec![0; HEADER.len()];
        reader.read_exact(&mut frame).and_then(|()| expect(frame == HEADER)).map_err(failed)?;
        while reader.limit() > 0 {
            read_frame(&mut reader, &mut frame).map_err(failed)?;
            let mut entries = Cursor(&frame);
            while !entries.0.is_empty() {
                apply(entries.sized(), entries.sized())?;
            }
        }
        file.set_len(extent.length).map_err(failed)?;
        Ok(Self { open: Some((file, extent.clone())), ..Self::new(folder) })
    }

    pub fn name(&self) -> Option<&str> {
        self.open.as_ref().map(|(_, extent)| extent.file.as_str())
    }

    pub fn append(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        put_sized(&mut self.frame, key);
        put_sized(&mut self.frame, value);
        if self.frame.len() >= FRAME_BYTES { self.write_frame() } else { Ok(()) }
    }

    fn write_frame(&mut self) -> Result<()> {
        if self.frame.is_empty() {
            return Ok(());
        }
        let failed = |cause| Error::io("write window state in", &self.folder, cause);
        let (file, extent) = match &mut self.open {
            Some(open) => open,
            absent => absent.insert(create(&self.folder).map_err(failed)?),
        };
        let head = [self.frame.len() as u32, crc32fast::hash(&self.frame)].map(u32::to_be_bytes);
        file.write_all(head.as_flattened()).and_then(|()| file.write_all(&self.frame)).map_err(failed)?;
        extent.length += 8 + self.frame.len() as u64;
        self.unsynced_bytes += 8 + self.frame.len() as u64;
        self.frame.clear();
        Ok(())
    }

    pub fn has_outgrown_base(&self) -> bool {
        self.open.as_ref().is_some_and(|(_, extent)| extent.length > 3 * extent.base + SLACK_BYTES)
    }

    pub fn into_base(mut self) -> Result<Self> {
        self.write_frame()?;
        self.open.iter_mut().for_each(|(_, extent)| extent.base = extent.length);
        Ok(self)
    }

    pub fn seal(&mut self) -> Result<(Option<Extent>, Option<UnsyncedLog>)> {
        self.write_frame()?;
        let extent = self.open.as_ref().map(|(_, extent)| extent);
        let bytes = std::mem::take(&mut self.unsynced_bytes);
        Ok((
            extent.cloned(),
            extent.filter(|_| bytes > 0).map(|extent| UnsyncedLog(self.folder.join(&extent.file), bytes)),
        ))
    }
}

fn create(folder: &Path) -> io::Result<(File, Extent)> {
    let name = format!("{}.state", uuid::Uuid::new_v4());
    fs::create_dir_all(folder)?;
    let mut file = File::create_new(folder.join(&name))?;
    file.write_all(HEADER)?;
    Ok((file, Extent { file: name, length: HEADER.len() as u64, base: 0 }))
}

fn read_frame(reader: &mut impl Read, frame: &mut Vec<u8>) -> io::Result<()> {
    let mut head = [[0; 4]; 2];
    reader.read_exact(head.as_flattened_mut())?;
    let [length, checksum] = head.map(u32::from_be_bytes);
    frame.clear();
    reader.take(length.into()).read_to_end(frame)?;
    expect(frame.len() == length as usize && crc32fast::hash(frame) == checksum)
}

fn expect(holds: bool) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}
