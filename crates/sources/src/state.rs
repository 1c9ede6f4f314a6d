//! The state of a list of sources, within one [`SourceState`]. Every later release must be able to read it.
//!
//! The position is `{"$sources": {NAME: POSITION}}`, and the details have an [`Entry`] under each name. Any other state is
//! that of a file with a single source, and the first of the list goes on from it.

use std::collections::BTreeMap;

use pipeline_api::section::Section;
use pipeline_api::{Result, SourceState};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::known::Known;
use crate::{Prefix, SourceBlock};

/// No connector's position has this key. A topic's name cannot hold a `$`.
const POSITIONS: &str = "$sources";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Entry {
    #[serde(skip)]
    pub position: Value,
    pub details: Value,
    /// This is absent until the source has been opened as one of a list.
    pub origin: Option<Origin>,
    /// A [`Known`], or null.
    pub known: Value,
    /// The last plan has taken in all that the source had told by this checkpoint.
    pub is_planned: bool,
    /// The source was once the file's only one, and keeps the folders and the identities of that time.
    pub was_alone: bool,
}

/// How the file had a source when its state was stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    #[serde(rename = "type")]
    pub type_name: String,
    pub prefix: Prefix,
    pub label: String,
    pub identity: String,
    /// What it keeps on its server, in words.
    pub left_behind: Option<String>,
}

#[derive(Default)]
pub struct ListState {
    pub entries: BTreeMap<String, Entry>,
    pub sections: Vec<Section>,
}

pub fn is_of_list(position: &Value) -> bool {
    position.get(POSITIONS).is_some()
}

/// One source's part of a list's position. It is null if the source has none.
pub fn position_of<'a>(position: &'a Value, blocks: &[SourceBlock], name: &str) -> &'a Value {
    match position.get(POSITIONS) {
        Some(positions) => &positions[name],
        None if blocks.first().is_some_and(|first| first.name == name) => position,
        None => &Value::Null,
    }
}

impl Origin {
    pub fn of(block: &SourceBlock) -> Self {
        Self {
            type_name: block.type_name.to_owned(),
            prefix: block.prefix.clone(),
            label: block.label.clone(),
            identity: block.config.identity(),
            left_behind: block.config.as_log_retention().map(|retention| retention.kept_objects()),
        }
    }
}

impl Entry {
    pub fn state(&self) -> SourceState {
        SourceState { position: self.position.clone(), details: self.details.clone(), ..SourceState::default() }
    }

    pub fn set_state(&mut self, state: SourceState) {
        self.position = state.position;
        self.details = state.details;
    }

    pub fn known(&self) -> Result<Option<Known>> {
        Ok(Deserialize::deserialize(&self.known)?)
    }

    pub fn prefix(&self) -> &Prefix {
        self.origin.as_ref().map_or(&Prefix::None, |origin| &origin.prefix)
    }
}

impl ListState {
    pub fn load(saved: &SourceState, blocks: &[SourceBlock]) -> Result<Self> {
        let mut entries: BTreeMap<String, Entry> = BTreeMap::new();
        if is_of_list(&saved.position) {
            entries = Deserialize::deserialize(&saved.details)?;
        } else if saved.position.is_null() {
            // A pipeline's first checkpoint owns whatever its sources create.
            entries.extend(blocks.iter().map(|block| (block.name.clone(), Entry::default())));
        } else if let Some(first) = blocks.first() {
            let entry = Entry { details: saved.details.clone(), was_alone: true, ..Entry::default() };
            entries.insert(first.name.clone(), entry);
        }
        for (name, entry) in &mut entries {
            entry.position = position_of(&saved.position, blocks, name).clone();
        }
        Ok(Self { entries, sections: saved.sections.clone() })
    }

    pub fn store(self) -> Result<SourceState> {
        let positions = BTreeMap::from_iter(self.entries.iter().map(|(name, entry)| (name, &entry.position)));
        Ok(SourceState {
            position: json!({ POSITIONS: positions }),
            details: serde_json::to_value(&self.entries)?,
            sections: self.sections,
            ..SourceState::default()
        })
    }

    /// See [`Entry::was_alone`].
    pub fn was_alone(&self, block: &SourceBlock) -> bool {
        self.entries.get(&block.name).is_some_and(|entry| entry.was_alone)
    }

    /// The state that one source is given. `whole` is the state that this was loaded from.
    pub fn state_of(&self, block: &SourceBlock, whole: &SourceState) -> Option<SourceState> {
        let state = self.entries.get(&block.name)?.state();
        Some(SourceState { paused: block.own(&whole.paused).collect(), ..state })
    }

    /// The tables with which a run can start while this source is down, if it can.
    pub fn stand_in_for(&self, block: &SourceBlock, whole: &SourceState) -> Option<Known> {
        let entry =
            self.entries.get(&block.name).filter(|entry| entry.is_planned && *entry.prefix() == block.prefix)?;
        let known = entry.known().ok()??;
        // A table that is paused, resumed or taken out of the file needs the source to know of it.
        let is_unchanged = block.own(&whole.paused).eq(known.paused.iter().cloned())
            && known.ids().all(|id| block.selects(&block.prefix.outer(id)));
        is_unchanged.then_some(known)
    }
}
