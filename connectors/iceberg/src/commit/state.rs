//! The sink's part of a checkpoint. Every later release must be able to read it, so the stored names never change.

use base64::prelude::{BASE64_STANDARD, Engine};
use iceberg::spec::{
    DataFile, FormatVersion, PartitionSpec, Schema, StructType, deserialize_data_file_from_json,
    read_data_files_from_avro, serialize_data_file_to_json, write_data_files_to_avro,
};
use pipeline_api::{Code, Marker, Result, SinkTable, Sweep, TableId};
use pipeline_tables::SweepState;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::OrCode;
use crate::format::{Removals, RemovalsFile, RowIdentity};
use crate::storage::avro_names;
use crate::table::Table;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TableState {
    pub table: TableId,
    pub uuid: Uuid,
    /// The checkpoint in the table's marker before the pending commit.
    pub checkpoint: u64,
    /// The earliest checkpoint with the same rows, if later commits have only moved the marker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unchanged_since: Option<u64>,
    /// The table's commits go to a rebuild, and not to what its readers see.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rebuild: Option<KnownRebuild>,
    /// The id of the table's schema. Its current snapshot may have been made under an earlier one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema_id: Option<i32>,
    /// The origin with index zero. It owns every file that does not have the label of another.
    #[serde(flatten)]
    pub first: OriginState,
    /// The further origins that have been merged into the table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    others: Vec<OriginState>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct KnownRebuild {
    /// See [`crate::table::rebuild::StoredRebuild::emptied_by`].
    pub emptied_by: Option<i64>,
}

/// The rows that came from one source table. They have files of their own, so that its changes touch no other's rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct OriginState {
    /// This is `None` if the source table has the same id as the Iceberg table.
    #[serde(rename = "origin", default, skip_serializing_if = "Option::is_none")]
    id: Option<TableId>,
    #[serde(flatten)]
    pub sweep: SweepState,
    /// The source table has been dropped, and its rows with it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dropped: bool,
    /// The removals of every commit since a re-snapshot began, which name each key that it has written. They tell new
    /// rows from old ones in the files that another engine rewrites meanwhile. A merged table has none.
    #[serde(rename = "recopied_keys", default, skip_serializing_if = "Option::is_none")]
    pub resnapshot_keys: Option<Vec<Removals>>,
    /// A re-snapshot of a table with soft deletes and no key is under way. It has marked the old rows with this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reset_at: Option<i64>,
    /// The fields of the key, if the source table is append-only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    key_fields: Option<Vec<i32>>,
    /// The source table is append-only, and some rows are from before its key, whose values they may lack. No later row
    /// can be told to be one of those.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_former_keys: bool,
    pub pending: Option<PendingCommit>,
}

impl OriginState {
    /// Notes the key that the rows have from now on. `table` must have been given the planned schema.
    pub fn follow_key(&mut self, table: &Table, planned: &SinkTable) {
        let fields = table.metadata().current_schema().as_struct().fields();
        let key = || planned.schema.key.iter().filter_map(|&index| fields.get(index));
        let ids: Vec<i32> = key().map(|field| field.id).collect();

        let is_new = self.key_fields.as_ref().is_some_and(|former| *former != ids);
        let has_rows = table.metadata().current_snapshot().is_some();
        self.has_former_keys |= is_new && has_rows && key().any(|field| !field.required);
        self.has_former_keys &= planned.is_append_only;
        self.key_fields = planned.is_append_only.then_some(ids);
    }
}

/// One origin's part of a commit, in a form that any later run can finish.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PendingCommit {
    pub marker: Marker,
    pub effects: Effects,
    /// Iceberg's JSON for each data file, in the order of their rows.
    files: Vec<String>,
    /// A partitioned table has this in place of `files`, as Avro in base64. JSON cannot hold every partition value,
    /// such as bytes and NaN.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    partitioned_files: Option<String>,
    /// The id of the files' partition spec.
    #[serde(rename = "spec", default, skip_serializing_if = "is_zero")]
    pub spec_id: i32,
    pub removals: Option<Removals>,
    /// The removals whose rows come back marked as deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deletions: Option<Removals>,
    /// Each stands for the same reads. The last decides, and takes first the rows that the one before it has found.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub found_again: Vec<FoundAgain>,
    pub identity: RowIdentity,
}

/// Removes the rows that a re-snapshot has marked as deleted at its start, and has then read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FoundAgain {
    pub removals: Removals,
    pub identity: RowIdentity,
}

fn is_zero(number: &i32) -> bool {
    *number == 0
}

/// What a commit does beside adding and removing single rows.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Effects {
    /// Every earlier row of the origin goes.
    pub truncates: bool,
    /// A re-snapshot starts here. The origin's earlier rows are to go when it ends.
    #[serde(rename = "starts_recopy")]
    pub marks_old_rows: bool,
    /// A re-snapshot ends here.
    #[serde(rename = "ends_recopy")]
    pub sweeps_old_rows: bool,
    /// If this is set, the TRUNCATE or the end of the re-snapshot takes only these rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<Sweep>,
    #[serde(rename = "drops")]
    pub drops_table: bool,
    /// Every earlier row of every origin goes.
    #[serde(rename = "empties", default, skip_serializing_if = "std::ops::Not::not")]
    pub empties_table: bool,
    /// A table with soft deletes has these in place of `truncates`, in their order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cuts: Vec<Cut>,
}

