//! The spools and state logs that a checkpoint needs, where they are kept away from the folder that they are written in.
//!
//! **Invariant.** Such a file only grows between two recoveries. Its copy is a list of pieces, which never change.
//!
//! **Crashes.** Pieces are stored before the checkpoint that names them. Those that none names are removed later.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use pipeline_api::{Code, Error, Result};
use pipeline_sources::is_folder_of_source;
use pipeline_storage::{Location, create_folder, sync_name, unless_missing};
use serde::{Deserialize, Serialize};

pub const PIECES: &str = "files";
pub const SINK_FILES: &str = "backlogs";
pub const SOURCE_STORE: &str = "source";
pub const SPOOLS: &str = "spools";
pub const FOLDERS: [&str; 4] = [SPOOLS, "windows", SINK_FILES, SOURCE_STORE];
const LARGEST_PIECE: u64 = 16 << 20;

/// The stored copy of one file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attachment {
    /// Its folder, a slash, and its name there.
    name: String,
    pub pieces: Vec<Piece>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Piece {
    pub id: uuid::Uuid,
    pub length: u64,
    checksum: u32,
}

/// A file as it was at a checkpoint. It can be read up to that length even after its name has been removed.
pub struct OpenFile {
    name: String,
    path: PathBuf,
    file: File,
    length: u64,
}

/// How far the pieces that were stored earlier can be trusted to match the file.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum KnownPieces {
    /// A recovery may have cut the file short since they were stored, so each is compared with it.
    #[default]
    Unchecked,
    /// The file has only grown since.
    Current,
}

/// Whether it is one of [`FOLDERS`], or one that a source of a list has beside those.
fn is_attached(folder: &str) -> bool {
    FOLDERS.contains(&folder) || [SPOOLS, SOURCE_STORE].iter().any(|plain| is_folder_of_source(folder, plain))
}

/// The names of the folders in `work` whose files a checkpoint needs.
pub fn attached_folders(work: &Path) -> Result<Vec<String>> {
    Ok(Location::Local(work.to_owned())
        .list()?
        .into_iter()
        .filter(|name| is_attached(name) && work.join(name).is_dir())
        .collect())
}

pub fn open_all(work: &Path) -> Result<Vec<OpenFile>> {
    let mut files = Vec::new();
    for folder in attached_folders(work)? {
        for name in Location::Local(work.join(&folder)).list()? {
            let path = work.join(&folder).join(&name);
            let name = format!("{folder}/{name}");
            let opened = unless_missing(File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file))));
            let opened = opened.map_err(|cause| Error::io("read", &path, cause))?;
            if let Some((length, file)) = opened {
                files.push(OpenFile { name, path, file, length });
            }
        }
    }
    Ok(files)
}

fn read_at(file: &File, start: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length.min(LARGEST_PIECE) as usize];
    file.read_exact_at(&mut bytes, start).map(|()| bytes)
}

impl Piece {
    pub fn within(&self, root: &Location) -> Location {
        root.join(PIECES).join(&self.id.to_string())
    }

    fn matches(&self, bytes: &[u8]) -> bool {
        bytes.len() as u64 == self.length && crc32fast::hash(bytes) == self.checksum
    }

    fn is_at(&self, file: &File, start: u64) -> bool {
        read_at(file, start, self.length).is_ok_and(|bytes| self.matches(&bytes))
    }

    pub fn read(&self, root: &Location) -> Result<Vec<u8>> {
        let location = self.within(root);
        let damaged = || {
            Error::new(Code::StateDamaged, format!("{location} is missing or damaged. Use a sound savepoint or backup"))
        };
        location.read()?.filter(|bytes| self.matches(bytes)).ok_or_else(damaged)
    }
}

impl OpenFile {
    pub fn is_of_sinks(&self) -> bool {
        self.name.starts_with(SINK_FILES)
    }

