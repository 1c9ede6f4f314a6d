//! Global transaction ids, and sets of them. A set is kept exactly, so a hole in it stays a hole.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use pipeline_api::{Code, Error};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Debug, Clone, PartialEq)]
pub enum Gtid {
    /// The tag is empty for a transaction that has none.
    Mysql {
        server: Uuid,
        tag: String,
        number: u64,
    },
    Mariadb {
        domain: u32,
        server: u32,
        sequence: u64,
    },
}

impl fmt::Display for Gtid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mysql { server, tag, number } if tag.is_empty() => write!(f, "{server}:{number}"),
            Self::Mysql { server, tag, number } => write!(f, "{server}:{tag}:{number}"),
            Self::Mariadb { domain, server, sequence } => write!(f, "{domain}-{server}-{sequence}"),
        }
    }
}

/// Its text has no character that could end a string literal, so it is safe between quotes in SQL.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct GtidSet {
    /// The ranges of each series are in order, and do not touch each other.
    mysql: BTreeMap<Series, Vec<RangeInclusive<u64>>>,
    /// MariaDB keeps only the last transaction of each domain.
    mariadb: BTreeMap<u32, LastTransaction>,
}

/// MySQL numbers the transactions of each server and tag apart.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Series {
    server: Uuid,
    tag: String,
}

#[derive(Debug, Clone, PartialEq)]
struct LastTransaction {
    server: u32,
    sequence: u64,
}

impl GtidSet {
    pub fn add(&mut self, gtid: Gtid) {
        match gtid {
            Gtid::Mysql { server, tag, number } => self.add_range(Series { server, tag }, number..=number),
            Gtid::Mariadb { domain, server, sequence } => {
                self.mariadb.insert(domain, LastTransaction { server, sequence });
            }
        }
    }

    /// The set's text in parts, with one for each server and tag, or for each domain.
    pub fn parts(&self) -> Vec<String> {
        let mut parts = Vec::new();
        for (series, ranges) in &self.mysql {
            let mut part = series.server.to_string();
            if !series.tag.is_empty() {
                part += &format!(":{}", series.tag);
            }
            for range in ranges {
                part += &format!(":{}-{}", range.start(), range.end());
            }
            parts.push(part);
        }
        for (domain, last) in &self.mariadb {
            parts.push(format!("{domain}-{}-{}", last.server, last.sequence));
        }
        parts
    }

    fn add_range(&mut self, series: Series, range: RangeInclusive<u64>) {
        let ranges = self.mysql.entry(series).or_default();
        let index = ranges.partition_point(|other| other.start() < range.start());
        ranges.insert(index, range);

        // Ranges that touch are merged into the earlier one.
        ranges.dedup_by(|later, earlier| {
            let touches = *later.start() <= earlier.end().saturating_add(1);
            if touches {
                *earlier = *earlier.start()..=*earlier.end().max(later.end());
            }
            touches
        });
    }

    /// Adds `UUID:1-3:7:tag:2` or `0-1-100`. Returns `None` if the text is neither.
    fn add_part(&mut self, part: &str) -> Option<()> {
        let Some((server, members)) = part.split_once(':') else {
            self.add(parse_mariadb_gtid(part)?);
            return Some(());
        };

        // A tag applies to the ranges that follow it.
        let mut series = Series { server: server.parse().ok()?, tag: String::new() };
        for member in members.split(':') {
            if member.starts_with(|first: char| first.is_ascii_digit()) {
                self.add_range(series.clone(), parse_range(member)?);
            } else if is_tag(member) {
                series.tag = member.to_lowercase();
            } else {
                return None;
            }
        }
        Some(())
    }
}

fn parse_mariadb_gtid(text: &str) -> Option<Gtid> {
    let numbers: Vec<&str> = text.split('-').collect();
    let [domain, server, sequence] = numbers[..] else { return None };
    Some(Gtid::Mariadb { domain: domain.parse().ok()?, server: server.parse().ok()?, sequence: sequence.parse().ok()? })
}

fn parse_range(text: &str) -> Option<RangeInclusive<u64>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let first: u64 = first.parse().ok()?;
    let last: u64 = last.parse().ok()?;
    (first <= last).then_some(first..=last)
}

fn is_tag(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
}

impl FromStr for GtidSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut set = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            if set.add_part(part).is_none() {
                return Err(Error::new(Code::BadReply, format!("`{part}` is not part of a GTID set")));
            }
        }
        Ok(set)
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.parts().join(","))
    }
}

impl From<GtidSet> for String {
    fn from(set: GtidSet) -> Self {
        set.to_string()
    }
}

impl TryFrom<String> for GtidSet {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";

    #[test]
    fn holes_and_tags_are_kept() {
        let mut set: GtidSet = format!("{SERVER}:1-3:7:blue:2,\n{SERVER}:5").parse().unwrap();
        assert_eq!(set.to_string(), format!("{SERVER}:1-3:5-5:7-7,{SERVER}:blue:2-2"));
        set.add(Gtid::Mysql { server: SERVER.parse().unwrap(), tag: String::new(), number: 4 });
        assert_eq!(set.to_string(), format!("{SERVER}:1-5:7-7,{SERVER}:blue:2-2"));
        assert_eq!(set.to_string().parse::<GtidSet>().unwrap(), set);
    }

    #[test]
    fn mariadb_keeps_each_domains_last() {
        let mut set: GtidSet = "0-1-100,7-2-5".parse().unwrap();
        set.add(Gtid::Mariadb { domain: 0, server: 3, sequence: 101 });
        assert_eq!(set.to_string(), "0-3-101,7-2-5");
        assert!("0-1-2'; DROP".parse::<GtidSet>().is_err());
    }
}
