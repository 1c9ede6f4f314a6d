//! The command line. Data goes to standard output, and progress and logs to standard error.
//!
//! - `commands` has one file for each command.
//! - `instance` reads the pipeline file for them, and `exit` ends them.
//! - `output` has the log, the progress bars and the reports.

mod commands;
mod exit;
mod instance;
mod output;
mod secret_files;

use std::path::Path;
use std::process::ExitCode;

use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use pipeline_plan::config;

use self::commands::{
    export, init, peek, resnapshot, run, savepoint, schema, status, teardown, test, validate, verify,
};
use self::exit::{Exit, succeed};
use self::output::logging;
use self::output::report::PlainFormat;
use crate::registry::CONNECTORS;

#[derive(Parser)]
#[command(
    name = "pipeline",
    version,
    about = "Copies a database, follows its log, and delivers every change exactly once"
)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    /// Log the statements sent, the commits and why a table is copied. With -vv, also log each batch
    #[arg(long, short, global = true, action = ArgAction::Count)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Snapshot the tables, then follow the log. Continues from the last checkpoint if there is one
    Run(run::Arguments),
    /// Check pipeline files, and with --connect also the servers that they name
    Validate(validate::Arguments),
    /// Run fixtures, each of which gives changes to a pipeline and expects rows. No server is needed
    Test(test::Arguments),
    /// Write the source's table schemas beside FILE, for `validate` and `test` to use
    Schema(schema::Arguments),
    /// Write a starter file from a live database, and print the SQL that the database needs
    Init(init::Arguments),
    /// Show the phase, the position, the lag and the retained log of a running or stopped pipeline
    Status(status::Arguments),
    /// Print a few rows of a table, as a sink holds them
    Peek(peek::Arguments),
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

impl Command {
    /// Whether the command always has a log, which it starts itself once it knows its file.
    fn starts_its_log(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Status(_) | Self::Savepoint(_) | Self::Verify(_) | Self::Teardown(_))
    }

    fn execute(self) -> Exit {
        match self {
            Self::Run(arguments) => run::execute(&arguments),
            Self::Validate(arguments) => validate::execute(&arguments),
            Self::Test(arguments) => test::execute(&arguments),
            Self::Schema(arguments) => schema::execute(&arguments),
            Self::Init(arguments) => init::execute(&arguments),
            Self::Status(arguments) => status::execute(&arguments),
            Self::Peek(arguments) => peek::execute(&arguments),
            Self::Savepoint(arguments) => savepoint::execute(&arguments),
            Self::Verify(arguments) => verify::execute(&arguments),
            Self::Teardown(arguments) => teardown::execute(&arguments),
            Self::Resnapshot(arguments) => resnapshot::execute(&arguments),
            Self::Export(arguments) => export::execute(&arguments),
            Self::JsonSchema => succeed(&format!("{:#}", config::json_schema(&CONNECTORS))),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut CommandLine::command(), "pipeline", &mut script);
                succeed(String::from_utf8_lossy(&script).trim_end())
            }
        }
    }
}

pub fn main() -> ExitCode {
    let CommandLine { command, verbose } = CommandLine::parse();
    logging::set_verbosity(verbose);
    if !command.starts_its_log() && logging::is_detail_wanted() {
        logging::start(Path::new("FILE"), PlainFormat::Text);
    }
    ExitCode::from(command.execute() as u8)
}
