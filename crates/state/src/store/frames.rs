//! What a store's files have in common.
//!
//! After a line that names the format come frames: a length, the CRC-32 of that many bytes, and those bytes. Both
//! numbers have 32 bits, the high byte first.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use pipeline_api::{Code, Error, Result};

pub const FRAME_HEADER_BYTES: usize = 8;

/// A file that must reach the disk before its checkpoint does.
pub struct UnsyncedFile {
    pub(super) path: PathBuf,
    pub(super) new_bytes: u64,
}

impl UnsyncedFile {
    /// Makes the file durable, and returns how many bytes it has gained.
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

/// Creates a file that starts with `header`, and its folder.
pub fn create(folder: &Path, name: &str, header: &[u8]) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let mut file = File::create_new(folder.join(name))?;
    file.write_all(header)?;
    Ok(file)
}

/// Returns how many bytes it has written.
pub fn write_frame(out: &mut impl Write, bytes: &[u8]) -> io::Result<u64> {
    out.write_all([bytes.len() as u32, crc32fast::hash(bytes)].map(u32::to_be_bytes).as_flattened())?;
    out.write_all(bytes)?;
    Ok((FRAME_HEADER_BYTES + bytes.len()) as u64)
}

pub fn read_header(reader: &mut impl Read, expected: &[u8]) -> io::Result<()> {
    let mut header = vec![0; expected.len()];
    reader.read_exact(&mut header)?;
    if header == expected { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}

pub fn read_frame(reader: &mut impl Read, frame: &mut Vec<u8>) -> io::Result<()> {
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

/// Checks a whole frame, with its header.
pub fn check_frame(frame: &[u8]) -> io::Result<()> {
    match frame.split_first_chunk::<FRAME_HEADER_BYTES>() {
        Some((header, bytes)) if header[4..] == crc32fast::hash(bytes).to_be_bytes() => Ok(()),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

pub fn read_error(path: &Path, cause: io::Error) -> Error {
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

pub fn write_error(folder: &Path, cause: io::Error) -> Error {
    Error::io("write window state in", folder, cause)
}
