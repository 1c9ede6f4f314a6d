//! The owner's view of a state: its checkpoints, and a local folder for the files that go with them.
//!
//! **Invariant.** Ids only rise and none is used twice. The newest checkpoint is never removed, and one is created only if
//! its name is free. Should a folder's lock fail, as on some network disks, the process that finds a later id than its
//! own stops.
//!
//! **Crashes.** A checkpoint is whole or absent.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use pipeline_api::{Code, Error, Result, lock};
use pipeline_storage::{Location, PARTIAL, create_folder};

use super::contents::REMEDY;
use super::files::{self, Attachment, KnownPieces, OpenFile, PIECES, SINK_FILES};
use super::sections::{self, SectionFiles};
use super::{Checkpoint, ID_GAP, Lease, lease, requests, sealed};

const KIND: &str = "checkpoint";
const FOLDER: &str = "checkpoints";
const EXTENSION: &str = ".checkpoint";
const CACHE: &str = "cache";
pub const STATUS_FILE: &str = "status.json";
pub const TABLE_LIST_FILE: &str = "status-tables.json";
/// All the folders that a pipeline writes in, and removes from.
pub const OWN_FOLDERS: [&str; 10] = [
    files::FOLDERS[0],
    files::FOLDERS[1],
    SINK_FILES,
    files::SOURCE_STORE,
    CACHE,
    PIECES,
    requests::FOLDER,
    FOLDER,
    sections::FOLDER,
    lease::OWNERS,
];

pub struct Store {
    pub state: Location,
    /// The state's folder, or a temporary one if that is on S3.
    pub work: PathBuf,
    scratch: Option<tempfile::TempDir>,
    pub lease: Lease,
    /// The highest id that is stored or has been handed out.
    last_id: AtomicU64,
    mirror: Mutex<Mirror>,
    sections: Mutex<SectionFiles>,
}

/// What S3 has of the working folder.
#[derive(Default)]
struct Mirror {
    latest: Vec<Attachment>,
    trust: KnownPieces,
    /// Only these are ever removed, so an owner that has been replaced leaves its successor's alone.
    pieces: HashSet<String>,
}

impl Store {
    pub fn open(state: &Location, lease: Lease) -> Result<Self> {
        let scratch = state.local().is_none().then(tempfile::tempdir).transpose();
        let scratch = scratch.map_err(|cause| Error::io("create a folder in", &std::env::temp_dir(), cause))?;
        let work = state.local().or(scratch.as_ref().map(tempfile::TempDir::path)).unwrap_or(Path::new(".")).to_owned();
        // In a bucket, the previous owner may still store one more checkpoint.
        let gap = if scratch.is_some() { ID_GAP } else { 0 };
        let last_id = AtomicU64::new(ids(state)?.last().map_or(0, |last| last + gap));
        let mirror = Mutex::new(Mirror {
            pieces: if scratch.is_some() { state.join(PIECES).list()?.into_iter().collect() } else { HashSet::new() },
            ..Mirror::default()
        });
        let sections = Mutex::new(SectionFiles::open(state)?);
        Ok(Self { state: state.clone(), work, scratch, lease, last_id, mirror, sections })
    }

