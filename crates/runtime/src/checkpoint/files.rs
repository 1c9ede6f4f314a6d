//! The spools and state logs that a checkpoint needs, where they are kept away from the folder that they are written in.
//!
//! **Invariant.** Such a file only grows between two recoveries. Its copy is a list of pieces, which never change.
//!
//! **Crashes.** Pieces are stored before the checkpoint that names them. Those that none names are removed later.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use pipeline_api::{Error, Result};
use serde::{Deserialize, Serialize};

use pipeline_storage::{Location, create_folder, sync_name, unless_missing};

pub const PIECES: &str = "files";
pub const FOLDERS: [&str; 2] = ["spools", "windows"];
const LARGEST_PIECE: u64 = 16 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attachment {
    /// One of [`FOLDERS`], a slash, and its name there.
    name: String,
    pub pieces: Vec<Piece>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Piece {
    pub id: uuid::Uuid,
    pub length: u64,
    checksum: u32,
}

/// It can be read up to this length, even after its name has been removed.
pub struct OpenFile {
    name: String,
    path: PathBuf,
    file: File,
    length: u64,
}

pub fn open_all(work: &Path) -> Result<Vec<OpenFile>> {
    let mut files = Vec::new();
    for folder in FOLDERS {
        for name in Location::Local(work.join(folder)).list()? {
            let path = work.join(folder).join(&name);
            let name = format!("{folder}/{name}");
            let opened = unless_missing(File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file))));
            let opened = opened.map_err(|cause| Error::io("read", &path, cause))?;
            files.extend(opened.map(|(length, file)| OpenFile { name, path, file, length }));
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

    fn is(&self, bytes: &[u8]) -> bool {
        bytes.len() as u64 == self.length && crc32fast::hash(bytes) == self.checksum
    }

    fn is_at(&self, file: &File, start: u64) -> bool {
        read_at(file, start, self.length).is_ok_and(|bytes| self.is(&bytes))
    }

    pub fn read(&self, root: &Location) -> Result<Vec<u8>> {
        let location = self.within(root);
        let damaged = || Error::fatal(format!("{location} is missing or damaged. Use a sound savepoint or backup"));
        location.read()?.filter(|bytes| self.is(bytes)).ok_or_else(damaged)
    }
}

impl OpenFile {
    /// Stores what the `known` pieces lack of it. If they are `doubtful`, it may have been cut short since they were made.
    pub fn attach(&self, root: &Location, known: &[Attachment], doubtful: bool) -> Result<Attachment> {
        let mut pieces = Vec::<Piece>::new();
        let mut start = 0;
        for piece in known.iter().filter(|known| known.name == self.name).flat_map(|known| &known.pieces) {
            if start + piece.length > self.length || (doubtful && !piece.is_at(&self.file, start)) {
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
    /// Within its folder.
    pub fn is_named(&self, name: &str) -> bool {
        self.name.split_once('/').is_some_and(|(_, own)| own == name)
    }

    /// Makes its file in `work` start with its bytes, fetching only those that are not there.
    pub fn fetch(&self, root: &Location, work: &Path) -> Result<()> {
        let is_plain = |(folder, name): &(&str, &str)| {
            FOLDERS.contains(folder) && Path::new(name).file_name() == Some(name.as_ref())
        };
        let foreign = || Error::fatal(format!("{root} names a file that is no part of a state: {}", self.name));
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
            known = vec![open_all(work.path()).unwrap()[0].attach(&root, &known, is_cut).unwrap()];
            known[0].fetch(&root, other.path()).unwrap();
            assert!(std::fs::read(other.path().join("windows/log")).unwrap().starts_with(&bytes));
            assert!(known[0].pieces.len() < 10);
        }
        for name in ["windows/../../x", "/x", "windows/..", "other/x"] {
            assert!(Attachment { name: name.to_owned(), pieces: Vec::new() }.fetch(&root, other.path()).is_err());
        }
    }
}
