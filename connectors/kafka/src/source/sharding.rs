//! Splits the source by partition, and puts the former shards' offsets together when their number changes.

use async_trait::async_trait;
use pipeline_api::{Code, Error, Result, ShardAssignment, SourceConfig, SourceSharding, SourceState};

use super::config::KafkaSourceConfig;
use super::state::{Details, Offsets, State, offset_of};

#[async_trait]
impl SourceSharding for KafkaSourceConfig {
    fn for_shard(&self, assignment: &ShardAssignment) -> Box<dyn SourceConfig> {
        let mut config = self.clone();
        config.cluster.shard = Some(assignment.shard);
        config.windowed = assignment.windowed.clone();
        Box::new(config)
    }

    async fn check_inherit(&self, formers: &[SourceState]) -> Result<()> {
        merge_states(formers)?;
        Ok(())
    }

    async fn inherit(&self, formers: &[SourceState]) -> Result<SourceState> {
        merge_states(formers)
    }
}

fn merge_states(formers: &[SourceState]) -> Result<SourceState> {
    let mut positions = Vec::new();
    let mut ends = Vec::new();
    let mut details = Details::default();
    for former in formers {
        let state = State::load(former)?.ok_or_else(not_started)?;
        positions.push(state.position);
        ends.push(state.details.ends);
        details.topics.extend(state.details.topics);
        details.origins.extend(state.details.origins);
        details.readers.extend(state.details.readers);
        // Each shard has met its own records. The widest schema lacks the least, and gains that with the next record.
        details.schemas.extend(state.details.schemas);
        details.schemas.sort_by_key(|schema| std::cmp::Reverse(schema.columns.len()));
    }

    details.ends = merge_offsets(&ends)?;
    State { position: merge_offsets(&positions)?, details }.store()
}

/// Takes each partition's offset from the former shard that had it. `formers` is in the order of those shards.
fn merge_offsets(formers: &[Offsets]) -> Result<Offsets> {
    let mut merged = Offsets::new();
    for (topic, known) in formers.iter().flatten() {
        // One shard may have found more partitions than another, and their owner may have yet to find them.
        let offsets = merged.entry(topic.clone()).or_default();
        for partition in offsets.len()..known.len() {
            let owner = &formers[partition % formers.len()];
            let owner_offsets = owner.get(topic).ok_or_else(not_started)?;
            offsets.push(offset_of(owner_offsets, partition));
        }
    }
    Ok(merged)
}

fn not_started() -> Error {
    let message = "a shard had not started at its savepoint. Run every shard, and take the savepoints again";
    Error::new(Code::InvalidRequest, message)
}
