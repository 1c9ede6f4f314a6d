//! Reads one block of a pipeline file into typed values, collecting every problem on the way.
//!
//! A getter never fails. It records a problem and returns `None`, and the caller carries on with a default, so one pass
//! finds everything. The result is used only if no error was recorded.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pipeline_core::TableId;

use crate::{
    Entry, FirstParts, Key, KeyHelp, KeyKind, Node, Place, Problem, Secret, Selector, Value, closest, parse_duration,
};

/// Text of the file that is checked later, such as SQL.
#[derive(Debug, Clone)]
pub struct Written {
    pub text: String,
    pub place: Place,
    /// Part of it came from `${...}`, so none of it is shown.
    pub is_expanded: bool,
    /// It still holds a `${...}` that has no value here.
    pub is_unresolved: bool,
}

pub struct Options<'a> {
    block: String,
    place: Place,
    entries: &'a [Entry],
    folder: &'a Path,
    /// See [`Selector::parse_beside`]. The blocks within this one have them too.
    pub first_parts: FirstParts,
    known: Vec<Key>,
    help: Vec<KeyHelp>,
    problems: &'a mut Vec<Problem>,
}

impl<'a> Options<'a> {
    /// `block` names it in messages, and relative paths start at `folder`.
    pub fn new(block: &str, node: &'a Node, folder: &'a Path, problems: &'a mut Vec<Problem>) -> Self {
        let entries = match &node.value {
            Value::Map(entries) => &entries[..],
            Value::Empty => &[],
            Value::List(_) => {
                let problem = Problem::error(format!("{block} is a list, and must be a single block"));
                problems.push(problem.at(node.place).fix("remove the `-` before its first key"));
                &[]
            }
            _ => {
                let problem = Problem::error(format!("{block} must be a block of `key: value` lines"));
                problems.push(problem.at(node.place).fix("put a space after each colon, and indent the lines alike"));
                &[]
            }
        };
        Self {
            block: block.to_owned(),
            place: node.place,
            entries,
            folder,
            first_parts: FirstParts::default(),
            known: Vec::new(),
            help: Vec::new(),
            problems,
        }
    }

