//! Where reading starts, and where it ends if it does.

use std::collections::BTreeMap;

use pipeline_api::{Code, Error, FlinkTable, KeyKind, Options, Problem, Result};
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use crate::client::{QuickConsumer, REQUEST_TIMEOUT};

const OFFSETS_EXAMPLE: &str = "partition:0,offset:42;partition:1,offset:300";

/// The keys that give the start or the end. They are Flink's.
pub struct BoundKeys {
    mode: &'static str,
    millis: &'static str,
    offsets: &'static str,
    default_mode: &'static str,
}

pub const START: BoundKeys = BoundKeys {
    mode: "scan.startup.mode",
    millis: "scan.startup.timestamp-millis",
    offsets: "scan.startup.specific-offsets",
    default_mode: "earliest-offset",
};

pub const END: BoundKeys = BoundKeys {
    mode: "scan.bounded.mode",
    millis: "scan.bounded.timestamp-millis",
    offsets: "scan.bounded.specific-offsets",
    default_mode: "unbounded",
};

#[derive(Debug, Clone, PartialEq)]
pub enum Bound {
    Earliest,
    Latest,
    /// The offsets that the consumer group has committed.
    Group,
    /// The first record with this time or a later one, in milliseconds since 1970.
    Time(i64),
    Specific(SpecificOffsets),
}

type SpecificOffsets = BTreeMap<NamedPartition, i64>;

/// A partition that the file gives an offset for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct NamedPartition {
    /// Without a topic, the offset is for the partition of this number in every topic.
    topic: Option<String>,
    number: i32,
}

impl Bound {
    /// Returns `None` for a source that has no end.
    pub fn read(options: &mut Options, keys: &BoundKeys) -> Option<Self> {
        let modes = [keys.default_mode, "latest-offset", "group-offsets", "timestamp", "specific-offsets"];
        let mode = options.choice(keys.mode, &modes.map(|mode| (mode, mode))).unwrap_or(keys.default_mode);
        let millis = options.number(keys.millis, 0..=1 << 52);
        let offsets = options.parsed(keys.offsets, KeyKind::Text, |text| {
            parse_offsets(text).ok_or(format!("write it as {OFFSETS_EXAMPLE}"))
        });

        let mut require_only_with = |key: &'static str, its_mode: &str, example: &str| {
            if mode == its_mode {
                options.require(key, example);
            } else if options.has(key) {
                let problem = Problem::error(format!("`{key}` applies only with `{}: {its_mode}`", keys.mode));
                options.report(key, problem.fix("set that, or remove it"));
            }
        };
        require_only_with(keys.millis, "timestamp", "1767225600000");
        require_only_with(keys.offsets, "specific-offsets", OFFSETS_EXAMPLE);

