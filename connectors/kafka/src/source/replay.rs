//! Reads a table's topics again from their start.

use std::collections::BTreeSet;

use async_trait::async_trait;
use pipeline_api::{Result, SourceReplay, SourceState, TableId};
use pipeline_formats::DeclaredTable;

use super::bounds::Bound;
use super::config::KafkaSourceConfig;
use super::consumer;
use super::state::State;
use super::topics::Topic;
use crate::client::blocking;

impl KafkaSourceConfig {
    /// A start that depends on when the pipeline first ran means nothing later.
    pub(super) fn replay_start(&self) -> &Bound {
        if matches!(self.start, Bound::Latest | Bound::Group) { &Bound::Earliest } else { &self.start }
    }

    fn feeds(&self, topic: &Topic, tables: &BTreeSet<TableId>) -> bool {
        topic.tables.iter().any(|&index| tables.contains(self.tables[index].id()))
    }
}

#[async_trait]
impl SourceReplay for KafkaSourceConfig {
    fn companions(&self, table: &TableId) -> Vec<TableId> {
        let tables = BTreeSet::from([table.clone()]);
        let topics = self.topics.all().into_iter().filter(|topic| self.feeds(topic, &tables));
        topics.flat_map(|topic| topic.tables).map(|index| self.tables[index].id().clone()).collect()
    }

    fn retracting_tables(&self, saved: &SourceState) -> BTreeSet<TableId> {
        // Avro records may be events or changes. Only a change names an origin.
        let origins = State::load(saved).ok().flatten().map(|state| state.details.origins).unwrap_or_default();
        let of_changes = self.topics.all().into_iter().filter(|topic| origins.contains_key(&topic.name));
        let seen = of_changes.flat_map(|topic| topic.tables).map(|index| self.table(index));
        let declared = self.current_tables().filter(DeclaredTable::retracts);
        declared.chain(seen).map(|table| table.id().clone()).collect()
    }

    async fn gaps(&self, tables: &BTreeSet<TableId>) -> Result<Vec<String>> {
        let (config, tables) = (self.clone(), tables.clone());
        blocking(move || find_gaps(&config, &tables)).await
    }

    fn rewind(&self, saved: &SourceState, tables: &BTreeSet<TableId>) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        for Topic { name, .. } in self.topics.all().into_iter().filter(|topic| self.feeds(topic, tables)) {
            state.position.remove(&name);
            state.details.origins.remove(&name);
            state.details.readers.remove(&name);
            state.details.topics.remove(&name);
            state.details.replayed.push(name);
        }
        state.store()
    }
}

/// It blocks.
fn find_gaps(config: &KafkaSourceConfig, tables: &BTreeSet<TableId>) -> Result<Vec<String>> {
    let consumer = consumer::for_requests(config)?;
    let counts = consumer.reach_brokers()?;
    let mut gaps = Vec::new();
    for (_, topic) in config.topics.discover(&counts).iter().filter(|(_, topic)| config.feeds(topic, tables)) {
        let Some(&count) = counts.get(&topic.name) else { continue };
        let oldest = Bound::Earliest.resolve(&consumer, &topic.name, count, None)?;
        let starts = config.replay_start().resolve(&consumer, &topic.name, count, None)?;
        let is_cut = |partition: &usize| oldest[*partition] > 0 && starts[*partition] <= oldest[*partition];
        let lost: i64 = (0..oldest.len()).filter(is_cut).map(|partition| oldest[partition]).sum();
        if lost > 0 {
            gaps.push(format!(
                "topic {} has lost its first {}",
                topic.name,
                pipeline_api::counted(lost as u64, "offset")
            ));
        }
    }
    Ok(gaps)
}
