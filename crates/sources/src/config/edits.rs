//! What an edit of the list means for a stored state.

use std::collections::BTreeSet;

use pipeline_api::{Code, Place, Problem, Result, SourceState, TableId};

use super::Sources;
use crate::state::{Entry, ListState, is_of_list};

/// A table that the sinks can get whole only through a new copy, because the file has changed where it comes from.
pub struct Move {
    pub table: TableId,
    pub place: Place,
    pub message: String,
}

impl Sources {
    /// The error for a state that the file's sources cannot go on from, whatever the user allows.
    pub fn mismatch(&self, saved: &SourceState) -> Option<Problem> {
        let state = ListState::load(saved, &self.blocks).ok()?;
        let error = |message: String, place| Problem::error(message).with_code(Code::StateMismatch).at(place);
        if !self.is_list() {
            let names = Vec::from_iter(state.entries.into_keys()).join(", ");
            let problem = error(format!("the state is that of a list of sources: {names}"), self.first().place);
            return is_of_list(&saved.position)
                .then(|| problem.fix("keep `source` a list, with the name that each had"));
        }

        self.blocks.iter().find_map(|block| {
            let name = &block.name;
            let origin = state.entries.get(name)?.origin.as_ref()?;
            if origin.type_name != block.type_name {
                let problem = error(format!("source {name} was of type {}", origin.type_name), block.place);
                return Some(problem.fix("give the new source a name of its own"));
            }
            let has_other_defaults = origin.label != block.label && origin.identity != block.config.identity();
            has_other_defaults.then(|| {
                let message = format!("source {name} was {}, and is now {}", origin.identity, block.config.identity());
                let fix = "only the first source of a type has the pipeline's name as its default. Write the former name \
                           into this block as `slot.name`, or put the sources back in their order";
                error(message, block.place).fix(fix)
            })
        })
    }

    /// A sentence for each source that the state has, and the file no longer.
    pub fn removals(&self, saved: &SourceState) -> Vec<String> {
        let mut state = self.list_state(saved);
        state.entries.retain(|name, entry| self.named(name).is_none() && !entry.position.is_null());
        let describe = |(name, entry): (String, Entry)| {
            let message = format!("source {name} is gone from the file, so its position would be dropped");
            match entry.origin.and_then(|origin| origin.left_behind) {
                Some(left_behind) => format!("{message}. On its server, {left_behind}"),
                None => message,
            }
        };
        state.entries.into_iter().map(describe).collect()
    }

    /// Those of `tables` that have moved. `captured` are the tables that the state's plan has, and `has_delivered`
    /// tells those that the sinks have ever had.
    pub fn moves<'a>(
        &self,
        saved: &SourceState,
        captured: &BTreeSet<TableId>,
        has_delivered: impl Fn(&TableId) -> bool,
        tables: impl Iterator<Item = &'a TableId>,
    ) -> Vec<Move> {
        let state = self.list_state(saved);
        let mut origins = Vec::new();
        for (name, entry) in state.entries.iter().filter(|(_, entry)| !entry.position.is_null()) {
            let ids: BTreeSet<TableId> = match entry.known() {
                Ok(Some(known)) => known.ids().map(|id| entry.prefix().outer(id)).collect(),
                _ => captured.clone(),
            };
            origins.push((name, entry, ids));
        }

        let find_move = |id: &TableId| {
            let block = self.of(id);
            let name = &block.name;
            let message = origins.iter().find_map(|(earlier, entry, ids)| {
                if *earlier == name && *entry.prefix() != block.prefix {
                    Some(format!("source {name} has another `table-id.prefix`, so {id} would lack its earlier rows"))
                } else if *earlier != name && ids.contains(id) {
                    Some(format!("{id} has come from source {earlier}, and source {name} would read it anew"))
                } else {
                    None
                }
            });
            // A snapshot replaces the earlier rows, and a log that is read again would add to them.
            let is_new = !origins.is_empty() && origins.iter().all(|(earlier, ..)| *earlier != name);
            let comes_back = is_new && !block.properties.starts_whole() && has_delivered(id);
            let message = message.or_else(|| {
                comes_back.then(|| format!("the sinks have had {id} before, and source {name} would read it anew"))
            })?;
            Some(Move { table: id.clone(), place: block.place, message })
        };
        tables.filter_map(find_move).collect()
    }

    /// The names of the sources that have been added since the state was stored.
    pub fn additions(&self, saved: &SourceState) -> BTreeSet<String> {
        let state = self.list_state(saved);
        let names = self.blocks.iter().map(|block| block.name.clone());
        names.filter(|name| self.is_list() && !state.entries.contains_key(name)).collect()
    }

    /// The state as the owner of whatever these new sources have created on their servers.
    pub fn with_claims(&self, saved: &SourceState, names: &BTreeSet<String>) -> Result<SourceState> {
        if self.additions(saved).is_disjoint(names) {
            return Ok(saved.clone());
        }
        let mut state = ListState::load(saved, &self.blocks)?;
        for name in names {
            state.entries.entry(name.clone()).or_default();
        }
        state.store()
    }

    /// Does as [`pipeline_api::SourceConfig::abandon_log`] for the sources with these names.
    pub fn abandon_logs(&self, saved: &SourceState, names: &BTreeSet<String>) -> Result<SourceState> {
        if names.is_empty() || !self.is_list() {
            return Ok(saved.clone());
        }
        self.with_states(saved, |block, own| match names.contains(&block.name) {
            true => block.config.abandon_log(own),
            false => Ok(own.clone()),
        })
    }

    /// It is empty for a single source, and for a state that an inspection reports as damaged.
    fn list_state(&self, saved: &SourceState) -> ListState {
        if self.is_list() { ListState::load(saved, &self.blocks).unwrap_or_default() } else { ListState::default() }
    }
}
