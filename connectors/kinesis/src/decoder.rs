//! Turns a stream's records into the changes of the tables that read it.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Code, Error, Result, UnreadableRecord};
use pipeline_formats::{Record, RecordReader, Rejection};
use pipeline_registry::Registry;

use crate::aggregation::{Aggregate, UserRecord, WrongShard};
use crate::api::{self, Shard};
use crate::config::KinesisConfig;

/// Where some records come from.
pub struct Place<'a> {
    pub stream: &'a str,
    pub shard: &'a Shard,
    /// The [`Change::partition`] of the stream's first table. Those of its other tables follow.
    pub first_partition: u32,
}

#[derive(Default)]
pub struct Decoded {
    pub batches: Vec<ChangeBatch>,
    pub unreadable: Vec<UnreadableRecord>,
}

pub struct Decoder {
    config: Arc<KinesisConfig>,
    /// There is one for each of the file's tables.
    readers: Vec<RecordReader>,
    registry: Option<Registry>,
    /// See [`crate::state::Details::origins`].
    pub origins: BTreeMap<String, String>,
    sequence: u64,
}

impl Decoder {
    pub fn new(config: &Arc<KinesisConfig>, origins: BTreeMap<String, String>) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            readers: config.tables.iter().map(RecordReader::new).collect(),
            registry: config.registry.as_ref().map(Registry::new).transpose()?,
            origins,
            sequence: Change::first_sequence(),
        })
    }

    /// This blocks if a record has a schema that is new.
    pub fn decode(&mut self, place: &Place, records: &[api::Record]) -> Result<Decoded> {
        let mut decoded = Decoded::default();
        for record in records {
            let aggregate = Aggregate::parse(&record.data);
            let whole = UserRecord {
                partition_key: record.partition_key.as_deref(),
                data: &record.data,
                is_in_wrong_shard: false,
            };
            let parts = match &aggregate {
                Some(Ok(aggregate)) => aggregate.records(&place.shard.hash_keys()),
                _ => vec![whole],
            };
            for part in parts {
                if !part.is_in_wrong_shard || self.keeps_wrong_shard(place, record)? {
                    let is_damaged = matches!(aggregate, Some(Err(_)));
                    decoded.unreadable.extend(self.add_to_tables(place, record, &part, is_damaged)?);
                }
            }
        }

        for &table in &self.config.streams[place.stream] {
            decoded.batches.extend(Some(self.readers[table].finish()?).filter(|batch| !batch.is_empty()));
        }
        Ok(decoded)
    }

    /// Returns the part once for each table of which it is no row.
    fn add_to_tables(
        &mut self,
        place: &Place,
        record: &api::Record,
        part: &UserRecord,
        is_damaged: bool,
    ) -> Result<Vec<UnreadableRecord>> {
        let config = self.config.clone();
        let mut rejected = Vec::new();
        self.sequence += 1;
        for (partition, &table) in (place.first_partition..).zip(&config.streams[place.stream]) {
            let input = Record {
                value: Some(part.data),
                key: part.partition_key.map(str::as_bytes),
                topic: place.stream,
                partition: place.shard.number() as i32,
                timestamp: Some(record.arrived),
                change: Change {
                    position: record.arrived as u64,
                    transaction: place.shard.number().into(),
                    time: record.arrived.saturating_mul(1000),
                    sequence: self.sequence,
                    partition,
                    ..Change::default()
                },
                ..Record::default()
            };
            let unreadable = if is_damaged {
                Some(self.readers[table].unreadable(&input, "it is an aggregated record that is damaged"))
            } else {
                self.push(table, &input)?
            };
            if let Some(mut unreadable) = unreadable {
                unreadable.cause += &format!(" (sequence number {})", record.sequence_number);
                rejected.push(*unreadable);
            }
        }
        Ok(rejected)
    }

    fn keeps_wrong_shard(&self, place: &Place, record: &api::Record) -> Result<bool> {
        if self.config.wrong_shard != WrongShard::Fail {
            return Ok(self.config.wrong_shard == WrongShard::Keep);
        }
        let message = format!(
            "the aggregated record {} in {} of stream {} holds keys of another shard",
            record.sequence_number, place.shard.id, place.stream
        );
        let fix = "if the Kinesis Producer Library wrote it, it has sent those records again: set \
                   `aggregation.wrong-shard: skip`. For a producer that does not, set it to `keep`";
        Err(Error::new(Code::UnsupportedChange, message).with_fix(fix))
    }

    /// Returns the record if it is no row.
    fn push(&mut self, table: usize, record: &Record) -> Result<Option<Box<UnreadableRecord>>> {
        let reader = &mut self.readers[table];
        let mut schema = None;
        if let (Some(registry), Some(value)) = (&mut self.registry, record.value)
            && reader.table().needs_registry()
        {
            match registry.schema_of(value)? {
                Ok(found) => schema = Some(found),
                Err(cause) => return Ok(Some(reader.unreadable(record, &cause))),
            }
        }

        let stream = record.topic;
        loop {
            let origin = self.origins.get(stream).map(String::as_str);
            match reader.push(&Record { value_schema: schema.as_ref(), origin, headers: None, ..*record }) {
                Ok(()) => return Ok(None),
                Err(Rejection::Unreadable(unreadable)) => return Ok(Some(unreadable)),
                Err(Rejection::Schema(_)) => return Ok(Some(reader.unreadable(record, "the table needs `columns`"))),
                Err(Rejection::Origin(name)) => match origin {
                    Some(first) => {
                        return Err(pipeline_formats::second_origin(&format!("stream {stream}"), first, &name));
                    }
                    None => self.origins.insert(stream.to_owned(), name),
                },
            };
        }
    }
}
