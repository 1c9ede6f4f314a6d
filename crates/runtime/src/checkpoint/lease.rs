//! What makes one instance the owner of a state.
//!
//! **Invariant.** A local folder has a lock, which the system releases when its process ends. On S3, the instance with
//! the last entry in `owners/` owns the state, and an entry is created only if its number is free. An owner lists the
//! entries after storing each checkpoint, and a new one lists the checkpoints after creating its entry. So either the
//! old owner stops before it commits a checkpoint, or the new one knows of that checkpoint.
//!
//! **Crashes.** An entry needs no release. The next instance adds one after it.

use std::fs::{File, TryLockError};
use std::io::{self, Seek, Write};
use std::path::Path;
use std::time::Duration;

use pipeline_api::{Code, Error, Result};
use pipeline_storage::{Location, create_folder, unless_missing};

pub const OWNERS: &str = "owners";
pub const LOCK: &str = "lock";

pub enum Lease {
    /// The lock on a local folder.
    Lock { _file: File },
    /// The number of an entry in a bucket's `owners/`.
    Entry(u64),
}

fn entry(state: &Location, number: u64) -> Location {
    state.join(OWNERS).join(&format!("{number:020}"))
}

/// The number of the last entry. It is zero if there has been none, and for a local folder.
pub fn last_owner(state: &Location) -> Result<u64> {
    Ok(state.join(OWNERS).list()?.iter().filter_map(|name| name.parse().ok()).max().unwrap_or(0))
}

pub fn is_locked(folder: &Path) -> Result<bool> {
    let path = folder.join(LOCK);
    let file = unless_missing(File::open(&path)).map_err(|cause| Error::io("open", &path, cause))?;
    Ok(file.is_some_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))))
}

impl Lease {
    /// Takes over a state on S3, and is refused a local one that is in use.
    pub fn take(state: &Location) -> Result<Self> {
        // A command that looks at the lock has it for a moment.
        for _ in 0..10 {
            match Self::succeed(state, last_owner(state)?)? {
                Some(lease) => return Ok(lease),
                None => std::thread::sleep(Duration::from_millis(20)),
            }
        }
        let process = state.join(LOCK).read()?.unwrap_or_default();
        let process = String::from_utf8_lossy(&process);
        Err(Error::new(
            Code::AlreadyRunning,
            format!(
                "another instance, process {}, is running on the state in {state}. Stop it first, or wait for it with `--standby`",
                process.trim()
            ),
        ))
    }

    /// Returns `None` if the folder is locked, or if another instance has come after `predecessor`.
    pub fn succeed(state: &Location, predecessor: u64) -> Result<Option<Self>> {
        Self::succeed_as(state, predecessor, uuid::Uuid::new_v4())
    }

    /// Does as [`Self::succeed`]. A later try with the same `claim` takes the entry of an earlier one for its own.
    pub fn succeed_as(state: &Location, predecessor: u64, claim: uuid::Uuid) -> Result<Option<Self>> {
        if let Some(folder) = state.local() {
            return lock(folder).map_err(|cause| Error::io("lock", folder, cause));
        }
        let number = predecessor + 1;
        let is_created = entry(state, number).create(claim.to_string().as_bytes())?;
        if !is_created || last_owner(state)? != number {
            return Ok(None);
        }
        // Everything rests on conditional writes, so the server must show that it refuses a second one.
        if entry(state, number).create(b"another owner")? {
            return Err(Error::new(
                Code::ServerSetting,
                format!("the server of {state} ignores If-None-Match, so it cannot hold state"),
            ));
        }
        entry(state, predecessor).remove()?;
        Ok(Some(Self::Entry(number)))
    }

    pub fn number(&self) -> u64 {
        if let Self::Entry(number) = self { *number } else { 0 }
    }

    /// Fails if another instance has taken over.
    pub fn check(&self, state: &Location) -> Result<()> {
        match self {
            Self::Entry(number) if last_owner(state)? != *number => Err(Self::lost(state)),
            _ => Ok(()),
        }
    }

    /// The error of an instance that has been replaced.
    pub fn lost(state: &Location) -> Error {
        Error::new(Code::Fenced, format!("another instance has taken over the state in {state}, so this one stops"))
    }
}

fn lock(folder: &Path) -> io::Result<Option<Lease>> {
    create_folder(folder)?;
    let mut file = File::options().create(true).truncate(false).write(true).open(folder.join(LOCK))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        locked => locked?,
    }
    file.set_len(0)?;
    file.rewind()?;
    writeln!(file, "{}", std::process::id())?;
    Ok(Some(Lease::Lock { _file: file }))
}
