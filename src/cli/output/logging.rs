//! The lines on standard error: the log, and the problems and notes that commands print between its lines.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use indicatif::MultiProgress;
use pipeline_api::Problem;
use pipeline_plan::config::Document;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::prelude::*;

use super::report::{self, PlainFormat};

/// The names of all our crates start with this.
const OWN_TARGETS: &str = "pipeline";

/// Lines are written above these bars. It draws nothing unless standard error is a terminal.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// This is set once log lines are JSON. Every other line then becomes one of them.
static IS_JSON: AtomicBool = AtomicBool::new(false);
/// How many times `-v` was given.
static VERBOSITY: AtomicU8 = AtomicU8::new(0);

pub fn set_verbosity(verbosity: u8) {
    VERBOSITY.store(verbosity, Ordering::Relaxed);
}

pub fn is_detail_wanted() -> bool {
    VERBOSITY.load(Ordering::Relaxed) > 0 || std::env::var_os("RUST_LOG").is_some()
}

pub fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}

/// Starts the log. `file` takes the place of FILE in the commands that messages suggest.
pub fn start(file: &Path, format: PlainFormat) {
    let level = match VERBOSITY.load(Ordering::Relaxed) {
        0 => Level::INFO,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let from_environment = std::env::var("RUST_LOG").ok().map(|text| text.parse::<Targets>());
    let extra = from_environment.as_ref().and_then(|parsed| parsed.as_ref().ok()).cloned().unwrap_or_default();
    // The libraries' own lines hold passwords and rows, so no setting shows them.
    let filter = filter_fn(move |line: &Metadata| {
        line.target().starts_with(OWN_TARGETS)
            && (*line.level() <= level || extra.would_enable(line.target(), line.level()))
    });

    let file = file.to_owned();
    let lines =
        tracing_subscriber::fmt::layer().with_target(false).with_writer(move || LogWriter { file: file.clone() });
    let lines = if format == PlainFormat::Json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    tracing_subscriber::registry().with(lines).with(filter).init();
    IS_JSON.store(format == PlainFormat::Json, Ordering::Relaxed);

    if let Some(Err(cause)) = from_environment {
        tracing::warn!("RUST_LOG is ignored: {cause}. Write it as `debug`, or as `pipeline_postgres=trace`");
    }
}

pub fn print_error(line: &str) {
    if is_json() { tracing::error!("{line}") } else { write_line(line) }
}

pub fn print_note(line: &str) {
    if is_json() { tracing::warn!("{line}") } else { write_line(line) }
}

pub fn print_problem(file: &Path, problem: &Problem) {
    let line = report::render(file, problem);
    if problem.is_error() { print_error(&line) } else { print_note(&line) }
}

/// Prints a file's problems in the file's order, without those that it acknowledges.
pub fn print_problems(file: &Path, document: &Document, problems: Vec<Problem>) {
    for problem in document.review(problems) {
        print_problem(file, &problem);
    }
}

fn write_line(line: &str) {
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{line}"));
}

/// Puts the file's name into log lines. It gets each line in one piece.
struct LogWriter {
    file: PathBuf,
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match serde_json::from_slice::<serde_json::Map<_, _>>(line) {
            Ok(mut record) => {
                let message = record.get("message").and_then(|message| message.as_str()).unwrap_or_default();
                record.insert("message".to_owned(), report::with_file(&self.file, message).into());
                write_line(&serde_json::Value::Object(record).to_string());
            }
            Err(_) => write_line(&report::with_file(&self.file, String::from_utf8_lossy(line).trim_end())),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