    /// Stores the part of the file that the `known` pieces lack.
    pub fn attach(&self, root: &Location, known: &[Attachment], trust: KnownPieces) -> Result<Attachment> {
        let mut pieces = Vec::<Piece>::new();
        let mut start = 0;
        for piece in known.iter().filter(|known| known.name == self.name).flat_map(|known| &known.pieces) {
            if start + piece.length > self.length
                || (trust == KnownPieces::Unchecked && !piece.is_at(&self.file, start))
            {
                break;
            }
            start += piece.length;
            pieces.push(piece.clone());
        }
        // Each piece stays over twice as long as the next, so there are few, and a byte is stored again only a few times.
        while let Some(last) = pieces.pop_if(|last| {
            last.length <= 2 * (self.length - start) && last.length + self.length - start <= LARGEST_PIECE
        }) {
            start -= last.length;
        }
        while start < self.length {
            let bytes = read_at(&self.file, start, self.length - start)
                .map_err(|cause| Error::io("read", &self.path, cause))?;
            let piece =
                Piece { id: uuid::Uuid::new_v4(), length: bytes.len() as u64, checksum: crc32fast::hash(&bytes) };
            piece.within(root).create(&bytes)?;
            start += piece.length;
            pieces.push(piece);
        }
        Ok(Attachment { name: self.name.clone(), pieces })
    }
}

impl Attachment {
    pub fn is_of_sinks(&self) -> bool {
        self.name.starts_with(SINK_FILES)
    }

    /// Whether the file has this name within its folder.
    pub fn is_named(&self, name: &str) -> bool {
        self.name.split_once('/').is_some_and(|(_, own)| own == name)
    }

    /// Makes the file in `work` start with the stored bytes, fetching only those that are not there.
    pub fn fetch(&self, root: &Location, work: &Path) -> Result<()> {
        let is_plain =
            |(folder, name): &(&str, &str)| is_attached(folder) && Path::new(name).file_name() == Some(name.as_ref());
        let foreign =
            || Error::new(Code::StateDamaged, format!("{root} names a file that is no part of a state: {}", self.name));
        let (folder, name) = self.name.split_once('/').filter(is_plain).ok_or_else(foreign)?;
        let path = work.join(folder).join(name);
        let failed = |cause| Error::io("write", &path, cause);
        create_folder(&work.join(folder)).map_err(failed)?;
        let file = File::options().create(true).truncate(false).read(true).write(true).open(&path).map_err(failed)?;
        let mut start = 0;
        for piece in &self.pieces {
            if !piece.is_at(&file, start) {
                file.write_all_at(&piece.read(root)?, start).map_err(failed)?;
            }
            start += piece.length;
        }
        file.sync_data().and_then(|()| sync_name(&path)).map_err(failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_grows_and_is_cut_comes_back_from_few_pieces() {
        let [work, root, other] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let root = Location::Local(root.path().to_owned());
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes = Vec::new();
        let mut known = Vec::new();
        create_folder(&work.path().join("windows")).unwrap();
        for round in 1..=100 {
            let is_cut = round % 30 == 0;
            bytes.truncate(if is_cut { bytes.len() - 100 } else { usize::MAX });
            bytes.extend((0..random.usize(100..300)).map(|_| random.u8(..)));
            std::fs::write(work.path().join("windows/log"), &bytes).unwrap();
            let trust = if is_cut { KnownPieces::Unchecked } else { KnownPieces::Current };
            known = vec![open_all(work.path()).unwrap()[0].attach(&root, &known, trust).unwrap()];
            known[0].fetch(&root, other.path()).unwrap();
            assert!(std::fs::read(other.path().join("windows/log")).unwrap().starts_with(&bytes));
            assert!(known[0].pieces.len() < 10);
        }
        for name in ["windows/../../x", "/x", "windows/..", "other/x"] {
            assert!(Attachment { name: name.to_owned(), pieces: Vec::new() }.fetch(&root, other.path()).is_err());
        }
    }
}
