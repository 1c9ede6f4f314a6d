//! A copy of a state that needs nothing else, taken from outside whether or not the pipeline is running.
//!
//! **Invariant.** It has every checkpoint that could count at one moment, with their files. Which of them counts is
//! decided when it is restored, as after a crash.
//!
//! **Crashes.** Its manifest is written last, so a folder that lacks one is no savepoint.

use std::collections::HashSet;

use pipeline_api::{Code, Error, Result, now_micros};
use pipeline_storage::Location;
use serde::{Deserialize, Serialize};

use super::files::{self, KnownPieces, PIECES, Piece};
use super::{Checkpoint, sealed, store};

const KIND: &str = "savepoint";
const ATTEMPTS: usize = 50;

#[derive(Debug, Serialize, Deserialize)]
pub struct Savepoint {
    /// When the savepoint was taken, in microseconds since 1970.
    pub taken_at: i64,
    /// What makes the source keep its log from here on.
    pub kept_log: Option<String>,
    /// The oldest checkpoint comes first, and there is at least one.
    pub checkpoints: Vec<Checkpoint>,
}

/// The stored checkpoints that may count. An owner that had been replaced may have left another, whose files are gone.
fn candidates(state: &Location) -> Result<Vec<Checkpoint>> {
    let mut stored = store::stored(state)?;
    if let Some(&Checkpoint { id, follows: Some(previous), .. }) = stored.last() {
        stored.retain(|checkpoint| [previous, id].contains(&checkpoint.id));
    }
    Ok(stored)
}

impl Savepoint {
    /// Fails unless a savepoint could be taken to `target`.
    pub fn check_target(state: &Location, target: &Location) -> Result<()> {
        if state.is_within(target) || store::OWN_FOLDERS.iter().any(|folder| target.is_within(&state.join(folder))) {
            return Err(Error::new(
                Code::InvalidRequest,
                format!("the pipeline itself writes in {target}. Name another folder"),
            ));
        }
        if !target.list()?.is_empty() {
            return Err(Error::new(Code::InvalidRequest, format!("{target} is not empty. Name a new folder")));
        }
        if store::ids(state)?.is_empty() {
            return Err(Error::new(
                Code::InvalidRequest,
                format!("there is no checkpoint in {state}, so there is nothing to save"),
            ));
        }
        Ok(())
    }

    pub fn take(state: &Location, target: &Location, kept_log: Option<String>) -> Result<Self> {
        let mut copied = HashSet::new();
        for _ in 0..ATTEMPTS {
            let mut savepoint =
                Self { taken_at: now_micros(), kept_log: kept_log.clone(), checkpoints: candidates(state)? };
            if savepoint.checkpoints.is_empty() || !savepoint.copy_files(state, target, &mut copied)? {
                continue;
            }

            // An earlier attempt may have copied pieces that these checkpoints no longer name.
            let needed = savepoint.pieces().map(|piece| piece.id).collect();
            for id in copied.difference(&needed) {
                target.join(PIECES).join(&id.to_string()).remove()?;
            }
            if !target.join(KIND).create(&sealed::encode(KIND, &savepoint)?)? {
                return Err(Error::new(Code::InvalidRequest, format!("{target} is not empty")));
            }
            return Ok(savepoint);
        }
        Err(Error::new(
            Code::InvalidRequest,
            "the state changes faster than it can be copied. Take the savepoint with `--stop`",
        ))
    }

    /// Returns `false` if the pipeline has moved on and removed some of the files.
    fn copy_files(&mut self, state: &Location, target: &Location, copied: &mut HashSet<uuid::Uuid>) -> Result<bool> {
        // A file goes only after the checkpoints that need it.
        let oldest = self.checkpoints[0].id;
        let is_current = || store::ids(state).map(|ids| ids.contains(&oldest));
        if let Some(folder) = state.local() {
            let open = files::open_all(folder)?;
            if !is_current()? {
                return Ok(false);
            }
            let files: Vec<_> =
                open.iter().map(|file| file.attach(target, &[], KnownPieces::Current)).collect::<Result<_>>()?;
            self.checkpoints.iter_mut().for_each(|checkpoint| checkpoint.files.clone_from(&files));
            return Ok(true);
        }
        for piece in self.pieces() {
            if copied.contains(&piece.id) {
                continue;
            }
            let bytes = piece.read(state);
            if bytes.is_err() && !is_current()? {
                return Ok(false);
            }
            piece.within(target).create(&bytes?)?;
            copied.insert(piece.id);
        }
        Ok(true)
    }

    pub fn is_at(location: &Location) -> Result<bool> {
        Ok(location.join(KIND).read()?.is_some())
    }

    pub fn open(location: &Location) -> Result<Self> {
        let absent = || {
            Error::new(
                Code::NotFound,
                format!("{location} holds no savepoint. Name the folder that was given to `--to`"),
            )
        };
        let bytes = location.join(KIND).read()?.ok_or_else(absent)?;
        let savepoint = sealed::decode::<Self>(KIND, &bytes, "Use another")
            .map_err(|error| error.within(format!("savepoint {location}")))?;
        Some(savepoint).filter(|savepoint| !savepoint.checkpoints.is_empty()).ok_or_else(absent)
    }

    fn pieces(&self) -> impl Iterator<Item = &Piece> {
        let files = self.checkpoints.iter().flat_map(|checkpoint| &checkpoint.files);
        let mut seen = HashSet::new();
        files.flat_map(|file| &file.pieces).filter(move |piece| seen.insert(piece.id))
    }

    /// Reads all its files, and returns their size.
    pub fn check_files(&self, location: &Location) -> Result<u64> {
        self.pieces().map(|piece| piece.read(location).map(|_| piece.length)).sum()
    }

    pub fn newest(&self) -> &Checkpoint {
        &self.checkpoints[self.checkpoints.len() - 1]
    }

    /// The last checkpoint that every sink is known to have been given.
    pub fn committed(&self) -> &Checkpoint {
        if self.newest().amends.is_some() {
            return self.newest();
        }
        let Some(id) = self.newest().follows else { return &self.checkpoints[0] };
        self.checkpoints.iter().find(|checkpoint| checkpoint.id == id).unwrap_or(self.newest())
    }
}