        match mode {
            "earliest-offset" => Some(Self::Earliest),
            "latest-offset" => Some(Self::Latest),
            "group-offsets" => {
                options.require("properties.group.id", "orders");
                Some(Self::Group)
            }
            "timestamp" => Some(Self::Time(millis.unwrap_or(0) as i64)),
            "specific-offsets" => Some(Self::Specific(offsets.unwrap_or_default())),
            _ => None,
        }
    }

    /// An error names the setting that Flink SQL lacks.
    pub fn add_to_flink_table(&self, table: FlinkTable, keys: &BoundKeys) -> Result<FlinkTable, String> {
        Ok(match self {
            Self::Earliest => table.with(keys.mode, "earliest-offset"),
            Self::Latest => table.with(keys.mode, "latest-offset"),
            Self::Group => table.with(keys.mode, "group-offsets"),
            Self::Time(millis) => table.with(keys.mode, "timestamp").with(keys.millis, millis),
            Self::Specific(offsets) => {
                let mut entries = Vec::new();
                for (partition, offset) in offsets {
                    if partition.topic.is_some() {
                        return Err(format!("`{}` by topic", keys.offsets));
                    }
                    entries.push(format!("partition:{},offset:{offset}", partition.number));
                }
                table.with(keys.mode, "specific-offsets").with(keys.offsets, entries.join(";"))
            }
        })
    }

    /// Finds the offset in each of a topic's partitions. `reset` stands in where the group has committed none. It blocks.
    pub fn resolve(
        &self,
        consumer: &QuickConsumer,
        topic: &str,
        partitions: i32,
        reset: Option<&Self>,
    ) -> Result<Vec<i64>> {
        let offsets = self
            .look_up(consumer, topic, partitions)
            .map_err(|error| consumer.context().failed(&format!("find the offsets of topic {topic}"), &error))?;
        tracing::debug!("the offsets of topic {topic} for {self:?} are {offsets:?}");
        let Some(missing) = offsets.iter().position(Option::is_none) else {
            return Ok(offsets.into_iter().flatten().collect());
        };

        let fallbacks = self.fallback(reset, topic, missing)?.resolve(consumer, topic, partitions, None)?;
        Ok(offsets.into_iter().zip(fallbacks).map(|(offset, fallback)| offset.unwrap_or(fallback)).collect())
    }

    /// Returns each partition's offset, or `None` for a partition that has none for this bound.
    fn look_up(&self, consumer: &QuickConsumer, topic: &str, partitions: i32) -> KafkaResult<Vec<Option<i64>>> {
        let mut list = TopicPartitionList::new();
        list.add_partition_range(topic, 0, partitions - 1);
        let at_time = |mut list: TopicPartitionList, time: Offset| {
            list.set_all_offsets(time)?;
            consumer.offsets_for_times(list, REQUEST_TIMEOUT)
        };
        let found = match self {
            Self::Earliest => at_time(list, Offset::Beginning)?,
            Self::Latest => at_time(list, Offset::End)?,
            Self::Time(millis) => at_time(list, Offset::Offset(*millis))?,
            Self::Group => consumer.committed_offsets(list, REQUEST_TIMEOUT)?,
            Self::Specific(offsets) => {
                return Ok((0..partitions).map(|number| specific_offset(offsets, topic, number)).collect());
            }
        };

        let mut offsets = Vec::new();
        for element in found.elements() {
            element.error()?;
            offsets.push(match element.offset() {
                Offset::Offset(offset) => Some(offset),
                _ => None,
            });
        }
        Ok(offsets)
    }

    /// The bound that applies to a partition for which this one has no offset.
    fn fallback(&self, reset: Option<&Self>, topic: &str, partition: usize) -> Result<Self> {
        let no_offset = format!("no offset for partition {partition} of topic {topic}");
        match (self, reset) {
            // No record is as late as the time.
            (Self::Time(_), _) => Ok(Self::Latest),
            (Self::Group, Some(reset)) => Ok(reset.clone()),
            (Self::Group, None) => {
                let advice = "Set `properties.auto.offset.reset` to earliest or latest";
                Err(Error::new(Code::InvalidFile, format!("the group has committed {no_offset}. {advice}")))
            }
            (Self::Specific(_), _) => {
                Err(Error::new(Code::InvalidFile, format!("the file names {no_offset}. Add one")))
            }
            (Self::Earliest | Self::Latest, _) => {
                Err(Error::new(Code::Busy, format!("topic {topic} has no offsets yet")))
            }
        }
    }
}

/// An offset that names the topic comes before one that names none.
fn specific_offset(offsets: &SpecificOffsets, topic: &str, number: i32) -> Option<i64> {
    let in_this_topic = offsets.get(&NamedPartition { topic: Some(topic.to_owned()), number });
    let in_any_topic = offsets.get(&NamedPartition { topic: None, number });
    in_this_topic.or(in_any_topic).copied()
}

/// Parses a text such as [`OFFSETS_EXAMPLE`], in which an entry may also have a `topic`.
fn parse_offsets(text: &str) -> Option<SpecificOffsets> {
    let mut offsets = SpecificOffsets::new();
    for entry in text.split(';').filter(|entry| !entry.trim().is_empty()) {
        let mut fields = BTreeMap::new();
        for field in entry.split(',') {
            let (name, value) = field.split_once(':')?;
            fields.insert(name.trim(), value.trim());
        }

        let topic = fields.remove("topic").map(str::to_owned);
        let number = fields.remove("partition")?.parse().ok()?;
        let offset: i64 = fields.remove("offset")?.parse().ok()?;
        if offset < 0 || !fields.is_empty() {
            return None;
        }
        offsets.insert(NamedPartition { topic, number }, offset);
    }
    Some(offsets)
}