/// Takes the rows that are not marked as deleted out of a table, as of one point in a commit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    /// How many of the commit's own rows came before it.
    pub rows_before: u64,
    pub sweep: Sweep,
    /// The rows come back marked as deleted.
    pub marks: bool,
    /// See [`OriginState::reset_at`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reset_at: Option<i64>,
}

impl PendingCommit {
    /// A commit that adds no file so far.
    pub fn new(marker: &Marker, effects: Effects, removals: Option<Removals>, identity: &RowIdentity) -> Self {
        Self {
            marker: marker.clone(),
            effects,
            files: Vec::new(),
            partitioned_files: None,
            spec_id: 0,
            removals,
            deletions: None,
            found_again: Vec::new(),
            identity: identity.clone(),
        }
    }

    pub fn with_data_files(mut self, files: Vec<DataFile>, spec: &PartitionSpec, schema: &Schema) -> Result<Self> {
        self.spec_id = spec.spec_id();
        let partition_type = avro_partition_type(spec, schema)?;
        if spec.fields().is_empty() {
            for file in files {
                let json = serialize_data_file_to_json(file, &partition_type, FormatVersion::V2);
                self.files.push(json.or_code(Code::Internal)?);
            }
        } else if !files.is_empty() {
            let mut avro = Vec::new();
            write_data_files_to_avro(&mut avro, files, &partition_type, FormatVersion::V2).or_code(Code::Internal)?;
            self.partitioned_files = Some(BASE64_STANDARD.encode(avro));
        }
        Ok(self)
    }

    /// The files that the commit adds, in the order of their rows.
    pub fn data_files(&self, table: &Table) -> Result<Vec<DataFile>> {
        let schema = table.metadata().current_schema();
        let spec = table.partition_spec(self.spec_id)?;
        if let Some(encoded) = &self.partitioned_files {
            let partition_type = avro_partition_type(spec, schema)?;
            let avro = BASE64_STANDARD.decode(encoded).or_code(Code::StateDamaged)?;
            return read_data_files_from_avro(&mut &avro[..], schema, self.spec_id, &partition_type, FormatVersion::V2)
                .or_code(Code::StateDamaged);
        }

        let partition_type = spec.partition_type(schema).or_code(Code::UnsupportedTable)?;
        let parse = |json: &String| deserialize_data_file_from_json(json, self.spec_id, &partition_type, schema);
        self.files.iter().map(|json| parse(json).or_code(Code::StateDamaged)).collect()
    }

    /// The removals that only a table with soft deletes has.
    pub fn soft_removals(&self) -> impl Iterator<Item = &Removals> {
        self.deletions.iter().chain(self.found_again.iter().map(|found| &found.removals))
    }

    /// About how much memory the commit's own part takes.
    fn memory(&self) -> u64 {
        // Such a commit reads the table's own rows, a row group at a time.
        let reads_rows = self.soft_removals().next().is_some() || self.effects != Effects::default();
        let removals = self.removals.as_ref().and_then(Removals::file).map_or(0, |file| file.bytes);
        let files = self.partitioned_files.as_ref().map_or(0, String::len) as u64;
        3 * removals + 8 * files + if reads_rows { 12 << 20 } else { 0 }
    }

    fn only_moves_marker(&self) -> bool {
        self.files.is_empty()
            && self.partitioned_files.is_none()
            && self.removals.is_none()
            && self.soft_removals().next().is_none()
            && self.effects == Effects::default()
    }
}

fn avro_partition_type(spec: &PartitionSpec, schema: &Schema) -> Result<StructType> {
    avro_names::safe_spec(spec)?.partition_type(schema).or_code(Code::UnsupportedTable)
}

impl TableState {
    pub fn new(table: &TableId, uuid: Uuid, checkpoint: u64, first_origin: &TableId) -> Self {
        let id = if first_origin == table { None } else { Some(first_origin.clone()) };
        let first = OriginState { id, ..OriginState::default() };
        Self {
            table: table.clone(),
            uuid,
            checkpoint,
            unchanged_since: None,
            rebuild: None,
            schema_id: None,
            first,
            others: Vec::new(),
        }
    }

    /// Reads the sink's part of a checkpoint. Null stands for no table.
    pub fn read_all(saved: &serde_json::Value) -> Result<Vec<Self>> {
        Ok(Option::<Vec<Self>>::deserialize(saved)?.unwrap_or_default())
    }

    /// Follows the rename of a table and of its only origin.
    pub fn rename(&mut self, table: &TableId, origin: &TableId) {
        self.table = table.clone();
        self.first.id = (origin != table).then(|| origin.clone());
    }

    pub fn is_merged(&self) -> bool {
        !self.others.is_empty()
    }

