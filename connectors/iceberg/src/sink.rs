//! **Invariant.** Each table holds exactly the changes up to the checkpoint in its marker.
//!
//! **Crashes.** Before a checkpoint is stored, its files are unused, and the source sends those changes again. After that,
//! the checkpoint names them, and recovery commits them to each table whose marker is still the previous one. A table is
//! created with a marker, and its schema is derived from the plan, so both steps can be repeated.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{Error, Event, Marker, Prepared, Result, Sink, SinkTable, TableId, fault};
use serde::Deserialize;
use tokio::sync::Mutex;
use uuid::Uuid;

use crate::catalog::Catalog;
use crate::commit::{Committer, Mismatch};
use crate::ddl;
use crate::state::TableState;
use crate::writer::TableWriter;

/// These two bound the sink's memory, however many tables it has.
const MOST_BUFFERED_BYTES: usize = 16 << 20;
const MOST_OPEN_FILES: usize = 4;

struct Destination {
    state: TableState,
    committer: Arc<Mutex<Committer>>,
    /// `None` while the table is not in the plan.
    writer: Option<TableWriter>,
    /// Stops the run if the table is in the plan.
    mismatch: Option<Mismatch>,
}

pub struct IcebergSink {
    catalog: Arc<Catalog>,
    pipeline: String,
    cache: PathBuf,
    tables: BTreeMap<TableId, Destination>,
    buffered_bytes: usize,
    /// The tables that have an open file, the one that opened it first in front.
    open_files: VecDeque<TableId>,
}

fn within(id: &TableId) -> impl Fn(Error) -> Error + use<> {
    let place = format!("Iceberg table {id}");
    move |error| error.within(&place)
}

fn refusal(id: &TableId, Mismatch(cause): &Mismatch) -> Error {
    Error::fatal(format!(
        "{cause}. Restore it and the state to one moment, or let `pipeline resnapshot FILE {id}` fill it again"
    ))
}

impl IcebergSink {
    pub fn new(catalog: Catalog, pipeline: &str, cache: &Path) -> Self {
        let (pipeline, cache) = (pipeline.to_owned(), cache.to_owned());
        Self {
            catalog: Arc::new(catalog),
            pipeline,
            cache,
            tables: BTreeMap::new(),
            buffered_bytes: 0,
            open_files: VecDeque::new(),
        }
    }

    fn destination(&self, state: TableState) -> Destination {
        let committer = Arc::new(Mutex::new(Committer::new(self.catalog.clone(), self.cache.clone())));
        Destination { state, committer, writer: None, mismatch: None }
    }

    async fn start_table(&mut self, planned: &SinkTable, lineage: Uuid) -> Result<()> {
        let (id, known) = (&planned.schema.id, self.tables.get(&planned.schema.id));
        if known.and_then(|known| known.writer.as_ref()).is_some_and(|writer| writer.source == planned.schema) {
            return Ok(());
        }
        if let Some(mismatch) = known.and_then(|known| known.mismatch.as_ref()).filter(|_| !planned.is_renewed) {
            return Err(refusal(id, mismatch));
        }
        let is_known = known.is_some_and(|known| known.mismatch.is_none());
        let table = match self.catalog.load(id).await? {
            Some(table) => table,
            None => ddl::create(&self.catalog, planned, &self.pipeline, lineage).await?,
        };
        let marker = table.own_marker(Some(lineage))?;
        if !is_known {
            if marker.checkpoint > 0 && !planned.is_renewed {
                return Err(refusal(
                    id,
                    &Mismatch(format!("it holds checkpoint {}, which the state does not know of", marker.checkpoint)),
                ));
            }
            let (uuid, checkpoint) = (table.metadata().uuid(), marker.checkpoint);
            let state = TableState {
                table: id.clone(),
                uuid,
                checkpoint,
                is_recopied: false,
                has_truncated_rows: false,
                pending: None,
            };
            self.tables.insert(id.clone(), self.destination(state));
        }
        let table = ddl::evolve(&self.catalog, table, planned).await?;
        let writer = TableWriter::new(planned.schema.clone(), &table)?;
        self.tables.entry(id.clone()).and_modify(|destination| destination.writer = Some(writer));
        Ok(())
    }

