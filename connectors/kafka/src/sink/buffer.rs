//! Changes as keys and values, ready to send.

use std::cell::LazyCell;

use pipeline_api::{Change, ChangeBatch, ColumnType, Op, RowError, special};

use super::encoder::{Address, Encoder};
use super::record_config::{Layout, is_topic};

/// What the client adds to a record's key and value when it judges its size, at most.
const FRAMING_BYTES: usize = 36;
const HEADER_BYTES: usize = 10;
/// More than the JSON of any value of fixed width, and than an envelope without the table's name.
const FIXED_BYTES: usize = 160;
/// What JSON makes of a control character.
const LONGEST_ESCAPE: usize = 6;

struct Span {
    start: usize,
    key_end: usize,
    end: usize,
    sequence: u64,
    has_key: bool,
    has_value: bool,
    address: Option<Box<Address>>,
}

#[derive(Default)]
pub struct Encoded {
    bytes: Vec<u8>,
    spans: Vec<Span>,
}

impl Encoded {
    /// No record of the batch will come before one with the sequence number `after`. Returns that of its last.
    pub fn add(&mut self, encoder: &Encoder, mut after: u64) -> u64 {
        self.spans.reserve(encoder.batch.len());
        let mut changes = encoder.changes().peekable();
        let mut previous = None;
        while let Some(change) = changes.next() {
            let start = self.bytes.len();
            let has_key = encoder.key(&change, &mut self.bytes);
            let key_end = self.bytes.len();
            let has_value = encoder.value(&change, &mut self.bytes);
            after = after.max(change.sequence);
            let address = encoder.address(&change, [previous.as_ref(), changes.peek()]);
            let span = Span { start, key_end, end: self.bytes.len(), sequence: after, has_key, has_value, address };
            // With no key of the row's own, a tombstone would stand for all of its table.
            let is_buried =
                encoder.layout.has_tombstones && change.op == Op::Delete && !encoder.batch.schema.key.is_empty();
            let tombstone = is_buried.then(|| Span { has_value: false, address: span.address.clone(), ..span });
            self.spans.push(span);
            self.spans.extend(tombstone);
            previous = Some(change);
        }
        after
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.spans.clear();
    }

    /// Puts the records of several tables into the order of the source's log.
    pub fn sort(&mut self) {
        self.spans.sort_by_key(|span| span.sequence);
    }

    /// Each key, value and address.
    pub fn records(&self) -> impl Iterator<Item = (Option<&[u8]>, Option<&[u8]>, Option<&Address>)> {
        self.spans.iter().map(|span| {
            let key = &self.bytes[span.start..span.key_end];
            let value = &self.bytes[span.key_end..span.end];
            (span.has_key.then_some(key), span.has_value.then_some(value), span.address.as_deref())
        })
    }
}

/// The changes whose `topic-column` holds no name of a topic for data.
pub fn misdirected(column: &str, encoder: &Encoder) -> Vec<RowError> {
    let is_fit = |topic: String| {
        is_topic(&topic) && !topic.starts_with("__") && !(topic.starts_with("pipeline.") && topic.ends_with(".markers"))
    };
    let unfit = encoder
        .changes()
        .filter(|change| !encoder.address(change, [None; 2]).and_then(|address| address.topic).is_some_and(is_fit));
    unfit
        .map(|change| {
            RowError::new(change.key_row(), column, "it is NULL, or no name that a topic for data can have".to_owned())
        })
        .collect()
}

/// The changes whose record would be over `most` bytes. Only those that could be are encoded to find out.
pub fn too_large<'a>(
    layout: &Layout,
    batch: &ChangeBatch,
    encoder: &LazyCell<Encoder<'a>, impl FnOnce() -> Encoder<'a>>,
    most: usize,
) -> Vec<RowError> {
    use arrow_array::cast::AsArray;
    let columns = || batch.schema.columns.iter().zip(batch.rows.columns());
    let names: usize =
        batch.schema.names().chain(batch.schema.id.parts().iter().map(String::as_str)).map(str::len).sum();
    let longest = |offsets: &[i32]| offsets.windows(2).map(|ends| ends[1] - ends[0]).max().unwrap_or(0) as usize;
    let widest = columns().map(|(column, array)| match &column.ty {
        ColumnType::Text => longest(array.as_string::<i32>().value_offsets()),
        ColumnType::Bytes => longest(array.as_binary::<i32>().value_offsets()),
        ColumnType::Array(_) => array.get_array_memory_size() + special::array_parts(array).0.values().len() * 8,
        _ => 0,
    });
    let row = LONGEST_ESCAPE * (names + widest.sum::<usize>()) + FIXED_BYTES * (batch.schema.columns.len() + 1);
    // The key, the old row, the new one and the headers.
    let fixed = FRAMING_BYTES
        + layout
            .headers(&batch.schema.id)
            .iter()
            .map(|(name, value)| name.len() + value.len() + HEADER_BYTES)
            .sum::<usize>();
    let overhead = layout.connect.and_then(|_| encoder.connect.as_ref()).map_or(0, |records| records.max_overhead());
    if 4 * row + fixed + overhead <= most || batch.is_backfill() {
        return Vec::new();
    }
    // The real `source` is longer than the one here.
    let fixed = fixed + if layout.connect.is_some() { 1024 } else { 0 };
    let mut record = Vec::new();
    let mut size = |change: &Change| {
        record.clear();
        encoder.key(change, &mut record);
        encoder.value(change, &mut record);
        let headers = encoder.address(change, [None; 2]).into_iter().flat_map(|address| address.headers);
        let headers: usize =
            headers.map(|(name, value)| name.len() + value.map_or(0, |value| value.len()) + HEADER_BYTES).sum();
        Some(record.len()).filter(|bytes| bytes + headers + fixed > most)
    };
    let unfit = encoder.changes().filter_map(|change| {
        let bytes = size(&change)?;
        // Where the new row fits alone, the old one is at fault. With no key, that must be one which was never delivered.
        let is_new_row_fit = change.new.is_some() && size(&Change { old: None, ..change }).is_none();
        let is_old_row_spare =
            !batch.schema.key.is_empty() || size(&Change { old: None, new: change.old, ..change }).is_some();
        let row =
            change.old.filter(|_| is_new_row_fit && is_old_row_spare).map_or(change.key_row(), |old| old as usize);
        let width = |(column, array): &(&pipeline_api::Column, &arrow_array::ArrayRef)| {
            pipeline_api::text::value(&column.ty, array, row).len()
        };
        let widest = columns().max_by_key(width).map_or("", |(column, _)| &column.name);
        let unfit = RowError::new(row, widest, format!("a record of {bytes} bytes is too large for Kafka"));
        Some(unfit.fix("raise `properties.max.request.size`, and the topic's `max.message.bytes`"))
    });
    unfit.collect()
}
