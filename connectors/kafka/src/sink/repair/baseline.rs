//! Reads what a topic's consumers have of one table. Every call blocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use pipeline_api::journal::Journal;
use pipeline_api::{Code, Error, Result, SourceName, TableId, lock};
use pipeline_state::bytes::digest;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::index::{Claim, Entry, Index, Place};
use super::job::{Goal, Job};
use super::record::{RecordParser, Value};
use crate::client::PartitionCounts;
use crate::client::topic_reader::{Isolation, READ_TIMEOUT, TopicReader};
use crate::sink::config::KafkaSinkConfig;
use crate::sink::open_transactions;
use crate::sink::verify::parse::{Object, after_last_truncate};

/// An offset for each partition.
pub type Offsets = BTreeMap<i32, i64>;

/// What all repairs of a sink share.
pub struct Workshop {
    pub config: Arc<KafkaSinkConfig>,
    /// What the records of each origin name as their source.
    pub sources: Mutex<BTreeMap<TableId, SourceName>>,
    /// The folder of the journals.
    pub folder: PathBuf,
    pub cache: PathBuf,
    /// How many bytes an index may have in memory.
    pub index_memory: usize,
    /// Each read of a topic takes a permit.
    pub readers: Arc<Semaphore>,
}

impl Workshop {
    pub fn source_of(&self, origin: &TableId) -> SourceName {
        lock(&self.sources).get(origin).cloned().unwrap_or_default()
    }
}

pub struct Baseline {
    pub index: Index,
    /// The offsets that have been read of each partition.
    pub offsets: BTreeMap<i32, Range<i64>>,
    /// Retention has taken records, so consumers may have rows that the index lacks.
    pub has_expired: bool,
    pub has_outdated_keys: bool,
}

/// What a read of a topic starts from.
pub struct Reading {
    pub workshop: Arc<Workshop>,
    pub job: Job,
    pub cancelled: CancellationToken,
}

impl Reading {
    pub fn reader(&self) -> Result<TopicReader> {
        let config = &self.workshop.config;
        TopicReader::new(&config.cluster, config.records.topic(&self.job.schema.id), Isolation::ReadCommitted)
    }

    pub fn check_is_wanted(&self) -> Result<()> {
        if self.cancelled.is_cancelled() {
            return Err(Error::new(Code::Unreachable, "the read of a topic was given up"));
        }
        Ok(())
    }

    /// Reads the topic from `starts` on, before which it has no row. Every record of the job's rows has been committed,
    /// and no other is sent meanwhile.
    pub fn load(&self, starts: &Offsets, claims: Option<Journal>) -> Result<Baseline> {
        let started = Instant::now();
        let config = &self.workshop.config;
        let reader = self.reader()?;
        let partitions = reader.partition_count()?;
        let topics = PartitionCounts::from([(reader.topic.clone(), partitions)]);
        open_transactions::wait_until_ended(&config.cluster, &reader, &topics)?;

        let index = Index::create(&self.workshop.cache, self.workshop.index_memory)?;
        let mut baseline = Baseline { index, offsets: BTreeMap::new(), has_expired: false, has_outdated_keys: false };
        let mut parser = RecordParser::new(&config.records)?;
        for partition in 0..partitions {
            let mut offsets = reader.offsets(partition)?;
            let wanted_start = starts.get(&partition).copied().unwrap_or(0);
            baseline.has_expired |= offsets.start > wanted_start;
            offsets.start = offsets.start.max(wanted_start);
            if config.sends_truncates {
                offsets = after_last_truncate(&config.records, &reader, partition, offsets)?;
            }
            if !offsets.is_empty() {
                reader.read(partition, offsets.clone(), READ_TIMEOUT, |record| {
                    self.check_is_wanted()?;
                    self.enter(record, &mut parser, &mut baseline.index)
                })?;
            }
            baseline.offsets.insert(partition, offsets);
        }

        if let Some(claims) = claims {
            self.enter_claims(claims, &mut baseline.index)?;
        }
        baseline.index.visit_all(|entry| baseline.has_outdated_keys |= entry.is_outdated && entry.unclaimed() > 0)?;
        tracing::debug!("read topic {} for a repair in {:?}", reader.topic, started.elapsed());
        Ok(baseline)
    }

