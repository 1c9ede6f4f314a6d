//! Finds the changes of a batch that cannot become records.

use std::cell::LazyCell;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use pipeline_api::{Change, ChangeBatch, ColumnType, RowError, special, text};

use super::config::KafkaSinkConfig;
use super::encoder::Encoder;
use super::record_config::is_topic_name;

/// The most that the client adds to a record's key and value when it judges its size.
const FRAMING_BYTES: usize = 36;
/// The most that it adds to each header.
const HEADER_BYTES: usize = 10;
/// This is more than the JSON of any value of fixed width, and than an envelope without the table's name.
const FIXED_VALUE_BYTES: usize = 160;
/// JSON writes a control character as six bytes.
const MAX_ESCAPE_BYTES: usize = 6;
/// A row's values may be in the key, the old row, the new row and the headers.
const MAX_ROW_COPIES: usize = 4;
/// The `source` block of a real Connect record is longer than the one that is measured here, and this allows for it.
const SOURCE_BLOCK_BYTES: usize = 1024;

pub fn row_errors(config: &KafkaSinkConfig, batch: &ChangeBatch) -> Vec<RowError> {
    let records = &config.records;
    // Most batches need no encoder at all.
    let encoder = LazyCell::new(|| Encoder::without_source(records, batch));
    let connect = if records.connect.is_some() { encoder.connect.as_ref() } else { None };

    let mut fixed_bytes = FRAMING_BYTES;
    for header in records.table_headers(&batch.schema.id) {
        fixed_bytes += header.name.len() + header.value.len() + HEADER_BYTES;
    }
    let envelope_bytes = connect.map_or(0, |connect| connect.max_overhead());
    let upper_bound = MAX_ROW_COPIES * max_row_bytes(batch) + fixed_bytes + envelope_bytes;

    // Only a batch that could have a record over the limit is encoded to find out. A backfill is never sent.
    let mut errors = Vec::new();
    if upper_bound > config.max_record_bytes && !batch.is_backfill() {
        if connect.is_some() {
            fixed_bytes += SOURCE_BLOCK_BYTES;
        }
        let mut check =
            SizeCheck { encoder: &encoder, fixed_bytes, limit: config.max_record_bytes, record: Vec::new() };
        errors.extend(encoder.changes().filter_map(|change| check.error(change)));
    }
    if let Some(connect) = connect {
        errors.extend(connect.row_errors());
    }
    if let Some(column) = &records.topic_column {
        errors.extend(bad_topics(&encoder, column));
    }
    errors
}

/// An upper bound of the JSON of any of the batch's rows.
fn max_row_bytes(batch: &ChangeBatch) -> usize {
    let schema = &batch.schema;
    let column_names: usize = schema.names().map(str::len).sum();
    let table_name: usize = schema.id.parts().iter().map(String::len).sum();
    let columns = schema.columns.iter().zip(batch.rows.columns());
    let values: usize = columns.map(|(column, array)| max_variable_bytes(&column.ty, array.as_ref())).sum();
    MAX_ESCAPE_BYTES * (column_names + table_name + values) + FIXED_VALUE_BYTES * (schema.columns.len() + 1)
}

/// An upper bound of a column's longest value, or zero if its values have a fixed width.
fn max_variable_bytes(ty: &ColumnType, array: &dyn Array) -> usize {
    let longest = |offsets: &[i32]| offsets.windows(2).map(|ends| ends[1] - ends[0]).max().unwrap_or(0) as usize;
    match ty {
        ColumnType::Text | ColumnType::Json => longest(array.as_string::<i32>().value_offsets()),
        ColumnType::Bytes => longest(array.as_binary::<i32>().value_offsets()),
        ColumnType::Array(element) => {
            let (lists, server_texts) = special::array_parts(array);
            let items = longest(lists.value_offsets()).saturating_mul(max_part_bytes(element, lists.values()));
            items.max(longest(server_texts.value_offsets()))
        }
        ColumnType::Map { key, value } => {
            let maps = array.as_map();
            let entry = max_part_bytes(key, maps.keys()) + max_part_bytes(value, maps.values());
            longest(maps.value_offsets()).saturating_mul(entry)
        }
        ColumnType::Row(fields) => {
            let parts = fields.iter().zip(array.as_struct().columns());
            parts.map(|(field, values)| field.name.len() + max_part_bytes(&field.ty, values)).sum()
        }
        _ => 0,
    }
}

