//! What the source answers before it is open, and how it is opened.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use pipeline_api::{
    Change, ChangeMode, Declared, Inspection, MemoryBudget, Output, Rereading, Result, Source, SourceConfig,
    SourceContext, SourceProperties, SourceReplay, SourceState, TableId, TableProperties, counted, text,
};
use pipeline_formats::DeclaredTable;
use serde::Deserialize;

use crate::client::Client;
use crate::config::{KinesisConfig, Startup};
use crate::reader::KinesisSource;
use crate::state::{Position, State};
use crate::stream::{MILLIS_PER_HOUR, now_millis};

/// A stream's oldest hours may be empty, and each page covers only a part of them.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(30);

#[async_trait]
impl SourceConfig for KinesisConfig {
    fn properties(&self) -> SourceProperties {
        SourceProperties {
            product: "",
            rereading: Rereading::Never,
            has_one_log: false,
            has_partitions: true,
            is_bounded: false,
        }
    }

    fn identity(&self) -> String {
        "Kinesis streams".to_owned()
    }

    fn declared(&self) -> Declared<'_> {
        Declared::Tables(self.tables.iter().map(|table| table.schema.clone()).collect())
    }

    fn table_properties(&self, id: &TableId) -> TableProperties {
        TableProperties::of(self.table(id).map_or(ChangeMode::Changes, DeclaredTable::change_mode))
    }

    /// A sequence number is too long for a change, which has the shard's number and the time of arrival instead.
    fn locate(&self, table: &TableId, change: &Change) -> String {
        let mut arrived = Vec::new();
        text::timestamp(change.time, true, &mut arrived);
        let stream = self.stream_of(table).map_or("", String::as_str);
        format!("stream {stream}, shardId-{:012}, {}", change.transaction, String::from_utf8_lossy(&arrived))
    }

    fn describe_position(&self, position: &serde_json::Value) -> String {
        let Ok(streams) = Position::deserialize(position) else { return position.to_string() };
        let describe = |(name, shards): (&String, &std::collections::BTreeMap<_, _>)| {
            format!("the sequence numbers of {} of stream {name}", counted(shards.len(), "shard"))
        };
        streams.iter().map(describe).collect::<Vec<_>>().join("; ")
    }

    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection {
        let outcome = async {
            let saved = saved.map(State::load).transpose()?.flatten();
            KinesisSource::open(self, saved, MemoryBudget::default()).await?.check_access().await
        };
        let tables = self.tables.iter().map(DeclaredTable::to_found).collect();
        Inspection { tables, ..Inspection::default() }.conclude(outcome.await, self.place)
    }

    async fn sample(&self, _: &[TableId], _: Option<&SourceState>, rows: usize, output: &mut dyn Output) -> Result<()> {
        let config = Self { startup: Startup::Earliest, ..self.clone() };
        let mut source = KinesisSource::open(&config, None, MemoryBudget::default()).await?;
        source.limit_to(rows);
        let deadline = Instant::now() + SAMPLE_TIMEOUT;
        while !source.step(output, deadline).await?.caught_up && Instant::now() < deadline {}
        Ok(())
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        let mut source = KinesisSource::open(self, State::load(context.saved)?, context.budget).await?;
        source.note_new_readers();
        Ok(Box::new(source))
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        state.details.skips_gaps = true;
        state.store()
    }

    fn as_replay(&self) -> Option<&dyn SourceReplay> {
        Some(self)
    }
}

impl KinesisConfig {
    fn streams_of(&self, tables: &BTreeSet<TableId>) -> BTreeSet<&String> {
        tables.iter().filter_map(|table| self.stream_of(table)).collect()
    }
}

#[async_trait]
impl SourceReplay for KinesisConfig {
    fn companions(&self, table: &TableId) -> Vec<TableId> {
        self.stream_of(table).map(|stream| self.readers(stream)).unwrap_or_default()
    }

    fn retracting_tables(&self, saved: &SourceState) -> BTreeSet<TableId> {
        // Avro records may be events or changes. Only a change names an origin.
        let details = State::load(saved).ok().flatten().map(|state| state.details).unwrap_or_default();
        let with_origin = details.origins.keys().filter_map(|name| details.streams.get(name));
        let declared = self.tables.iter().filter(|table| table.retracts()).map(|table| table.id().clone());
        declared.chain(with_origin.flat_map(|stream| stream.readers.clone())).collect()
    }

    async fn gaps(&self, tables: &BTreeSet<TableId>) -> Result<Vec<String>> {
        let client = Client::new(self)?;
        let mut gaps = Vec::new();
        for stream in self.streams_of(tables) {
            let summary = client.describe(stream).await?;
            let hours = summary.retention_hours;
            let first_wanted = match self.startup {
                Startup::Timestamp(millis) => millis.max(summary.created),
                Startup::Earliest | Startup::Latest => summary.created,
            };
            if now_millis() - first_wanted > i64::from(hours) * MILLIS_PER_HOUR {
                gaps.push(format!("stream {stream} keeps only its last {}", counted(hours, "hour")));
            }
        }
        Ok(gaps)
    }

    fn rewind(&self, saved: &SourceState, tables: &BTreeSet<TableId>) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        for stream in self.streams_of(tables) {
            state.position.remove(stream);
            state.details.streams.remove(stream);
            state.details.origins.remove(stream);
            state.details.replayed.insert(stream.clone());
        }
        state.store()
    }
}
