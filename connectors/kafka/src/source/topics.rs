//! The topics that the source reads, and the tables that each of them feeds.

use std::sync::{Arc, Mutex};

use pipeline_api::{KeyKind, Options, Place, Problem, lock};
use pipeline_formats::DeclaredTable;
use regex::Regex;

use crate::client::PartitionCounts;

#[derive(Debug, Clone)]
pub struct Topic {
    pub name: String,
    /// The indexes of its tables among the file's.
    pub tables: Vec<usize>,
    pub place: Place,
    /// The file names it. Otherwise a pattern has matched it, and it may go away.
    pub is_named: bool,
}

#[derive(Debug, Clone)]
pub struct TopicPattern {
    pub text: String,
    regex: Regex,
    pub table: usize,
    pub place: Place,
}

/// Every clone shares one list of topics. It only grows, so a topic's index stays for as long as the process.
#[derive(Debug, Clone, Default)]
pub struct Topics {
    known: Arc<Mutex<Vec<Topic>>>,
    pub patterns: Vec<TopicPattern>,
}

impl Topics {
    /// Reads `topic` and `topic-pattern`. `earlier` are the tables before this one, which is `None` if it is invalid.
    pub fn read(&mut self, options: &mut Options, table: Option<&DeclaredTable>, earlier: &[DeclaredTable]) {
        let words = options.words("topic");
        let pattern = options.parsed("topic-pattern", KeyKind::Text, parse_pattern);
        // The JSON Schema is made of an empty block, and must not require a key that another can stand in for.
        if !options.has("topic") && !options.has("topic-pattern") && options.has("name") {
            options.require("topic", "orders");
        }
        let Some(table) = table else { return };

        if let Some((text, regex)) = pattern {
            self.patterns.push(TopicPattern {
                text,
                regex,
                table: earlier.len(),
                place: options.place("topic-pattern"),
            });
        }
        if words.as_ref().is_some_and(Vec::is_empty) {
            options.report("topic", Problem::error("`topic` names no topic").fix("name one"));
        }
        let mut known = lock(&self.known);
        // As in Flink, one word may hold several names with `;` between them.
        for name in words.iter().flatten().flat_map(|word| word.split(';')).map(str::trim) {
            let Some(topic) = known.iter_mut().find(|topic| topic.name == name) else {
                let place = options.place("topic");
                known.push(Topic { name: name.to_owned(), tables: vec![earlier.len()], place, is_named: true });
                continue;
            };
            let has_origin = |index: &usize| earlier.get(*index).is_some_and(|other| other.origin.is_some());
            if table.origin.is_none() || !topic.tables.iter().all(has_origin) {
                let problem = Problem::error(format!("topic {name} is read twice")).about(name);
                let fix = "declare it once, and split it with named transforms; or give each of its tables an `origin`";
                options.report("topic", problem.fix(fix));
            }
            topic.tables.push(earlier.len());
        }
    }

    pub fn all(&self) -> Vec<Topic> {
        lock(&self.known).clone()
    }

    pub fn name(&self, index: usize) -> String {
        lock(&self.known).get(index).map(|topic| topic.name.clone()).unwrap_or_default()
    }

    /// Takes in the cluster's topics. Returns those to read, each with its index.
    pub fn discover(&self, counts: &PartitionCounts) -> Vec<(usize, Topic)> {
        let mut known = lock(&self.known);
        for pattern in &self.patterns {
            for name in counts.keys().filter(|name| pattern.matches(name)) {
                match known.iter_mut().find(|topic| topic.name == *name) {
                    Some(topic) if topic.tables.contains(&pattern.table) => {}
                    Some(topic) => topic.tables.push(pattern.table),
                    None => known.push(Topic {
                        name: name.clone(),
                        tables: vec![pattern.table],
                        place: pattern.place,
                        is_named: false,
                    }),
                }
            }
        }
        known
            .iter()
            .cloned()
            .enumerate()
            .filter(|(_, topic)| topic.is_named || counts.contains_key(&topic.name))
            .collect()
    }
}

impl TopicPattern {
    /// No pattern matches Kafka's internal topics, or a pipeline's markers.
    pub fn matches(&self, topic: &str) -> bool {
        self.regex.is_match(topic) && crate::sink::is_data_topic(topic)
    }
}

/// As in a pattern of tables, `\.` stands for any character, and a dot for itself.
fn parse_pattern(text: &str) -> Result<(String, Regex), String> {
    let source = text.split(r"\.").map(|part| part.replace('.', r"\.")).collect::<Vec<_>>().join(".");
    let has_java_wildcard = source.contains(r"\.*") || source.contains(r"\.+");
    match Regex::new(&source).and_then(|_| Regex::new(&format!("^(?:{source})$"))) {
        Ok(regex) if !has_java_wildcard => Ok((text.to_owned(), regex)),
        _ => Err(r"write a regular expression in which `\.` is any character, such as `events-\.*`".to_owned()),
    }
}
