//! Sets of global transaction ids, kept exactly: a hole stays a hole.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use pipeline_api::{Code, Error};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Debug, Clone, PartialEq)]
pub enum Gtid {
    Mysql { server: Uuid, tag: String, number: u64 },
    Mariadb { domain: u32, server: u32, sequence: u64 },
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct GtidSet {
    /// By server and tag, in order and apart from each other.
    mysql: BTreeMap<(Uuid, String), Vec<RangeInclusive<u64>>>,
    /// MariaDB keeps only the last server and sequence number of each domain.
    mariadb: BTreeMap<u32, (u32, u64)>,
}

impl GtidSet {
    pub fn add(&mut self, gtid: Gtid) {
        match gtid {
            Gtid::Mysql { server, tag, number } => self.add_range(server, tag, number..=number),
            Gtid::Mariadb { domain, server, sequence } => drop(self.mariadb.insert(domain, (server, sequence))),
        }
    }

    fn add_range(&mut self, server: Uuid, tag: String, range: RangeInclusive<u64>) {
        let ranges = self.mysql.entry((server, tag)).or_default();
        ranges.insert(ranges.partition_point(|other| other.start() < range.start()), range);
        ranges.dedup_by(|later, earlier| {
            let touches = *later.start() <= earlier.end().saturating_add(1);
            if touches {
                *earlier = *earlier.start()..=*earlier.end().max(later.end());
            }
            touches
        });
    }

    /// One text for each server and tag, or for each domain.
    pub fn parts(&self) -> impl Iterator<Item = String> + '_ {
        let mysql = self.mysql.iter().map(|((server, tag), ranges)| {
            let ranges: String = ranges.iter().map(|range| format!(":{}-{}", range.start(), range.end())).collect();
            format!("{server}{}{tag}{ranges}", if tag.is_empty() { "" } else { ":" })
        });
        mysql.chain(self.mariadb.iter().map(|(domain, (server, sequence))| format!("{domain}-{server}-{sequence}")))
    }

    fn add_part(&mut self, part: &str) -> Option<()> {
        let Some((server, members)) = part.split_once(':') else {
            let [domain, server, sequence] = part.split('-').collect::<Vec<_>>()[..] else { return None };
            self.add(Gtid::Mariadb {
                domain: domain.parse().ok()?,
                server: server.parse().ok()?,
                sequence: sequence.parse().ok()?,
            });
            return Some(());
        };
        let server = server.parse().ok()?;
        let mut tag = String::new();
        for member in members.split(':') {
            if member.starts_with(|first: char| first.is_ascii_digit()) {
                let (first, last) = member.split_once('-').unwrap_or((member, member));
                let range = first.parse().ok()?..=last.parse().ok()?;
                self.add_range(server, tag.clone(), Some(range).filter(|range| !range.is_empty())?);
            } else {
                let is_tag = !member.is_empty()
                    && member.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
                tag = is_tag.then(|| member.to_lowercase())?;
            }
        }
        Some(())
    }
}

impl FromStr for GtidSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut set = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            set.add_part(part)
                .ok_or_else(|| Error::new(Code::BadReply, format!("`{part}` is not part of a GTID set")))?;
        }
        Ok(set)
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.parts().collect::<Vec<_>>().join(","))
    }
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
