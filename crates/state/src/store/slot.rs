//! A value in memory, with what the log and the disk know of its key.
//!
//! **Invariant.** A slot with an empty value stays only to hide a value on disk. A removal is logged at once, so it needs
//! no slot until the next checkpoint.

use pipeline_api::Result;

use super::log::Log;
use crate::bytes::Value;

pub struct Slot {
    pub value: Value,
    pub marks: Marks,
}

#[derive(Clone, Copy, Default)]
pub struct Marks {
    /// The value has changed since the log last took it.
    pub is_dirty: bool,
    /// The log may hold a value for the key.
    pub is_logged: bool,
    /// The disk may hold a value for the key. That matters only to a removal, so a write need not find it out.
    pub is_on_disk: Option<bool>,
}

/// The entries that have left memory.
pub trait Older {
    /// If this is false, the key has no value there.
    fn may_have(&self, key: &[u8]) -> Result<bool>;
}

/// What a write needs beside its slot.
pub struct Write<'a, O> {
    pub key: &'a [u8],
    pub log: &'a mut Log,
    pub older: &'a O,
}

impl Slot {
    #[inline]
    pub fn is_needed(&self) -> bool {
        self.marks.is_on_disk != Some(false) || !self.value.is_empty()
    }

    /// Changes the value, and returns what `change` returns.
    #[inline]
    pub fn change<T>(&mut self, write: Write<impl Older>, change: impl FnOnce(&mut Value) -> T) -> Result<T> {
        let outcome = change(&mut self.value);
        self.marks.is_dirty = !self.value.is_empty();
        if self.value.is_empty() {
            self.marks.note_removal(write)?;
        }
        Ok(outcome)
    }
}

impl Marks {
    fn note_removal(&mut self, write: Write<impl Older>) -> Result<()> {
        if self.is_on_disk.is_none() {
            let is_on_disk = write.older.may_have(write.key)?;
            self.is_on_disk = Some(is_on_disk);
            self.is_logged |= is_on_disk;
        }
        if std::mem::take(&mut self.is_logged) { write.log.append(write.key, &[]) } else { Ok(()) }
    }

    #[inline]
    pub fn log_if_dirty(&mut self, log: &mut Log, key: &[u8], value: &[u8]) -> Result<()> {
        if !std::mem::take(&mut self.is_dirty) {
            return Ok(());
        }
        self.is_logged = true;
        log.append(key, value)
    }
}
