//! Reads several sorted layers of a store as one.

use pipeline_api::Result;
use smallvec::SmallVec;

use super::pages::SortedEntries;
use super::run::RunCursor;
use crate::bytes::compare;

type EntryRef<'a> = (&'a [u8], &'a [u8]);

pub type Layers<'a> = SmallVec<[Layer<'a>; 3]>;

/// A place in one layer.
pub enum Layer<'a> {
    Memory { current: Option<EntryRef<'a>>, rest: SortedEntries<'a> },
    Run(RunCursor<'a>),
}

impl<'a> Layer<'a> {
    pub fn of_memory(mut entries: SortedEntries<'a>) -> Self {
        Self::Memory { current: entries.next(), rest: entries }
    }

    #[inline]
    fn entry(&self) -> Option<EntryRef<'_>> {
        match self {
            Self::Memory { current, .. } => *current,
            Self::Run(cursor) => cursor.entry(),
        }
    }

    #[inline]
    fn advance(&mut self) -> Result<()> {
        match self {
            Self::Memory { current, rest } => *current = rest.next(),
            Self::Run(cursor) => cursor.advance()?,
        }
        Ok(())
    }
}

/// Visits each key in order, for as long as `visit` returns true. Its value is that of the first layer which has the
/// key, and is empty for a removal.
pub fn merge(layers: &mut [Layer], mut visit: impl FnMut(&[u8], &[u8]) -> Result<bool>) -> Result<()> {
    loop {
        let keys = layers.iter().enumerate().filter_map(|(place, layer)| Some((layer.entry()?.0, place)));
        let Some((_, place)) = keys.min_by(|(first, _), (second, _)| compare(first, second)) else { return Ok(()) };
        let Some((first, older)) = layers[place..].split_first_mut() else { return Ok(()) };
        let Some((key, value)) = first.entry() else { return Ok(()) };
        if !visit(key, value)? {
            return Ok(());
        }
        for layer in older {
            if layer.entry().is_some_and(|(other, _)| compare(other, key).is_eq()) {
                layer.advance()?;
            }
        }
        first.advance()?;
    }
}
