//! Reads the top-level blocks of a file, and puts them together.

use std::path::Path;
use std::time::Duration;

use pipeline_api::{Node, Options, Problem, SinkConfig, Value};
use pipeline_expressions::Dialect;
use pipeline_operators::OPERATOR_TYPES;
use pipeline_operators::rule::OperatorBlock;
use pipeline_operators::transform::TransformBlock;
use pipeline_operators::watermark::WatermarkRule;
use pipeline_sources::Sources;
use pipeline_storage::Location;

use super::connectors::{ConnectorBlock, Connectors};
use super::pace::Pace;
use super::pipeline::{Pipeline, SinkBlock};
use super::policy::Policy;
use super::route::Route;
use super::settings::Settings;
use super::sources::SourceReader;

const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct FileReader<'a, 'b> {
    connectors: &'static Connectors,
    options: &'a mut Options<'b>,
    folder: &'a Path,
    /// See [`Pipeline::is_complete`].
    is_complete: bool,
}

impl<'a, 'b> FileReader<'a, 'b> {
    pub fn new(connectors: &'static Connectors, options: &'a mut Options<'b>, folder: &'a Path) -> Self {
        Self { connectors, options, folder, is_complete: true }
    }

    /// Reads the `pipeline` block. `stem` is the file's name without its extension.
    pub fn read_settings(&mut self, stem: &str) -> Settings {
        let folder = self.folder;
        self.read_block("pipeline", |options| Settings::read(options, folder, stem))
    }

    /// Reads all other blocks. There is no pipeline without a source, but the other blocks are checked even then.
    pub fn read_pipeline(&mut self, mut settings: Settings) -> Option<Pipeline> {
        self.options.require("source", "{type: postgres, ...}").require("sink", "{type: print}");
        let zone = settings.zone;
        let sources = self.read_sources(&settings.name);
        let pace = Pace::new(settings.interval.take(), settings.state.as_ref().map(|state| &state.value));
        let mut sinks = self.read_sinks(&settings, &pace);
        let mut dialect = Dialect::new(zone);
        self.read_list("function", |options| dialect.define(options));
        let mut transforms = Vec::new();
        let mut branches = Vec::new();
        for block in self.read_list("transform", |options| TransformBlock::read(options, &dialect)) {
            match block {
                TransformBlock::Unnamed(rule) => transforms.push(rule),
                TransformBlock::Named(rule) => branches.push(rule),
            }
        }
        let watermarks = self.read_list("watermark", WatermarkRule::read);
        let routes = self.read_list("route", Route::read);
        let mut operators = Vec::new();
        for operator_type in OPERATOR_TYPES {
            operators.extend(
                self.read_list(operator_type.key, |options| OperatorBlock::read(operator_type, options, &dialect)),
            );
        }
        let sources = sources?;
        let source = sources.as_one();

        if let Some(state) = &settings.state
            && source.properties().is_stateless()
        {
            let note = Problem::note("`state.dir` has no effect here: this source keeps no state");
            self.options.push(note.at(state.place));
        }
        let is_unnamed = settings.is_unnamed && settings.state.is_none();
        let state = match settings.state {
            Some(state) => state.value,
            None => Location::Local(self.folder.join(".pipeline").join(&settings.name)),
        };

        let checkpoint_interval = pace.choose_leader(&mut sinks);
        let default_stall_timeout = STALL_TIMEOUT.max(checkpoint_interval.saturating_mul(3));

        Some(Pipeline {
            connectors: self.connectors,
            name: settings.name,
            state,
            unnamed_in: is_unnamed.then(|| self.folder.to_owned()),
            s3: settings.s3,
            listen: settings.listen,
            stall_timeout: settings.stall_timeout.unwrap_or(default_stall_timeout),
            checkpoint_interval,
            parallelism: settings.parallelism,
            budget: settings.budget,
            zone,
            is_batch: settings.is_batch,
            pauses_tables: settings.pauses_tables,
            most_spooled_bytes: settings.most_spooled_bytes,
            most_queued_bytes: settings.most_queued_bytes,
            acknowledged: settings.acknowledged,
            sources,
            source,
            transforms,
            branches,
            watermarks,
            operators,
            routes,
            takes_first_route: settings.takes_first_route,
            dead_letters: settings.dead_letters,
            is_complete: self.is_complete && !sinks.is_empty(),
            sinks,
            sharding: None,
        })
    }

