//! Where reading starts, and where it ends if it does.

use std::collections::BTreeMap;

use pipeline_api::{Error, FlinkTable, KeyKind, Options, Problem, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Offset, TopicPartitionList};

use crate::client::{Context, REQUEST_TIMEOUT};

/// By topic, if one is named, and partition.
type Offsets = BTreeMap<(Option<String>, i32), i64>;

#[derive(Debug, Clone, PartialEq)]
pub enum Bound {
    Earliest,
    Latest,
    Group,
    /// The first record with this time or a later one, in milliseconds since 1970.
    Time(i64),
    Specific(Offsets),
}

/// The keys of one end, which are Flink's.
pub struct Keys {
    mode: &'static str,
    millis: &'static str,
    offsets: &'static str,
    /// The mode that is the default.
    default: &'static str,
}

pub const START: Keys = Keys {
    mode: "scan.startup.mode",
    millis: "scan.startup.timestamp-millis",
    offsets: "scan.startup.specific-offsets",
    default: "earliest-offset",
};
pub const END: Keys = Keys {
    mode: "scan.bounded.mode",
    millis: "scan.bounded.timestamp-millis",
    offsets: "scan.bounded.specific-offsets",
    default: "unbounded",
};
const OFFSETS_EXAMPLE: &str = "partition:0,offset:42;partition:1,offset:300";

fn parse_offsets(text: &str) -> Option<Offsets> {
    let entry = |entry: &str| {
        let pairs = entry.split(',').map(|pair| pair.split_once(':').map(|(name, value)| (name.trim(), value.trim())));
        let mut fields: BTreeMap<&str, &str> = pairs.collect::<Option<_>>()?;
        let place = (fields.remove("topic").map(str::to_owned), fields.remove("partition")?.parse().ok()?);
        let offset = fields.remove("offset")?.parse().ok().filter(|offset| *offset >= 0)?;
        fields.is_empty().then_some((place, offset))
    };
    text.split(';').filter(|entry| !entry.trim().is_empty()).map(entry).collect()
}

impl Bound {
    /// `None` for no end.
    pub fn read(options: &mut Options, keys: &Keys) -> Option<Self> {
        let modes = [keys.default, "latest-offset", "group-offsets", "timestamp", "specific-offsets"];
        let mode = options.choice(keys.mode, &modes.map(|mode| (mode, mode))).unwrap_or(keys.default);
        let millis = options.number(keys.millis, 0..=1 << 52);
        let offsets = options.parsed(keys.offsets, KeyKind::Text, |text| {
            parse_offsets(text).ok_or(format!("write it as {OFFSETS_EXAMPLE}"))
        });
        for (key, owner, example) in
            [(keys.millis, "timestamp", "1767225600000"), (keys.offsets, "specific-offsets", OFFSETS_EXAMPLE)]
        {
            if mode == owner {
                options.require(key, example);
            } else if options.has(key) {
                options.report(
                    key,
                    Problem::error(format!("`{key}` applies only with `{}: {owner}`", keys.mode))
                        .fix("set that, or remove it"),
                );
            }
        }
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

    pub fn add_to(&self, table: FlinkTable, keys: &Keys) -> Result<FlinkTable, String> {
        Ok(match self {
            Self::Earliest => table.with(keys.mode, "earliest-offset"),
            Self::Latest => table.with(keys.mode, "latest-offset"),
            Self::Group => table.with(keys.mode, "group-offsets"),
            Self::Time(millis) => table.with(keys.mode, "timestamp").with(keys.millis, millis),
            Self::Specific(offsets) if offsets.keys().all(|(topic, _)| topic.is_none()) => {
                let entries: Vec<_> = offsets
                    .iter()
                    .map(|((_, partition), offset)| format!("partition:{partition},offset:{offset}"))
                    .collect();
                table.with(keys.mode, "specific-offsets").with(keys.offsets, entries.join(";"))
            }
            Self::Specific(_) => return Err(format!("`{}` by topic", keys.offsets)),
        })
    }

    /// The offset in each of a topic's partitions. `otherwise` stands in for one that the group has not committed.
    pub fn resolve(
        &self,
        consumer: &BaseConsumer<Context>,
        topic: &str,
        partitions: i32,
        otherwise: Option<&Self>,
    ) -> Result<Vec<i64>> {
        let failed = |error| consumer.context().failed(&format!("find the offsets of topic {topic}"), &error);
        let mut list = TopicPartitionList::new();
        list.add_partition_range(topic, 0, partitions - 1);
        let at = |mut list: TopicPartitionList, offset| {
            list.set_all_offsets(offset).and_then(|()| consumer.offsets_for_times(list, REQUEST_TIMEOUT))
        };
        let found = match self {
            Self::Earliest => at(list, Offset::Beginning),
            Self::Latest => at(list, Offset::End),
            Self::Time(millis) => at(list, Offset::Offset(*millis)),
            Self::Group => consumer.committed_offsets(list, REQUEST_TIMEOUT),
            Self::Specific(_) => Ok(list),
        };
        let offset = |element: &rdkafka::topic_partition_list::TopicPartitionListElem| {
            let named = |offsets: &Offsets| {
                [Some(topic.to_owned()), None]
                    .into_iter()
                    .find_map(|topic| offsets.get(&(topic, element.partition())).copied())
            };
            element.error().map(|()| match (self, element.offset()) {
                (Self::Specific(offsets), _) => named(offsets),
                (_, Offset::Offset(offset)) => Some(offset),
                _ => None,
            })
        };
        let found = found
            .and_then(|found| found.elements().iter().map(offset).collect::<Result<Vec<_>, _>>())
            .map_err(failed)?;
        let Some(missing) = found.iter().position(Option::is_none) else {
            return Ok(found.into_iter().flatten().collect());
        };
        let lacks = |what: &str, fix: &str| {
            Error::fatal(format!("{what} no offset for partition {missing} of topic {topic}. {fix}"))
        };
        let fallback = match self {
            Self::Time(_) => &Self::Latest,
            Self::Group => otherwise.ok_or_else(|| {
                lacks("the group has committed", "Set `properties.auto.offset.reset` to earliest or latest")
            })?,
            Self::Specific(_) => return Err(lacks("the file names", "Add one")),
            Self::Earliest | Self::Latest => return Err(Error::transient(format!("topic {topic} has no offsets yet"))),
        };
        let fallbacks = fallback.resolve(consumer, topic, partitions, None)?;
        Ok(found.into_iter().zip(fallbacks).map(|(found, fallback)| found.unwrap_or(fallback)).collect())
    }
}
