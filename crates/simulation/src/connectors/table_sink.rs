//! The sink for the fake table store. It keeps current rows, with the shared code of `pipeline-tables`.
//!
//! **Invariant.** A checkpoint's state names each table's latest file, and that file exists before the checkpoint does.
//!
//! **Crashes.** Recovery commits those files. The store ignores one that it has committed already.

use std::collections::BTreeMap;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, ColumnType, CommitMode, Contents, Event, Marker, Prepared, Problem, Result, RowError, Sink,
    SinkConfig, SinkContext, SinkIdentity, SinkInspection, SinkProperties, SinkRewind, SinkTable, TableId,
    TableMarkers,
};
use pipeline_tables::{
    InsertMode, Matching, Removal, SweepState, TableAction, identity_columns, new_rows, reduce, removed_rows,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::rows::to_cells;
use crate::link::Link;
use crate::schedule::Defect;
use crate::servers::{Cells, Edit, StagedFile};

/// The sink's part of a checkpoint, by the tables' names.
type State = BTreeMap<String, TableState>;

#[derive(Default, Serialize, Deserialize)]
struct TableState {
    last_file: Option<usize>,
    sweep: SweepState,
}

pub struct TableSinkConfig {
    pub link: Link,
}

struct TableSink {
    link: Link,
    tables: Vec<SinkTable>,
    state: State,
    /// What has been written to each table since the last checkpoint.
    edits: BTreeMap<String, Vec<Edit>>,
}

#[async_trait]
impl SinkConfig for TableSinkConfig {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            commit_mode: CommitMode::PerTable,
            contents: Contents::CurrentRows,
            reads_hints: false,
            reads_old_records: false,
            can_rebuild: false,
            keys_by_name: false,
            // The fake database cannot leave a paused table out, so its changes must wait.
            needs_every_change: true,
            can_reset_part: false,
            keeps_origins_apart: true,
            writes_local_files: false,
            preferred_interval: None,
        }
    }

    fn destination(&self) -> String {
        "the fake table store".to_owned()
    }

    fn check(&self, _: &[SinkTable]) -> Vec<Problem> {
        Vec::new()
    }

    fn can_retype(&self, _: &ColumnType, _: &ColumnType) -> bool {
        false
    }

    fn screen(&self, batch: &ChangeBatch) -> Vec<RowError> {
        super::rows::rejected_rows(&self.link, batch)
    }

    async fn inspect(&self, _: &[SinkTable], _: Option<Uuid>) -> SinkInspection {
        SinkInspection::default()
    }

    async fn connect(&self, _: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        let link = self.link.clone();
        Ok(Box::new(TableSink { link, tables: Vec::new(), state: State::new(), edits: BTreeMap::new() }))
    }

    fn as_identifiable(&self) -> Option<&dyn SinkIdentity> {
        Some(&self.link)
    }

    fn as_rewindable(&self) -> Option<&dyn SinkRewind> {
        Some(self)
    }

    fn as_table_markers(&self) -> Option<&dyn TableMarkers> {
        Some(self)
    }
}

