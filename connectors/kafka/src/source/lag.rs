//! Counts the records that wait behind a position, for `status` and the metrics.

use async_trait::async_trait;
use pipeline_api::{LogStatus, Result, SourceLag};

use super::bounds::Bound;
use super::config::KafkaSourceConfig;
use super::consumer;
use super::state::{Offsets, offset_of};
use crate::client::blocking;

#[async_trait]
impl SourceLag for KafkaSourceConfig {
    async fn log_status(&self, position: &serde_json::Value) -> Result<LogStatus> {
        let Some(position) = serde_json::from_value::<Option<Offsets>>(position.clone())? else {
            return Ok(LogStatus::default());
        };
        let config = self.clone();
        let records = blocking(move || records_behind(&config, &position)).await?;
        Ok(LogStatus { lag_records: Some(records), ..LogStatus::default() })
    }
}

fn records_behind(config: &KafkaSourceConfig, position: &Offsets) -> Result<u64> {
    let consumer = consumer::for_requests(config)?;
    let mut records = 0;
    for (topic, count) in consumer.reach_brokers()? {
        let Some(next_offsets) = position.get(&topic) else { continue };
        let heads = Bound::Latest.resolve(&consumer, &topic, count, None)?;
        for (partition, head) in heads.into_iter().enumerate() {
            if config.has_partition(partition) {
                records += (head - offset_of(next_offsets, partition)).max(0) as u64;
            }
        }
    }
    Ok(records)
}
