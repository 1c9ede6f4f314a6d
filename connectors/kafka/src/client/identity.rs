//! Tells a topic from one that has taken its name, on this cluster or on another.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::time::Duration;

use pipeline_api::{Error, Result};
use rdkafka::bindings as native;
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use serde::{Deserialize, Serialize};

use crate::client::{Context, REQUEST_TIMEOUT};

/// How often a run looks whether its topics are still the same.
pub const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// What a broker before Kafka 2.8 gives for every topic.
const NO_ID: &str = "AAAAAAAAAAAAAAAAAAAAAA";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TopicIdentity {
    cluster: Option<String>,
    topic: Option<String>,
}

/// By the topic's name.
pub type Identities = BTreeMap<String, TopicIdentity>;

impl TopicIdentity {
    /// What has become of this topic, if `now` is not it.
    pub fn fate(&self, now: Option<&Self>) -> Option<&'static str> {
        let differs = |then: &Option<String>, now: &Option<String>| then.is_some() && now.is_some() && then != now;
        match now {
            None => Some("is gone"),
            Some(now) if differs(&self.cluster, &now.cluster) => Some("is on another cluster"),
            Some(now) if differs(&self.topic, &now.topic) => Some("has been deleted and made again"),
            Some(_) => None,
        }
    }
}

/// Those of the topics that exist. It creates none, and blocks. The crate has no call for a topic's id.
pub fn describe<'a>(client: &Client<Context>, topics: impl IntoIterator<Item = &'a String>) -> Result<Identities> {
    let names: std::collections::BTreeSet<CString> =
        topics.into_iter().filter_map(|name| CString::new(name.as_str()).ok()).collect();
    if names.is_empty() {
        return Ok(Identities::new());
    }
    let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the client and the names outlive the calls. Each native object is destroyed once, after its last use, and
    // the event is read before it is destroyed.
    let described = unsafe {
        let queue = native::rd_kafka_queue_new(client.native_ptr());
        let collection = native::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        native::rd_kafka_DescribeTopics(client.native_ptr(), collection, std::ptr::null(), queue);
        native::rd_kafka_TopicCollection_destroy(collection);
        let event = native::rd_kafka_queue_poll(queue, REQUEST_TIMEOUT.as_millis() as i32);
        let described = if event.is_null() { Err(RDKafkaErrorCode::OperationTimedOut) } else { read_event(event) };
        if !event.is_null() {
            native::rd_kafka_event_destroy(event);
        }
        native::rd_kafka_queue_destroy(queue);
        described
    };
    let failed = |code| -> Error { client.context().failed("describe topics", &KafkaError::AdminOp(code)) };
    let described = described.map_err(failed)?;
    let cluster = client.fetch_cluster_id(REQUEST_TIMEOUT);
    let identity = |id: String| TopicIdentity { cluster: cluster.clone(), topic: Some(id).filter(|id| id != NO_ID) };
    Ok(described.into_iter().map(|(name, id)| (name, identity(id))).collect())
}

/// Each topic's name and id.
///
/// # Safety
///
/// `event` must be a live result of `rd_kafka_DescribeTopics`.
unsafe fn read_event(event: *mut native::rd_kafka_event_t) -> Result<Vec<(String, String)>, RDKafkaErrorCode> {
    // SAFETY: every pointer comes from the event, which owns what they point to.
    unsafe {
        let text = |pointer: *const c_char| CStr::from_ptr(pointer).to_string_lossy().into_owned();
        match native::rd_kafka_event_error(event).into() {
            RDKafkaErrorCode::NoError => {}
            code => return Err(code),
        }
        let mut count = 0;
        let result = native::rd_kafka_event_DescribeTopics_result(event);
        let descriptions = native::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let mut found = Vec::new();
        for description in (0..count).map(|index| *descriptions.add(index)) {
            match native::rd_kafka_error_code(native::rd_kafka_TopicDescription_error(description)).into() {
                RDKafkaErrorCode::NoError => {}
                RDKafkaErrorCode::UnknownTopicOrPartition => continue,
                // It may be one that is no longer used. For any other, the first read or write reports this.
                RDKafkaErrorCode::TopicAuthorizationFailed => {
                    found.push((text(native::rd_kafka_TopicDescription_name(description)), NO_ID.to_owned()));
                    continue;
                }
                code => return Err(code),
            }
            let id = native::rd_kafka_Uuid_base64str(native::rd_kafka_TopicDescription_topic_id(description));
            let id = if id.is_null() { NO_ID.to_owned() } else { text(id) };
            found.push((text(native::rd_kafka_TopicDescription_name(description)), id));
        }
        Ok(found)
    }
}
