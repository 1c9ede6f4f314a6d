//! Reads one block of a pipeline file into typed values, collecting every problem on the way.
//!
//! A getter never fails. It records a problem and returns `None`, and the caller carries on with a default, so one pass
//! finds everything. The result is used only if no error was recorded.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Place, Problem, Selector, closest};

#[derive(Debug, Clone)]
pub struct Node {
    pub place: Place,
    pub value: Value,
}

#[derive(Debug, Clone)]
pub enum Value {
    Empty,
    /// Any scalar, as it was written. One that was `expanded` from `${...}` may be a secret, and is never shown.
    Text {
        text: String,
        expanded: bool,
    },
    /// A scalar whose `${...}` has no value here. That has been reported already.
    Unresolved,
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub key: String,
    pub place: Place,
    pub node: Node,
}

/// Text that cannot be printed by accident.
#[derive(Clone, Default)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

pub struct Options<'a> {
    block: String,
    place: Place,
    entries: &'a [Entry],
    folder: &'a Path,
    known: Vec<&'a str>,
    problems: &'a mut Vec<Problem>,
}

impl<'a> Options<'a> {
    /// `block` names it in messages, and relative paths start at `folder`.
    pub fn new(block: &str, node: &'a Node, folder: &'a Path, problems: &'a mut Vec<Problem>) -> Self {
        let entries = match &node.value {
            Value::Map(entries) => &entries[..],
            Value::Empty => &[],
            _ => {
                let problem = Problem::error(format!("{block} must be a block of `key: value` lines"));
                problems.push(problem.at(node.place).fix("put a space after each colon, and indent the lines alike"));
                &[]
            }
        };
        Self { block: block.to_owned(), place: node.place, entries, folder, known: Vec::new(), problems }
    }

    fn entry(&self, key: &str) -> Option<&'a Entry> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    /// Where `key` stands, or its block if it is absent.
    pub fn place(&self, key: &str) -> Place {
        self.entry(key).map_or(self.place, |entry| entry.place)
    }

    pub fn report(&mut self, key: &str, problem: Problem) {
        self.problems.push(problem.at(self.place(key)));
    }

    pub fn node(&mut self, key: &'a str) -> Option<&'a Node> {
        self.known.push(key);
        self.entry(key).map(|entry| &entry.node)
    }

    /// Reports `key` if it is absent. `example` is a value for it.
    pub fn require(&mut self, key: &'a str, example: &str) -> &mut Self {
        if self.node(key).is_none() {
            let problem = Problem::error(format!("{} needs `{key}`", self.block));
            self.report(key, problem.fix(format!("add `{key}: {example}`")));
        }
        self
    }

    /// Reads a scalar with `parse`, whose error says what is wrong with it.
    fn parsed<T>(&mut self, key: &'a str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let node = self.node(key)?;
        let problem = match &node.value {
            Value::Text { text, expanded } => match parse(text) {
                Ok(value) => return Some(value),
                // What has an `@` may be a URL with a password in it.
                Err(fix) if *expanded || text.contains('@') => {
                    Problem::error(format!("`{key}` has a value that it cannot take")).fix(fix)
                }
                Err(fix) => Problem::error(format!("`{key}` cannot be `{text:.80}`")).fix(fix),
            },
            Value::Unresolved => return None,
            Value::Empty => Problem::error(format!("`{key}` has no value"))
                .fix("give it one, in quotes if it starts with `#` or is the word null"),
            Value::List(_) | Value::Map(_) => Problem::error(format!("`{key}` takes one value, not a list or a block"))
                .fix("write it on the key's line, in quotes if it starts with a bracket"),
        };
        self.problems.push(problem.at(node.place));
        None
    }

    pub fn text(&mut self, key: &'a str) -> Option<String> {
        self.text_where(key, |text| !text.trim().is_empty(), "give it a value that is not blank")
    }

    pub fn text_where(&mut self, key: &'a str, is_valid: impl FnOnce(&str) -> bool, fix: &str) -> Option<String> {
        self.parsed(key, |text| if is_valid(text) { Ok(text.to_owned()) } else { Err(fix.to_owned()) })
    }

    pub fn secret(&mut self, key: &'a str) -> Option<Secret> {
        self.parsed(key, |text| Ok(Secret(text.to_owned())))
    }

    /// A local path, which may be written as a `file:` URL.
    pub fn path(&mut self, key: &'a str) -> Option<PathBuf> {
        let folder = self.folder;
        self.parsed(key, |text| match text.strip_prefix("file://").or(text.strip_prefix("file:")).unwrap_or(text) {
            path if path.contains("://") || path.trim().is_empty() => {
                Err("name a local folder; this release supports no other storage".to_owned())
            }
            path => Ok(folder.join(path).components().collect()),
        })
    }

    pub fn number(&mut self, key: &'a str, range: RangeInclusive<u64>) -> Option<u64> {
        self.parsed(key, |text| {
            let number = text.trim().parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| format!("write a whole number from {} to {}", range.start(), range.end()))
        })
    }

