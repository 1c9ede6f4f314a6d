//! A pipeline file, read into a [`Pipeline`] with every problem found at once.

mod document;
mod expand;
mod json_schema;
mod settings;
pub mod yaml;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use pipeline_api::{
    Declared, MemoryBudget, Node, Options, Place, Problem, Selector, Severity, Shard, SinkConfig, SourceConfig,
    TableId, Value,
};
use pipeline_expressions::Zone;

use pipeline_storage::{Location, S3Settings};
use crate::plan::{Behavior, Policy, Route};
use crate::registry::{self, Reader};
use crate::shard::{Sharding};
use pipeline_operators::transform::TransformRule;
use pipeline_operators::window::{OperatorRule, WatermarkRule};
pub use document::Document;
pub use expand::references;
pub use json_schema::json_schema;
use settings::Settings;
pub use settings::parse_address;

const DEFAULT_INTERVAL: Duration = Duration::from_millis(100);
const S3_INTERVAL: Duration = Duration::from_secs(1);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Pipeline {
    pub name: String,
    pub state: Location,
    /// The file's folder, if both the name and the state follow from the file's own name.
    pub unnamed_in: Option<std::path::PathBuf>,
    /// For savepoints too.
    pub s3: S3Settings,
    pub listen: Option<SocketAddr>,
    /// How long there may be work and no progress before the run counts as unhealthy.
    pub stall_timeout: Duration,
    pub checkpoint_interval: Duration,
    pub parallelism: usize,
    pub budget: MemoryBudget,
    /// That of expressions.
    pub zone: Zone,
    /// The run ends once it has caught up, as if the source had.
    pub is_batch: bool,
    pub acknowledged: Vec<pipeline_api::Warning>,
    pub source: Box<dyn SourceConfig>,
    pub transforms: Vec<TransformRule>,
    pub watermarks: Vec<WatermarkRule>,
    /// Windows, then joins.
    pub operators: Vec<OperatorRule>,
    pub routes: Vec<Route>,
    pub takes_first_route: bool,
    pub dead_letters: Option<(TableId, Place)>,
    pub sinks: Vec<SinkBlock>,
    /// No block is missing from it for an error, or for a `${...}` with no value.
    pub is_whole: bool,
    /// With this, the state, the source and the sinks are one shard's.
    pub sharding: Option<Sharding>,
}

pub struct SinkBlock {
    /// Its type, and a number from the second of that type on. See [`pipeline_runtime::engine::sink_keys`] for its state.
    pub key: String,
    pub place: Place,
    pub tables: Option<Selector>,
    pub policy: Policy,
    pub config: Box<dyn SinkConfig>,
}

impl Pipeline {
    /// Whether a table that is held back fails no command.
    pub fn accepts_held_back_tables(&self) -> bool {
        self.acknowledged.contains(&pipeline_api::Warning::NotCaptured)
    }

    pub fn shard(&self) -> Option<Shard> {
        self.sharding.as_ref().map(|sharding| sharding.split.shard)
    }

    /// `state.dir`.
    pub fn state_root(&self) -> &Location {
        self.sharding.as_ref().map_or(&self.state, |sharding| &sharding.root)
    }

    /// Whether it has only some of the tables that the file names.
    pub fn has_some_tables(&self) -> bool {
        self.sharding.as_ref().is_some_and(|sharding| !sharding.is_by_partition)
    }

    /// How long written events may wait for their checkpoint.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.sinks.iter().filter_map(|sink| sink.config.longest_wait()).min()
    }
}

#[derive(Default)]
pub struct Loaded {
    /// It can be checked further whatever the problems are, and run only if none is an error.
    pub pipeline: Option<Pipeline>,
    pub problems: Vec<Problem>,
    pub document: Document,
    /// Before any `${...}` is expanded.
    pub root: Option<Node>,
}

/// `missing` is the severity of a `${...}` with no value.
pub fn load(path: &Path, missing: Severity) -> Loaded {
    load_as(path, path, missing)
}

