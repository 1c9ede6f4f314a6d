//! Looks at the registry and the cluster before a run, and changes nothing.

use std::collections::BTreeSet;

use pipeline_api::{Code, Problem, Result, SinkInspection, SinkTable, Warning};
use uuid::Uuid;

use super::config::KafkaSinkConfig;
use super::{admin, markers};
use crate::client::topic_reader::{Isolation, TopicReader};
use crate::client::{PartitionCounts, REQUEST_TIMEOUT, blocking};
use pipeline_registry::Registry;

/// Each try costs a request, and ACLs are usually granted by prefix.
const MOST_TOPICS_TRIED: usize = 5;

/// `lineage` is that of the pipeline's state, if it has any.
pub async fn inspect_cluster(
    config: &KafkaSinkConfig,
    tables: &[SinkTable],
    lineage: Option<Uuid>,
) -> Result<SinkInspection> {
    if let Some(registry) = &config.records.registry {
        Registry::new(registry)?.check().await?;
    }
    let found = markers::peek(config).await?;
    let marker_topic = config.marker_topic();
    let mut inspection = SinkInspection::default();

    if let Some(marker) = &found.marker
        && Some(marker.lineage) != lineage
    {
        let problem = marker.foreign(&format!("topic {marker_topic}"), lineage);
        inspection.problems.push(problem.fix("restore the state; or, to deliver everything again, delete that topic"));
    } else if lineage.is_none()
        && let Some(problem) = other_split_problem(config, &found.topics)
    {
        inspection.problems.push(problem);
    }

    if config.is_exactly_once
        && found.topics.contains_key(&marker_topic)
        && let Some(warning) = retention_warning(config, &marker_topic).await
    {
        inspection.problems.push(warning);
    }
    if found.lacks_replicas && config.replication != 1 {
        inspection.problems.push(replication_warning(&marker_topic));
    }
    if config.is_exactly_once && found.marker.is_none() {
        inspection.unmarked = Some(format!("topic {marker_topic}"));
    }

    if config.repairs_topics && !config.records.is_outbox() {
        let repaired = tables.iter().filter(|table| !table.origin_rows.is_empty());
        let topics = repaired.map(|table| config.records.topic(&table.schema.id));
        let existing = topics.filter(|topic| found.topics.contains_key(topic));
        inspection.problems.extend(unreadable_warning(config, existing.take(MOST_TOPICS_TRIED).collect()).await);
    }

    for topic in needed_topics(config, tables) {
        if !found.topics.contains_key(&topic) {
            inspection.actions.push(format!("create topic {topic}"));
        }
    }
    Ok(inspection)
}

/// A first start would deliver again what the pipeline has delivered with another number of shards.
fn other_split_problem(config: &KafkaSinkConfig, existing: &PartitionCounts) -> Option<Problem> {
    let topic = existing.keys().find(|topic| config.other_split(topic).is_some())?;
    let problem =
        Problem::error(format!("topic {topic} shows that this pipeline has run with another number of shards"));
    let fix = "start from its savepoint; or, to deliver everything again, delete those marker topics";
    Some(problem.with_code(Code::DestinationTaken).fix(fix))
}

async fn retention_warning(config: &KafkaSinkConfig, topic: &str) -> Option<Problem> {
    let policy = admin::cleanup_policy(config, topic).await?;
    if !policy.contains("delete") {
        return None;
    }
    let message = format!(
        "topic {topic} has `cleanup.policy={policy}`, so retention can take the marker that a stopped pipeline needs"
    );
    let fix = format!("kafka-configs.sh --alter --topic {topic} --add-config cleanup.policy=compact");
    Some(Problem::warning(Warning::MarkerRetention, message).fix(fix))
}

fn replication_warning(topic: &str) -> Problem {
    let message = format!("topic {topic} has one replica, so the pipeline stops whenever that broker does");
    let fix = format!("give it {} replicas with kafka-reassign-partitions.sh", markers::REPLICAS);
    Problem::warning(Warning::MarkerReplication, message).fix(fix)
}

/// Names the first of the topics that the user may not read.
async fn unreadable_warning(config: &KafkaSinkConfig, topics: Vec<String>) -> Option<Problem> {
    let mut reader = TopicReader::new(&config.cluster, topics.first()?.clone(), Isolation::ReadUncommitted).ok()?;
    let find = move || {
        Ok(topics.into_iter().find(|topic| {
            reader.topic.clone_from(topic);
            let read = reader
                .offsets(0)
                .and_then(|offsets| reader.read(0, offsets.end..offsets.end, REQUEST_TIMEOUT, |_| Ok(())));
            read.is_err_and(|error| error.code() == Code::PermissionDenied)
        }))
    };
    let topic = blocking(find).await.ok()??;
    let message = format!(
        "topic {topic} may not be read, so after a TRUNCATE, a dropped partition or a new copy it gets no deletes for \
         the rows that are gone"
    );
    Some(Problem::warning(Warning::UnreadableTopic, message).fix("grant Read on the pipeline's topics"))
}

/// The topics that rows name with `topic-column` are not known before the rows are.
fn needed_topics(config: &KafkaSinkConfig, tables: &[SinkTable]) -> BTreeSet<String> {
    let mut topics = BTreeSet::new();
    if config.records.topic_column.is_none() {
        topics.extend(tables.iter().map(|table| config.records.topic(&table.schema.id)));
    }
    if config.is_exactly_once {
        topics.insert(config.marker_topic());
    }
    topics
}
