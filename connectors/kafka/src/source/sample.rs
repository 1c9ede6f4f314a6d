//! Looks at some of a table's records, to find the columns that the file does not give. Every call blocks.

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{Code, Error, Problem, Result, SourceInference, TableSchema};
use pipeline_formats::{Inference, Record};
use rdkafka::Message;

use super::config::KafkaSourceConfig;
use super::consumer;
use super::state::State;
use crate::client::topic_reader::{Isolation, READ_TIMEOUT, TopicReader};
use crate::client::{PartitionCounts, blocking};
use pipeline_registry::Registry;

/// How many offsets of one partition are read at a time.
const PAGE: i64 = 1000;

/// Gives each table that follows its records its columns: those that it had, or else those of its first record.
pub fn find_schemas(config: &KafkaSourceConfig, counts: &PartitionCounts, saved: Option<&State>) -> Result<()> {
    let saved = saved.map_or(&[][..], |state| &state.details.schemas);
    for (index, table) in config.tables.iter().enumerate().filter(|(_, table)| table.follows_records) {
        match saved.iter().find(|schema| table.accepts_found(schema)) {
            Some(schema) => config.set_schema(schema.clone()),
            None if config.table(index).schema.columns.is_empty() => {
                config.set_schema(first_schema(config, counts, index)?)
            }
            None => {}
        }
    }
    Ok(())
}

fn first_schema(config: &KafkaSourceConfig, counts: &PartitionCounts, index: usize) -> Result<Arc<TableSchema>> {
    let table = &config.tables[index];
    let mut found = None;
    let mut has_records = false;
    // One table's records may come late in a topic that has several.
    let pages = if table.origin.is_some() { usize::MAX } else { 1 };
    visit_records(config, counts, index, pages, |record| {
        has_records = true;
        found = table.schema_in(record);
        if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;

    let missing = || {
        let cause = if has_records { "none of its records has a schema" } else { "it has no record yet" };
        Problem::error(format!("the columns of {} are not known, since {cause}", table.id()))
            .with_code(Code::NotFound)
            .fix("declare its `columns`; `pipeline init kafka://HOST/TOPIC` suggests them")
    };
    found.unwrap_or_else(|| Err(missing())).map_err(Error::from)
}

/// Visits up to `pages` pages from the start of each partition of a table.
fn visit_records(
    config: &KafkaSourceConfig,
    counts: &PartitionCounts,
    table: usize,
    pages: usize,
    mut visit: impl FnMut(&Record) -> ControlFlow<()>,
) -> Result<()> {
    let registry = config.registry.as_ref().filter(|_| config.tables[table].needs_registry());
    let mut registry = registry.map(Registry::new).transpose()?;
    let mut schema_of = |bytes: Option<&[u8]>| match registry.as_mut().zip(bytes) {
        Some((registry, bytes)) => registry.schema_of(bytes).map(Result::ok),
        None => Ok(None),
    };

    for (_, topic) in config.topics.discover(counts).into_iter().filter(|(_, topic)| topic.tables.contains(&table)) {
        let count = counts.get(&topic.name).copied().unwrap_or(0);
        let reader = TopicReader::new(&config.cluster, topic.name, Isolation::ReadCommitted)?;
        for partition in 0..count {
            let offsets = reader.offsets(partition)?;
            for start in offsets.clone().step_by(PAGE as usize).take(pages) {
                let mut is_done = false;
                reader.read(partition, start..offsets.end.min(start + PAGE), READ_TIMEOUT, |message| {
                    let (value, key) = (message.payload(), message.key());
                    let (value_schema, key_schema) = (schema_of(value)?, schema_of(key)?);
                    let (value_schema, key_schema) = (value_schema.as_ref(), key_schema.as_ref());
                    is_done = is_done
                        || visit(&Record { value, key, value_schema, key_schema, ..Record::default() }).is_break();
                    Ok(())
                })?;
                if is_done {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

#[async_trait]
impl SourceInference for KafkaSourceConfig {
    async fn infer_table(&self) -> Result<Vec<(&'static str, String)>> {
        let config = self.clone();
        blocking(move || {
            let counts = consumer::for_requests(&config)?.reach_brokers()?;
            let mut inference = Inference::default();
            visit_records(&config, &counts, 0, 1, |record| {
                inference.add(record);
                ControlFlow::Continue(())
            })?;
            Ok(inference.options())
        })
        .await
    }
}