#[async_trait]
impl SinkRewind for TableSinkConfig {
    async fn pin(&self, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn check_rewind(&self, _: &Value, _: &[Value], _: Uuid) -> Result<()> {
        Ok(())
    }

    async fn rewind(&self, saved: &Value, _: &[Value], _: Uuid) -> Result<Value> {
        let state = State::deserialize(saved)?;
        let rewind = self.link.request("rewind the tables", |world| {
            for (name, files) in &mut world.table_store.tables {
                let last_file = state.get(name).and_then(|table| table.last_file);
                files.retain(|file| Some(*file) <= last_file);
            }
            Ok(saved.clone())
        });
        rewind.await
    }
}

#[async_trait]
impl TableMarkers for TableSinkConfig {
    async fn adopt(&self, saved: &Value, _: bool) -> Result<(Vec<Marker>, Value)> {
        let mut state = State::deserialize(saved)?;
        let read = self.link.request("read the tables' markers", |world| {
            let mut markers = Vec::new();
            for (name, table) in &mut state {
                table.last_file = world.table_store.last_file(name);
                markers.extend(world.table_store.marker(name).cloned());
            }
            Ok(markers)
        });
        let markers = read.await?;
        Ok((markers, serde_json::to_value(state)?))
    }
}

async fn commit_files(link: Link, files: Vec<usize>) -> Result<()> {
    for file in files {
        let commit = link.commit("commit a table", move |world| {
            world.table_store.commit(file);
            Ok(())
        });
        commit.await?;
    }
    Ok(())
}

/// The net effect of a batch.
fn to_edits(table: &SinkTable, batch: &ChangeBatch, mode: InsertMode) -> Result<Vec<Edit>> {
    let schema = &table.schema;
    let identity_ids: Vec<u32> = identity_columns(table).into_iter().map(|index| schema.columns[index].id).collect();
    let identity = |cells: &Cells| identity_ids.iter().map(|id| (*id, cells.get(id).copied())).collect::<Vec<_>>();

    let added = new_rows(batch, batch.rows.clone())?;
    let added: Vec<Cells> = (0..added.num_rows()).map(|row| to_cells(schema, &added, row)).collect();
    let mut removals = Vec::new();
    for removed in removed_rows(batch, mode) {
        let key = identity(&to_cells(schema, &batch.rows, removed.row));
        removals.push(Removal { key, rows_before: removed.rows_before });
    }

    let matching = if schema.key.is_empty() { Matching::ByRow } else { Matching::ByKey };
    let reduction = reduce(&added.iter().map(identity).collect::<Vec<_>>(), &removals, matching);
    let mut edits: Vec<Edit> = reduction.removed.iter().cloned().map(Edit::Remove).collect();
    for (row, cells) in added.into_iter().enumerate() {
        if reduction.is_kept(row) {
            edits.push(Edit::Add(cells));
        }
    }
    Ok(edits)
}

#[async_trait]
impl Sink for TableSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        Ok(None)
    }

    async fn recover(&mut self, saved: &Value) -> Result<()> {
        self.state = Option::<State>::deserialize(saved)?.unwrap_or_default();
        if self.link.world().defect == Some(Defect::NoRecovery) {
            return Ok(());
        }
        commit_files(self.link.clone(), self.state.values().filter_map(|table| table.last_file).collect()).await
    }

    async fn start(&mut self, tables: &[SinkTable], _: Uuid) -> Result<()> {
        assert!(self.edits.is_empty(), "the sink is started after a write and before its checkpoint");
        self.tables = tables.to_vec();
        for table in tables {
            self.state.entry(table.schema.id.name().to_owned()).or_default();
        }
        self.link.request("create or alter the tables", |_| Ok(())).await
    }

    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        let table = self.tables.iter().find(|table| table.schema == *event.schema());
        let table = table.expect("an event has the schema that the sink was started with");
        let name = origin.name().to_owned();
        let edits = self.edits.entry(name.clone()).or_default();
        match self.state.entry(name).or_default().sweep.apply(event, table.retention) {
            // This store cannot rebuild a table out of sight, and has no use for what a reset takes back.
            TableAction::Write { batch, .. }
                if batch.schema.key.is_empty() && batch.iter().any(|change| change.precedes_read) => {}
            TableAction::Write { batch, mode } => edits.extend(to_edits(table, batch, mode)?),
            TableAction::MarkOldRows => {
                assert!(edits.is_empty(), "a re-snapshot is announced as its table's first event after a checkpoint");
                edits.push(Edit::MarkOldRows);
            }
            TableAction::SweepOldRows(sweep) if sweep.takes_all() => edits.push(Edit::SweepOldRows),
            TableAction::Truncate(sweep) if sweep.takes_all() => edits.push(Edit::Truncate),
            TableAction::Drop => edits.push(Edit::Truncate),
            TableAction::SweepOldRows(_) | TableAction::Truncate(_) | TableAction::Remove(_) => {
                panic!("no schedule reads a part of a table, or keeps rows")
            }
            TableAction::Nothing => {}
        }
        Ok(())
    }

    async fn prepare(&mut self, marker: &Marker, mark_idle: bool) -> Result<Prepared> {
        if mark_idle && let Some(name) = self.state.keys().next() {
            self.edits.entry(name.clone()).or_default();
        }

        let mut files = Vec::new();
        for (name, edits) in std::mem::take(&mut self.edits) {
            let file = StagedFile { table: name.clone(), marker: marker.clone(), edits };
            let staged = self.link.request("write a file", |world| {
                world.table_store.files.push(file);
                Ok(world.table_store.files.len() - 1)
            });
            let number = staged.await?;
            self.state.entry(name).or_default().last_file = Some(number);
            files.push(number);
        }
        let state = serde_json::to_value(&self.state)?;
        Ok(Prepared::new(state, Box::pin(commit_files(self.link.clone(), files))))
    }
}
