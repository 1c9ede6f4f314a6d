//! The name under which a sink has its marker in a destination that several sinks may share.

use std::fmt;

use super::marker::Marker;
use crate::{Options, Shard};

/// Reads a key whose value becomes part of a name in the destination, such as `marker.id`.
pub fn read_name_part<'a>(options: &mut Options<'a>, key: &'a str) -> Option<String> {
    let is_word =
        |text: &str| (1..=40).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    options.text_where(key, is_word, "use up to 40 letters, digits and `_`")
}

/// The pipeline's name, with any `marker.id` and any shard. Destinations store its text, so that never changes.
#[derive(Debug, Clone)]
pub struct WriterName {
    name: String,
    shard_separator: char,
    pub shard: Option<Shard>,
}

impl WriterName {
    pub fn read(options: &mut Options, pipeline: &str, shard_separator: char) -> Self {
        let name = match read_name_part(options, "marker.id") {
            Some(id) => format!("{pipeline}:{id}"),
            None => pipeline.to_owned(),
        };
        Self { name, shard_separator, shard: None }
    }

    pub fn for_shard(&self, shard: Shard) -> Self {
        Self { shard: Some(shard), ..self.clone() }
    }

    /// Whether a stored name is that of this sink, in any shard or in none.
    pub fn is_same_sink(&self, stored: &str) -> bool {
        self.parse(stored).is_some()
    }

    /// Of a destination's writers and their markers, those of this sink under another number of shards.
    pub fn other_splits(
        &self,
        writers: impl IntoIterator<Item = (String, Option<Marker>)>,
    ) -> Vec<(Option<Shard>, Marker)> {
        let count = |shard: Option<Shard>| shard.map(|shard| shard.count);
        let splits = writers.into_iter().filter_map(|(stored, marker)| Some((self.parse(&stored)?.shard, marker?)));
        splits.filter(|(shard, _)| count(*shard) != count(self.shard)).collect()
    }

    fn parse(&self, stored: &str) -> Option<Self> {
        let shard = match stored.strip_prefix(&self.name)? {
            "" => None,
            rest => Some(Shard::from_label(rest.strip_prefix(self.shard_separator)?)?),
        };
        Some(Self { shard, ..self.clone() })
    }
}

impl fmt::Display for WriterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.shard {
            Some(shard) => write!(f, "{}{}{}", self.name, self.shard_separator, shard.label()),
            None => f.write_str(&self.name),
        }
    }
}
