//! Gives librdkafka many records of one topic in a call. The crate gives them singly, at twice the cost.

use std::ffi::CString;
use std::ptr::{self, NonNull};

use rdkafka::bindings as native;
use rdkafka::bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{BaseProducer, Producer};

use crate::client::Context;

/// A key and a value.
pub type Pair<'a> = (Option<&'a [u8]>, Option<&'a [u8]>);

/// Leaves the choice to the partitioner.
const ANY_PARTITION: i32 = -1;

/// Queues these records in order, or returns the index of the first that is refused, and why.
///
/// A full queue refuses all that follow too. After any other refusal, later ones may have been queued.
pub fn offer(
    producer: &BaseProducer<Context>,
    topic: &str,
    partition: Option<i32>,
    records: &[Pair],
) -> Result<(), (usize, RDKafkaErrorCode)> {
    let parts = |bytes: Option<&[u8]>| {
        bytes.map_or((ptr::null_mut(), 0), |bytes| (bytes.as_ptr().cast_mut().cast(), bytes.len()))
    };
    let message = |&(key, value): &Pair| {
        let ((key, key_len), (payload, len)) = (parts(key), parts(value));
        let err = NO_ERROR;
        let rkt = ptr::null_mut();
        let _private = ptr::null_mut();
        native::rd_kafka_message_t {
            err,
            rkt,
            partition: ANY_PARTITION,
            payload,
            len,
            key,
            key_len,
            offset: 0,
            _private,
        }
    };
    let mut messages: Vec<_> = records.iter().map(message).collect();
    let name = CString::new(topic).map_err(|_| (0, RDKafkaErrorCode::InvalidTopic))?;
    // SAFETY: the client is live, and the bytes are copied before the call returns. Queued records keep their topic.
    unsafe {
        let topic = native::rd_kafka_topic_new(producer.client().native_ptr(), name.as_ptr(), ptr::null_mut());
        let topic = NonNull::new(topic).ok_or((0, RDKafkaErrorCode::InvalidTopic))?;
        let partition = partition.unwrap_or(ANY_PARTITION);
        let count = messages.len() as i32;
        native::rd_kafka_produce_batch(
            topic.as_ptr(),
            partition,
            native::RD_KAFKA_MSG_F_COPY,
            messages.as_mut_ptr(),
            count,
        );
        native::rd_kafka_topic_destroy(topic.as_ptr());
    }
    let refused = messages.iter().position(|message| message.err != NO_ERROR);
    refused.map_or(Ok(()), |index| Err((index, messages[index].err.into())))
}
