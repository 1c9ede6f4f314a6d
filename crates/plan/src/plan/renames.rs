//! Lets the sinks rename their table when the source's has been renamed.
//!
//! **Invariant.** A sink is asked to rename a table only if the new name's rules would have made exactly its rows.
//!
//! **Crashes.** The source tells of a rename until a checkpoint follows the start of the sinks, which can be repeated.

use std::collections::BTreeSet;
use std::sync::Arc;

use pipeline_api::{Contents, Rename, TableId, TableSchema};

use super::history::History;
use super::program::Plan;
use super::topology::Target;
use crate::config::{Pipeline, SinkBlock};

/// A target whose rows some sinks have under another id.
#[derive(Debug, Clone)]
pub(super) struct RenamedTarget {
    from: TableId,
    /// The keys of the sinks that are to rename it.
    sinks: BTreeSet<String>,
    /// Its rows are read even if those sinks do rename it.
    is_read: bool,
}

impl Plan {
    /// Returns whether any sink is to rename a table. With `needs_read`, its re-snapshot has a cause of its own.
    pub fn rename(&mut self, pipeline: &Pipeline, previous: &History, rename: &Rename, needs_read: bool) -> bool {
        let Some((from, to)) = self.renamed_target(pipeline, previous, rename) else { return false };
        let sinks = self.topology.targets[&to].sinks.iter().map(|&index| &pipeline.sinks[index]);
        let lasting: Vec<&SinkBlock> =
            sinks.filter(|sink| sink.config.properties().contents != Contents::Nothing).collect();

        let can_rename = |sink: &&SinkBlock| {
            sink.config.can_rename()
                && previous.sink_schema(sink, &from).is_some()
                && previous.sink_schema(sink, &to).is_none()
        };
        let is_everywhere = lasting.iter().all(can_rename);
        let is_read = needs_read || !is_everywhere;
        // A snapshot would add its rows to a history a second time.
        let renaming = lasting.into_iter().filter(can_rename);
        let sinks: BTreeSet<String> = renaming
            .filter(|sink| !is_read || sink.config.properties().keeps_rows())
            .map(|sink| sink.key.clone())
            .collect();
        if sinks.is_empty() {
            return false;
        }

        for (_, schemas) in self.history.sink_schemas.iter_mut().filter(|(key, _)| sinks.contains(*key)) {
            if let Some(mut schema) = schemas.remove(&from) {
                Arc::make_mut(&mut schema.output).id = to.clone();
                schemas.insert(to.clone(), schema);
            }
        }
        self.renames.insert(to, RenamedTarget { from, sinks, is_read });
        true
    }

    /// The old and the new name's only targets, if the old one has just the rows that the new one should have.
    fn renamed_target(&self, pipeline: &Pipeline, previous: &History, rename: &Rename) -> Option<(TableId, TableId)> {
        let stream = self.topology.streams.get(&rename.to).filter(|stream| !stream.is_read())?;
        let table = self.table_plans.get(&rename.to)?;
        let (_, [from]) = previous.streams().find(|(id, _)| **id == rename.from)? else { return None };
        let [to] = &stream.targets[..] else { return None };

        let rule =
            |history: &History, id| history.records.get(id).map(|record| record.rows.clone()).unwrap_or_default();
        let is_made_alike = rule(previous, &rename.from) == rule(&self.history, &rename.to)
            && table.transform.as_ref().is_none_or(|transform| !transform.reads_constants())
            && table.is_append_only == pipeline.source.table_properties(&rename.from).is_append_only;
        let old_schema = TableSchema { id: to.clone(), ..(**previous.targets.get(from)?).clone() };
        let is_free = !self.topology.targets.contains_key(from);
        let is_whole = !previous.merged.contains(from) && !self.history.merged.contains(to);

        let is_same = is_made_alike && old_schema == **self.history.targets.get(to)?;
        (is_same && is_free && is_whole).then(|| (from.clone(), to.clone()))
    }

    /// See [`pipeline_api::SinkTable::renamed_from`].
    pub(super) fn renamed_from(&self, sink: &SinkBlock, id: &TableId) -> Option<TableId> {
        self.renames.get(id).filter(|renamed| renamed.sinks.contains(&sink.key)).map(|renamed| renamed.from.clone())
    }

    pub fn has_renames(&self) -> bool {
        !self.renames.is_empty()
    }

    /// The targets that need no snapshot if every sink that is asked to does rename them.
    pub fn renamed_everywhere(&self) -> impl Iterator<Item = (&TableId, &Target)> {
        let ids = self.renames.iter().filter(|(_, renamed)| !renamed.is_read).map(|(id, _)| id);
        ids.map(|id| (id, &self.topology.targets[id]))
    }

    /// The rebuilds that go on under a new name, each with its entry for [`History::rebuilds`].
    pub(super) fn renamed_rebuilds(&self, previous: &History) -> Vec<(TableId, i64)> {
        let rebuild =
            |(to, renamed): (&TableId, &RenamedTarget)| Some((to.clone(), *previous.rebuilds.get(&renamed.from)?));
        self.renames.iter().filter_map(rebuild).collect()
    }

    /// Whether a sink that renames this target gets a re-snapshot of it too.
    pub(super) fn is_renamed_and_read(&self, id: &TableId) -> bool {
        self.renames.get(id).is_some_and(|renamed| renamed.is_read)
    }
}
