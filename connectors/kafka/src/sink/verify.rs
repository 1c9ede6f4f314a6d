//! Reads a topic back, for `verify`. Values are compared as JSON.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use pipeline_api::{ChangeBatch, Error, Result, RowEffect, SinkRow, TableSchema, Visitor};
use pipeline_formats::{ObjectWriter, ValueFormat};
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::KafkaConfig;
use super::encoder::Encoder;
use super::markers::Reader;
use super::record_config::Layout;
use crate::client::REQUEST_TIMEOUT;
use pipeline_formats::connect::Encoding;

type Object<'a> = HashMap<String, &'a RawValue>;

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    before: Option<Object<'a>>,
    after: Option<Object<'a>>,
    op: &'a str,
}

#[derive(Deserialize)]
struct Canal<'a> {
    #[serde(borrow)]
    old: Option<[Object<'a>; 1]>,
    data: [Object<'a>; 1],
    #[serde(rename = "type")]
    kind: &'a str,
}

#[derive(Deserialize)]
struct WithSchema<'a> {
    #[serde(borrow)]
    payload: &'a RawValue,
}

/// A key or a value without its schema.
fn bare<'a>(layout: &Layout, json: &'a [u8]) -> &'a [u8] {
    let has_schema = layout.connect.is_some_and(|format| format.encoding == Encoding::JsonWithSchemas);
    has_schema
        .then(|| serde_json::from_slice::<WithSchema>(json).ok())
        .flatten()
        .map_or(json, |whole| whole.payload.get().as_bytes())
}

/// Whether a record in a shared topic is of this table.
fn belongs_to(layout: &Layout, record: &BorrowedMessage, schema: &TableSchema) -> bool {
    serde_json::from_slice::<serde_json::Value>(bare(layout, record.key().unwrap_or_default()))
        .is_ok_and(|key| key["TableId"] == schema.id.to_string())
}

/// A number counts as the same after its column has gained digits, or has become text.
fn cells(schema: &TableSchema, object: &Object) -> Vec<Option<String>> {
    let plain = |(column, json): (&pipeline_api::Column, &str)| match json
        .strip_prefix('"')
        .and_then(|text| text.strip_suffix('"'))
    {
        Some("null") => json.to_owned(),
        Some(text) => text.to_owned(),
        None if column.ty.is_number() && json.contains('.') && !json.contains(['e', 'E']) => {
            json.trim_end_matches('0').trim_end_matches('.').to_owned()
        }
        None => json.to_owned(),
    };
    schema.columns.iter().map(|column| object.get(&column.name).map(|json| plain((column, json.get())))).collect()
}

pub fn spell(layout: &Layout, batch: &ChangeBatch, visit: Visitor<'_, SinkRow>) -> Result<()> {
    let writer = ObjectWriter::new(batch, 0..batch.schema.columns.len());
    let mut json = Vec::new();
    let connect = Encoder::without_origin(layout, batch).connect;
    batch.iter().try_for_each(|change| {
        json.clear();
        match &connect {
            Some(records) => records.row_as_json(change.new, &mut json),
            None => writer.write(change.new, &mut json),
        }
        visit(SinkRow {
            cells: cells(&batch.schema, &serde_json::from_slice(&json)?),
            effect: RowEffect::Add,
            version: 0,
        })
    })
}

fn envelope<'a>(layout: &Layout, record: &'a BorrowedMessage) -> serde_json::Result<Envelope<'a>> {
    let format = layout.format;
    match record.payload().map(|value| bare(layout, value)) {
        None => Ok(Envelope {
            before: Some(serde_json::from_slice(bare(layout, record.key().unwrap_or_default()))?),
            after: None,
            op: "d",
        }),
        Some(row) if format == ValueFormat::Json => {
            Ok(Envelope { before: None, after: Some(serde_json::from_slice(row)?), op: "c" })
        }
        Some(change) if format == ValueFormat::CanalJson => Ok(match serde_json::from_slice(change)? {
            Canal { data: [row], kind: "DELETE", .. } => Envelope { before: Some(row), after: None, op: "d" },
            Canal { old, data: [row], .. } => Envelope { before: old.map(|[old]| old), after: Some(row), op: "u" },
        }),
        Some(change) => serde_json::from_slice(change),
    }
}

impl Reader {
    /// Each committed record of a partition from `start` to `end`.
    fn each(
        &self,
        partition: i32,
        (start, end): (i64, i64),
        mut visit: impl FnMut(&BorrowedMessage) -> Result<()>,
    ) -> Result<()> {
        let mut assignment = TopicPartitionList::new();
        (assignment
            .add_partition_offset(&self.topic, partition, Offset::Offset(start))
            .and_then(|()| self.consumer.assign(&assignment)))
        .map_err(|error| self.failed(&error))?;
        loop {
            match self.consumer.poll(3 * REQUEST_TIMEOUT) {
                Some(Ok(record)) if record.offset() < end => visit(&record)?,
                Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => return Ok(()),
                Some(Err(error)) => return Err(self.failed(&error)),
                None => return Err(Error::transient(format!("topic {} could not be read in time", self.topic))),
            }
        }
    }

