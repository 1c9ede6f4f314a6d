//! Problems as people and programs read them.

use std::fmt::Display;
use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;

use pipeline_api::{Error, Problem, Severity, Shard, with_code};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    /// Annotations for GitHub Actions
    Github,
}

impl Format {
    /// A problem's line in a report that is not JSON.
    pub fn render(self, file: &Path, problem: &Problem) -> String {
        if self == Self::Github { annotate(file, problem) } else { render(file, problem) }
    }
}

/// The formats of a command whose report is not about lines of a file.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum PlainFormat {
    Text,
    Json,
}

fn with_fix(file: &Path, problem: &Problem) -> String {
    let mut text = problem.message.clone();
    if let Some(id) = problem.id
        && problem.severity == Severity::Warning
    {
        text += &format!(" [{}]", id.name());
    }
    if problem.is_error() {
        text = with_code(&text, problem.code);
    }
    if let Some(fix) = &problem.fix {
        text += &format!("\n  fix: {fix}");
    }
    with_file(file, &text)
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
fn annotate(file: &Path, problem: &Problem) -> String {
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

/// The problems for `--format json`. They have the file's name in the commands that they suggest, and each error its code.
pub fn to_json(file: &Path, problems: &[Problem]) -> Vec<Value> {
    let entry = |problem: &Problem| {
        let mut entry = json!(Problem {
            message: with_file(file, &problem.message),
            fix: problem.fix.as_ref().map(|fix| with_file(file, fix)),
            ..problem.clone()
        });
        if problem.is_error() {
            entry["code"] = json!(problem.code);
        }
        entry
    };
    problems.iter().map(entry).collect()
}

/// The error with the file's name in the commands that it suggests.
pub fn error_with_file(file: &Path, error: &Error) -> Error {
    Error::new(error.code(), with_file(file, &error.to_string()))
}

/// The shard that the command was given.
static SHARD: OnceLock<Option<Shard>> = OnceLock::new();

pub fn remember_shard(shard: Option<Shard>) {
    SHARD.get_or_init(|| shard);
}

/// Connectors do not know the file's name, and write FILE in the commands that they suggest.
pub fn with_file(file: &Path, message: &str) -> String {
    let file = quoted(&file.to_string_lossy());
    let shard = SHARD.get().copied().flatten().map(|shard| format!(" --shard {shard}")).unwrap_or_default();

    let mut message = message.replace("pipeline schema FILE", &format!("pipeline schema {file}"));
    for command in ["resnapshot", "run", "status", "teardown"] {
        message = message.replace(&format!("pipeline {command} FILE"), &format!("pipeline {command} {file}{shard}"));
    }
    message
}

/// Quotes text so that a shell takes it for one word.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or(word.into()).into_owned()
}

/// Writes a time that is given in seconds since 1970.
pub fn time(seconds: f64) -> String {
    let mut text = Vec::new();
    pipeline_api::text::timestamp(seconds as i64 * 1_000_000, false, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

/// Lines of a label and its text, with the texts beneath each other.
#[derive(Default)]
pub struct LabelledLines(Vec<String>);

impl LabelledLines {
    pub fn add(&mut self, label: &str, text: impl Display) {
        self.0.push(format!("{label:13} {text}"));
    }

    pub fn into_text(self) -> String {
        self.0.join("\n")
    }
}

/// A closed pipe changes nothing about a command's result.
pub fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}
