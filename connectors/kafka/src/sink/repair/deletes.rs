//! Reads a topic a second time, and makes a delete of each row that the source has not claimed. Every call blocks.

use std::collections::BTreeMap;
use std::ops::Range;

use pipeline_api::{Code, Error, Result, Sweep, TableId};
use pipeline_state::bytes::digest;
use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, Headers};
use tokio::sync::mpsc;

use super::baseline::{Baseline, Reading, fields_of};
use super::index::{Entry, Index, Place};
use super::record::{Composer, RecordParser};
use crate::client::topic_reader::READ_TIMEOUT;
use crate::sink::buffer::{KeyValue, RecordBuffer};
use crate::sink::encoder::{Extras, RowHeader};

const BUFFER_BYTES: usize = 1 << 20;

/// Which of the unclaimed rows go.
#[derive(Clone, Copy, PartialEq)]
pub enum Gone {
    /// Those that no read can replace. They go before the first read, so that no consumer takes one's delete for that of
    /// its successor.
    Outdated,
    All,
}

impl Gone {
    fn has(self, entry: &Entry) -> bool {
        entry.unclaimed() > 0 && (self == Self::All || entry.is_outdated)
    }
}

pub struct Deleter {
    pub reading: Reading,
    pub origin: TableId,
    pub sweep: Sweep,
    pub gone: Gone,
    pub deletes: mpsc::Sender<RecordBuffer>,
}

/// What one pass works with.
struct Pass<'a> {
    index: &'a mut Index,
    parser: RecordParser,
    composer: Composer,
    buffer: RecordBuffer,
    count: u64,
}

impl Deleter {
    /// Takes the rows out of the index as it goes, and returns their number.
    pub fn run(&self, baseline: &mut Baseline) -> Result<u64> {
        let offsets = self.offsets_to_read(baseline)?;
        if offsets.is_empty() {
            return Ok(0);
        }

        let Reading { workshop, job, .. } = &self.reading;
        let records = &workshop.config.records;
        let source = workshop.source_of(&self.origin);
        let mut pass = Pass {
            index: &mut baseline.index,
            parser: RecordParser::new(records)?,
            composer: Composer::new(records, &job.schema, &source, &self.origin, job.time),
            buffer: RecordBuffer::default(),
            count: 0,
        };
        let reader = self.reading.reader()?;
        for (partition, offsets) in offsets {
            reader.read(partition, offsets, READ_TIMEOUT, |record| {
                self.reading.check_is_wanted()?;
                self.delete_if_gone(record, &mut pass)?;
                if pass.buffer.bytes() >= BUFFER_BYTES {
                    self.send(std::mem::take(&mut pass.buffer))?;
                }
                Ok(())
            })?;
        }
        self.send(pass.buffer)?;
        Ok(pass.count)
    }

    /// The offsets between which the last records of the rows lie. A row with no key may be anywhere.
    fn offsets_to_read(&self, baseline: &Baseline) -> Result<BTreeMap<i32, Range<i64>>> {
        let mut offsets = BTreeMap::<i32, Range<i64>>::new();
        if self.sweep.takes_none() {
            return Ok(offsets);
        }
        let mut has_keyless_row = false;
        baseline.index.visit_all(|entry| {
            let Place { partition, offset, .. } = entry.place;
            if self.gone.has(entry) {
                has_keyless_row |= entry.place == Place::default();
                let span = offsets.entry(partition).or_insert(offset..offset + 1);
                *span = span.start.min(offset)..span.end.max(offset + 1);
            }
        })?;
        if has_keyless_row {
            offsets.clone_from(&baseline.offsets);
            offsets.retain(|_, offsets| !offsets.is_empty());
        }
        Ok(offsets)
    }

    fn delete_if_gone(&self, record: &BorrowedMessage, pass: &mut Pass) -> Result<()> {
        let job = &self.reading.job;
        let key = record.key().map(|bytes| pass.parser.key(bytes)).transpose()?.flatten();
        let key_fields = key.as_ref().and_then(|key| fields_of(&key.json));
        if job.is_of_other_table(key_fields.as_ref()) {
            return Ok(());
        }
        let own_key =
            record.key().filter(|_| key_fields.is_some_and(|fields| !job.is_key_of_no_row(&fields))).map(digest);
        if let Some(key) = &own_key {
            let entry = pass.index.get(key)?;
            let is_last = (entry.place.partition, entry.place.offset) == (record.partition(), record.offset());
            if !is_last || !self.gone.has(&entry) {
                return Ok(());
            }
        }

        let Some(value) = record.payload().map(|bytes| pass.parser.value(bytes)).transpose()?.flatten() else {
            return Ok(());
        };
        let Some(row) = value.new_row.as_deref().and_then(fields_of).filter(|row| job.is_taken(&self.sweep, row))
        else {
            return Ok(());
        };
        let entry_key = own_key.unwrap_or_else(|| job.row_digest(&row));
        let entry = pass.index.get(&entry_key)?;
        if !self.gone.has(&entry) {
            return Ok(());
        }
        pass.index.update(&entry_key, |entry| entry.rows -= 1)?;
        pass.count += 1;

        let extras = self.column_headers(record);
        let mut has_tombstone = self.reading.workshop.config.records.has_tombstones || entry.is_outdated;
        match pass.composer.delete(&value) {
            Some(delete) if pass.parser.is_valid(&delete)? => {
                pass.buffer.push(KeyValue { key: record.key(), value: Some(&delete) }, extras.clone());
            }
            _ => has_tombstone = true,
        }
        if has_tombstone && own_key.is_some() {
            pass.buffer.push(KeyValue { key: record.key(), value: None }, extras);
        }
        Ok(())
    }

    /// The headers that a record has from its row's columns.
    fn column_headers(&self, record: &BorrowedMessage) -> Option<Extras> {
        let columns = &self.reading.workshop.config.records.header_columns;
        let own = record.headers()?.iter().filter(|header| columns.iter().any(|column| column == header.key));
        let headers: Vec<RowHeader> = own
            .map(|header| RowHeader { name: header.key.to_owned(), value: header.value.map(<[u8]>::to_vec) })
            .collect();
        (!headers.is_empty()).then_some(Extras { topic: None, headers })
    }

    fn send(&self, buffer: RecordBuffer) -> Result<()> {
        self.deletes.blocking_send(buffer).map_err(|_| Error::new(Code::Unreachable, "a repair was given up"))
    }
}
