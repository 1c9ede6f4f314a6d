//! Gives librdkafka many records of one topic in a call. The crate gives them singly, at twice the cost.

use std::ffi::{CString, c_void};
use std::ptr;

use rdkafka::bindings as native;
use rdkafka::bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode;

use super::buffer::KeyValue;
use crate::client::Context;

/// This leaves the choice to the partitioner.
const ANY_PARTITION: i32 = -1;

/// The first record that was not queued. Those before it were.
///
/// A full queue refuses all that follow too. After any other refusal, later ones may have been queued.
pub struct Refusal {
    pub index: usize,
    pub code: RDKafkaErrorCode,
}

/// Queues these records in order. `client` must be a producer's.
pub fn enqueue(
    client: &Client<Context>,
    topic: &str,
    partition: Option<i32>,
    records: &[KeyValue],
) -> Result<(), Refusal> {
    const INVALID_TOPIC: Refusal = Refusal { index: 0, code: RDKafkaErrorCode::InvalidTopic };

    let name = CString::new(topic).map_err(|_| INVALID_TOPIC)?;
    let partition = partition.unwrap_or(ANY_PARTITION);
    let mut messages: Vec<_> = records.iter().map(to_message).collect();
    let count = messages.len() as i32;

    // SAFETY: the client is live, and the bytes are copied before the call returns. Queued records keep their topic.
    unsafe {
        let topic = native::rd_kafka_topic_new(client.native_ptr(), name.as_ptr(), ptr::null_mut());
        if topic.is_null() {
            return Err(INVALID_TOPIC);
        }
        native::rd_kafka_produce_batch(topic, partition, native::RD_KAFKA_MSG_F_COPY, messages.as_mut_ptr(), count);
        native::rd_kafka_topic_destroy(topic);
    }

    match messages.iter().position(|message| message.err != NO_ERROR) {
        Some(index) => Err(Refusal { index, code: messages[index].err.into() }),
        None => Ok(()),
    }
}

/// The message points into the record's bytes.
fn to_message(record: &KeyValue) -> native::rd_kafka_message_t {
    native::rd_kafka_message_t {
        err: NO_ERROR,
        rkt: ptr::null_mut(),
        partition: ANY_PARTITION,
        payload: pointer_or_null(record.value),
        len: record.value.map_or(0, <[u8]>::len),
        key: pointer_or_null(record.key),
        key_len: record.key.map_or(0, <[u8]>::len),
        offset: 0,
        _private: ptr::null_mut(),
    }
}

fn pointer_or_null(bytes: Option<&[u8]>) -> *mut c_void {
    bytes.map_or(ptr::null_mut(), |bytes| bytes.as_ptr().cast_mut().cast())
}