/// Reads the file at `actual` as if it were at `path`, which names and relative paths come from.
pub fn load_as(actual: &Path, path: &Path, missing: Severity) -> Loaded {
    match yaml::read_text(actual) {
        Ok(text) => read(text, path, &|name| std::env::var(name).ok(), missing),
        Err(cause) => Loaded { problems: vec![yaml::unreadable(&cause)], ..Loaded::default() },
    }
}

pub fn read(text: String, path: &Path, variable: &dyn Fn(&str) -> Option<String>, missing: Severity) -> Loaded {
    let parsed = yaml::parse(&text);
    let mut loaded = Loaded::default();
    loaded.document.text = text;
    let mut root = match parsed {
        Ok(root) => loaded.root.insert(root).clone(),
        Err(problem) => return Loaded { problems: vec![problem], ..loaded },
    };
    let folder = path.parent().unwrap_or(Path::new(""));
    expand::Expander { folder, variable, missing }.expand(&mut root, &mut loaded.problems);
    let mut options = Options::new("the file", &root, folder, &mut loaded.problems);
    let mut reader = FileReader { options: &mut options, folder, is_whole: true };
    let settings = reader.settings(&path.file_stem().unwrap_or_default().to_string_lossy());
    loaded.document.acknowledged = settings.acknowledged.clone();
    loaded.pipeline = reader.pipeline(settings);
    options.finish();
    loaded
}

struct FileReader<'a, 'b> {
    options: &'a mut Options<'b>,
    folder: &'a Path,
    is_whole: bool,
}

impl FileReader<'_, '_> {
    /// Reads a block that is no list. One that is absent is read as empty.
    fn block<T>(&mut self, key: &'static str, read: impl FnOnce(&mut Options) -> T) -> T {
        let empty = Node { place: self.options.place(key), value: Value::Empty };
        let mut problems = Vec::new();
        let mut options = Options::new(key, self.options.node(key).unwrap_or(&empty), self.folder, &mut problems);
        let block = read(&mut options);
        options.finish();
        problems.into_iter().for_each(|problem| self.options.push(problem));
        block
    }

    fn blocks<T>(&mut self, key: &'static str, read: impl FnMut(&mut Options) -> Option<T>) -> Vec<T> {
        let given = self
            .options
            .node(key)
            .filter(|node| !matches!(node.value, Value::Empty))
            .map_or(0, |node| node.items().len());
        let blocks = if given == 0 { Vec::new() } else { self.options.blocks(key, read) };
        self.is_whole &= blocks.len() == given;
        blocks
    }

    fn settings(&mut self, stem: &str) -> Settings {
        let folder = self.folder;
        self.block("pipeline", |options| Settings::read(options, folder, stem))
    }

    fn pipeline(&mut self, settings: Settings) -> Option<Pipeline> {
        self.options.require("source", "{type: postgres, ...}").require("sink", "{type: print}");
        let source = self.source(&settings.name);
        let sinks = self.sinks(&settings);
        let zone = settings.zone;
        let transforms = self.blocks("transform", |options| TransformRule::read(options, zone));
        let watermarks = self.blocks("watermark", WatermarkRule::read);
        let routes = self.blocks("route", Route::read);
        let mut operators = self.blocks("window", |options| OperatorRule::read_window(options, zone));
        operators.extend(self.blocks("join", |options| OperatorRule::read_join(options, zone)));
        let (
            source,
            Settings {
                name,
                state,
                s3,
                listen,
                stall_timeout,
                interval,
                parallelism,
                budget,
                is_batch,
                takes_first_route,
                dead_letters,
                acknowledged,
                is_unnamed,
                ..
            },
        ) = (source?, settings);
        if let Some((_, place)) = state.as_ref().filter(|_| source.is_stateless()) {
            self.options.push(Problem::note("`state.dir` has no effect here: this source keeps no state").at(*place));
        }
        let mut pipeline = Pipeline {
            unnamed_in: (is_unnamed && state.is_none()).then(|| self.folder.to_owned()),
            state: state.map_or_else(|| Location::Local(self.folder.join(".pipeline").join(&name)), |(state, _)| state),
            s3,
            listen,
            stall_timeout: STALL_TIMEOUT,
            name,
            checkpoint_interval: DEFAULT_INTERVAL,
            parallelism,
            budget,
            zone,
            is_batch,
            source,
            transforms,
            watermarks,
            operators,
            routes,
            takes_first_route,
            dead_letters,
            acknowledged,
            is_whole: self.is_whole && !sinks.is_empty(),
            sinks,
            sharding: None,
        };
        pipeline.checkpoint_interval = self.interval(&pipeline, interval);
        pipeline.stall_timeout =
            stall_timeout.unwrap_or(STALL_TIMEOUT.max(pipeline.checkpoint_interval.saturating_mul(3)));
        Some(pipeline)
    }

