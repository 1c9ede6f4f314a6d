//! Keeps the large [sections](Section) of checkpoints in files of their own, so that a checkpoint writes what has changed.
//!
//! **Invariant.** A section's file never changes. It is stored before the first checkpoint that names it, and removed
//! after the last.
//!
//! **Crashes.** A file that no checkpoint names is removed after the next run's first commit.

use std::collections::{BTreeMap, HashSet};

use pipeline_api::section::{self, Section};
use pipeline_api::{Error, Result};
use pipeline_storage::Location;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::contents::REMEDY;
use super::sealed;

pub const FOLDER: &str = "sections";
const KIND: &str = "section";
/// The field of a stored checkpoint that lists the files which it needs.
const FIELD: &str = "sections";
/// A file for less than this would cost more than it saves.
const SMALLEST_FILE: usize = 4 << 10;

pub struct SectionFiles {
    folder: Location,
    /// Only these are ever removed, so an owner that has been replaced leaves its successor's alone.
    names: HashSet<String>,
    /// The sections of the last checkpoint, whether or not they have a file.
    latest: HashSet<Uuid>,
}

impl SectionFiles {
    pub fn open(state: &Location) -> Result<Self> {
        let folder = state.join(FOLDER);
        Ok(Self { names: folder.list()?.into_iter().collect(), folder, latest: HashSet::new() })
    }

    /// Gives a file to each large section that the last checkpoint had too, and puts the others into `checkpoint` itself.
    /// Returns the bytes that were written.
    pub fn lay_out(&mut self, checkpoint: &mut Value, sections: &[Section]) -> Result<u64> {
        let used = section::used(checkpoint, sections).into_iter().map(|section| (section.id, section.clone()));
        let used: BTreeMap<Uuid, Section> = used.collect();
        let earlier = std::mem::replace(&mut self.latest, used.keys().copied().collect());
        let is_lasting = |section: &Section| section.json.get().len() >= SMALLEST_FILE && earlier.contains(&section.id);
        let (filed, inline): (Vec<Section>, Vec<Section>) = used.into_values().partition(is_lasting);

        let mut written = 0;
        for section in &filed {
            let name = section.id.to_string();
            if !self.names.contains(&name) {
                let bytes = sealed::encode(KIND, &section.json)?;
                self.folder.join(&name).create(&bytes)?;
                self.names.insert(name);
                written += bytes.len() as u64;
            }
        }
        section::expand(checkpoint, &inline)?;
        if !filed.is_empty() {
            checkpoint[FIELD] = filed.iter().map(|section| section.id.to_string()).collect();
        }
        Ok(written)
    }

    /// Removes the files that the last checkpoint does not need.
    pub fn remove_unused(&mut self) -> Result<()> {
        let is_unused = |name: &&String| !name.parse().is_ok_and(|id| self.latest.contains(&id));
        for name in self.names.iter().filter(is_unused).cloned().collect::<Vec<_>>() {
            self.folder.join(&name).remove()?;
            self.names.remove(&name);
        }
        Ok(())
    }
}

/// Puts a stored checkpoint's sections back into it. Returns `false` if a file is missing.
pub fn fill(checkpoint: &mut Value, state: &Location) -> Result<bool> {
    let Some(ids) = checkpoint.get(FIELD) else { return Ok(true) };
    let mut sections = Vec::new();
    for id in Vec::<Uuid>::deserialize(ids)? {
        let file = state.join(FOLDER).join(&id.to_string());
        let Some(bytes) = file.read()? else { return Ok(false) };
        let json: Box<RawValue> = sealed::decode(KIND, &bytes, REMEDY).map_err(|error: Error| error.within(&file))?;
        sections.push(Section { id, json: json.into() });
    }
    section::expand(checkpoint, &sections)?;
    Ok(true)
}
