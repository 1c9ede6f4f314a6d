//! What the source answers before it is open, and how it is opened.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use pipeline_api::{
    Change, ChangeMode, Code, Declared, Inspection, Output, Problem, Rereading, Result, Source, SourceConfig,
    SourceContext, SourceFlinkExport, SourceLag, SourceProperties, SourceSharding, SourceState, TableId,
    TableProperties, did_you_mean,
};
use pipeline_formats::DeclaredTable;
use serde::Deserialize;

use super::bounds::Bound;
use super::config::{KafkaSourceConfig, Topic};
use super::reader::KafkaSource;
use super::state::{Offsets, State};
use super::{consumer, decoder, resume};
use crate::client::{PartitionCounts, REQUEST_TIMEOUT, blocking};

#[async_trait]
impl SourceConfig for KafkaSourceConfig {
    fn properties(&self) -> SourceProperties {
        SourceProperties {
            product: "",
            rereading: Rereading::Never,
            has_one_log: false,
            is_bounded: self.end.is_some(),
        }
    }

    fn identity(&self) -> String {
        "Kafka topics".to_owned()
    }

    fn declared(&self) -> Declared<'_> {
        Declared::Tables(self.tables.iter().map(|table| table.schema.clone()).collect())
    }

    fn table_properties(&self, id: &TableId) -> TableProperties {
        match self.tables.iter().find(|table| table.id() == id) {
            Some(table) => {
                TableProperties { key_fields: table.key_field_names(), ..TableProperties::of(table.change_mode()) }
            }
            None => TableProperties::of(ChangeMode::Changes),
        }
    }

    fn locate(&self, _table: &TableId, change: &Change) -> String {
        decoder::locate(self, change)
    }

    fn describe_position(&self, position: &serde_json::Value) -> String {
        let Ok(offsets) = Offsets::deserialize(position) else { return position.to_string() };
        let describe = |(topic, offsets): (&String, &Vec<i64>)| {
            let numbers: Vec<String> = offsets.iter().map(i64::to_string).collect();
            format!("{} {} of topic {topic}", if numbers.len() == 1 { "offset" } else { "offsets" }, numbers.join(", "))
        };
        offsets.iter().map(describe).collect::<Vec<_>>().join("; ")
    }

    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection {
        let config = self.clone();
        let saved = saved.cloned().unwrap_or_default();
        let found = blocking(move || find_problems(&config, State::load(&saved)?)).await;

        let tables = self.tables.iter().map(DeclaredTable::to_found).collect();
        let inspection = Inspection { tables, ..Inspection::default() };
        match found {
            Ok(problems) => Inspection { problems, ..inspection },
            Err(error) => inspection.conclude(Err(error), self.place),
        }
    }

    async fn sample(
        &self,
        _tables: &[TableId],
        _: Option<&SourceState>,
        rows: usize,
        output: &mut dyn Output,
    ) -> Result<()> {
        let config = Arc::new(Self { start: Bound::Earliest, end: Some(Bound::Latest), group: None, ..self.clone() });
        let mut source = blocking(move || KafkaSource::open(config, None)).await?;
        source.limit_to(rows);

        let deadline = Instant::now() + REQUEST_TIMEOUT;
        loop {
            let step = source.step(output, deadline).await?;
            if step.finished || Instant::now() >= deadline {
                return Ok(());
            }
        }
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        let config = Arc::new(Self { budget: context.budget, ..self.clone() });
        let saved = State::load(context.saved)?;
        Ok(Box::new(blocking(move || KafkaSource::open(config, saved)).await?))
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        state.details.skips_gaps = true;
        state.store()
    }

    fn as_lag(&self) -> Option<&dyn SourceLag> {
        Some(self)
    }

    fn as_shardable(&self) -> Option<&dyn SourceSharding> {
        Some(self)
    }

    fn as_flink_export(&self) -> Option<&dyn SourceFlinkExport> {
        Some(self)
    }
}

/// Returns a problem for each topic that is missing. If none is, it fails where a start from `saved` would, and so with
/// [`Code::LogLost`] if the brokers no longer have the saved offsets. It blocks.
fn find_problems(config: &KafkaSourceConfig, saved: Option<State>) -> Result<Vec<Problem>> {
    let consumer = consumer::for_requests(config)?;
    let counts = consumer.reach_brokers()?;

    let mut problems = Vec::new();
    for topic in &config.topics {
        if !counts.contains_key(&topic.name) {
            problems.push(missing_topic(topic, &counts));
        }
    }
    if problems.is_empty() {
        resume::find_start(config, &consumer, &counts, saved)?;
    }
    Ok(problems)
}

fn missing_topic(topic: &Topic, existing: &PartitionCounts) -> Problem {
    // Kafka's internal topics start with two underscores.
    let candidates = existing.keys().filter(|name| !name.starts_with("__"));
    Problem::error(format!("there is no topic {}", topic.name))
        .with_code(Code::NotFound)
        .about(&topic.name)
        .at(topic.place)
        .fix(format!("create it; or {}", did_you_mean(&topic.name, candidates)))
}
