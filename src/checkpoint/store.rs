//! Checkpoints in a local folder.
//!
//! **Invariant.** Ids only rise and none is used twice. The newest file is never removed, and a file is created only if
//! its name is free. One process has the folder's lock; should the lock fail, as on some network disks, the process that
//! finds a later id than its own stops.
//!
//! **Crashes.** A checkpoint is written and synced under a temporary name first, so it is whole or absent.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use pipeline_api::{Error, Result};

use super::Checkpoint;

const FOLDER: &str = "checkpoints";
const EXTENSION: &str = "checkpoint";

pub struct Store {
    state_dir: PathBuf,
    /// The highest id that is stored or has been handed out.
    last_id: AtomicU64,
    _lock: File,
}

impl Store {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let folder = state_dir.join(FOLDER);
        fs::create_dir_all(&folder).map_err(|cause| Error::io("create", &folder, cause))?;
        // A new folder's name must last too.
        for parent in folder.ancestors().skip(1).take(3) {
            let _ = sync(if parent.as_os_str().is_empty() { Path::new(".") } else { parent });
        }
        let lock = lock(&state_dir.join("lock"))?;
        let last_id = AtomicU64::new(ids(&folder)?.last().copied().unwrap_or(0));
        Ok(Self { state_dir: state_dir.to_owned(), last_id, _lock: lock })
    }

    /// A folder of the state for a connector's own files.
    pub fn subfolder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.state_dir.join(name);
        (fs::create_dir_all(&folder).and_then(|()| sync(&self.state_dir)))
            .map_err(|cause| Error::io("create", &folder, cause))?;
        Ok(folder)
    }

    /// For files that can be made again.
    pub fn empty_cache(&self) -> Result<PathBuf> {
        let cache = self.subfolder("cache")?;
        fs::remove_dir_all(&cache).map_err(|cause| Error::io("clean", &cache, cause))?;
        self.subfolder("cache")
    }

    /// All checkpoints, oldest first.
    pub fn load(&self) -> Result<Vec<Checkpoint>> {
        let folder = self.state_dir.join(FOLDER);
        self.owned_ids()?.into_iter().filter_map(|id| read(&folder, id).transpose()).collect()
    }

    /// No id up to this one is handed out.
    pub fn skip_to(&self, id: u64) {
        self.last_id.fetch_max(id, Ordering::Relaxed);
    }

    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn store(&self, checkpoint: &Checkpoint) -> Result<()> {
        let folder = self.state_dir.join(FOLDER);
        match create_durably(&path(&folder, checkpoint.id), &checkpoint.encode()?) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Err(self.taken_over()),
            Err(cause) => Err(Error::io("store a checkpoint in", &folder, cause)),
            Ok(()) => self.owned_ids().map(drop),
        }
    }

    /// Removes everything in the folder but the checkpoint `id`, which has been committed, and any later one.
    pub fn remove_before(&self, id: u64) -> Result<()> {
        let folder = self.state_dir.join(FOLDER);
        let remove = || {
            for entry in fs::read_dir(&folder)? {
                let path = entry?.path();
                let is_leftover = path.extension().is_some_and(|extension| extension == "partial");
                if is_leftover || id_of(&path).is_some_and(|other| other < id) {
                    fs::remove_file(path)?;
                }
            }
            Ok(())
        };
        remove().map_err(|cause: io::Error| Error::io("clean", &folder, cause))
    }

    fn owned_ids(&self) -> Result<Vec<u64>> {
        let ids = ids(&self.state_dir.join(FOLDER))?;
        if ids.last() > Some(&self.last_id.load(Ordering::Relaxed)) { Err(self.taken_over()) } else { Ok(ids) }
    }

    fn taken_over(&self) -> Error {
        Error::fatal(format!(
            "another instance has stored a later checkpoint in {}, so this one stops",
            self.state_dir.display()
        ))
    }
}

/// The newest checkpoint, for commands that only look. The pipeline may be running.
pub fn newest(state_dir: &Path) -> Result<Option<Checkpoint>> {
    let folder = state_dir.join(FOLDER);
    while let Some(&id) = ids(&folder)?.last() {
        match read(&folder, id)? {
            None if ids(&folder)?.last() > Some(&id) => {}
            found => return Ok(found),
        }
    }
    Ok(None)
}

/// Fails if `path` exists.
pub fn create_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new().suffix(".partial").tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_data()?;
    file.persist_noclobber(path)?;
    sync(folder)
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// The operating system releases it when the process ends, however it ends.
fn lock(path: &Path) -> Result<File> {
    let failed = |cause| Error::io("lock", path, cause);
    let mut file = File::options().create(true).truncate(false).read(true).write(true).open(path).map_err(failed)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(cause)) => return Err(failed(cause)),
        Err(TryLockError::WouldBlock) => {
            let owner = io::read_to_string(&file).unwrap_or_default();
            return Err(Error::fatal(format!(
                "another instance, process {}, is running on the state in {}. Stop it first",
                owner.trim(),
                path.parent().unwrap_or(path).display()
            )));
        }
    }
    (file.set_len(0).and_then(|()| file.rewind()).and_then(|()| writeln!(file, "{}", std::process::id())))
        .map_err(failed)?;
    Ok(file)
}

fn path(folder: &Path, id: u64) -> PathBuf {
    folder.join(format!("{id:020}.{EXTENSION}"))
}

fn id_of(path: &Path) -> Option<u64> {
    path.extension().filter(|extension| *extension == EXTENSION)?;
    path.file_stem()?.to_str()?.parse().ok()
}

fn ids(folder: &Path) -> Result<Vec<u64>> {
    let list =
        || fs::read_dir(folder)?.filter_map(|entry| entry.map(|entry| id_of(&entry.path())).transpose()).collect();
    let mut ids: Vec<u64> = match list() {
        Err::<_, io::Error>(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
        listed => listed.map_err(|cause| Error::io("list", folder, cause))?,
    };
    ids.sort_unstable();
    Ok(ids)
}

fn read(folder: &Path, id: u64) -> Result<Option<Checkpoint>> {
    let path = path(folder, id);
    match fs::read(&path) {
        Ok(bytes) => {
            Checkpoint::decode(&bytes).map(Some).map_err(|error| error.within(format!("checkpoint {}", path.display())))
        }
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::io("read", &path, cause)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store_next(store: &Store) -> Result<u64> {
        let checkpoint = Checkpoint::first(store.next_id(), "p");
        store.store(&checkpoint).map(|()| checkpoint.id)
    }

    #[test]
    fn ids_go_on_rising_after_removal_and_reopening() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let [_, second, _] = [(); 3].map(|()| store_next(&store).unwrap());
        store.remove_before(second).unwrap();
        assert!(Store::open(folder.path()).err().unwrap().to_string().contains("another instance"));
        drop(store);
        let store = Store::open(folder.path()).unwrap();
        assert_eq!(store_next(&store).unwrap(), 4);
        assert_eq!(store.load().unwrap().iter().map(|checkpoint| checkpoint.id).collect::<Vec<_>>(), [2, 3, 4]);
    }

    #[test]
    fn an_instance_whose_lock_failed_stops_at_the_others_checkpoint() {
        let folder = tempfile::tempdir().unwrap();
        let stale = Store::open(folder.path()).unwrap();
        fs::remove_file(folder.path().join("lock")).unwrap();
        let successor = Store::open(folder.path()).unwrap();
        store_next(&successor).unwrap();
        successor.remove_before(store_next(&successor).unwrap()).unwrap();
        assert!(stale.load().is_err());
        assert!(store_next(&stale).unwrap_err().to_string().contains("later checkpoint"));
    }
}