    fn enter(&self, record: &BorrowedMessage, parser: &mut RecordParser, index: &mut Index) -> Result<()> {
        let job = &self.job;
        let key = record.key().map(|bytes| parser.key(bytes)).transpose()?.flatten();
        let key_fields = key.as_ref().and_then(|key| fields_of(&key.json));
        if job.is_of_other_table(key_fields.as_ref()) || key_fields.as_ref().is_some_and(|key| job.passes_over(key)) {
            return Ok(());
        }

        let value = record.payload().map(|bytes| parser.value(bytes)).transpose()?.flatten();
        let (Some(key_bytes), Some(key), Some(key_fields)) = (record.key(), &key, &key_fields) else {
            return self.enter_keyless(value.as_ref(), index);
        };
        if job.is_key_of_no_row(key_fields) {
            return self.enter_keyless(value.as_ref(), index);
        }

        let millis = record.timestamp().to_millis().unwrap_or(0);
        let place = Place { partition: record.partition(), offset: record.offset(), millis };
        let row = value.as_ref().and_then(|value| value.new_row.as_deref()).and_then(fields_of);
        let is_outdated = job.is_outdated(key, key_fields);
        index.update(&digest(key_bytes), |entry| {
            // A key moves to another partition when its topic grows, and then only time tells which record is the later.
            if entry.place.partition == place.partition || entry.place.millis <= millis {
                *entry = Entry { place, is_outdated, ..Entry::default() };
                if let (Some(value), Some(row)) = (&value, &row) {
                    note_row(job, entry, value, row);
                }
            }
        })
    }

    /// Counts a record that has no key of its row's own. Once the table has a key, no record can replace such a row.
    fn enter_keyless(&self, value: Option<&Value>, index: &mut Index) -> Result<()> {
        let Some(value) = value else { return Ok(()) };
        for Claim { key, change } in keyless_claims(&self.job, value) {
            index.update(&key, |entry| {
                // The record that added the row may have expired.
                entry.rows = (entry.rows + i64::from(change)).max(0);
                entry.is_outdated = self.job.has_key() || self.job.goal == Goal::EveryRow;
            })?;
        }
        Ok(())
    }

    fn enter_claims(&self, mut claims: Journal, index: &mut Index) -> Result<()> {
        while let Some(frame) = claims.peek()? {
            self.check_is_wanted()?;
            for Claim { key, change } in Claim::decode_all(&frame) {
                index.update(&key, |entry| entry.claimed += i64::from(change))?;
            }
            claims.pass(&frame);
        }
        Ok(())
    }
}

pub fn fields_of(json: &[u8]) -> Option<Object<'_>> {
    serde_json::from_slice(json).ok()
}

/// Makes `entry` say that its key has this row, unless the job does not concern it.
pub fn note_row(job: &Job, entry: &mut Entry, value: &Value, row: &Object) {
    if job.passes_over(row) {
        entry.rows = 0;
        return;
    }
    entry.rows = 1;
    entry.row_digest = job.row_digest(row);
    entry.head = digest(value.head());
    if job.goal == Goal::Differences && !value.head().is_empty() {
        entry.encoded_row = value.encoded_row().to_vec();
    }
}

/// What a change of a table with no key does to the number of each of the job's rows.
pub fn keyless_claims(job: &Job, value: &Value) -> impl Iterator<Item = Claim> {
    [(&value.old_row, -1), (&value.new_row, 1)].into_iter().filter_map(|(json, change)| {
        let row = fields_of(json.as_deref()?).filter(|row| !job.passes_over(row))?;
        Some(Claim { key: job.row_digest(&row), change })
    })
}
