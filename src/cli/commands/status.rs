//! `pipeline status`: puts together what the state, a running instance and the source tell.

use std::path::PathBuf;
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};
use pipeline_api::{LogStatus, Result, parse_duration};
use pipeline_plan::config::Pipeline;
use pipeline_runtime::checkpoint::{self, ShardCount};
use pipeline_runtime::monitor::{self, Committed, OWNER_TIMEOUT, Phase, Status, StatusFile};

use crate::cli::exit::{Exit, fail};
use crate::cli::instance::Instance;
use crate::cli::output::progress::describe_snapshot;
use crate::cli::output::report::{self, LabelledLines, PlainFormat};

const SOURCE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    #[command(flatten)]
    instance: Instance,
    /// Exit 1 if the sinks are further behind than this, such as 30s, or if that is not known
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| parse_duration(text).ok_or("write a number and a unit, such as 30s"))]
    max_lag: Option<Duration>,
    #[arg(long, value_enum, default_value = "text")]
    format: PlainFormat,
}

pub fn execute(arguments: &Arguments) -> Exit {
    arguments.instance.operate(&arguments.file, async |pipeline| {
        let status = gather(&pipeline).await?;
        report::print(&match arguments.format {
            PlainFormat::Text => report::with_file(&arguments.file, &describe(&status)),
            PlainFormat::Json => format!("{:#}", serde_json::json!(status)),
        });
        Ok(arguments.max_lag.map_or(Exit::Success, |max_lag| check_lag(&pipeline, &status, max_lag)))
    })
}

fn check_lag(pipeline: &Pipeline, status: &Status, max_lag: Duration) -> Exit {
    if !pipeline.accepts_held_back_tables()
        && let Some(cause) = status.incompleteness()
    {
        return fail(cause);
    }
    match status.lag_seconds {
        None => fail("the lag is not known, since nothing has been delivered"),
        Some(lag) if lag > max_lag.as_secs_f64() => fail(format!("the lag of {lag:.1}s is over {max_lag:?}")),
        Some(_) => Exit::Success,
    }
}

async fn gather(pipeline: &Pipeline) -> Result<Status> {
    if checkpoint::newest(&pipeline.state)?.is_none() {
        ShardCount::check(pipeline)?;
    }
    let is_running = StatusFile::is_running(&pipeline.state)?;
    let mut status = StatusFile::read(&pipeline.state)?.map(|file| file.status).unwrap_or_default();
    status.pipeline = pipeline.name.clone();

    // The oldest checkpoint has been committed, and the status file may be older than that.
    if let Some(oldest) = checkpoint::stored(&pipeline.state)?.into_iter().next() {
        status.dead_letters = status.dead_letters.max(oldest.dead_letters);
        if status.checkpoint.as_ref().is_none_or(|shown| shown.id < oldest.id) {
            status.checkpoint =
                Some(Committed { id: oldest.id, position: oldest.source.position, ..Committed::default() });
        }
    }

    if is_running {
        correct_for_running_process(&mut status);
    } else {
        correct_for_absent_process(&mut status);
    }
    status.measure_lag();

    let position = status.checkpoint.as_ref().map(|checkpoint| checkpoint.position.clone()).unwrap_or_default();
    status.log = ask_source(pipeline, &position).await;
    Ok(status)
}

fn correct_for_running_process(status: &mut Status) {
    let is_silent = monitor::now() - status.updated_at > OWNER_TIMEOUT.as_secs_f64();
    status.healthy &= !is_silent;
    if !status.phase.is_running() {
        // The process has only just started, and the file is the previous one's.
        status.phase = Phase::Connecting;
        status.error = None;
    } else if is_silent {
        status.error = Some("its process is there, and has stopped reporting".to_owned());
    }
}

fn correct_for_absent_process(status: &mut Status) {
    status.healthy = false;
    if status.phase.is_running() {
        status.phase = Phase::Failed;
        status.error = Some("it ended without a last checkpoint; the next run recovers".to_owned());
    } else if status.phase == Phase::New && status.checkpoint.is_some() {
        status.phase = Phase::Stopped;
        status.error = None;
    }
}

/// A source that cannot be asked gives a warning, since the rest of the status still holds.
async fn ask_source(pipeline: &Pipeline, position: &serde_json::Value) -> LogStatus {
    let Some(source) = pipeline.source.as_lag() else { return LogStatus::default() };
    let cause = match tokio::time::timeout(SOURCE_TIMEOUT, source.log_status(position)).await {
        Ok(Ok(log)) => return log,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "it does not answer".to_owned(),
    };
    LogStatus { warnings: vec![format!("the source could not be asked: {cause}")], ..LogStatus::default() }
}

fn describe(status: &Status) -> String {
    let mut lines = LabelledLines::default();
    let stalled = if status.phase.is_running() && !status.healthy { ", with no progress" } else { "" };
    lines.add("pipeline", &status.pipeline);
    lines.add("phase", format!("{}{stalled}", status.phase.name()));
    if let Some(error) = &status.error {
        lines.add("error", error);
    }
    if let Some(last) = &status.checkpoint {
        lines.add("checkpoint", format!("{} at {}", last.id, last.position));
    }
    describe_lag(status, &mut lines);

    for snapshot in &status.copies {
        lines.add("copying", describe_snapshot(snapshot));
    }
    for held_back in &status.held_back {
        lines.add("held back", format!("{}: {}", held_back.table, held_back.reason));
        lines.add("", format!("  fix: {}", held_back.fix));
    }
    describe_watermarks(status, &mut lines);

    lines.add("dead letters", HumanCount(status.dead_letters));
    for (sink, committed_at) in &status.last_commits {
        let age = committed_at.map_or("none yet".to_owned(), |time| format!("{:.1}s ago", monitor::now() - time));
        lines.add("last commit", format!("{sink}: {age}"));
    }
    for warning in &status.log.warnings {
        lines.add("warning", warning);
    }
    lines.into_text()
}

fn describe_lag(status: &Status, lines: &mut LabelledLines) {
    let measures = [
        status.lag_seconds.map(|seconds| format!("{seconds:.1}s")),
        status.log.lag_bytes.map(|bytes| HumanBytes(bytes).to_string()),
        status.log.lag_records.map(|records| format!("{} records", HumanCount(records))),
    ];
    let known: Vec<String> = measures.into_iter().flatten().collect();
    if !known.is_empty() {
        lines.add("lag", known.join(", "));
    }
    for (holder, bytes) in &status.log.retained {
        lines.add("retained log", format!("{} by {holder}", HumanBytes(*bytes)));
    }
}

fn describe_watermarks(status: &Status, lines: &mut LabelledLines) {
    let time = |time: Option<f64>| time.map_or("none yet".to_owned(), report::time);
    for (table, watermark) in &status.watermarks {
        lines.add("watermark", format!("{table}: {}", time(watermark.time)));
        for partition in watermark.partitions.iter().filter(|partition| !partition.name.is_empty()) {
            let idle = if partition.idle { ", idle" } else { "" };
            lines.add("", format!("  {}: {}{idle}", partition.name, time(partition.time)));
        }
    }
    for (name, rows) in &status.late_rows {
        lines.add("late rows", format!("{} in {name}", HumanCount(*rows)));
    }
}