    async fn write_event(&mut self, event: &Event) -> Result<()> {
        let id = &event.schema().id;
        let Some(Destination { state, writer: Some(writer), .. }) = self.tables.get_mut(id) else {
            return Err(Error::fatal("it is not in the plan"));
        };
        self.buffered_bytes -= writer.buffered_bytes();
        match event {
            Event::Changes(batch) => writer.write(batch, state.is_recopied || state.has_truncated_rows).await?,
            Event::RecopyStarted(schema) if !schema.key.is_empty() => {
                (state.is_recopied, writer.effects.starts_recopy) = (true, true)
            }
            Event::RecopyEnded(_) => writer.effects.ends_recopy |= std::mem::take(&mut state.is_recopied),
            // A copy that is under way ends here, and must not take the rows that it has not reached.
            Event::TruncateSkipped(_) => (state.is_recopied, state.has_truncated_rows) = (false, true),
            Event::Truncate { .. } | Event::RecopyStarted(_) | Event::Dropped(_) => {
                writer.discard().await?;
                (writer.effects.truncates, writer.effects.drops) = (true, matches!(event, Event::Dropped(_)));
            }
        }
        // Parquet is written far more cheaply in large batches.
        if writer.has_open_file() && writer.buffered_bytes() >= 256 << 10 {
            writer.drain().await?;
        }
        self.buffered_bytes += writer.buffered_bytes();
        Ok(())
    }

    /// Gives the table with the most buffered rows a file.
    async fn relieve(&mut self) -> Result<()> {
        let buffered = |destination: &Destination| destination.writer.as_ref().map_or(0, TableWriter::buffered_bytes);
        let Some(fullest) =
            self.tables.values().max_by_key(|destination| buffered(destination)).map(|found| found.state.table.clone())
        else {
            return Ok(());
        };
        self.open_files.retain(|id| *id != fullest);
        if self.open_files.len() >= MOST_OPEN_FILES
            && let Some(oldest) = self.open_files.pop_front()
            && let Some(writer) = self.writer(&oldest)
        {
            writer.close_file().await.map_err(within(&oldest))?;
        }
        if let Some(writer) = self.tables.get_mut(&fullest).and_then(|destination| destination.writer.as_mut()) {
            self.buffered_bytes -= writer.buffered_bytes();
            writer.drain().await.map_err(within(&fullest))?;
        }
        self.open_files.push_back(fullest);
        Ok(())
    }

    fn writer(&mut self, id: &TableId) -> Option<&mut TableWriter> {
        self.tables.get_mut(id)?.writer.as_mut()
    }
}

#[async_trait]
impl Sink for IcebergSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        Ok(None)
    }

    async fn recover(&mut self, saved: &serde_json::Value) -> Result<()> {
        for state in Vec::<TableState>::deserialize(saved)? {
            let mut destination = self.destination(state);
            let outcome = destination.committer.lock().await.commit(&destination.state).await;
            destination.mismatch = outcome.map_err(within(&destination.state.table))?.err();
            if destination.state.settle() {
                self.tables.insert(destination.state.table.clone(), destination);
            }
        }
        Ok(())
    }

    async fn start(&mut self, tables: &[SinkTable], lineage: Uuid) -> Result<()> {
        let planned: HashSet<&TableId> = tables.iter().map(|table| &table.schema.id).collect();
        for (_, destination) in self.tables.iter_mut().filter(|(id, _)| !planned.contains(id)) {
            destination.writer = None;
        }
        for table in tables {
            self.start_table(table, lineage).await.map_err(within(&table.schema.id))?;
        }
        Ok(())
    }

    async fn write(&mut self, event: &Event) -> Result<()> {
        self.write_event(event).await.map_err(|error| error.within("Iceberg"))?;
        while self.buffered_bytes > MOST_BUFFERED_BYTES {
            self.relieve().await?;
        }
        Ok(())
    }

    async fn prepare(&mut self, marker: &Marker, mark_idle: bool) -> Result<Prepared> {
        let mut commits = Vec::new();
        for (id, Destination { state, committer, writer, .. }) in &mut self.tables {
            if let Some(writer) = writer.as_mut().filter(|writer| mark_idle || !writer.is_idle()) {
                state.pending = Some(writer.prepare(marker).await.map_err(within(id))?);
                commits.push((committer.clone(), state.clone()));
            }
        }
        let state =
            serde_json::to_value(self.tables.values().map(|destination| &destination.state).collect::<Vec<_>>())?;
        self.tables.retain(|_, destination| destination.state.settle());
        self.buffered_bytes = 0;
        self.open_files.clear();
        let commit = async move {
            for (committer, state) in commits {
                let outcome = committer.lock().await.commit(&state).await;
                let outcome = outcome.and_then(|outcome| outcome.map_err(|mismatch| refusal(&state.table, &mismatch)));
                outcome.map_err(within(&state.table))?;
                fault::point("table-committed");
            }
            Ok(())
        };
        Ok(Prepared { state, commit: Box::pin(commit) })
    }
}