    fn mirror(&self) -> MutexGuard<'_, Mirror> {
        lock(&self.mirror)
    }

    /// A folder for a connector's own files.
    pub fn subfolder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.work.join(name);
        // A temporary folder need not outlast a loss of power.
        let created = if self.scratch.is_some() { std::fs::create_dir_all(&folder) } else { create_folder(&folder) };
        created.map_err(|cause| Error::io("create", &folder, cause))?;
        Ok(folder)
    }

    /// An empty folder for files that can be made again.
    pub fn empty_cache(&self) -> Result<PathBuf> {
        Location::Local(self.work.join(CACHE)).remove_folder()?;
        self.subfolder(CACHE)
    }

    /// An empty part of that folder.
    pub fn empty_cache_of(&self, sink: &str) -> Result<PathBuf> {
        let name = format!("{CACHE}/{sink}");
        Location::Local(self.work.join(&name)).remove_folder()?;
        self.subfolder(&name)
    }

    pub fn sink_folder(&self) -> Result<PathBuf> {
        self.subfolder(SINK_FILES)
    }

    pub fn remove_sink_files(&self, names: &[String]) -> Result<()> {
        names.iter().try_for_each(|name| Location::Local(self.work.join(SINK_FILES).join(name)).remove())
    }

    /// All checkpoints, oldest first.
    pub fn load(&self) -> Result<Vec<Checkpoint>> {
        self.check_ownership()?;
        let stored = stored(&self.state)?;
        self.skip_to(stored.last().map_or(0, |newest| newest.id));
        Ok(stored)
    }

    /// Brings the files of the checkpoint that the run continues from to the working folder.
    pub fn fetch(&self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.files.iter().try_for_each(|file| file.fetch(&self.state, &self.work))?;
        let mut unused = Location::Local(self.work.join(SINK_FILES)).list()?;
        unused.retain(|name| checkpoint.files_of_sinks().all(|needed| needed != name));
        self.remove_sink_files(&unused)?;

        let mut mirror = self.mirror();
        mirror.latest = checkpoint.files.clone();
        mirror.trust = KnownPieces::Unchecked;
        Ok(())
    }

    /// Notes that a sink's recovery may have cut its files short.
    pub fn distrust_copies(&self) {
        self.mirror().trust = KnownPieces::Unchecked;
    }

    /// No id up to this one is handed out.
    pub fn skip_to(&self, id: u64) {
        self.last_id.fetch_max(id, Ordering::Relaxed);
    }

    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// The files that must be stored with a checkpoint that is taken now.
    pub fn open_files(&self) -> Result<Vec<OpenFile>> {
        if self.scratch.is_some() { files::open_all(&self.work) } else { Ok(Vec::new()) }
    }

    /// Stores a checkpoint after its files, and then fails if another instance has taken over. Returns the bytes written.
    pub fn store(&self, checkpoint: &mut Checkpoint, files: &[OpenFile]) -> Result<u64> {
        let mut mirror = self.mirror();
        checkpoint.files = self.attach(&mirror, files)?;
        mirror.trust = KnownPieces::Current;
        self.store_attached(checkpoint, &mut mirror)
    }

    /// Stores a copy of the last checkpoint. Only the sinks' files can differ from that one's.
    pub(super) fn amend(&self, checkpoint: &mut Checkpoint) -> Result<u64> {
        let mut files = self.open_files()?;
        files.retain(OpenFile::is_of_sinks);
        let mut mirror = self.mirror();
        checkpoint.files.retain(|file| !file.is_of_sinks());
        checkpoint.files.extend(self.attach(&mirror, &files)?);
        self.store_attached(checkpoint, &mut mirror)
    }

    fn attach(&self, mirror: &Mirror, files: &[OpenFile]) -> Result<Vec<Attachment>> {
        files.iter().map(|file| file.attach(&self.state, &mirror.latest, mirror.trust)).collect()
    }

    fn store_attached(&self, checkpoint: &Checkpoint, mirror: &mut Mirror) -> Result<u64> {
        mirror.latest = checkpoint.files.clone();
        let mut attached = 0;
        for piece in checkpoint.files.iter().flat_map(|file| &file.pieces) {
            if mirror.pieces.insert(piece.id.to_string()) {
                attached += piece.length;
            }
        }

        let (mut json, sections) = checkpoint.to_json()?;
        attached += lock(&self.sections).lay_out(&mut json, &sections)?;
        let bytes = sealed::encode(KIND, &json)?;
        let is_created = file(&self.state, checkpoint.id).create(&bytes)?;
        self.check_ownership()?;
        match (is_created, &self.scratch) {
            (true, _) => Ok(attached + bytes.len() as u64),
            (false, Some(_)) => Err(Error::new(Code::Conflict, "the previous owner has stored one more checkpoint")),
            (false, None) => Err(self.overtaken()),
        }
    }

    /// Removes all that came before the checkpoint `id`, which was the last to be stored and has been committed.
    pub fn remove_before(&self, id: u64) -> Result<()> {
        let folder = self.state.join(FOLDER);
        let is_outdated = |name: &&String| name.ends_with(PARTIAL) || id_of(name).is_some_and(|other| other < id);
        folder.list()?.iter().filter(is_outdated).try_for_each(|name| folder.join(name).remove())?;
        let mut mirror = self.mirror();
        let needed = mirror.latest.iter().flat_map(|file| &file.pieces).map(|piece| piece.id.to_string()).collect();
        mirror.pieces.difference(&needed).try_for_each(|name| self.state.join(PIECES).join(name).remove())?;
        mirror.pieces = needed;
        lock(&self.sections).remove_unused()
    }

    /// Leaves whatever else is in the state's folder, such as savepoints.
    pub fn remove_all(self) -> Result<()> {
        for folder in files::attached_folders(&self.work)? {
            self.state.join(&folder).remove_folder()?;
        }
        for folder in OWN_FOLDERS {
            // In a local folder, pieces can only belong to a savepoint that was put there.
            if self.scratch.is_some() || folder != PIECES {
                self.state.join(folder).remove_folder()?;
            }
        }
        self.state.join(STATUS_FILE).remove()?;
        self.state.join(TABLE_LIST_FILE).remove()?;
        self.state.join(lease::LOCK).remove()?;
        let _ = self.state.local().map(std::fs::remove_dir);
        Ok(())
    }

    fn check_ownership(&self) -> Result<()> {
        if self.scratch.is_none() && ids(&self.state)?.last() > Some(&self.last_id.load(Ordering::Relaxed)) {
            return Err(self.overtaken());
        }
        self.lease.check(&self.state)
    }

    fn overtaken(&self) -> Error {
        Error::new(
            Code::Fenced,
            format!("another instance has stored a later checkpoint in {}, so this one stops", self.state),
        )
    }
}

