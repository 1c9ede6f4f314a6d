//! A consumer that closes quickly, and whose errors say why a call has failed.

use std::ops::Deref;
use std::time::Duration;

use pipeline_api::{Error, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;

use super::cluster::Cluster;
use super::context::{Context, REQUEST_TIMEOUT};
use super::create::{LoggedIn, Setting, create};
use super::metadata::{PartitionCounts, list_topics};

/// The crate's own consumer takes 100 ms to close, and a run starts with half a dozen short-lived ones.
pub struct QuickConsumer(LoggedIn<BaseConsumer<Context>>);

impl QuickConsumer {
    /// The file's properties override `defaults`, and `fixed` overrides both.
    pub fn new(cluster: &Cluster, defaults: &[Setting], fixed: &[Setting]) -> Result<Self> {
        create(cluster, defaults, fixed).map(Self)
    }

    /// Lists the topics as a consumer's first request, which also shows whether any broker can be reached. It blocks.
    pub fn reach_brokers(&self) -> Result<PartitionCounts> {
        list_topics(self.client(), REQUEST_TIMEOUT / 2).map_err(|error| self.explain("reach any broker", &error))
    }

    /// Describes a failed call together with librdkafka's background errors, which wait in the consumer's queue until
    /// it is polled. The poll may take a record, so the consumer must not be read afterwards.
    pub fn explain(&self, action: &str, error: &KafkaError) -> Error {
        while self.poll(Duration::from_millis(1)).is_some_and(|event| event.is_err()) {}
        self.context().failed(action, error)
    }
}

impl Deref for QuickConsumer {
    type Target = BaseConsumer<Context>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for QuickConsumer {
    fn drop(&mut self) {
        if self.close_queue().is_ok() {
            while !self.closed() {
                self.poll(Duration::from_millis(1));
            }
        }
    }
}
