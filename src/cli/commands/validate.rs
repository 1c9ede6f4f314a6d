//! `pipeline validate`.

use std::path::{Path, PathBuf};

use pipeline_api::{Problem, Severity};
use pipeline_plan::check::{self, Finding, KnownTables, Version};
use pipeline_plan::config::{self, Loaded, Pipeline};
use pipeline_plan::shard;
use pipeline_runtime::recovery::{OnEdit, inspect_as_stored};
use serde_json::json;

use crate::cli::exit::{Exit, block_on, invalid};
use crate::cli::instance::Instance;
use crate::cli::output::report::{self, Format};
use crate::registry::CONNECTORS;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    instance: Instance,
    /// Also check the servers, grants and tables. Nothing is created or changed
    #[arg(long)]
    connect: bool,
    /// Say what each edit since this version of the file would do to a running pipeline
    #[arg(long, value_name = "OLD.yaml", conflicts_with = "shard")]
    against: Option<PathBuf>,
    /// Fail on warnings too, but for those that the file acknowledges
    #[arg(long)]
    strict: bool,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

struct CheckedFile<'a> {
    file: &'a Path,
    exit: Exit,
    problems: Vec<Problem>,
    /// What `--against` has found.
    edits: Option<Vec<Finding>>,
}

impl CheckedFile<'_> {
    fn to_lines(&self, format: Format) -> Vec<String> {
        let mut lines: Vec<String> = self.problems.iter().map(|problem| format.render(self.file, problem)).collect();
        if self.exit == Exit::Success {
            let is_unchanged = self.edits.as_ref().is_some_and(Vec::is_empty);
            let remark = if is_unchanged { ", and no edit changes what it does" } else { "" };
            lines.push(format!("{}: ok{remark}", self.file.display()));
        }
        lines
    }

    fn to_json(&self) -> serde_json::Value {
        let mut entry = json!({
            "file": self.file.to_string_lossy(),
            "ok": self.exit == Exit::Success,
            "problems": report::to_json(self.file, &self.problems),
        });
        if let Some(edits) = &self.edits {
            entry["edits"] = json!(edits);
        }
        entry
    }
}

pub fn execute(arguments: &Arguments) -> Exit {
    if arguments.against.is_some() && arguments.files.len() > 1 {
        return invalid("`--against` compares one file with its old version; give one");
    }
    report::remember_shard(arguments.instance.shard);
    let checked: Vec<CheckedFile> = arguments.files.iter().map(|file| check_file(file, arguments)).collect();

    if arguments.format == Format::Json {
        let entries: Vec<_> = checked.iter().map(CheckedFile::to_json).collect();
        report::print(&json!({ "files": entries }).to_string());
    } else {
        let lines: Vec<String> = checked.iter().flat_map(|file| file.to_lines(arguments.format)).collect();
        report::print(&lines.join("\n"));
    }
    checked.iter().map(|file| file.exit).max().unwrap_or(Exit::Success)
}

fn has_error(problems: &[Problem]) -> bool {
    problems.iter().any(Problem::is_error)
}

fn check_file<'a>(file: &'a Path, arguments: &Arguments) -> CheckedFile<'a> {
    let missing = if arguments.connect { Severity::Error } else { Severity::Note };
    let Loaded { pipeline, mut problems, document, root, .. } = config::load(&CONNECTORS, file, missing);
    let mut exit = Exit::Success;
    let mut edits = None;

    if let Some((mut pipeline, root)) = pipeline.zip(root) {
        if let Some(shard) = arguments.instance.shard {
            problems.extend(shard::narrow(&mut pipeline, shard));
        }

        let mut offline_problems = Vec::new();
        let known = KnownTables::offline(&pipeline, file, &mut offline_problems);
        if arguments.connect && !has_error(&problems) {
            exit = check_servers(&pipeline, &mut problems);
        } else {
            known.plan(&pipeline, &mut offline_problems);
            problems.append(&mut offline_problems);
        }

        if let Some(old_file) = &arguments.against
            && !has_error(&problems)
        {
            match compare(old_file, file, Version { root: &root, pipeline: &pipeline, known: &known }) {
                Ok(findings) => {
                    problems.extend(findings.iter().map(Finding::problem));
                    edits = Some(findings);
                }
                Err(problem) => problems.push(problem),
            }
        }
    }

    let problems = document.review(problems);
    let has_warning = problems.iter().any(|problem| problem.severity == Severity::Warning);
    if exit == Exit::Success && (has_error(&problems) || (arguments.strict && has_warning)) {
        exit = Exit::Invalid;
    }
    CheckedFile { file, exit, problems, edits }
}

fn check_servers(pipeline: &Pipeline, problems: &mut Vec<Problem>) -> Exit {
    block_on(async {
        match inspect_as_stored(pipeline, OnEdit::Stop).await {
            Ok(inspected) => problems.extend(inspected.problems),
            Err(error) => problems.push(error.into()),
        }
        if has_error(problems) { Exit::Failure } else { Exit::Success }
    })
}

/// Reads the old version as if it stood in the place of `file`, and lists the edits since.
fn compare(old_file: &Path, file: &Path, new: Version) -> Result<Vec<Finding>, Problem> {
    let old = config::load_as(&CONNECTORS, old_file, file, Severity::Note);
    let error = old.problems.into_iter().find(Problem::is_error);
    let Some((pipeline, root)) = old.pipeline.zip(old.root).filter(|_| error.is_none()) else {
        let cause = error.map(|error| report::render(old_file, &Problem { fix: None, ..error })).unwrap_or_default();
        return Err(Problem::error(format!("the old file cannot be compared: {cause}"))
            .fix("give the version that is deployed"));
    };
    let known = KnownTables::offline(&pipeline, file, &mut Vec::new());
    Ok(check::compare(Version { root: &root, pipeline: &pipeline, known: &known }, new))
}
