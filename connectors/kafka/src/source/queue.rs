//! One partition's records, taken from librdkafka in batches. The crate takes them singly, at three times the cost.

use std::collections::VecDeque;
use std::ffi::{CString, c_void};
use std::ops::ControlFlow;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdkafka::bindings as native;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode;
use tokio::sync::Notify;

use crate::client::QuickConsumer;

const BATCH_RECORDS: usize = 256;

pub struct Queue {
    queue: NonNull<native::rd_kafka_queue_t>,
    /// The messages that have been taken from the native queue, and not visited to their end.
    taken: VecDeque<*mut native::rd_kafka_message_t>,
    // The native queue points to these two, so they must live as long as it does.
    _consumer: Arc<QuickConsumer>,
    _arrived: Arc<Notify>,
}

// SAFETY: librdkafka's queues are locked inside, and belong to no thread.
unsafe impl Send for Queue {}

/// A record, or an event of its partition.
pub struct Entry<'a>(&'a native::rd_kafka_message_t);

unsafe extern "C" fn wake(_: *mut native::rd_kafka_t, arrived: *mut c_void) {
    // SAFETY: `Queue::drop` takes this callback away before its `Notify` can go.
    unsafe { &*arrived.cast::<Notify>() }.notify_one();
}

impl Queue {
    /// From now on the partition's records come here alone. `arrived` is told when the queue stops being empty.
    pub fn split(consumer: &Arc<QuickConsumer>, topic: &str, partition: i32, arrived: &Arc<Notify>) -> Option<Self> {
        let topic = CString::new(topic).ok()?;
        // SAFETY: the client and the `Notify` are kept alive for as long as the queue.
        unsafe {
            let queue = native::rd_kafka_queue_get_partition(consumer.client().native_ptr(), topic.as_ptr(), partition);
            let queue = NonNull::new(queue)?;
            native::rd_kafka_queue_forward(queue.as_ptr(), ptr::null_mut());
            native::rd_kafka_queue_cb_event_enable(queue.as_ptr(), Some(wake), Arc::as_ptr(arrived).cast_mut().cast());
            Some(Self { queue, taken: VecDeque::new(), _consumer: consumer.clone(), _arrived: arrived.clone() })
        }
    }

    /// Visits a batch of what has arrived. It breaks if there was none, or if `visit` does. The entry at which that breaks
    /// or fails comes again.
    pub fn take<E>(
        &mut self,
        mut visit: impl FnMut(Entry) -> Result<ControlFlow<()>, E>,
    ) -> Result<ControlFlow<()>, E> {
        if self.taken.is_empty() {
            let mut batch = [ptr::null_mut(); BATCH_RECORDS];
            // SAFETY: the array is as long as the call is told.
            let count = unsafe {
                native::rd_kafka_consume_batch_queue(self.queue.as_ptr(), 0, batch.as_mut_ptr(), batch.len())
            };
            self.taken.extend(&batch[..count.max(0) as usize]);
        }
        if self.taken.is_empty() {
            return Ok(ControlFlow::Break(()));
        }

        while let Some(&message) = self.taken.front() {
            // SAFETY: the native queue has given us this message, and no `Entry` outlives its visit.
            unsafe {
                if visit(Entry(&*message))?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
                native::rd_kafka_message_destroy(message);
            }
            self.taken.pop_front();
        }
        Ok(ControlFlow::Continue(()))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the queue and its messages are live, and are not used again.
        unsafe {
            self.taken.drain(..).for_each(|message| native::rd_kafka_message_destroy(message));
            native::rd_kafka_queue_cb_event_enable(self.queue.as_ptr(), None, ptr::null_mut());
            native::rd_kafka_queue_destroy(self.queue.as_ptr());
        }
    }
}

impl Entry<'_> {
    /// Returns `None` for a record.
    pub fn event(&self) -> Option<RDKafkaErrorCode> {
        match self.0.err {
            native::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR => None,
            code => Some(code.into()),
        }
    }

    /// The record's offset. At the partition's end, it is the offset that is due next.
    pub fn offset(&self) -> i64 {
        self.0.offset
    }

    pub fn key(&self) -> Option<&[u8]> {
        // SAFETY: the message owns these bytes.
        (!self.0.key.is_null()).then(|| unsafe { std::slice::from_raw_parts(self.0.key.cast(), self.0.key_len) })
    }

    pub fn value(&self) -> Option<&[u8]> {
        // SAFETY: the message owns these bytes.
        (!self.0.payload.is_null()).then(|| unsafe { std::slice::from_raw_parts(self.0.payload.cast(), self.0.len) })
    }

    /// The value of the last header with this name.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        const NO_ERROR: native::rd_kafka_resp_err_t = native::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR;
        let name = CString::new(name).ok()?;
        let mut headers = ptr::null_mut();
        let mut value = ptr::null();
        let mut length = 0;
        // SAFETY: the message owns its headers and their bytes.
        unsafe {
            let is_found = native::rd_kafka_message_headers(self.0, &mut headers) == NO_ERROR
                && native::rd_kafka_header_get_last(headers, name.as_ptr(), &mut value, &mut length) == NO_ERROR;
            (is_found && !value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), length))
        }
    }

    /// The partition that Java's producer gives its key.
    pub fn hashed_partition(&self, count: i32) -> i32 {
        let key = self.key().unwrap_or_default();
        let none = ptr::null_mut();
        // SAFETY: this partitioner reads nothing but the key.
        unsafe {
            native::rd_kafka_msg_partitioner_murmur2(self.0.rkt, key.as_ptr().cast(), key.len(), count, none, none)
        }
    }

    /// The record's timestamp, in milliseconds since 1970.
    pub fn time(&self) -> Option<i64> {
        // SAFETY: the message is live, and the type of its timestamp need not be asked for.
        let millis = unsafe { native::rd_kafka_message_timestamp(self.0, ptr::null_mut()) };
        if millis == -1 { None } else { Some(millis) }
    }
}
