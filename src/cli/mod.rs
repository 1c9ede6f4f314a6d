//! The command line. Data goes to standard output; progress and logs to standard error.

mod display;
mod dry_run;
mod export;
mod init;
mod report;
mod resnapshot;
mod run;
mod savepoint;
mod schema;
mod status;
mod teardown;
mod test;
mod validate;
mod verify;

use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use pipeline_api::{Problem, Severity, Shard};

use pipeline_plan::config::{self, Document, Pipeline};

#[derive(Parser)]
#[command(
    name = "pipeline",
    version,
    about = "Copies a database, follows its log, and delivers every change exactly once"
)]
enum Command {
    /// Snapshot the tables, then follow the log. Continues from the last checkpoint if there is one
    Run(run::Arguments),
    /// Check pipeline files, and with --connect also the servers that they name
    Validate(validate::Arguments),
    /// Run fixtures, each of which gives changes to a pipeline and expects rows. No server is needed
    Test(test::Arguments),
    /// Write the source's table schemas beside FILE, for `validate` and `test` to use
    Schema(schema::Arguments),
    /// Write a starter file from a live database
    Init(init::Arguments),
    /// Show the phase, the position, the lag and the retained log of a running or stopped pipeline
    Status(status::Arguments),
    /// Take a savepoint of a running, stopped or failed pipeline, or inspect one
    Savepoint(savepoint::Arguments),
    /// Compare what the sinks hold with the source
    Verify(verify::Arguments),
    /// Drop the slot, the publication and the state that the pipeline made. Delivered data stays
    Teardown(teardown::Arguments),
    /// Copy tables again while the others keep streaming
    Resnapshot(resnapshot::Arguments),
    /// Print the pipeline as Kubernetes manifests, or as a Flink SQL job
    Export(export::Arguments),
    /// Print a JSON Schema of the pipeline file, for editors
    JsonSchema,
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Exit {
    Success = 0,
    /// At run time, or in a check of the servers.
    Failure = 1,
    /// A wrong file or wrong usage.
    Mistake = 2,
}

pub fn main() -> ExitCode {
    let exit = match Command::parse() {
        Command::Run(arguments) => run::execute(&arguments),
        Command::Validate(arguments) => validate::execute(&arguments),
        Command::Resnapshot(arguments) => resnapshot::execute(&arguments),
        Command::Status(arguments) => status::execute(&arguments),
        Command::Savepoint(arguments) => savepoint::execute(&arguments),
        Command::Verify(arguments) => verify::execute(&arguments),
        Command::Teardown(arguments) => teardown::execute(&arguments),
        Command::Test(arguments) => test::execute(&arguments),
        Command::Schema(arguments) => schema::execute(&arguments),
        Command::Init(arguments) => init::execute(&arguments),
        Command::Export(arguments) => export::execute(&arguments),
        Command::JsonSchema => succeed(&format!("{:#}", config::json_schema())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "pipeline", &mut script);
            succeed(String::from_utf8_lossy(&script).trim_end())
        }
    };
    ExitCode::from(exit as u8)
}

fn show(file: &Path, document: &Document, problems: Vec<Problem>) {
    document.review(problems).iter().for_each(|problem| display::print_error(&report::render(file, problem)));
}

/// Which instance of a pipeline a command is for.
#[derive(clap::Args, Clone, Copy, Default)]
struct Instance {
    /// Share I of N, counted from 0. Each has some of the tables or partitions, and a state of its own
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
}

impl Instance {
    /// Its rules are checked if it declares its tables.
    fn read(self, file: &Path, missing: Severity) -> config::Loaded {
        let mut loaded = config::load(file, missing);
        let Some(pipeline) = &mut loaded.pipeline else { return loaded };
        if matches!(pipeline.source.declared(), pipeline_api::Declared::Tables(_)) {
            let mut found = Vec::new();
            pipeline_plan::check::Known::offline(pipeline, file, &mut found).plan(pipeline, &mut found);
            loaded.problems.extend(found.into_iter().filter(Problem::is_error));
        }
        loaded.problems.extend(self.shard.into_iter().flat_map(|shard| pipeline_plan::shard::narrow(pipeline, shard)));
        loaded
    }

    /// Shows the file's errors on standard error, and if it `is_talkative` its other problems too.
    fn load(self, file: &Path, missing: Severity, is_talkative: bool) -> Option<(Pipeline, Document)> {
        report::remember_shard(self.shard);
        let config::Loaded { pipeline, mut problems, document, .. } = self.read(file, missing);
        let is_sound = !problems.iter().any(Problem::is_error);
        problems.retain(|problem| problem.is_error() || is_talkative);
        show(file, &document, problems);
        pipeline.filter(|_| is_sound).map(|pipeline| (pipeline, document))
    }

    /// For a command that works on a pipeline's state.
    fn operate(self, file: &Path, work: impl AsyncFnOnce(Pipeline) -> pipeline_api::Result<Exit>) -> Exit {
        let Some((pipeline, _)) = self.load(file, Severity::Error, false) else { return Exit::Mistake };
        if pipeline.source.is_stateless() {
            fail(&"this pipeline reads files, and keeps no state");
            return Exit::Mistake;
        }
        display::start_logging(file, report::PlainFormat::Text);
        block_on(async {
            work(pipeline).await.unwrap_or_else(|error| fail(&report::with_file(file, &error.to_string())))
        })
    }
}

fn succeed(output: &str) -> Exit {
    report::print(output);
    Exit::Success
}

fn block_on(work: impl Future<Output = Exit>) -> Exit {
    // The source, each sink and the commit all compute for milliseconds at a time, and none should wait for a thread.
    match tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build() {
        Ok(runtime) => {
            let exit = runtime.block_on(work);
            runtime.shutdown_background();
            exit
        }
        Err(cause) => fail(&format!("cannot start threads: {cause}")),
    }
}

fn fail(error: &dyn std::fmt::Display) -> Exit {
    display::print_error(&format!("error: {error}"));
    Exit::Failure
}
