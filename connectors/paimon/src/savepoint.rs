//! Compares a stored state with the tables, for savepoints and for a file with several sinks of this type.

use async_trait::async_trait;
use pipeline_api::{Code, Error, Loss, Marker, Result, SinkIdentity, SinkRewind, TableMarkers};
use pipeline_storage::blocking;
use serde_json::Value;
use uuid::Uuid;

use crate::commit::Committer;
use crate::config::PaimonConfig;
use crate::sink::of_table;
use crate::state::{State, TableState};

/// At most this many of a state's tables are looked up to recognise a warehouse.
const MOST_LOOKUPS: usize = 10;

#[async_trait]
impl TableMarkers for PaimonConfig {
    async fn adopt(&self, saved: &Value, may_keep_rows: bool) -> Result<(Vec<Marker>, Value)> {
        if saved.is_null() {
            return Ok((Vec::new(), Value::Null));
        }
        let mut state = State::read(saved)?;
        let mut markers = Vec::new();
        for table in state.tables.iter_mut().filter(|table| table.is_planned) {
            let committer = Committer::new(self.folder(&table.id), table.table_id, state.lineage);
            let progress = blocking(|| committer.progress_since(table.last.as_ref()));
            let (latest, marker) = progress.map_err(|error| of_table(error, &table.id))?;
            // A rewind deals with a table that is ahead by itself.
            if let Some(marker) = marker.filter(|marker| marker.checkpoint > table.checkpoint && !state.is_rewound) {
                table.checkpoint = marker.checkpoint;
                table.last = latest;
                table.commit = None;
                markers.push(marker);
                for origin in &mut table.origins {
                    origin.is_emptied = false;
                    origin.keeps_nothing_yet = false;
                }
            }
            for origin in &mut table.origins {
                origin.sweep.kept.truncated |= may_keep_rows;
            }
        }
        Ok((markers, serde_json::to_value(state)?))
    }
}

/// Nothing is taken back, since the compaction job may have expired the savepoint's snapshots. A table that has moved on
/// gets a re-snapshot.
#[async_trait]
impl SinkRewind for PaimonConfig {
    async fn pin(&self, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn check_rewind(&self, saved: &Value, _: &[Value], _: Uuid) -> Result<()> {
        let state = State::read(saved)?;
        let check = |table: &TableState| {
            let committer = Committer::new(self.folder(&table.id), table.table_id, state.lineage);
            check_can_rewind(&committer, table).map_err(|error| of_table(error, &table.id))
        };
        blocking(|| state.tables.iter().filter(|table| table.is_planned).try_for_each(check))
    }

    async fn rewind(&self, saved: &Value, _: &[Value], _: Uuid) -> Result<Value> {
        if saved.is_null() {
            return Ok(Value::Null);
        }
        Ok(serde_json::to_value(State { is_rewound: true, ..State::read(saved)? })?)
    }
}

/// A table with no key may be that of a topic, whose rows would then come twice.
fn check_can_rewind(committer: &Committer, table: &TableState) -> Result<()> {
    let Some(schema) = committer.folder.schema()? else { return Ok(()) };
    if table.can_be_copied_again() && !schema.primary_keys.is_empty() {
        return Ok(());
    }
    let (_, marker) = committer.progress_since(table.last.as_ref())?;
    if marker.is_none_or(|marker| marker.checkpoint <= table.checkpoint) {
        return Ok(());
    }
    let message = "it has changed since the savepoint, and a new copy may not put it right, since it has no key, keeps \
                   deleted rows, or takes rows whose key may repeat";
    Err(Error::new(Code::InvalidRequest, message)
        .with_fix("run without the savepoint; or give its rows up, by dropping it in Paimon first"))
}

#[async_trait]
impl SinkIdentity for PaimonConfig {
    async fn recognizes(&self, saved: &Value) -> Result<bool> {
        for table in State::read(saved)?.tables.iter().take(MOST_LOOKUPS) {
            let schema = blocking(|| self.folder(&table.id).schema())?;
            if schema.is_some_and(|schema| schema.table_id() == Some(table.table_id)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Recovery itself finds a table that has been dropped or replaced.
    async fn losses(&self, _: &Value) -> Result<Vec<Loss>> {
        Ok(Vec::new())
    }
}
