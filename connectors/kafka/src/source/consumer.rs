//! The settings of the source's consumer.

use pipeline_api::Result;

use super::config::KafkaSourceConfig;
use crate::client::QuickConsumer;

/// How much all partitions together may have fetched ahead.
const PREFETCH_KILOBYTES: usize = 16 << 10;
const MIN_PARTITION_KILOBYTES: usize = 256;

/// A consumer that only asks for topics and offsets.
pub fn for_requests(config: &KafkaSourceConfig) -> Result<QuickConsumer> {
    for_partitions(config, 1)
}

/// A consumer whose memory is divided among this many partitions.
pub fn for_partitions(config: &KafkaSourceConfig, partitions: usize) -> Result<QuickConsumer> {
    let kilobytes = (config.budget.part(PREFETCH_KILOBYTES) / partitions.max(1)).max(MIN_PARTITION_KILOBYTES);
    let queue_kilobytes = kilobytes.to_string();
    // A fetch counts compressed bytes, so it gets an eighth of the queue. The client adds some 400 bytes to each record.
    let fetch_bytes = (kilobytes * 1024 / 8).min(1 << 20).to_string();
    let queue_records = (2 * kilobytes).to_string();
    let defaults = [
        ("queued.max.messages.kbytes", queue_kilobytes.as_str()),
        ("max.partition.fetch.bytes", &fetch_bytes),
        ("queued.min.messages", &queue_records),
        ("fetch.queue.backoff.ms", "5"),
        ("fetch.wait.max.ms", "20"),
    ];

    // The group is never joined, but a consumer must have one.
    let group = config.group.clone().unwrap_or_else(|| config.cluster.base_name());
    let fixed = [
        ("group.id", group.as_str()),
        ("isolation.level", "read_committed"),
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("enable.partition.eof", "true"),
        ("auto.offset.reset", "error"),
        ("allow.auto.create.topics", "false"),
    ];
    QuickConsumer::new(&config.cluster, &defaults, &fixed)
}
