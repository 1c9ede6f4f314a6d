//! Tables that an error of their own has taken out of the pipeline.
//!
//! The source treats a paused table as if the file had excluded it. So its log is released, and it comes back through a
//! re-snapshot. Where that would not bring back what it has missed, the source goes on, and the engine spools its events.

use std::collections::BTreeSet;

use pipeline_api::TableId;
use serde::{Deserialize, Serialize};

use super::renewal::Renewal;
use super::topology::{Origin, Topology};
use crate::config::Pipeline;

/// Checkpoints and requests store this.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    /// The source's tables, which go and come back together.
    pub tables: BTreeSet<TableId>,
    /// The tables that windows and joins make of them.
    pub derived: BTreeSet<TableId>,
    pub cause: String,
    pub fix: Option<String>,
    /// The checks of a start show the cause, and so can tell when it is gone.
    pub is_checked: bool,
    /// The events of its one table wait in the state.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_spooled: bool,
}

impl Pause {
    /// The pause for an error of the table `id`, which may be one before or after the routes. An error says why the
    /// tables cannot be paused.
    pub fn of(pipeline: &Pipeline, topology: &Topology, id: &TableId) -> Result<Self, &'static str> {
        if pipeline.source.properties().is_stateless() {
            return Err("its source keeps no state");
        }
        let origins = topology.targets.get(id).map(|target| target.origins.clone()).unwrap_or_default();
        let own = topology.streams.contains_key(id).then(|| id.clone());
        let named = Vec::from_iter(origins.into_iter().chain(own));
        let mut tied = Vec::from_iter(named.iter().flat_map(|id| Renewal::tied_sources(pipeline, topology, id)));
        tied.extend(named.is_empty().then(|| pipeline.sources.of(id)));
        let mut is_spooled = !tied.iter().all(|source| source.properties.starts_whole());
        if is_spooled && tied.iter().any(|source| source.name != tied[0].name) {
            return Err("it is read together with a table of another source, and no snapshot would bring both back");
        }
        let is_branched = |id: &TableId| topology.branch(id).is_some() || !topology.streams[id].branches.is_empty();
        if is_spooled && named.iter().any(is_branched) {
            return Err("its changes must stay in order with those that a named transform makes");
        }
        let group = Renewal::of(pipeline, topology, named).tables;

        for (id, stream) in group.iter().map(|id| (id, &topology.streams[id])) {
            let is_append_only = stream.origin.is_source() && pipeline.source.table_properties(id).is_append_only;
            let rule = stream.origin.transform().map(|index| &pipeline.transforms[index].rule);
            let mut sinks = stream.targets.iter().flat_map(|target| &topology.targets[target].sinks);
            if stream.origin == Origin::DeadLetters {
                return Err("it takes the failed rows of every table");
            }
            is_spooled |= is_append_only
                || rule.is_some_and(|rule| rule.is_soft_delete)
                || sinks.any(|&sink| pipeline.sinks[sink].config.properties().needs_every_change);
        }
        let mut targets = group.iter().flat_map(|id| &topology.streams[id].targets);
        if is_spooled && (group.len() > 1 || targets.any(|target| topology.targets[target].origins.len() > 1)) {
            return Err(
                "no snapshot would bring back its changes, and they must stay in order with those of other tables",
            );
        }

        let (mut tables, derived): (BTreeSet<_>, _) =
            group.into_iter().partition(|id| topology.streams[id].origin.is_source());
        if tables.is_empty() {
            // The source has met the error before the table got into a plan.
            tables.insert(id.clone());
        }
        Ok(Self { tables, derived, cause: String::new(), fix: None, is_checked: false, is_spooled })
    }

    /// The source's tables whose events these pauses spool.
    pub fn spooled(pauses: &[Self]) -> BTreeSet<TableId> {
        pauses.iter().filter(|pause| pause.is_spooled).flat_map(|pause| &pause.tables).cloned().collect()
    }

    pub fn has(&self, id: &TableId) -> bool {
        self.tables.contains(id) || self.derived.contains(id)
    }

    /// Coming back resets the windows and joins, and so is left to the user if there are any.
    pub fn ends_by_itself(&self) -> bool {
        self.is_checked && self.derived.is_empty()
    }

    /// The fix for the cause, and the way back.
    pub fn advice(&self) -> String {
        let way_back = match self.tables.first() {
            Some(_) if self.is_spooled && !self.ends_by_itself() => {
                "start the pipeline again. Its changes wait until then".to_owned()
            }
            Some(table) if !self.ends_by_itself() => format!("`pipeline resnapshot FILE {table}` brings it back"),
            _ => "it comes back by itself".to_owned(),
        };
        match &self.fix {
            Some(fix) => format!("{fix}\nThen {way_back}"),
            None => format!("once the cause is gone, {way_back}"),
        }
    }
}
