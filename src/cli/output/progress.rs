//! Standard error: log lines, and on a terminal the progress bars beneath them.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::report::{self, PlainFormat};
use pipeline_runtime::monitor::{Monitor, Phase, Status};

const REDRAW: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Further tables are counted in the last line.
const MOST_BARS: usize = 12;

/// It draws nothing unless standard error is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Set once log lines are JSON, when every other line becomes one of them.
static IS_JSON: AtomicBool = AtomicBool::new(false);

fn write_line(line: &str) {
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{line}"));
}

pub fn print_error(line: &str) {
    match IS_JSON.load(Ordering::Relaxed) {
        true if line.starts_with("error: ") || line.contains(": error: ") => tracing::error!("{line}"),
        true => tracing::warn!("{line}"),
        false => write_line(line),
    }
}

/// Gets each log line in one piece.
struct LogWriter(PathBuf);

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match serde_json::from_slice::<serde_json::Map<_, _>>(line) {
            Ok(mut record) => {
                let message = record.get("message").and_then(|message| message.as_str()).unwrap_or_default();
                record.insert("message".to_owned(), report::with_file(&self.0, message).into());
                write_line(&serde_json::Value::Object(record).to_string());
            }
            Err(_) => write_line(&report::with_file(&self.0, String::from_utf8_lossy(line).trim_end())),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start_logging(file: &Path, format: PlainFormat) {
    let file = file.to_owned();
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(move || LogWriter(file.clone()));
    let lines = if format == PlainFormat::Json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("pipeline", Level::INFO)).init();
    IS_JSON.store(format == PlainFormat::Json, Ordering::Relaxed);
}

/// Runs until it is aborted.
pub async fn show_progress(monitor: Arc<Monitor>) {
    if BARS.is_hidden() || IS_JSON.load(Ordering::Relaxed) {
        log_progress(&monitor).await
    } else {
        draw_progress(&monitor).await
    }
}

/// Changes a second, since it was last asked.
struct Rate(u64, Instant);

impl Rate {
    fn measure(&mut self, changes: u64) -> HumanCount {
        let Self(before, since) = std::mem::replace(self, Self(changes, Instant::now()));
        HumanCount(((changes - before) as f64 / since.elapsed().as_secs_f64()).round() as u64)
    }
}

fn summary(status: &Status, rate: &HumanCount) -> String {
    let phase = match status.copies.len() {
        _ if !matches!(status.phase, Phase::Copying | Phase::Streaming) => return status.phase.name(),
        0 => "streaming".to_owned(),
        1 => "copying 1 table".to_owned(),
        count => format!("copying {count} tables"),
    };
    format!(
        "{phase}: {rate} changes/s, lag {:.1}s, {} so far",
        status.lag_seconds.unwrap_or(0.0),
        HumanCount(status.changes)
    )
}

async fn log_progress(monitor: &Monitor) {
    let mut rate = Rate(0, Instant::now());
    loop {
        tokio::time::sleep(LOG_INTERVAL).await;
        let status = monitor.status();
        let has_moved = status.changes > rate.0;
        let rate = rate.measure(status.changes);
        for copy in status.copies.iter().filter(|copy| has_moved && copy.rows > 0) {
            tracing::info!(
                "{}: {} of about {} rows",
                copy.table,
                HumanCount(copy.rows),
                HumanCount(copy.estimated_rows)
            );
        }
        if has_moved {
            tracing::info!("{}", summary(&status, &rate));
        }
    }
}

async fn draw_progress(monitor: &Monitor) {
    let line = BARS.add(ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear));
    let template = "{prefix:24!} {wide_bar} {human_pos:>11}/{human_len:11} {rate:>11} {eta:>4} left";
    let rows_per_second = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        let _ = write!(out, "{}/s", HumanCount(state.per_sec() as u64));
    };
    let style =
        ProgressStyle::with_template(template).expect("the template is fixed").with_key("rate", rows_per_second);
    let mut bars: BTreeMap<String, ProgressBar> = BTreeMap::new();
    let mut rate = Rate(0, Instant::now());
    let mut shown_rate = HumanCount(0);
    loop {
        tokio::time::sleep(REDRAW).await;
        let status = monitor.status();
        bars.retain(|table, _| status.copies.iter().any(|copy| copy.table == *table));
        for copy in status.copies.iter().take(MOST_BARS) {
            let bar = bars.entry(copy.table.clone()).or_insert_with(|| {
                let bar = ProgressBar::new(0).with_style(style.clone()).with_prefix(copy.table.clone());
                let bar = BARS.insert_before(&line, bar.with_position(copy.rows).with_finish(ProgressFinish::AndClear));
                bar.reset_eta();
                bar
            });
            bar.set_length(copy.estimated_rows.max(1));
            bar.set_position(copy.rows);
        }
        if rate.1.elapsed() >= Duration::from_secs(1) {
            shown_rate = rate.measure(status.changes);
        }
        line.set_message(summary(&status, &shown_rate));
    }
}
