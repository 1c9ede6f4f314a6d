//! What the sink answers before it is connected, and how it connects.

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, ColumnType, CommitMode, Contents, Problem, Redelivery, Result, RowError, Sink, SinkConfig,
    SinkContext, SinkFlinkExport, SinkIdentity, SinkInspection, SinkPeek, SinkProperties, SinkRewind, SinkSharding,
    SinkTable, SinkVerify,
};
use uuid::Uuid;

use super::config::KafkaSinkConfig;
use super::writer::KafkaSink;
use super::{checks, inspect, screen};

#[async_trait]
impl SinkConfig for KafkaSinkConfig {
    fn properties(&self) -> SinkProperties {
        let commit_mode = if self.is_exactly_once {
            // The rest of the timeout is for the queues to drain and for the commit.
            CommitMode::Deciding { longest_wait: Some(self.transaction_timeout / 3) }
        } else {
            CommitMode::AtLeastOnce
        };
        SinkProperties {
            commit_mode,
            contents: Contents::History,
            needs_every_change: self.records.is_outbox(),
            reads_hints: self.records.connect.is_some(),
            reads_old_records: self.records.registry.is_some(),
            can_rebuild: false,
            keys_by_name: self.repairs_topics && !self.records.is_outbox(),
            can_reset_part: self.repairs_topics,
            keeps_origins_apart: false,
            writes_local_files: false,
            preferred_interval: None,
        }
    }

    fn destination(&self) -> String {
        format!("Kafka{}", self.records.describe_topics())
    }

    fn check(&self, tables: &[SinkTable]) -> Vec<Problem> {
        checks::check_tables(self, tables).into_iter().map(|problem| problem.at(self.place)).collect()
    }

    fn can_retype(&self, _from: &ColumnType, _to: &ColumnType) -> bool {
        true
    }

    fn screen(&self, batch: &ChangeBatch) -> Vec<RowError> {
        screen::row_errors(self, batch)
    }

    async fn inspect(&self, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
        let mut inspection = match inspect::inspect_cluster(self, tables, lineage).await {
            Ok(inspection) => inspection,
            Err(error) => SinkInspection { problems: vec![error.into()], ..SinkInspection::default() },
        };
        inspection.problems = inspection.problems.into_iter().map(|problem| problem.at(self.place)).collect();
        inspection
    }

    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(KafkaSink::connect(self.clone(), context).await?))
    }

    fn marker_place(&self) -> Option<String> {
        self.is_exactly_once.then(|| format!("topic {} at {}", self.marker_topic(), self.cluster.brokers))
    }

    /// An outbox's rows name their own topics.
    fn as_peekable(&self) -> Option<&dyn SinkPeek> {
        if self.records.is_outbox() { None } else { Some(self) }
    }

    /// Records are compared as JSON rows, which those of an outbox and those in Avro are not.
    fn as_verifiable(&self) -> Option<&dyn SinkVerify> {
        if self.records.is_outbox() || self.records.registry.is_some() { None } else { Some(self) }
    }

    fn as_rewindable(&self) -> Option<&dyn SinkRewind> {
        Some(&Redelivery)
    }

    fn as_shardable(&self) -> Option<&dyn SinkSharding> {
        Some(self)
    }

    fn as_identifiable(&self) -> Option<&dyn SinkIdentity> {
        Some(self)
    }

    fn as_flink_export(&self) -> Option<&dyn SinkFlinkExport> {
        Some(self)
    }
}
