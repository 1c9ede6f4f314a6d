//! Keeps encoded records until they are sent.

use std::collections::HashMap;

use pipeline_api::{Op, TableId};

use super::encoder::{Encoder, Extras};

#[derive(Clone, Copy)]
pub struct KeyValue<'a> {
    pub key: Option<&'a [u8]>,
    /// A tombstone has no value.
    pub value: Option<&'a [u8]>,
}

impl KeyValue<'_> {
    pub fn bytes(&self) -> usize {
        self.key.map_or(0, <[u8]>::len) + self.value.map_or(0, <[u8]>::len)
    }
}

pub struct BufferedRecord<'a> {
    pub data: KeyValue<'a>,
    pub extras: Option<&'a Extras>,
}

/// Where one record lies in the buffer's bytes. Its value follows its key.
struct Span {
    start: usize,
    key_end: usize,
    end: usize,
    sequence: u64,
    has_key: bool,
    has_value: bool,
    extras: Option<Box<Extras>>,
}

/// The keys and the values of many records, in one allocation.
#[derive(Default)]
pub struct RecordBuffer {
    bytes: Vec<u8>,
    spans: Vec<Span>,
}

impl RecordBuffer {
    /// Takes the records of a batch in place of those that it had.
    pub fn fill(&mut self, encoder: &Encoder) {
        self.bytes.clear();
        self.spans.clear();
        self.append(encoder, 0);
    }

    /// No record gets a lower sequence number than `sequence`, or than the record before it. Returns that of the last.
    fn append(&mut self, encoder: &Encoder, mut sequence: u64) -> u64 {
        self.spans.reserve(encoder.batch.len());
        let mut changes = encoder.changes().peekable();
        let mut previous = None;
        while let Some(change) = changes.next() {
            let start = self.bytes.len();
            let has_key = encoder.key(&change, &mut self.bytes);
            let key_end = self.bytes.len();
            let has_value = encoder.value(&change, &mut self.bytes);
            let end = self.bytes.len();

            let neighbour = if change.op == Op::Delete { changes.peek() } else { previous.as_ref() };
            let extras = encoder.extras(&change, neighbour);
            sequence = sequence.max(change.sequence);
            let span = Span { start, key_end, end, sequence, has_key, has_value, extras };
            if encoder.needs_tombstone(&change) {
                let tombstone = Span { has_value: false, extras: span.extras.clone(), ..span };
                self.spans.extend([span, tombstone]);
            } else {
                self.spans.push(span);
            }
            previous = Some(change);
        }
        sequence
    }

    pub fn push(&mut self, record: KeyValue, extras: Option<Extras>) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(record.key.unwrap_or_default());
        let key_end = self.bytes.len();
        self.bytes.extend_from_slice(record.value.unwrap_or_default());
        self.spans.push(Span {
            start,
            key_end,
            end: self.bytes.len(),
            sequence: 0,
            has_key: record.key.is_some(),
            has_value: record.value.is_some(),
            extras: extras.map(Box::new),
        });
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn records(&self) -> impl ExactSizeIterator<Item = BufferedRecord<'_>> {
        self.spans.iter().map(|span| {
            let key = span.has_key.then_some(&self.bytes[span.start..span.key_end]);
            let value = span.has_value.then_some(&self.bytes[span.key_end..span.end]);
            BufferedRecord { data: KeyValue { key, value }, extras: span.extras.as_deref() }
        })
    }
}

/// Collects the logged changes of tables that a route merges. A source emits them table by table, and the topic must
/// get them in the order of the source's log.
#[derive(Default)]
pub struct ReorderBuffer {
    records: RecordBuffer,
    /// The sequence number of each origin's last record. It keeps the sort from changing the order within an origin.
    last_sequences: HashMap<TableId, u64>,
}

impl ReorderBuffer {
    pub fn add(&mut self, encoder: &Encoder, origin: &TableId) {
        let last_sequence = self.last_sequences.entry(origin.clone()).or_default();
        *last_sequence = self.records.append(encoder, *last_sequence);
    }

    pub fn bytes(&self) -> usize {
        self.records.bytes()
    }

    pub fn into_log_order(mut self) -> RecordBuffer {
        self.records.spans.sort_by_key(|span| span.sequence);
        self.records
    }
}
