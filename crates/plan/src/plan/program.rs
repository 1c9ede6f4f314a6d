//! The compiled plan, and what the flow and the sinks ask of it.

use std::collections::{BTreeMap, BTreeSet};

use arrow_array::ArrayRef;
use pipeline_api::{
    ChangeBatch, ChangeMode, Code, Error, HeldBack, Notes, Rebuild, Result, Retention, SinkTable, SourceName, TableId,
};

use super::convert::{Casts, Converted, convert};
use super::history::History;
use super::renames::RenamedTarget;
use super::sink_schema::SinkSchema;
use super::stored::StoredPlan;
use super::table_plan::TablePlan;
use super::topology::{Target, Topology};
use crate::config::{Pipeline, SchemaChangeAction, SchemaChangeKind, SinkBlock};

/// What happens to each table while the source's tables stay as they are. Only its history is stored.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// The history with this plan in it.
    pub history: History,
    pub topology: Topology,
    /// A table that has an error, or whose columns are not known, has no entry.
    pub table_plans: BTreeMap<TableId, TablePlan>,
    /// The targets that are filled afresh.
    pub(super) renewed: BTreeSet<TableId>,
    /// The targets whose rebuild gets every row again, for a change of type.
    pub(super) restarted: BTreeSet<TableId>,
    /// The key is a target.
    pub(super) sources: BTreeMap<TableId, SourceName>,
    pub(super) notes: Notes,
    /// For each table whose rule hides columns, a digest of what that rule shows.
    pub(super) mask_digests: BTreeMap<TableId, String>,
    /// For each of those tables, see [`SinkTable::edited_columns`].
    pub(super) edited_columns: BTreeMap<TableId, Vec<String>>,
    pub(super) renames: BTreeMap<TableId, RenamedTarget>,
    /// The defaults that the sinks give their rows themselves, by the source's table and column id.
    pub(super) defaults: BTreeMap<TableId, BTreeMap<u32, ArrayRef>>,
}

impl Plan {
    pub fn store(&self) -> StoredPlan {
        self.history.store()
    }

    /// Whether the masks hold back this table of the source.
    pub fn holds_back(&self, id: &TableId) -> bool {
        self.history.masks.holds_back(id)
    }

    /// The tables that the sinks get nothing of, or not every column.
    pub fn held_back(&self) -> Vec<HeldBack> {
        let mut held_back = self.history.masks.held_back();
        for (table, table_plan) in &self.table_plans {
            let Some(transform) = &table_plan.transform else { continue };
            for column in &transform.withheld {
                held_back.push(HeldBack {
                    table: table.clone(),
                    reason: format!("its column {column} is left out, since it may be a masked one under a new name"),
                    fix: format!(
                        "name `{column}` in the projection, masked or as it is, and run with `--on-edit copy`"
                    ),
                });
            }
        }
        held_back
    }

    pub fn sink_schema(&self, sink: &SinkBlock, target: &TableId) -> Option<&SinkSchema> {
        self.history.sink_schema(sink, target)
    }

    /// The tables that a sink must hold.
    pub fn sink_tables(&self, sink: &SinkBlock) -> Vec<SinkTable> {
        self.topology.targets.iter().filter_map(|(id, target)| self.sink_table(sink, id, target)).collect()
    }