    /// Explains keys that are asked for, before or after this call. Of two texts for one key, the later counts.
    pub fn explain(&mut self, help: KeyHelp) {
        self.help.push(help);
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

    /// The key's value as it stands in the file. Like every getter, this makes the key a known one.
    pub fn node(&mut self, key: &'a str) -> Option<&'a Node> {
        self.known_key(key);
        self.entry(key).map(|entry| &entry.node)
    }

    fn known_key(&mut self, name: &str) -> &mut Key {
        let index = self.known.iter().position(|key| key.name == name).unwrap_or_else(|| {
            self.known.push(Key { name: name.to_owned(), kind: KeyKind::Any, example: None, help: None });
            self.known.len() - 1
        });
        &mut self.known[index]
    }

    fn typed(&mut self, key: &'a str, kind: KeyKind) -> Option<&'a Node> {
        self.known_key(key).kind = kind;
        self.node(key)
    }

    /// Adds a problem that has its own place.
    pub fn push(&mut self, problem: Problem) {
        self.problems.push(problem);
    }

    pub fn has(&self, key: &str) -> bool {
        self.entry(key).is_some()
    }

    /// Reports `key` if it is absent. `example` is a value for it.
    pub fn require(&mut self, key: &'a str, example: &str) -> &mut Self {
        self.known_key(key).example = Some(example.to_owned());
        if !self.has(key) {
            let problem = Problem::error(format!("{} needs `{key}`", self.block));
            self.report(key, problem.fix(format!("add `{key}: {example}`")));
        }
        self
    }

    /// Reads a scalar with `parse`, whose error says what is wrong with it.
    pub fn parsed<T>(
        &mut self,
        key: &'a str,
        kind: KeyKind,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let node = self.typed(key, kind)?;
        let problem = match &node.value {
            Value::Text { text, expanded } => match parse(text) {
                Ok(value) => return Some(value),
                // What has an `@` may be a URL with a password in it.
                Err(fix) if *expanded || text.contains('@') => {
                    Problem::error(format!("`{key}` has a value that it cannot take")).fix(fix)
                }
                Err(fix) => {
                    Problem::error(format!("`{key}` cannot be `{text:.80}`")).about(format!("{text:.80}")).fix(fix)
                }
            },
            Value::Unresolved(_) => return None,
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
        self.parsed(key, KeyKind::Text, |text| if is_valid(text) { Ok(text.to_owned()) } else { Err(fix.to_owned()) })
    }

    pub fn table_id(&mut self, key: &'a str) -> Option<TableId> {
        let fix = "write one to three names with dots between them";
        self.parsed(key, KeyKind::Text, |text| TableId::parse(text).ok_or_else(|| fix.to_owned()))
    }

    pub fn secret(&mut self, key: &'a str) -> Option<Secret> {
        self.parsed(key, KeyKind::Text, |text| Ok(Secret::from(text.to_owned())))
    }

    /// Reads a local path, which may be written as a `file:` URL. A relative one starts at the file's folder.
    pub fn path(&mut self, key: &'a str) -> Option<PathBuf> {
        let folder = self.folder;
        self.parsed(key, KeyKind::Text, |text| {
            match text.strip_prefix("file://").or(text.strip_prefix("file:")).unwrap_or(text) {
                path if path.contains("://") || path.trim().is_empty() => Err("name a path on this machine".to_owned()),
                path => Ok(folder.join(path).components().collect()),
            }
        })
    }

    /// Where relative paths start.
    pub fn folder(&self) -> &Path {
        self.folder
    }

    /// A result of [`Options::path`] as the file has it, without the file's folder.
    pub fn as_written(&self, path: &Path) -> String {
        path.strip_prefix(self.folder).unwrap_or(path).to_string_lossy().trim_start_matches("./").to_owned()
    }

    pub fn number(&mut self, key: &'a str, range: RangeInclusive<u64>) -> Option<u64> {
        self.parsed(key, KeyKind::Number, |text| {
            let number = text.trim().parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| format!("write a whole number from {} to {}", range.start(), range.end()))
        })
    }

    pub fn flag(&mut self, key: &'a str) -> Option<bool> {
        self.choice(key, &[("true", true), ("false", false)])
    }

    /// Reads one of `choices`, in any letter case and with `_` or `-`.
    pub fn choice<T: Copy>(&mut self, key: &'a str, choices: &[(&str, T)]) -> Option<T> {
        let normal = |word: &str| word.trim().to_lowercase().replace('_', "-");
        let kind = KeyKind::Choice(choices.iter().map(|(name, _)| (*name).to_owned()).collect());
        self.parsed(key, kind, |text| {
            let found = choices.iter().find(|(name, _)| normal(name) == normal(text));
            found.map(|(_, value)| *value).ok_or_else(|| {
                let names = choices.iter().map(|(name, _)| *name);
                let guess = closest(text, names.clone()).map(|name| format!("did you mean `{name}`? "));
                format!("{}this release takes: {}", guess.unwrap_or_default(), names.collect::<Vec<_>>().join(", "))
            })
        })
    }

    pub fn duration(&mut self, key: &'a str) -> Option<Duration> {
        self.parsed(key, KeyKind::Duration, |text| {
            let in_range = |duration: &Duration| (1..=86_400_000).contains(&duration.as_millis());
            let fix = "write a whole number and a unit, from 1ms to 1d, such as 500ms, 10s or 5min";
            parse_duration(text).filter(in_range).ok_or_else(|| fix.to_owned())
        })
    }

    /// Reads items that have commas between them or are a list, and joins them into one text.
    pub fn written(&mut self, key: &'a str) -> Option<Written> {
        let node = self.typed(key, KeyKind::List)?;
        self.join_texts(key, node)
    }

    /// Reads a map from names to texts. `example` is such a map.
    pub fn written_by_name(&mut self, key: &'a str, example: &str) -> Option<Vec<(&'a str, Written)>> {
        let Value::Map(entries) = &self.node(key)?.value else {
            self.report(key, Problem::error(format!("`{key}` takes a map")).fix(format!("write `{key}: {example}`")));
            return None;
        };
        entries.iter().map(|entry| Some((entry.key.as_str(), self.join_texts(key, &entry.node)?))).collect()
    }

    fn join_texts(&mut self, key: &str, node: &Node) -> Option<Written> {
        let mut written = Written { text: String::new(), place: node.place, is_expanded: false, is_unresolved: false };
        let mut texts = Vec::new();
        for item in node.items() {
            let fix = match &item.value {
                Value::Text { text, expanded } => {
                    written.is_expanded |= expanded;
                    texts.push(text.as_str());
                    continue;
                }
                Value::Unresolved(text) => {
                    written.is_unresolved = true;
                    texts.push(text);
                    continue;
                }
                Value::Empty => "give it a value, or remove it",
                Value::List(_) | Value::Map(_) => "put it in quotes if it holds `: ` or starts with a bracket",
            };
            let problem = Problem::error(format!("`{key}` takes text with commas, or a list of texts"));
            self.problems.push(problem.at(item.place).about(key).fix(fix));
            return None;
        }
        Some(Written { text: texts.join(", "), ..written })
    }

    /// Reads plain words, with commas between them or as a list.
    pub fn words(&mut self, key: &'a str) -> Option<Vec<String>> {
        let written = self.written(key).filter(|written| !written.is_unresolved)?;
        Some(written.text.split(',').map(str::trim).filter(|word| !word.is_empty()).map(str::to_owned).collect())
    }

    /// Reads table patterns, with commas between them or as a list.
    pub fn selector(&mut self, key: &'a str) -> Option<Selector> {
        let written = self.written(key)?;
        self.parse_patterns(key, &written)
    }

    fn parse_patterns(&mut self, key: &str, written: &Written) -> Option<Selector> {
        if written.is_unresolved {
            return None;
        }
        let fix = r"write patterns such as `public.orders, public.pay_\.*`";
        let report = |cause| self.problems.push(Problem::error(format!("`{key}`: {cause}")).at(written.place).fix(fix));
        Selector::parse_beside(&written.text, &self.first_parts).map_err(report).ok()
    }

    /// Reads one block, or a list of them. `read` gives `None` for one that it has reported.
    pub fn blocks<T>(&mut self, key: &'a str, mut read: impl FnMut(&mut Options) -> Option<T>) -> Vec<T> {
        let nodes = self.node(key).filter(|node| !matches!(node.value, Value::Empty)).map_or(&[][..], Node::items);
        let blocks = nodes.iter().filter_map(|node| self.read_block(key, node, &mut read)).collect();
        if nodes.is_empty() {
            self.known_key(key).kind = KeyKind::Blocks(Options::describe(|options| drop(read(options))));
        }
        blocks
    }

    fn read_block<T>(&mut self, key: &str, node: &Node, read: impl FnOnce(&mut Options) -> Option<T>) -> Option<T> {
        let mut options = Options::new(key, node, self.folder, self.problems);
        options.first_parts.clone_from(&self.first_parts);
        let block = read(&mut options);
        options.finish();
        block
    }

    /// Reads a list in which each item is table patterns or a block. The selector has only the former.
    pub fn patterns_or_blocks<T>(
        &mut self,
        key: &'a str,
        mut read: impl FnMut(&mut Options) -> Option<T>,
    ) -> (Selector, Vec<T>) {
        let kind = KeyKind::PatternsOrBlocks(Options::describe(|options| drop(read(options))));
        let node = self.typed(key, kind);
        if node.is_some_and(|node| node.items().is_empty()) {
            self.report(key, Problem::error(format!("`{key}` is empty")).fix("name a table"));
        }

        let mut selector = Selector::default();
        let mut blocks = Vec::new();
        for item in node.map_or(&[][..], Node::items) {
            if matches!(item.value, Value::Map(_)) {
                blocks.extend(self.read_block(key, item, &mut read));
            } else if let Some(written) = self.join_texts(key, item) {
                selector.extend(&self.parse_patterns(key, &written).unwrap_or_default());
            }
        }
        (selector, blocks)
    }

    /// The keys that `read` asks for.
    pub fn describe(read: impl FnOnce(&mut Options)) -> Vec<Key> {
        let node = Node { place: Place { line: 1, column: 1 }, value: Value::Empty };
        let mut problems = Vec::new();
        let mut options = Options::new("", &node, Path::new(""), &mut problems);
        read(&mut options);
        options.finish()
    }

    /// Gives up a block whose `type` is not known, since none of its other keys can be judged.
    pub fn abandon(&mut self) {
        self.entries = &[];
    }

    /// The keys that start with `prefix`, for the caller to read.
    pub fn keys_with_prefix(&mut self, prefix: &str) -> Vec<&'a str> {
        self.known_key(prefix).kind = KeyKind::Prefix;
        self.entries.iter().map(|entry| entry.key.as_str()).filter(|key| key.starts_with(prefix)).collect()
    }

    /// Accepts keys that only tune another tool, and says so.
    pub fn ignore(&mut self, keys: &[&'a str]) {
        for key in keys {
            if self.typed(key, KeyKind::Ignored).is_some() {
                self.report(key, Problem::note(format!("`{key}` has no effect here")));
            }
        }
    }

    /// Refuses keys by name, rather than as unknown. One that ends in `.` is a prefix.
    pub fn refuse(&mut self, keys: &[&str]) {
        self.refuse_with(keys, "remove it");
    }

    /// Refuses keys for which there is another way, which `fix` names.
    pub fn refuse_with(&mut self, keys: &[&str], fix: &str) {
        for entry in self.entries {
            let is_named = |key: &&str| entry.key == *key || (key.ends_with('.') && entry.key.starts_with(key));
            if keys.iter().any(is_named) && !self.is_known(&entry.key) {
                self.typed(&entry.key, KeyKind::Refused);
                let problem = Problem::error(format!("`{}` is not supported in this release", entry.key));
                self.problems.push(problem.at(entry.place).about(&entry.key).fix(fix));
            }
        }
    }

    fn is_known(&self, name: &str) -> bool {
        self.known.iter().any(|key| key.name == name)
    }

    /// Reports the keys that nothing asked for, and returns those that something did.
    pub fn finish(mut self) -> Vec<Key> {
        let unknown: Vec<&Entry> = self.entries.iter().filter(|entry| !self.is_known(&entry.key)).collect();
        for entry in unknown {
            // `password:hunter2` in braces is one key, which must not be shown.
            let key = entry.key.split([':', '=', ' ']).next().unwrap_or_default();
            let fix = match closest(key, self.known.iter().map(|key| key.name.as_str())) {
                _ if key != entry.key => "write it as `key: value`, with a space after the colon".to_owned(),
                Some(known) => format!("did you mean `{known}`?"),
                None => "remove it; docs/reference/file.md lists the keys".to_owned(),
            };
            let problem = Problem::error(format!("unknown key `{key:.80}` in {}", self.block));
            self.problems.push(problem.at(entry.place).about(format!("{key:.80}")).fix(fix));
        }

        for key in &mut self.known {
            key.help = self.help.iter().copied().flatten().rfind(|(name, _)| *name == key.name).map(|(_, text)| *text);
        }
        self.known
    }
}
