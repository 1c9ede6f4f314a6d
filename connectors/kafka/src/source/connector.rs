//! What the source answers before it is open, and how it is opened.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use pipeline_api::{
    Change, ChangeMode, Code, Declared, Inspection, Output, Problem, Rereading, Result, Source, SourceConfig,
    SourceContext, SourceFlinkExport, SourceInference, SourceLag, SourceProperties, SourceReplay, SourceSharding,
    SourceState, TableId, TableProperties, Warning, did_you_mean,
};
use serde::Deserialize;

use super::bounds::Bound;
use super::config::KafkaSourceConfig;
use super::reader::KafkaSource;
use super::state::{Details, Offsets, State};
use super::topics::Topic;
use super::{consumer, decoder, resume, sample};
use crate::client::{PartitionCounts, REQUEST_TIMEOUT, blocking};

#[async_trait]
impl SourceConfig for KafkaSourceConfig {
    fn properties(&self) -> SourceProperties {
        SourceProperties {
            product: "",
            rereading: Rereading::Never,
            has_one_log: false,
            has_partitions: true,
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
        match self.tables.iter().position(|table| table.id() == id).map(|index| self.table(index)) {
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

        let known = self.current_tables().filter(|table| !table.schema.columns.is_empty());
        let tables = known.map(|table| table.to_found()).collect();
        let inspection = Inspection { tables, ..Inspection::default() };
        match found {
            Ok(problems) => Inspection { problems, ..inspection },
            Err(error) => inspection.conclude(Err(error), self.place),
        }
    }

    async fn sample(
        &self,
        _tables: &[TableId],
        saved: Option<&SourceState>,
        rows: usize,
        output: &mut dyn Output,
    ) -> Result<()> {
        // The offsets do not count here, but the columns that were found in the records do.
        let schemas =
            saved.map(State::load).transpose()?.flatten().map(|state| state.details.schemas).unwrap_or_default();
        let saved = State { position: Offsets::new(), details: Details { schemas, ..Details::default() } };
        let config = Arc::new(Self { start: Bound::Earliest, end: Some(Bound::Latest), group: None, ..self.clone() });
        let mut source = blocking(move || KafkaSource::open(config, Some(saved))).await?;
        source.limit_to(rows);

        let deadline = Instant::now() + REQUEST_TIMEOUT;
        loop {
            let step = source.step(output, deadline).await?;
            // The dry run has no plan for other columns.
            if step.finished || step.replan || Instant::now() >= deadline {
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

    fn as_inference(&self) -> Option<&dyn SourceInference> {
        Some(self)
    }

    fn as_replay(&self) -> Option<&dyn SourceReplay> {
        Some(self)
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
    for topic in config.topics.all().iter().filter(|topic| topic.is_named && !counts.contains_key(&topic.name)) {
        problems.push(missing_topic(topic, &counts));
    }
    for pattern in config.topics.patterns.iter().filter(|pattern| !counts.keys().any(|name| pattern.matches(name))) {
        let problem = Problem::error(format!("`{}` matches no topic", pattern.text)).with_code(Code::NotFound);
        let problem = problem.at(pattern.place).fix("create one, or correct the pattern");
        // Its topics may come and go, and that must not stop a pipeline that has run.
        problems.push(if saved.is_some() { problem.softened(Warning::UnmatchedPattern) } else { problem });
    }
    if !problems.iter().any(Problem::is_error) {
        sample::find_schemas(config, &counts, saved.as_ref())?;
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
