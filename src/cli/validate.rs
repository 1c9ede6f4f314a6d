use std::io::Write;
use std::path::{Path, PathBuf};

use pipeline_api::{Problem, Result, Severity};
use serde_json::json;

use super::{Exit, block_on, report};
use crate::checkpoint::{self, Requests};
use crate::config::{self, Pipeline};
use crate::engine;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Also check the servers, grants and tables. Nothing is created or changed
    #[arg(long)]
    connect: bool,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn execute(arguments: &Arguments) -> Exit {
    let checks: Vec<_> = arguments.files.iter().map(|file| (file, check(file, arguments))).collect();
    let mut lines = Vec::new();
    match arguments.format {
        Format::Text => {
            for (file, (exit, problems)) in &checks {
                lines.extend(problems.iter().map(|problem| report::render(file, problem)));
                lines.extend((*exit == Exit::Success).then(|| format!("{}: ok", file.display())));
            }
        }
        Format::Json => {
            let entry = |(file, (exit, problems)): &(&PathBuf, (Exit, Vec<Problem>))| json!({ "file": file.to_string_lossy(), "ok": *exit == Exit::Success, "problems": problems });
            lines.push(json!({ "files": checks.iter().map(entry).collect::<Vec<_>>() }).to_string());
        }
    }
    // A closed pipe changes nothing about the result.
    let _ = writeln!(std::io::stdout(), "{}", lines.join("\n"));
    checks.iter().map(|(_, (exit, _))| *exit).max().unwrap_or(Exit::Success)
}

fn check(file: &Path, arguments: &Arguments) -> (Exit, Vec<Problem>) {
    let (pipeline, mut problems) = config::load(file, if arguments.connect { Severity::Error } else { Severity::Note });
    let Some(pipeline) = pipeline else { return (Exit::Mistake, problems) };
    let mut exit = Exit::Success;
    if arguments.connect {
        exit = block_on(async {
            problems.extend(inspect(&pipeline).await.unwrap_or_else(|error| vec![error.into()]));
            if problems.iter().any(Problem::is_error) { Exit::Failure } else { Exit::Success }
        });
    }
    if exit == Exit::Success && arguments.strict && problems.iter().any(|problem| problem.severity == Severity::Warning)
    {
        exit = Exit::Mistake;
    }
    (exit, problems)
}

async fn inspect(pipeline: &Pipeline) -> Result<Vec<Problem>> {
    let (newest, requests) = (checkpoint::newest(&pipeline.state_dir)?, Requests::read(&pipeline.state_dir)?);
    engine::inspect(pipeline, newest.as_ref(), &requests.merged).await
}
