//! A pipeline file, read into a [`Pipeline`] with every problem found at once.

mod expand;
mod yaml;

use std::path::{Path, PathBuf};
use std::time::Duration;

use pipeline_api::{Node, Options, Place, Problem, Selector, Severity, SinkConfig, SourceConfig, TableId, Value};

use crate::plan::{Behavior, Policy};
use crate::registry::{self, Reader};

const DEFAULT_INTERVAL: Duration = Duration::from_millis(100);
const NAME_RULE: &str = "use up to 200 letters, digits, `.`, `_` and `-`, starting with a letter or a digit";

pub struct Pipeline {
    pub name: String,
    pub state_dir: PathBuf,
    pub checkpoint_interval: Duration,
    pub parallelism: usize,
    pub source: Box<dyn SourceConfig>,
    pub sinks: Vec<SinkBlock>,
}

pub struct SinkBlock {
    /// Names it in checkpoints: its type, and a number from the second of that type on.
    pub key: String,
    pub place: Place,
    pub tables: Option<Selector>,
    pub policy: Policy,
    pub config: Box<dyn SinkConfig>,
}

impl SinkBlock {
    pub fn takes(&self, table: &TableId) -> bool {
        self.tables.as_ref().is_none_or(|selector| selector.matches(table))
    }
}

impl Pipeline {
    /// How long written events may wait for their checkpoint.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.sinks.iter().filter_map(|sink| sink.config.longest_wait()).min()
    }
}

/// There is a pipeline unless one of the problems is an error. `missing` is the severity of a `${...}` with no value.
pub fn load(path: &Path, missing: Severity) -> (Option<Pipeline>, Vec<Problem>) {
    let text = yaml::read_text(path).map_err(|cause| Problem::error(format!("cannot read the file: {cause}")));
    let mut root = match text.and_then(|text| yaml::parse(&text)) {
        Ok(root) => root,
        Err(problem) => return (None, vec![problem]),
    };
    let (folder, mut problems) = (path.parent().unwrap_or(Path::new("")), Vec::new());
    expand::Expander { folder, variable: &|name| std::env::var(name).ok(), missing }.expand(&mut root, &mut problems);
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let pipeline = FileReader { folder, problems: &mut problems }.read(&root, &stem);
    problems.sort_by_key(|problem| problem.place);
    (pipeline.filter(|_| !problems.iter().any(Problem::is_error)), problems)
}

/// The `pipeline` block.
struct Settings {
    name: String,
    state_dir: PathBuf,
    interval: Option<(Duration, Place)>,
    parallelism: usize,
    behavior: Behavior,
}

struct FileReader<'a> {
    folder: &'a Path,
    problems: &'a mut Vec<Problem>,
}

