//! Gives each shard its own transactional id and marker topic. The topics for data are the same for all.

use std::collections::BTreeSet;
use std::path::Path;

use async_trait::async_trait;
use pipeline_api::{Code, Error, Marker, Result, Shard, SinkConfig, SinkSharding, TableId};
use serde_json::Value;
use uuid::Uuid;

use super::config::{KafkaSinkConfig, OtherSplit};
use super::markers;
use super::state::State;

#[async_trait]
impl SinkSharding for KafkaSinkConfig {
    fn for_shard(&self, shard: Shard) -> Box<dyn SinkConfig> {
        let mut config = self.clone();
        config.cluster.shard = Some(shard);
        Box::new(config)
    }

    async fn other_splits(&self) -> Result<Vec<(Option<Shard>, Marker)>> {
        let topics = markers::peek(self).await?.topics;
        let mut found = Vec::new();
        for topic in topics.keys() {
            let Some(OtherSplit { shard }) = self.other_split(topic) else { continue };
            let mut other = self.clone();
            other.cluster.shard = shard;
            if let Some(marker) = markers::peek(&other).await?.marker {
                found.push((shard, marker));
            }
        }
        Ok(found)
    }

    /// A transaction is either committed or aborted, so the former shards leave no commit to finish.
    async fn inherit(&self, formers: &[&Value], tables: &BTreeSet<TableId>, _: Uuid, _: &Path) -> Result<Value> {
        let mut own = State::default();
        for former in formers {
            let former = State::read(former)?;
            if former.has_repairs() {
                return Err(Error::new(Code::InvalidRequest, "a shard was still repairing a topic at its savepoint")
                    .with_fix("let every shard catch up, and take the savepoints again"));
            }
            own.origins.extend(former.origins.into_iter().filter(|origin| tables.contains(&origin.stream.table)));
        }
        Ok(if own.origins.is_empty() { Value::Null } else { serde_json::to_value(own)? })
    }
}