/// The same for a part of a nested value, with room for a fixed width. The cap is above any record's limit, and keeps the
/// sums of such bounds from overflowing.
fn max_part_bytes(ty: &ColumnType, array: &dyn Array) -> usize {
    (max_variable_bytes(ty, array) + FIXED_VALUE_BYTES / MAX_ESCAPE_BYTES).min(1 << 30)
}

/// Encodes changes to find those whose record is over the limit.
struct SizeCheck<'a, 'batch> {
    encoder: &'a Encoder<'batch>,
    /// What every record of the batch takes beside its key, its value and its own headers.
    fixed_bytes: usize,
    limit: usize,
    /// This buffer is reused for each record.
    record: Vec<u8>,
}

impl SizeCheck<'_, '_> {
    fn error(&mut self, change: Change) -> Option<RowError> {
        let bytes = self.size_if_too_large(&change)?;
        let row = self.row_at_fault(change);
        let cause = format!("a record of {bytes} bytes is too large for Kafka");
        let error = RowError::new(row, widest_column(self.encoder.batch, row), cause);
        Some(error.fix("raise `properties.max.request.size`, and the topic's `max.message.bytes`"))
    }

    /// Returns the size of the record's key and value, if the whole record is over the limit.
    fn size_if_too_large(&mut self, change: &Change) -> Option<usize> {
        self.record.clear();
        self.encoder.key(change, &mut self.record);
        self.encoder.value(change, &mut self.record);

        let mut total = self.record.len() + self.fixed_bytes;
        if let Some(extras) = self.encoder.extras(change, None) {
            for header in &extras.headers {
                total += header.name.len() + header.value.as_ref().map_or(0, Vec::len) + HEADER_BYTES;
            }
        }
        (total > self.limit).then_some(self.record.len())
    }

    /// Where the new row fits alone, the old one is at fault. With no key, that must be one which was never delivered.
    fn row_at_fault(&mut self, change: Change) -> usize {
        let new_row_fits = change.new.is_some() && self.size_if_too_large(&Change { old: None, ..change }).is_none();
        let can_omit_old_row = !self.encoder.batch.schema.key.is_empty()
            || self.size_if_too_large(&Change { old: None, new: change.old, ..change }).is_some();
        match change.old {
            Some(old) if new_row_fits && can_omit_old_row => old as usize,
            _ => change.key_row(),
        }
    }
}

fn widest_column(batch: &ChangeBatch, row: usize) -> &str {
    let columns = batch.schema.columns.iter().zip(batch.rows.columns());
    let widest = columns.max_by_key(|(column, array)| text::value(&column.ty, array, row).len());
    widest.map_or("", |(column, _)| &column.name)
}

/// The changes whose `topic-column` holds no name of a topic for data.
fn bad_topics(encoder: &Encoder, column: &str) -> Vec<RowError> {
    let mut errors = Vec::new();
    for change in encoder.changes() {
        let topic = encoder.extras(&change, None).and_then(|extras| extras.topic);
        if !topic.is_some_and(|topic| is_data_topic(&topic)) {
            let cause = "it is NULL, or no name that a topic for data can have".to_owned();
            errors.push(RowError::new(change.key_row(), column, cause));
        }
    }
    errors
}

/// A row must not write to Kafka's internal topics, or to the markers of any pipeline.
pub fn is_data_topic(name: &str) -> bool {
    let is_internal = name.starts_with("__");
    let holds_markers = name.starts_with("pipeline.") && name.ends_with(".markers");
    is_topic_name(name) && !is_internal && !holds_markers
}
