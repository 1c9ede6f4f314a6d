//! Reads the pipeline file for a command, as a whole or for one shard.

use std::path::Path;

use pipeline_api::{Problem, Result, Severity, Shard};
use pipeline_plan::check::KnownTables;
use pipeline_plan::config::{self, Document, Loaded, Pipeline};
use pipeline_plan::shard;

use super::exit::{Exit, block_on, fail, invalid};
use super::output::logging;
use super::output::report::{self, PlainFormat};
use crate::registry::CONNECTORS;

// Which instance of a pipeline a command is for. A doc comment here would become part of each command's help.
#[derive(clap::Args, Clone, Copy, Default)]
pub struct Instance {
    /// Share I of N, counted from 0. Each has some of the tables or partitions, and a state of its own
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
}

/// Which of a file's problems a command shows.
#[derive(Clone, Copy, PartialEq)]
pub enum Shown {
    Errors,
    AllProblems,
}

impl Instance {
    /// Reads the file, and checks its rules if it declares its tables. `missing` is the severity of a `${...}` with no value.
    pub fn read(self, file: &Path, missing: Severity) -> Loaded {
        let mut loaded = config::load(&CONNECTORS, file, missing);
        let Some(pipeline) = &mut loaded.pipeline else { return loaded };

        if !pipeline.sources.have_patterns() {
            let mut problems = Vec::new();
            KnownTables::offline(pipeline, file, &mut problems).plan(pipeline, &mut problems);
            loaded.problems.extend(problems.into_iter().filter(Problem::is_error));
        }
        if let Some(shard) = self.shard {
            loaded.problems.extend(shard::narrow(pipeline, shard));
        }
        loaded
    }

    /// Reads a file's earlier text again, with the values that its `${...}` have now. Returns `None` if it has errors.
    pub fn expand_again(self, file: &Path, text: &str) -> Option<Pipeline> {
        let variable = |name: &str| std::env::var(name).ok();
        let Loaded { pipeline, mut problems, .. } =
            config::read(&CONNECTORS, text.to_owned(), file, &variable, Severity::Error);
        let mut pipeline = pipeline?;
        if let Some(shard) = self.shard {
            problems.extend(shard::narrow(&mut pipeline, shard));
        }
        (!problems.iter().any(Problem::is_error)).then_some(pipeline)
    }

    /// Reads the file and shows its problems on standard error. Returns `None` if one of them is an error.
    pub fn load(self, file: &Path, missing: Severity, shown: Shown) -> Option<(Pipeline, Document)> {
        report::remember_shard(self.shard);
        let Loaded { pipeline, mut problems, document, .. } = self.read(file, missing);
        let has_error = problems.iter().any(Problem::is_error);
        if shown == Shown::Errors {
            problems.retain(Problem::is_error);
        }
        logging::print_problems(file, &document, problems);
        if has_error { None } else { Some((pipeline?, document)) }
    }

    /// Runs a command that works on a pipeline's state.
    pub fn operate(self, file: &Path, work: impl AsyncFnOnce(Pipeline) -> Result<Exit>) -> Exit {
        let Some((pipeline, _)) = self.load(file, Severity::Error, Shown::Errors) else { return Exit::Invalid };
        if pipeline.source.properties().is_stateless() {
            return invalid("this pipeline reads files, and keeps no state");
        }

        logging::start(file, PlainFormat::Text);
        block_on(async {
            match work(pipeline).await {
                Ok(exit) => exit,
                Err(error) => fail(&report::error_with_file(file, &error)),
            }
        })
    }
}