    /// The other methods name an origin by its index here.
    pub fn origins(&self) -> impl Iterator<Item = &OriginState> {
        std::iter::once(&self.first).chain(&self.others)
    }

    pub fn origins_mut(&mut self) -> impl Iterator<Item = &mut OriginState> {
        std::iter::once(&mut self.first).chain(&mut self.others)
    }

    pub fn origin_mut(&mut self, index: usize) -> &mut OriginState {
        if index == 0 { &mut self.first } else { &mut self.others[index - 1] }
    }

    pub fn id_of<'a>(&'a self, origin: &'a OriginState) -> &'a TableId {
        origin.id.as_ref().unwrap_or(&self.table)
    }

    pub fn index_of(&self, id: &TableId) -> Option<usize> {
        self.origins().position(|origin| self.id_of(origin) == id)
    }

    /// Returns the new origin's index.
    pub fn add_origin(&mut self, id: &TableId) -> usize {
        self.others.push(OriginState { id: Some(id.clone()), ..OriginState::default() });
        self.others.len()
    }

    /// What stands for an origin in the names of files and properties, so it never changes. The first origin has none.
    pub fn label(&self, index: usize) -> Option<String> {
        let id = self.others.get(index.checked_sub(1)?)?.id.as_ref()?;
        Some(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(id.parts().join("\0").as_bytes())))
    }

    pub fn is_resnapshotting(&self) -> bool {
        self.origins().any(|origin| origin.sweep.is_resnapshotting)
    }

    pub fn pending(&self) -> impl Iterator<Item = &PendingCommit> {
        self.origins().filter_map(|origin| origin.pending.as_ref())
    }

    /// The marker of the pending commit, if there is one.
    pub fn next_marker(&self) -> Option<&Marker> {
        self.pending().next().map(|pending| &pending.marker)
    }

    /// Whether a table whose marker has this checkpoint is as it must be before the pending commit.
    pub fn has_rows_of(&self, checkpoint: u64) -> bool {
        (self.unchanged_since.unwrap_or(self.checkpoint)..=self.checkpoint).contains(&checkpoint)
    }

    /// The removals that are of no more use once the pending commit is done.
    pub fn spent_removals(&self) -> Vec<&RemovalsFile> {
        let mut spent: Vec<&Removals> = self.pending().flat_map(PendingCommit::soft_removals).collect();
        for origin in self.origins() {
            match &origin.resnapshot_keys {
                Some(_) if origin.sweep.is_resnapshotting => {}
                Some(all) => spent.extend(all),
                None => spent.extend(origin.pending.as_ref().and_then(|pending| pending.removals.as_ref())),
            }
        }
        spent.into_iter().filter_map(Removals::file).collect()
    }

    pub fn drops_table(&self) -> bool {
        self.pending().any(|pending| pending.effects.drops_table)
    }

    /// About how much memory the pending commit takes, beside the table's metadata.
    pub fn memory(&self) -> u64 {
        self.pending().map(PendingCommit::memory).sum()
    }

    pub fn is_costly(&self) -> bool {
        self.memory() > 1 << 20
    }

    /// Whether [`Self::advance`] may change anything.
    pub fn can_advance(&self) -> bool {
        self.origins().any(|origin| origin.pending.is_some() || origin.resnapshot_keys.is_some())
    }

    /// Moves on to how the table is after its pending commit. Returns whether the table still exists then.
    pub fn advance(&mut self) -> bool {
        let is_dropped = self.drops_table();
        if let Some(next) = self.next_marker().map(|marker| marker.checkpoint) {
            self.unchanged_since = if self.pending().all(PendingCommit::only_moves_marker) {
                Some(self.unchanged_since.unwrap_or(self.checkpoint))
            } else {
                None
            };
            self.checkpoint = next;
        }

        for origin in self.origins_mut() {
            origin.pending = None;
            if !origin.sweep.is_resnapshotting {
                origin.resnapshot_keys = None;
            }
        }
        !is_dropped
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_released_state_is_stored_again_as_it_was() {
        let uuid = "6b1e0c1e-52b0-4bd6-9c0e-3f1d7a9b2c44";
        let removals = json!({"path": "file:///lake/pending/a.removals", "bytes": 32, "checksum": u64::MAX});
        let pending = json!({
            "marker": {"version": 1, "pipeline": "shop", "lineage": uuid, "checkpoint": 8, "position": null},
            "effects": {
                "truncates": false, "starts_recopy": true, "ends_recopy": false, "drops": false, "empties": true,
            },
            "files": [],
            "spec": 1,
            "removals": removals,
            "identity": {"fields": [1], "is_key": true, "seed": u64::MAX},
        });
        let other = json!({"origin": ["b"], "is_recopied": false, "has_truncated_rows": true, "pending": null});
        let saved = json!([{
            "table": ["orders"],
            "uuid": uuid,
            "checkpoint": 7,
            "origin": ["a"],
            "is_recopied": true,
            "has_truncated_rows": false,
            "recopied_keys": [removals],
            "pending": pending,
            "others": [other],
        }]);
        assert_eq!(serde_json::to_value(TableState::read_all(&saved).unwrap()).unwrap(), saved);
    }
}