    /// Reads a block that is not a list. An absent block is read as an empty one.
    fn read_block<T>(&mut self, key: &'static str, read: impl FnOnce(&mut Options) -> T) -> T {
        let empty = Node { place: self.options.place(key), value: Value::Empty };
        let node = self.options.node(key).unwrap_or(&empty);
        let mut problems = Vec::new();
        let mut options = Options::new(key, node, self.folder, &mut problems);
        let block = read(&mut options);
        options.finish();

        for problem in problems {
            self.options.push(problem);
        }
        block
    }

    /// Reads a list of blocks, and leaves out those that `read` cannot make sense of.
    fn read_list<T>(&mut self, key: &'static str, read: impl FnMut(&mut Options) -> Option<T>) -> Vec<T> {
        let given = self.options.node(key).map_or(0, count_blocks);
        if given == 0 {
            return Vec::new();
        }
        let blocks = self.options.blocks(key, read);
        self.is_complete &= blocks.len() == given;
        blocks
    }

    fn read_sources(&mut self, pipeline: &str) -> Option<Sources> {
        let node = self.options.node("source")?;
        let is_list = matches!(node.value, Value::List(_));
        let mut reader =
            SourceReader { connectors: self.connectors, pipeline, is_list, blocks: Vec::new(), is_complete: true };
        if !is_list {
            self.read_block("source", |options| reader.read(options));
        } else if count_blocks(node) == 0 {
            self.options.report("source", Problem::error("`source` is empty").fix("add a source, or a list of them"));
        } else {
            self.read_list("source", |options| reader.read(options));
        }
        self.is_complete &= reader.is_complete;

        let sources = Sources::new(reader.blocks)?;
        sources.check_ids().into_iter().chain(sources.check_holders()).for_each(|problem| self.options.push(problem));
        self.options.first_parts = sources.first_parts();
        Some(sources)
    }

    fn read_sinks(&mut self, settings: &Settings, pace: &Pace) -> Vec<SinkBlock> {
        if self.options.node("sink").is_some_and(|node| count_blocks(node) == 0) {
            self.options.report("sink", Problem::error("`sink` is empty").fix("add a sink, such as `type: print`"));
        }

        let connectors = self.connectors;
        let is_alone = self.options.node("sink").map_or(0, count_blocks) == 1;
        let mut earlier = EarlierSinks::default();
        self.read_list("sink", |options| {
            let sink = connectors.read_sink(options, &settings.name)?;
            let key = earlier.add(&sink, options);
            let tables = options.selector("tables");
            let policy = Policy::read(options, settings.behavior);
            let interval = pace.read_interval(options, sink.config.properties(), is_alone);
            let place = options.place("tables");
            Some(SinkBlock { key, place, tables, policy, interval, is_follower: false, config: sink.config })
        })
    }
}

/// What the sinks that have been read so far mean for the next one.
#[derive(Default)]
struct EarlierSinks {
    type_names: Vec<&'static str>,
    marker_places: Vec<String>,
}

impl EarlierSinks {
    /// Returns the sink's [key](SinkBlock::key), and reports a sink whose markers would replace an earlier one's.
    fn add(&mut self, sink: &ConnectorBlock<dyn SinkConfig>, options: &mut Options) -> String {
        let type_name = sink.type_name;
        if let Some(place) = sink.config.marker_place() {
            if self.marker_places.contains(&place) {
                let problem = Problem::error(format!("an earlier sink also keeps its markers in {place}"))
                    .fix("give the sink that is new a `marker.id`, such as `audit`");
                options.report("type", problem);
            }
            self.marker_places.push(place);
        }

        self.type_names.push(type_name);
        match self.type_names.iter().filter(|other| **other == type_name).count() {
            1 => type_name.to_owned(),
            count => format!("{type_name}-{count}"),
        }
    }
}

fn count_blocks(node: &Node) -> usize {
    if matches!(node.value, Value::Empty) { 0 } else { node.items().len() }
}
