//! A log of transactions with a fence, as Kafka is to its sink.

use pipeline_api::{Marker, Op};

use super::Cells;

#[derive(Default)]
pub struct Topic {
    /// Each connection raises this, and only the latest may commit.
    pub epoch: u64,
    pub transactions: Vec<TopicTransaction>,
}

pub struct TopicTransaction {
    pub marker: Marker,
    pub records: Vec<TopicRecord>,
}

#[derive(Debug)]
pub struct TopicRecord {
    pub table: String,
    pub message: Message,
}

#[derive(Debug)]
pub enum Message {
    /// The serial number is that of the database's record. It means nothing for a row that a snapshot has read.
    Change {
        op: Op,
        serial: i64,
        old: Option<Cells>,
        new: Option<Cells>,
    },
    /// A change of a table with no key, which the next reset takes back.
    BeforeReset {
        serial: i64,
    },
    Truncate {
        serial: i64,
    },
    Reset,
}

impl Topic {
    pub fn marker(&self) -> Option<&Marker> {
        self.transactions.last().map(|transaction| &transaction.marker)
    }
}