    fn span(&self, partition: i32) -> Result<(i64, i64)> {
        self.consumer.fetch_watermarks(&self.topic, partition, REQUEST_TIMEOUT).map_err(|error| self.failed(&error))
    }
}

pub fn read_back(config: &KafkaConfig, schema: &TableSchema, visit: Visitor<'_, SinkRow>) -> Result<()> {
    let reader = |isolation| {
        Reader::new(config, isolation).map(|reader| Reader { topic: config.layout.topic(&schema.id), ..reader })
    };
    let committed = reader("read_committed")?;
    let everything = reader("read_uncommitted")?;
    let metadata =
        committed.consumer.fetch_metadata(None, REQUEST_TIMEOUT).map_err(|error| committed.failed(&error))?;
    let topic = metadata.topics().iter().find(|topic| topic.name() == committed.topic);
    let started = Instant::now();
    let ends: Vec<(i64, i64)> = (0..topic.map_or(0, |topic| topic.partitions().len() as i32))
        .map(|partition| everything.span(partition))
        .collect::<Result<_>>()?;
    let mut rows =
        Rows { layout: &config.layout, schema, first_seen: vec![u64::MAX; schema.columns.len()], foreign: 0 };
    for (partition, (mut start, end)) in (0..).zip(ends) {
        // A commit returns before readers see it. A transaction that stays open is no part of what is committed.
        while committed.span(partition)?.1 < end && started.elapsed() < REQUEST_TIMEOUT {
            std::thread::sleep(Duration::from_millis(10));
        }
        if start > 0 {
            tracing::warn!(
                "topic {}, partition {partition} starts at offset {start}, so rows may be missing through retention",
                committed.topic
            );
        }
        if config.sends_truncates {
            committed.each(partition, (start, end), |record| {
                start = if envelope(&config.layout, record).is_ok_and(|change| change.op == "t") {
                    record.offset() + 1
                } else {
                    start
                };
                Ok(())
            })?;
        }
        let mut version = 0;
        committed.each(partition, (start, end), |record| {
            if config.layout.is_shared(&schema.id) && !belongs_to(&config.layout, record, schema) {
                return Ok(());
            }
            // A key moves to another partition when its topic grows, and then only time tells which record is the later.
            let time = record.timestamp().to_millis().unwrap_or(0).max(0) as u64;
            version = (time << VERSIONS_PER_MILLI_BITS).max(version + 1);
            rows.read(record, version).into_iter().try_for_each(&mut *visit)
        })?;
    }
    if rows.foreign > 0 {
        tracing::warn!("records in topic {} that are no changes of {}: {}", committed.topic, schema.id, rows.foreign);
    }
    Ok(())
}

const VERSIONS_PER_MILLI_BITS: u32 = 20;
/// Stands for a value that no source has.
const WRONG: &str = "\0";

/// Makes rows of one table's records.
struct Rows<'a> {
    layout: &'a Layout,
    schema: &'a TableSchema,
    /// For each column, the earliest version that has it. A later record that lacks it is not older than the column.
    first_seen: Vec<u64>,
    /// How many records another program must have written.
    foreign: u64,
}

impl Rows<'_> {
    fn read(&mut self, record: &BorrowedMessage, version: u64) -> Vec<SinkRow> {
        let change = envelope(self.layout, record).ok();
        let rows = if self.schema.key.is_empty() {
            let rows = change.map(|change| [(change.before, RowEffect::Subtract), (change.after, RowEffect::Add)]);
            let rows = rows.into_iter().flatten().filter_map(|(row, effect)| Some((cells(self.schema, &row?), effect)));
            rows.filter(|(cells, _)| cells.iter().any(Option::is_some)).collect()
        } else {
            Vec::from_iter(self.keyed(record, change, version))
        };
        self.foreign += u64::from(rows.is_empty());
        rows.into_iter().map(|(cells, effect)| SinkRow { cells, effect, version }).collect()
    }

    /// A consumer goes by the record's key, whatever its value says.
    fn keyed(
        &mut self,
        record: &BorrowedMessage,
        change: Option<Envelope>,
        version: u64,
    ) -> Option<(Vec<Option<String>>, RowEffect)> {
        let key = cells(self.schema, &serde_json::from_slice(bare(self.layout, record.key()?)).ok()?);
        let (mut row, effect) = match &change {
            Some(Envelope { after: Some(after), .. }) => (cells(self.schema, after), RowEffect::Replace),
            Some(Envelope { before: Some(before), .. }) => (cells(self.schema, before), RowEffect::Remove),
            _ => (vec![None; key.len()], RowEffect::Replace),
        };
        let is_wrong = row.iter().all(Option::is_none)
            || self.schema.key.iter().any(|&column| key[column].is_some() && key[column] != row[column]);
        for (column, (cell, key)) in row.iter_mut().zip(key).enumerate() {
            let first_seen = &mut self.first_seen[column];
            if self.schema.key.contains(&column) {
                *cell = key.or(cell.take());
            } else if is_wrong {
                *cell = Some(WRONG.to_owned());
            } else if cell.is_some() {
                *first_seen = version.min(*first_seen);
            } else if version > *first_seen {
                *cell = Some("null".to_owned());
            }
        }
        Some((row, effect))
    }
}
