//! The source's own keyed state, for the index of cascades and the rows of prepared XA transactions.
//!
//! **Invariant.** Each user has a [`Space`] of keys to itself, whose number is never given out again.
//!
//! **Crashes.** A checkpoint holds the store as it was at its position. A space that it holds and nothing uses is emptied.

use std::collections::BTreeSet;
use std::path::PathBuf;

use pipeline_api::{Result, SourceContext};
use pipeline_state::bytes::{Key, Value, concat, successor};
use pipeline_state::{KeyRange, StateConfig, StateStore, StoredState, remove_unused_files};
use serde::{Deserialize, Serialize};

const MEMORY_BYTES: usize = 64 << 20;

/// The keys that start with one number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Space(u32);

impl Space {
    pub fn key(self, tag: u8, rest: &[u8]) -> Key {
        concat(&[&self.0.to_be_bytes(), &[tag], rest])
    }
}

/// The store as a checkpoint holds it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedStore {
    files: StoredState,
    /// The spaces that may have keys.
    spaces: BTreeSet<Space>,
    last_space: u32,
}

impl SavedStore {
    pub fn is_unused(&self) -> bool {
        self.last_space == 0
    }
}

pub struct Store {
    pub entries: StateStore,
    saved: SavedStore,
    folder: PathBuf,
    /// The spaces that are being emptied, each with the key at which that goes on.
    discarded: Vec<(Space, Key)>,
}

impl Store {
    /// Any space that is not in `used` is discarded.
    pub fn open(context: &SourceContext, saved: SavedStore, used: &[Space]) -> Result<Self> {
        let folder = context.store_folder.to_owned();
        let memory = context.budget.part(MEMORY_BYTES) + context.budget.surplus() / 8;
        let config = StateConfig { is_checkpointed: true, ..StateConfig::scratch(&folder, memory) };
        let entries = StateStore::open(config, None, Some(&saved.files))?;

        let unused: Vec<Space> = saved.spaces.iter().copied().filter(|space| !used.contains(space)).collect();
        let mut store = Self { entries, saved, folder, discarded: Vec::new() };
        unused.into_iter().for_each(|space| store.discard(space));
        Ok(store)
    }

    pub fn new_space(&mut self) -> Space {
        self.saved.last_space += 1;
        let space = Space(self.saved.last_space);
        self.saved.spaces.insert(space);
        space
    }

    /// Leaves the space to [`Self::sweep`].
    pub fn discard(&mut self, space: Space) {
        self.discarded.push((space, space.key(0, &[])));
    }

    pub fn has_discarded_keys(&self) -> bool {
        !self.discarded.is_empty()
    }

    /// Removes a bounded number of discarded keys.
    pub fn sweep(&mut self) -> Result<()> {
        let Some((space, from)) = self.discarded.pop() else { return Ok(()) };
        let range = KeyRange { prefix: &space.0.to_be_bytes(), from: &from };
        let page = self.entries.page(range, usize::MAX, |_, _| true)?;
        match page.last() {
            Some((last, _)) => self.discarded.push((space, successor(last))),
            None => drop(self.saved.spaces.remove(&space)),
        }
        page.iter().try_for_each(|(key, _)| self.entries.remove(key))
    }

    /// Makes all entries durable, and returns what a checkpoint must hold.
    pub fn checkpoint(&mut self) -> Result<SavedStore> {
        let sealed = self.entries.checkpoint()?;
        for file in &sealed.unsynced {
            file.sync()?;
        }
        self.saved.files = sealed.stored;
        Ok(self.saved.clone())
    }

    /// Removes the files that only earlier checkpoints have needed, now that the latest is committed.
    pub fn confirm(&self) {
        let needed: Vec<&str> = self.entries.files().chain(self.saved.files.files()).collect();
        remove_unused_files(&self.folder, &needed);
    }
}

/// Binlog events in their order, in a space of their own. Checkpoints store this.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct KeptEvents {
    pub space: Space,
    count: u64,
}

impl KeptEvents {
    pub fn new(store: &mut Store) -> Self {
        Self { space: store.new_space(), count: 0 }
    }

    pub fn push(&mut self, store: &mut Store, event_type: u8, body: &[u8]) -> Result<()> {
        store.entries.put(&self.space.key(0, &self.count.to_be_bytes()), &[&[event_type], body].concat())?;
        self.count += 1;
        Ok(())
    }

    /// The event's type, followed by its body. It is empty after the last event.
    pub fn get(&self, store: &Store, number: u64) -> Result<Value> {
        store.entries.get(&self.space.key(0, &number.to_be_bytes()))
    }
}
