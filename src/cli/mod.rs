//! The command line. Data goes to standard output; progress and logs to standard error.

mod display;
mod report;
mod resnapshot;
mod run;
mod validate;

use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use pipeline_api::Severity;

use crate::config::{self, Pipeline};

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
    /// Copy tables again while the others keep streaming
    Resnapshot(resnapshot::Arguments),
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
    };
    ExitCode::from(exit as u8)
}

/// Reads a file, and shows its problems on standard error.
fn load(file: &Path, missing: Severity) -> Option<Pipeline> {
    let (pipeline, problems) = config::load(file, missing);
    for problem in problems.iter().filter(|problem| problem.is_error() || missing == Severity::Error) {
        display::print_error(&report::render(file, problem));
    }
    pipeline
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