    pub fn flag(&mut self, key: &'a str) -> Option<bool> {
        self.choice(key, &[("true", true), ("false", false)])
    }

    /// One of `choices`, in any letter case and with `_` or `-`.
    pub fn choice<T: Copy>(&mut self, key: &'a str, choices: &[(&str, T)]) -> Option<T> {
        let normal = |word: &str| word.trim().to_lowercase().replace('_', "-");
        self.parsed(key, |text| {
            let found = choices.iter().find(|(name, _)| normal(name) == normal(text));
            found.map(|(_, value)| *value).ok_or_else(|| {
                let names = choices.iter().map(|(name, _)| *name);
                let guess = closest(text, names.clone()).map(|name| format!("did you mean `{name}`? "));
                format!("{}this release takes: {}", guess.unwrap_or_default(), names.collect::<Vec<_>>().join(", "))
            })
        })
    }

    pub fn duration(&mut self, key: &'a str) -> Option<Duration> {
        self.parsed(key, |text| {
            let in_range = |duration: &Duration| (1..=86_400_000).contains(&duration.as_millis());
            let fix = "write a whole number and a unit, from 1ms to 1d, such as 500ms, 10s or 5min";
            parse_duration(text).filter(in_range).ok_or_else(|| fix.to_owned())
        })
    }

    /// Table patterns, with commas between them or as a list.
    pub fn selector(&mut self, key: &'a str) -> Option<Selector> {
        let node = self.node(key)?;
        let items = if let Value::List(items) = &node.value { &items[..] } else { std::slice::from_ref(node) };
        let mut patterns = Vec::new();
        for item in items {
            match &item.value {
                Value::Text { text, .. } => patterns.push(text.as_str()),
                Value::Unresolved => return None,
                _ => {
                    let problem = Problem::error(format!("`{key}` takes table names"));
                    self.problems.push(problem.at(item.place).fix("write them with commas between them, or as a list"));
                    return None;
                }
            }
        }
        let report = |cause| self.problems.push(Problem::error(format!("`{key}`: {cause}")).at(node.place));
        Selector::parse(&patterns.join(",")).map_err(report).ok()
    }

    /// The keys that start with `prefix`, for the caller to read.
    pub fn keys_with_prefix(&self, prefix: &str) -> Vec<&'a str> {
        self.entries.iter().map(|entry| entry.key.as_str()).filter(|key| key.starts_with(prefix)).collect()
    }

    /// Accepts keys that only tune another tool, and says so.
    pub fn ignore(&mut self, keys: &[&'a str]) {
        for key in keys {
            if self.node(key).is_some() {
                self.report(key, Problem::note(format!("`{key}` has no effect here")));
            }
        }
    }

    /// Refuses keys by name, rather than as unknown. One that ends in `.` is a prefix.
    pub fn refuse(&mut self, keys: &[&str]) {
        for entry in self.entries {
            let is_named = |key: &&str| entry.key == *key || (key.ends_with('.') && entry.key.starts_with(key));
            if keys.iter().any(is_named) && !self.known.contains(&entry.key.as_str()) {
                self.known.push(&entry.key);
                let problem = Problem::error(format!("`{}` is not supported in this release", entry.key));
                self.problems.push(problem.at(entry.place).fix("remove it"));
            }
        }
    }

    /// Reports the keys that nothing asked for.
    pub fn finish(self) {
        for entry in self.entries.iter().filter(|entry| !self.known.contains(&entry.key.as_str())) {
            // `password:hunter2` in braces is one key, which must not be shown.
            let key = entry.key.split([':', '=', ' ']).next().unwrap_or_default();
            let fix = match closest(key, self.known.iter().copied()) {
                _ if key != entry.key => "write it as `key: value`, with a space after the colon".to_owned(),
                Some(known) => format!("did you mean `{known}`?"),
                None => "remove it; docs/file.md lists the keys".to_owned(),
            };
            self.problems
                .push(Problem::error(format!("unknown key `{key:.80}` in {}", self.block)).at(entry.place).fix(fix));
        }
    }
}

/// Flink's durations: a whole number, then a unit in any case. With no unit, milliseconds.
fn parse_duration(text: &str) -> Option<Duration> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start();
    let singular = unit.strip_suffix('s').filter(|word| word.len() > 2).unwrap_or(unit);
    let nanos: u64 = match singular {
        "ns" | "nano" | "nanosecond" => 1,
        "µs" | "us" | "micro" | "microsecond" => 1_000,
        "" | "ms" | "milli" | "millisecond" => 1_000_000,
        "s" | "sec" | "second" => 1_000_000_000,
        "m" | "min" | "minute" => 60_000_000_000,
        "h" | "hour" => 3_600_000_000_000,
        "d" | "day" => 86_400_000_000_000,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(nanos).map(Duration::from_nanos)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_flinks_spellings() {
        for (text, millis) in [("250", 250), ("10 s", 10_000), ("2MIN", 120_000), ("3 seconds", 3000), ("5ms", 5)] {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["1.5s", "-1s", "1m30s", "s", "99999999999999999999d"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }
}
