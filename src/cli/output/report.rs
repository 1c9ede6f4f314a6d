//! Problems as people and programs read them.

use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;

use pipeline_api::{Problem, Severity, Shard};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    /// Annotations for GitHub Actions
    Github,
}

/// For commands whose report is not about lines of a file.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum PlainFormat {
    Text,
    Json,
}

fn with_fix(file: &Path, problem: &Problem) -> String {
    let id = problem
        .id
        .filter(|_| problem.severity == Severity::Warning)
        .map(|id| format!(" [{}]", id.name()))
        .unwrap_or_default();
    let fix = problem.fix.as_ref().map(|fix| format!("\n  fix: {fix}")).unwrap_or_default();
    with_file(file, &format!("{}{id}{fix}", problem.message))
}

/// `FILE:LINE:COLUMN: error: message`, and the fix on a line of its own.
pub fn render(file: &Path, problem: &Problem) -> String {
    let place = problem.place.map(|place| format!(":{}:{}", place.line, place.column)).unwrap_or_default();
    let severity = match problem.severity {
        Severity::Note => "note",
        Severity::Warning => "warning",
        Severity::Error => "error",
    };
    format!("{}{place}: {severity}: {}", file.display(), with_fix(file, problem))
}

/// A workflow command of GitHub Actions. It is one line whatever the file holds, so nothing in it starts another.
pub fn annotate(file: &Path, problem: &Problem) -> String {
    let escape = |text: &str| text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
    let name = escape(&file.to_string_lossy()).replace(':', "%3A").replace(',', "%2C");
    let place = problem.place.map(|place| format!(",line={},col={}", place.line, place.column)).unwrap_or_default();
    let severity = match problem.severity {
        Severity::Note => "notice",
        Severity::Warning => "warning",
        Severity::Error => "error",
    };
    format!("::{severity} file={name}{place}::{}", escape(&with_fix(file, problem)))
}

/// For `--format json`.
pub fn named(file: &Path, problems: &[Problem]) -> Vec<Problem> {
    let name = |problem: &Problem| Problem {
        message: with_file(file, &problem.message),
        fix: problem.fix.as_ref().map(|fix| with_file(file, fix)),
        ..problem.clone()
    };
    problems.iter().map(name).collect()
}

/// The one that the command was given.
static SHARD: OnceLock<Option<Shard>> = OnceLock::new();

pub fn remember_shard(shard: Option<Shard>) {
    SHARD.get_or_init(|| shard);
}

/// Connectors do not know the file's name, and write FILE in the commands that they suggest.
pub fn with_file(file: &Path, message: &str) -> String {
    let name = |message: String, command| {
        let shard = SHARD.get().copied().flatten().filter(|_| command != "schema");
        let shard = shard.map(|shard| format!(" --shard {shard}")).unwrap_or_default();
        message.replace(
            &format!("pipeline {command} FILE"),
            &format!("pipeline {command} {}{shard}", quoted(&file.to_string_lossy())),
        )
    };
    ["resnapshot", "schema", "run", "status", "teardown"].into_iter().fold(message.to_owned(), name)
}

/// As a shell takes it for one word.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or(word.into()).into_owned()
}

/// `seconds` are since 1970.
pub fn time(seconds: f64) -> String {
    let mut text = Vec::new();
    pipeline_api::text::timestamp(seconds as i64 * 1_000_000, false, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

/// Lines of a label and its text, with the texts beneath each other.
pub fn labelled(lines: &[(&str, String)]) -> String {
    lines.iter().map(|(label, text)| format!("{label:13} {text}")).collect::<Vec<_>>().join("\n")
}

/// A closed pipe changes nothing about a command's result.
pub fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}