    /// Returns `None` if the sink does not get the table.
    pub fn sink_table(&self, sink: &SinkBlock, id: &TableId, target: &Target) -> Option<SinkTable> {
        let schema = self.sink_schema(sink, id)?.output.clone();
        let origins = self.origin_plans(target);

        let has_mode = |mode: ChangeMode| origins.iter().any(|origin| origin.change_mode == mode);
        // A key whose delete was not captured may be inserted again.
        let may_repeat_keys = !schema.key.is_empty() && origins.iter().any(|origin| origin.is_append_only);
        let change_mode = if may_repeat_keys || has_mode(ChangeMode::Upserts) {
            ChangeMode::Upserts
        } else if has_mode(ChangeMode::Changes) {
            ChangeMode::Changes
        } else {
            ChangeMode::Appends
        };

        let partitioned = origins.iter().find(|origin| !origin.partition_keys.is_empty());
        let partition_keys = partitioned.map(|origin| origin.partition_keys.clone()).unwrap_or_default();

        let mut unstable_columns: Vec<String> = origins.iter().flat_map(|origin| origin.unstable_columns()).collect();
        if schema.names().all(|name| unstable_columns.iter().any(|unstable| unstable == name)) {
            unstable_columns.clear();
        }
        let edited_columns = target.origins.iter().filter_map(|origin| self.edited_columns.get(origin));

        let is_rebuilt = sink.config.properties().can_rebuild && self.history.rebuilds.contains_key(id);
        let rebuild = if self.restarted.contains(id) { Rebuild::Restarted } else { Rebuild::Continued };

        let keeps_deleted_rows = origins.iter().any(|origin| origin.keeps_deleted_rows());
        // What a window or a stateless source gives again is all that its table is to have.
        let source = self.sources.get(id).cloned().unwrap_or_default();
        let is_read_again = !source.product.is_empty() && self.follows_source(target);
        let skips = |kind| is_read_again && sink.policy.action(kind) == SchemaChangeAction::Skip;
        let retention = Retention {
            truncated_rows: skips(SchemaChangeKind::TruncateTable),
            dropped_partitions: skips(SchemaChangeKind::DropPartition),
            deleted_rows: is_read_again && keeps_deleted_rows && schema.key.is_empty(),
        };

        Some(SinkTable {
            rebuild: is_rebuilt.then_some(rebuild),
            schema,
            origins: target.origins.clone(),
            origin_rows: self.origin_rows(sink, id, target),
            source,
            change_mode,
            keeps_deleted_rows,
            is_append_only: origins.iter().all(|origin| origin.is_append_only),
            retention,
            partition_keys,
            unstable_columns,
            edited_columns: edited_columns.flatten().cloned().collect(),
            renamed_from: self.renamed_from(sink, id),
            comments: self.sink_comments(sink, id, target),
            native_types: self.sink_native_types(sink, id, target),
            defaults: self.sink_defaults(sink, id, target),
            masks: self.masks_digest(&target.origins),
            is_renewed: self.renewed.contains(id),
        })
    }

    fn follows_source(&self, target: &Target) -> bool {
        let follows_source = |id| self.topology.streams[self.topology.followed(id)].origin.is_source();
        target.origins.iter().all(follows_source)
    }

    /// The plans of the tables that are routed to a target.
    pub(super) fn origin_plans(&self, target: &Target) -> Vec<&TablePlan> {
        target.origins.iter().filter_map(|origin| self.table_plans.get(origin)).collect()
    }

    /// See [`SinkTable::masks`].
    fn masks_digest(&self, origins: &[TableId]) -> String {
        let digests: BTreeSet<&str> =
            origins.iter().filter_map(|origin| self.mask_digests.get(origin)).map(String::as_str).collect();
        Vec::from_iter(digests).join(",")
    }

    /// The targets of `old` to which the routes also lead a table named `new`.
    pub fn shared_targets(&self, pipeline: &Pipeline, old: &TableId, new: &TableId) -> Vec<TableId> {
        let mut targets: Vec<TableId> = pipeline.routed_ids(new).collect();
        if targets.is_empty() {
            targets.push(new.clone());
        }
        targets.retain(|target| self.topology.streams[old].targets.contains(target));
        targets
    }

    /// Whether some sink gets the changes of several tables as those of one.
    pub fn merges(&self) -> bool {
        let mut merged = self.history.merged.iter().filter_map(|id| self.topology.targets.get(id));
        merged.any(|target| target.origins.len() > 1)
    }

    /// Turns a table's batch into a batch of one of its targets.
    pub fn route(&self, batch: &ChangeBatch, target: &TableId) -> Result<Converted> {
        let Some(schema) = self.history.targets.get(target) else {
            return Err(Error::new(Code::Internal, format!("table {target} is not in the plan")));
        };
        if !self.history.merged.contains(target) {
            return Ok(Converted::unchanged(batch, schema));
        }
        let positions = schema.names().map(|name| batch.schema.position(name));
        convert(batch, schema, positions, Casts::AnyToText)
    }
}