/// All checkpoints of one moment, oldest first. The pipeline may be running.
pub fn stored(state: &Location) -> Result<Vec<Checkpoint>> {
    'attempts: for _ in 0..100 {
        let listed = ids(state)?;
        let mut stored = Vec::new();
        for &id in &listed {
            match read(state, id).map_err(|error| error.within(format!("checkpoint {}", file(state, id))))? {
                Some(checkpoint) => stored.push(checkpoint),
                None if !ids(state)?.contains(&id) => continue 'attempts,
                // An owner that had been replaced has stored it, and its successor has removed the sections.
                None if Some(&id) < listed.last() => {}
                None => {
                    let folder = state.join(sections::FOLDER);
                    let message = format!("checkpoint {id} needs a file that is missing from {folder}. {REMEDY}");
                    return Err(Error::new(Code::StateDamaged, message));
                }
            }
        }
        return Ok(stored);
    }
    Err(Error::new(Code::Busy, format!("the checkpoints in {state} are replaced faster than they can be read")))
}

/// Returns `None` if the checkpoint or one of its sections is missing.
fn read(state: &Location, id: u64) -> Result<Option<Checkpoint>> {
    let Some(bytes) = file(state, id).read()? else { return Ok(None) };
    let mut json = sealed::decode(KIND, &bytes, REMEDY)?;
    if !sections::fill(&mut json, state)? {
        return Ok(None);
    }
    Ok(Some(serde_json::from_value(json)?))
}

pub fn newest(state: &Location) -> Result<Option<Checkpoint>> {
    Ok(stored(state)?.pop())
}

fn file(state: &Location, id: u64) -> Location {
    state.join(FOLDER).join(&format!("{id:020}{EXTENSION}"))
}

fn id_of(name: &str) -> Option<u64> {
    name.strip_suffix(EXTENSION)?.parse().ok()
}

pub fn ids(state: &Location) -> Result<Vec<u64>> {
    Ok(state.join(FOLDER).list()?.iter().filter_map(|name| id_of(name)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(folder: &Path) -> Result<Store> {
        let state = Location::Local(folder.to_owned());
        Store::open(&state, Lease::take(&state)?)
    }

    fn store_next(store: &Store) -> Result<u64> {
        let mut checkpoint = Checkpoint::first(store.next_id(), "p");
        store.store(&mut checkpoint, &[]).map(|_| checkpoint.id)
    }

    #[test]
    fn ids_go_on_rising_after_removal_and_reopening() {
        let folder = tempfile::tempdir().unwrap();
        let store = open(folder.path()).unwrap();
        let [_, second, _] = [(); 3].map(|()| store_next(&store).unwrap());
        store.remove_before(second).unwrap();
        assert!(open(folder.path()).err().unwrap().to_string().contains("another instance"));
        drop(store);
        let store = open(folder.path()).unwrap();
        assert_eq!(store_next(&store).unwrap(), 4);
        assert_eq!(store.load().unwrap().iter().map(|checkpoint| checkpoint.id).collect::<Vec<_>>(), [2, 3, 4]);
    }

    #[test]
    fn an_instance_whose_lock_failed_stops_at_the_others_checkpoint() {
        let folder = tempfile::tempdir().unwrap();
        let stale = open(folder.path()).unwrap();
        std::fs::remove_file(folder.path().join("lock")).unwrap();
        let successor = open(folder.path()).unwrap();
        store_next(&successor).unwrap();
        successor.remove_before(store_next(&successor).unwrap()).unwrap();
        assert!(stale.load().is_err());
        assert!(store_next(&stale).unwrap_err().to_string().contains("later checkpoint"));
    }
}
