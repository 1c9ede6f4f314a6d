//! The errors that mean that the saved offsets no longer fit a topic.

use pipeline_api::{Code, Error};

use crate::client::identity::Mismatch;

pub fn records_lost(topic: &str, partition: usize, cause: &str) -> Error {
    let message = format!(
        "records of topic {topic}, partition {partition} are lost, to retention or with the topic: {cause}. \
         `pipeline resnapshot FILE --skip-log` lets the next run go on from the oldest record"
    );
    Error::new(Code::LogLost, message)
}

pub fn topic_replaced(topic: &str, mismatch: Mismatch) -> Error {
    let message = format!(
        "topic {topic} {mismatch}, so the saved offsets mean nothing there. Point the file at the right cluster; or \
         `pipeline resnapshot FILE --skip-log` lets the next run read it from its oldest record"
    );
    Error::new(Code::SourceReplaced, message)
}

pub fn repartitioned(topic: &str, count: i32, expected: i32) -> Error {
    let message = format!(
        "topic {topic} has {count} partitions in place of {expected}, so one key's rows may be in two of them, and its windows \
         would be counted apart. Start a new pipeline on a topic whose partitions stay as they are"
    );
    Error::new(Code::UnsupportedTable, message)
}
