//! Tells a topic from one that has taken its name, on this cluster or on another.
//!
//! The crate has no call for a topic's id, so this file calls librdkafka itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char};
use std::fmt;
use std::time::{Duration, Instant};

use pipeline_api::Result;
use rdkafka::bindings as native;
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use serde::{Deserialize, Serialize};

use super::context::{Context, REQUEST_TIMEOUT};

/// How often a run checks that its topics are still the same.
pub const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// A broker before Kafka 2.8 gives this id for every topic.
const NO_ID: &str = "AAAAAAAAAAAAAAAAAAAAAA";

/// The ids of a topic and of its cluster. An id that is not known matches any other.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TopicIdentity {
    cluster: Option<String>,
    topic: Option<String>,
}

/// The identity of each topic, by its name.
pub type TopicIdentities = BTreeMap<String, TopicIdentity>;

/// Why a name no longer leads to the topic that it did. It is shown after the words `topic NAME`.
#[derive(Debug, Clone, Copy)]
pub enum Mismatch {
    Gone,
    OtherCluster,
    Recreated,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gone => "is gone",
            Self::OtherCluster => "is on another cluster",
            Self::Recreated => "has been deleted and made again",
        })
    }
}

impl TopicIdentity {
    /// Compares this topic with the one that has its name now, if any has.
    pub fn mismatch(&self, current: Option<&Self>) -> Option<Mismatch> {
        let differs = |then: &Option<String>, now: &Option<String>| then.is_some() && now.is_some() && then != now;
        match current {
            None => Some(Mismatch::Gone),
            Some(current) if differs(&self.cluster, &current.cluster) => Some(Mismatch::OtherCluster),
            Some(current) if differs(&self.topic, &current.topic) => Some(Mismatch::Recreated),
            Some(_) => None,
        }
    }
}

struct Description {
    name: String,
    id: Option<String>,
}

/// Returns the identities of those of the topics that exist. The call creates none, and blocks.
pub fn describe<'a>(client: &Client<Context>, topics: impl IntoIterator<Item = &'a String>) -> Result<TopicIdentities> {
    let names: BTreeSet<CString> = topics.into_iter().filter_map(|name| CString::new(name.as_str()).ok()).collect();
    let mut identities = TopicIdentities::new();
    if names.is_empty() {
        return Ok(identities);
    }

    let started = Instant::now();
    let descriptions = request_descriptions(client, &names)
        .map_err(|code| client.context().failed("describe topics", &KafkaError::AdminOp(code)))?;
    let cluster = client.fetch_cluster_id(REQUEST_TIMEOUT);
    tracing::debug!("described {} topics in {:?}, and {} exist", names.len(), started.elapsed(), descriptions.len());

    for Description { name, id } in descriptions {
        identities.insert(name, TopicIdentity { cluster: cluster.clone(), topic: id });
    }
    Ok(identities)
}

fn request_descriptions(
    client: &Client<Context>,
    names: &BTreeSet<CString>,
) -> Result<Vec<Description>, RDKafkaErrorCode> {
    let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the client and the names outlive the calls. Each native object is destroyed once, after its last use, and
    // the event is read before it is destroyed.
    unsafe {
        let queue = native::rd_kafka_queue_new(client.native_ptr());
        let collection = native::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        native::rd_kafka_DescribeTopics(client.native_ptr(), collection, std::ptr::null(), queue);
        native::rd_kafka_TopicCollection_destroy(collection);

        let event = native::rd_kafka_queue_poll(queue, REQUEST_TIMEOUT.as_millis() as i32);
        let mut descriptions = Err(RDKafkaErrorCode::OperationTimedOut);
        if !event.is_null() {
            descriptions = read_event(event);
            native::rd_kafka_event_destroy(event);
        }
        native::rd_kafka_queue_destroy(queue);
        descriptions
    }
}

/// # Safety
///
/// `event` must be a live result of `rd_kafka_DescribeTopics`.
unsafe fn read_event(event: *mut native::rd_kafka_event_t) -> Result<Vec<Description>, RDKafkaErrorCode> {
    // SAFETY: every pointer comes from the event, which owns what they point to.
    unsafe {
        let text = |pointer: *const c_char| CStr::from_ptr(pointer).to_string_lossy().into_owned();
        match native::rd_kafka_event_error(event).into() {
            RDKafkaErrorCode::NoError => {}
            code => return Err(code),
        }

        let mut count = 0;
        let result = native::rd_kafka_event_DescribeTopics_result(event);
        let topics = native::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let mut descriptions = Vec::new();
        for index in 0..count {
            let topic = *topics.add(index);
            let id = match native::rd_kafka_error_code(native::rd_kafka_TopicDescription_error(topic)).into() {
                RDKafkaErrorCode::NoError => {
                    let id = native::rd_kafka_Uuid_base64str(native::rd_kafka_TopicDescription_topic_id(topic));
                    if id.is_null() { None } else { Some(text(id)) }
                }
                RDKafkaErrorCode::UnknownTopicOrPartition => continue,
                // The topic may be one that is no longer used. For any other, the first read or write reports this.
                RDKafkaErrorCode::TopicAuthorizationFailed => None,
                code => return Err(code),
            };
            let name = text(native::rd_kafka_TopicDescription_name(topic));
            descriptions.push(Description { name, id: id.filter(|id| id != NO_ID) });
        }
        Ok(descriptions)
    }
}
