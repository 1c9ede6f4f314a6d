//! Gives each shard its own transactional id and marker topic. The topics for data are the same for all.

use std::collections::BTreeSet;
use std::path::Path;

use async_trait::async_trait;
use pipeline_api::{Marker, Result, Shard, SinkConfig, SinkSharding, TableId};
use serde_json::Value;
use uuid::Uuid;

use super::config::{KafkaSinkConfig, OtherSplit};
use super::markers;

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

    /// A transaction is either committed or aborted, so the former shards leave nothing to finish.
    async fn inherit(&self, _: &[&Value], _: &BTreeSet<TableId>, _: Uuid, _: &Path) -> Result<Value> {
        Ok(Value::Null)
    }
}