    fn interval(&mut self, pipeline: &Pipeline, given: Option<(Duration, Place)>) -> Duration {
        let longest = pipeline.longest_wait().unwrap_or(Duration::MAX);
        let Some((interval, place)) = given else {
            return pipeline
                .sinks
                .iter()
                .filter_map(|sink| sink.config.preferred_interval())
                .fold(if pipeline.state.local().is_some() { DEFAULT_INTERVAL } else { S3_INTERVAL }, Duration::max)
                .min(longest);
        };
        if interval > longest {
            let fix = format!(
                "shorten it, or set `properties.transaction.timeout.ms: {}` on the sink",
                3 * interval.as_millis()
            );
            self.options.push(
                Problem::error("`checkpoint.interval` is over a third of the transaction timeout").at(place).fix(fix),
            );
        }
        interval
    }

    fn source(&mut self, name: &str) -> Option<Box<dyn SourceConfig>> {
        self.options.node("source")?;
        let (source, listed) = self.block("source", |options| {
            let (_, source) = connector(options, registry::SOURCES, name)?;
            Some((source, options.node("tables").map_or(0, |node| node.items().len())))
        })?;
        self.is_whole &= match source.declared() {
            Declared::Tables(tables) => listed > 0 && tables.len() == listed,
            Declared::Patterns { tables, .. } => !tables.patterns().is_empty(),
        };
        Some(source)
    }

    fn sinks(&mut self, settings: &Settings) -> Vec<SinkBlock> {
        if self.options.node("sink").is_some_and(|node| node.items().is_empty() || matches!(node.value, Value::Empty)) {
            self.options.report("sink", Problem::error("`sink` is empty").fix("add a sink, such as `type: print`"));
        }
        let mut kinds = Vec::new();
        let mut has_decider = false;
        self.blocks("sink", |options| {
            let (kind, config) = connector(options, registry::SINKS, &settings.name)?;
            if config.decides() && std::mem::replace(&mut has_decider, true) {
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
            let (tables, policy) = read_sink_rules(options, settings.behavior);
            Some(SinkBlock { key, place: options.place("tables"), tables, policy, config })
        })
    }
}

/// The keys that every sink has.
fn read_sink_rules(options: &mut Options, behavior: Behavior) -> (Option<Selector>, Policy) {
    (options.selector("tables"), Policy::read(options, behavior))
}

/// Reads a block with the connector that its `type` names.
fn connector<Config: ?Sized>(
    options: &mut Options,
    known: &[(&'static str, Reader<Config>)],
    pipeline: &str,
) -> Option<(&'static str, Box<Config>)> {
    let choices: Vec<_> = known.iter().map(|&(kind, read)| (kind, (kind, read))).collect();
    let Some((kind, read)) = options.require("type", known[0].0).choice("type", &choices) else {
        options.abandon();
        return None;
    };
    // A label for people.
    options.node("name");
    Some((kind, read(options, pipeline)))
}