impl FileReader<'_> {
    fn read(&mut self, root: &Node, stem: &str) -> Option<Pipeline> {
        let mut options = Options::new("the file", root, self.folder, self.problems);
        options.require("source", "{type: postgres, ...}").require("sink", "{type: print}");
        let [source, sinks, settings] = ["source", "sink", "pipeline"].map(|key| options.node(key).cloned());
        options.refuse(&["transform", "route", "watermark", "window", "join"]);
        options.finish();

        let settings = self.settings(&settings.unwrap_or(Node { place: root.place, value: Value::Empty }), stem);
        let source = source.and_then(|node| {
            let mut options = Options::new("source", &node, self.folder, self.problems);
            let (_, source) = connector(&mut options, registry::SOURCES, &settings.name)?;
            options.finish();
            Some(source)
        });
        let sinks = sinks.map(|node| self.sinks(&node, &settings)).unwrap_or_default();
        let Settings { name, state_dir, parallelism, interval, .. } = settings;
        let checkpoint_interval =
            sinks.iter().filter_map(|sink| sink.config.preferred_interval()).fold(DEFAULT_INTERVAL, Duration::max);
        let mut pipeline = Pipeline { name, state_dir, checkpoint_interval, parallelism, source: source?, sinks };
        let longest = pipeline.longest_wait().unwrap_or(Duration::MAX);
        pipeline.checkpoint_interval = interval.map_or(checkpoint_interval.min(longest), |(interval, _)| interval);
        if let Some((interval, place)) = interval.filter(|(interval, _)| *interval > longest) {
            let fix = format!(
                "shorten it, or set `properties.transaction.timeout.ms: {}` on the sink",
                3 * interval.as_millis()
            );
            self.problems.push(
                Problem::error("`checkpoint.interval` is over a third of the transaction timeout").at(place).fix(fix),
            );
        }
        Some(pipeline)
    }

    fn settings(&mut self, node: &Node, stem: &str) -> Settings {
        let mut options = Options::new("pipeline", node, self.folder, self.problems);
        // The name is part of slots, topics and paths. A title such as Flink CDC's files have is made into one.
        let is_title = |title: &str| is_name(&name_from(title));
        if options.node("name").is_none() && !is_title(stem) {
            options
                .report("name", Problem::error("the file's name cannot be the pipeline's").fix("set `pipeline.name`"));
        }
        let name = name_from(options.text_where("name", is_title, NAME_RULE).as_deref().unwrap_or(stem));
        let settings = Settings {
            state_dir: options.path("state.dir").unwrap_or_else(|| self.folder.join(".pipeline").join(&name)),
            name,
            interval: options
                .duration("checkpoint.interval")
                .map(|interval| (interval, options.place("checkpoint.interval"))),
            parallelism: options.number("parallelism", 1..=64).unwrap_or(2) as usize,
            behavior: options.choice("schema.change.behavior", Behavior::NAMES).unwrap_or(Behavior::Evolve),
        };
        options.choice("on-error", &[("fail", ())]);
        options.choice("execution.runtime-mode", &[("streaming", ())]);
        options.ignore(&[
            "operator.uid.prefix",
            "schema.operator.uid",
            "schema-operator.rpc-timeout",
            "sink.partitioning.strategy",
        ]);
        options.ignore(&["local-time-zone"]);
        options.refuse(&["dead-letter-table", "route-mode", "user-defined-function", "model"]);
        options.finish();
        settings
    }

    fn sinks(&mut self, node: &Node, settings: &Settings) -> Vec<SinkBlock> {
        let nodes = if let Value::List(nodes) = &node.value { &nodes[..] } else { std::slice::from_ref(node) };
        if nodes.is_empty() {
            self.problems.push(Problem::error("`sink` is an empty list").at(node.place).fix("add a sink"));
        }
        let (mut sinks, mut kinds) = (Vec::<SinkBlock>::new(), Vec::new());
        for node in nodes {
            let mut options = Options::new("sink", node, self.folder, self.problems);
            let Some((kind, config)) = connector(&mut options, registry::SINKS, &settings.name) else { continue };
            if config.decides() && sinks.iter().any(|sink| sink.config.decides()) {
                let fix = "give this one a pipeline of its own, or `sink.delivery-guarantee: at-least-once`";
                options.report(
                    "type",
                    Problem::error(format!("a pipeline can have only one exactly-once {kind} sink")).fix(fix),
                );
            }
            kinds.push(kind);
            let key = match kinds.iter().filter(|other| **other == kind).count() {
                1 => kind.to_owned(),
                count => format!("{kind}-{count}"),
            };
            let (tables, policy) = (options.selector("tables"), Policy::read(&mut options, settings.behavior));
            sinks.push(SinkBlock { key, place: options.place("tables"), tables, policy, config });
            options.finish();
        }
        sinks
    }
}

/// Reads a block with the connector that its `type` names.
fn connector<Config: ?Sized>(
    options: &mut Options,
    known: &[(&'static str, Reader<Config>)],
    pipeline: &str,
) -> Option<(&'static str, Box<Config>)> {
    let choices: Vec<_> = known.iter().map(|&(kind, read)| (kind, (kind, read))).collect();
    let (kind, read) = options.require("type", known[0].0).choice("type", &choices)?;
    // A label for people.
    options.node("name");
    Some((kind, read(options, pipeline)))
}

fn name_from(title: &str) -> String {
    title
        .trim()
        .chars()
        .map(|character| if character.is_ascii_alphanumeric() || ".-".contains(character) { character } else { '_' })
        .collect()
}

fn is_name(name: &str) -> bool {
    name.len() <= 200 && name.starts_with(|character: char| character.is_ascii_alphanumeric())
}
