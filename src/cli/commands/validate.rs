use std::path::{Path, PathBuf};

use pipeline_api::{Problem, Severity};
use serde_json::json;

use super::report::{self, Format};
use super::{Exit, Instance, block_on};
use pipeline_plan::check::{self, Finding, Known};
use pipeline_plan::config::{self, Loaded, Pipeline};
use pipeline_runtime::engine::{self, OnEdit};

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

struct Checked<'a> {
    file: &'a Path,
    exit: Exit,
    problems: Vec<Problem>,
    edits: Option<Vec<Finding>>,
}

pub fn execute(arguments: &Arguments) -> Exit {
    if arguments.against.is_some() && arguments.files.len() > 1 {
        super::fail(&"`--against` compares one file with its old version; give one");
        return Exit::Mistake;
    }
    report::remember_shard(arguments.instance.shard);
    let checks: Vec<_> = arguments.files.iter().map(|file| check(file, arguments)).collect();
    let mut lines = Vec::new();
    for Checked { file, exit, problems, edits } in checks.iter().filter(|_| arguments.format != Format::Json) {
        let render = if arguments.format == Format::Github { report::annotate } else { report::render };
        lines.extend(problems.iter().map(|problem| render(file, problem)));
        let unchanged =
            if edits.as_ref().is_some_and(Vec::is_empty) { ", and no edit changes what it does" } else { "" };
        lines.extend((*exit == Exit::Success).then(|| format!("{}: ok{unchanged}", file.display())));
    }
    if arguments.format == Format::Json {
        let entry = |Checked { file, exit, problems, edits }: &Checked| {
            let mut entry = json!({ "file": file.to_string_lossy(), "ok": *exit == Exit::Success, "problems": report::named(file, problems) });
            edits.iter().for_each(|edits| entry["edits"] = json!(edits));
            entry
        };
        lines.push(json!({ "files": checks.iter().map(entry).collect::<Vec<_>>() }).to_string());
    }
    report::print(&lines.join("\n"));
    checks.iter().map(|checked| checked.exit).max().unwrap_or(Exit::Success)
}

fn check<'a>(file: &'a Path, arguments: &Arguments) -> Checked<'a> {
    let Loaded { mut pipeline, mut problems, document, root } =
        config::load(file, if arguments.connect { Severity::Error } else { Severity::Note });
    if let Some((pipeline, shard)) = pipeline.as_mut().zip(arguments.instance.shard) {
        problems.extend(pipeline_plan::shard::narrow(pipeline, shard));
    }
    let mut exit = Exit::Success;
    let mut edits = None;
    let has_error = |problems: &[Problem]| problems.iter().any(Problem::is_error);
    if let Some((pipeline, root)) = pipeline.zip(root) {
        let mut offline = Vec::new();
        let known = Known::offline(&pipeline, file, &mut offline);
        if arguments.connect && !has_error(&problems) {
            exit = connect(&pipeline, &mut problems);
        } else {
            known.plan(&pipeline, &mut offline);
            problems.append(&mut offline);
        }
        if let Some(path) = arguments.against.as_ref().filter(|_| !has_error(&problems)) {
            let old = config::load_as(path, file, Severity::Note);
            match (old.pipeline.zip(old.root), old.problems.iter().find(|problem| problem.is_error())) {
                (Some((old, old_root)), None) => {
                    let findings = check::compare(
                        (&old_root, &old, &Known::offline(&old, file, &mut Vec::new())),
                        (&root, &pipeline, &known),
                    );
                    problems.extend(findings.iter().map(Finding::problem));
                    edits = Some(findings);
                }
                (_, error) => {
                    let cause = error
                        .map(|error| report::render(path, &Problem { fix: None, ..error.clone() }))
                        .unwrap_or_default();
                    problems.push(
                        Problem::error(format!("the old file cannot be compared: {cause}"))
                            .fix("give the version that is deployed"),
                    );
                }
            }
        }
    }
    let problems = document.review(problems);
    let is_too_weak = arguments.strict && problems.iter().any(|problem| problem.severity == Severity::Warning);
    if exit == Exit::Success && (has_error(&problems) || is_too_weak) {
        exit = Exit::Mistake;
    }
    Checked { file, exit, problems, edits }
}

fn connect(pipeline: &Pipeline, problems: &mut Vec<Problem>) -> Exit {
    block_on(async {
        let inspected = engine::inspect_as_stored(pipeline, OnEdit::Stop).await;
        problems.extend(inspected.map_or_else(|error| vec![error.into()], |inspected| inspected.problems));
        if problems.iter().any(Problem::is_error) { Exit::Failure } else { Exit::Success }
    })
}
