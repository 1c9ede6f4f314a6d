//! `pipeline status`: puts together what the state, a running instance and the source tell.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};
use pipeline_api::{LogStatus, Result, counted, parse_duration};
use pipeline_plan::config::Pipeline;
use pipeline_runtime::checkpoint::{self, ShardCount};
use pipeline_runtime::monitor::{self, Committed, OWNER_TIMEOUT, Phase, Status, StatusFile, TablePhase, TableStatus};

use crate::cli::exit::{Exit, fail_check};
use crate::cli::instance::Instance;
use crate::cli::output::columns;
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
    if let Some(cause) = status.incompleteness(pipeline) {
        return fail_check(cause);
    }
    for (id, table) in &status.tables {
        if let Some(lag) = table.rebuild_lag_seconds.filter(|lag| *lag > max_lag.as_secs_f64()) {
            return fail_check(format!("the lag of {lag:.1}s is over {max_lag:?}, since {id} is being rebuilt"));
        }
    }
    match status.lag_seconds {
        None => fail_check("the lag is not known, since nothing has been delivered"),
        Some(lag) if lag > max_lag.as_secs_f64() => fail_check(format!("the lag of {lag:.1}s is over {max_lag:?}")),
        Some(_) => Exit::Success,
    }
}

async fn gather(pipeline: &Pipeline) -> Result<Status> {
    if checkpoint::newest(&pipeline.state)?.is_none() {
        ShardCount::check(pipeline)?;
    }
    let is_running = StatusFile::is_running(&pipeline.state)?;
    let mut status = StatusFile::last_status(&pipeline.state)?;
    status.pipeline = pipeline.name.clone();
    status.source = pipeline.sources.type_names();

    // The oldest checkpoint has been committed, and the status file may be older than that.
    if let Some(oldest) = checkpoint::stored(&pipeline.state)?.into_iter().next() {
        status.dead_letters = status.dead_letters.max(oldest.dead_letters);
        if status.checkpoint.as_ref().is_none_or(|shown| shown.id < oldest.id || shown.position_text.is_empty()) {
            status.checkpoint = Some(Committed::new(oldest.id, oldest.source.position, &*pipeline.source));
        }
    }

    if is_running {
        correct_for_running_process(&mut status);
    } else {
        correct_for_absent_process(&mut status);
    }
    status.measure_lag();
    status.set_table_phases();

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
        lines.add("checkpoint", format!("{} at {}", last.id, last.position_text));
    }
    describe_lag(status, &mut lines);
    for (name, source) in &status.sources {
        let lag = source.lag_seconds.map_or("unknown".to_owned(), |seconds| format!("{seconds:.1}s"));
        let hindrance = match (&source.error, &source.waits_for) {
            (Some(_), _) => ", down".to_owned(),
            (None, Some(other)) => format!(", waiting for {other}"),
            (None, None) => String::new(),
        };
        lines.add("source lag", format!("{name}: {lag}{hindrance}"));
    }

    for (label, tables) in [("paused", &status.paused), ("held back", &status.held_back)] {
        for absent in tables {
            lines.add(label, format!("{}: {}", absent.table, absent.reason));
            lines.add("", format!("  fix: {}", absent.fix));
        }
    }
    describe_watermarks(status, &mut lines);

    lines.add("dead letters", HumanCount(status.dead_letters));
    for (sink, committed_at) in &status.last_commits {
        let age = committed_at.map_or("none yet".to_owned(), |time| format!("{:.1}s ago", monitor::now() - time));
        lines.add("last commit", format!("{sink}: {age}"));
    }
    for (key, sink) in status.sinks.iter().filter(|_| status.sinks.len() > 1) {
        let lag = sink.lag_seconds.map_or("unknown".to_owned(), |seconds| format!("{seconds:.1}s"));
        let queued = sink.queued_bytes.map(|bytes| format!(", with {} in its queue", HumanBytes(bytes)));
        lines.add("sink lag", format!("{key}: {lag}{}", queued.unwrap_or_default()));
    }
    for warning in &status.log.warnings {
        lines.add("warning", warning);
    }
    if status.tables.is_empty() {
        lines.into_text()
    } else {
        format!("{}\n\n{}", lines.into_text(), describe_tables(status))
    }
}

/// A line for each table, with those that need attention first.
fn describe_tables(status: &Status) -> String {
    let copies: BTreeMap<&String, _> = status.copies.iter().map(|copy| (&copy.table, copy)).collect();
    let reasons: BTreeMap<&String, _> = status.held_back.iter().map(|held| (&held.table, &held.reason)).collect();
    let mut tables: Vec<(&String, &TableStatus)> = status.tables.iter().collect();
    tables.sort_by_key(|(_, table)| (table.error.is_none() && table.phase != TablePhase::HeldBack, table.phase));

    let mut lines = vec![["table", "phase", "rows", "lag", "last error"].map(str::to_owned).to_vec()];
    for (id, table) in tables {
        let copy = copies.get(id);
        let rows = match copy {
            Some(copy) => format!("{} of about {}", HumanCount(copy.rows), HumanCount(copy.estimated_rows)),
            None => HumanCount(table.changes).to_string(),
        };
        // The lag says nothing of a table whose rows the sinks still lack.
        let is_whole = copy.is_none() && !matches!(table.phase, TablePhase::HeldBack | TablePhase::Paused);
        let lag = table.rebuild_lag_seconds.or(status.lag_of(table).filter(|_| is_whole));
        let lag = lag.map_or("-".to_owned(), |seconds| format!("{seconds:.1}s"));
        let error = table.error.as_ref().or(reasons.get(id).copied()).and_then(|error| error.lines().next());
        lines.push(vec![id.clone(), table.phase.name().to_owned(), rows, lag, error.unwrap_or_default().to_owned()]);
    }
    columns::align(&lines)
}

fn describe_lag(status: &Status, lines: &mut LabelledLines) {
    if let Some(seconds) = status.lag_seconds {
        lines.add("lag", format!("{seconds:.1}s"));
    }
    // A server's log also grows by what the pipeline does not capture, so these bytes are no lag.
    if let Some(bytes) = status.log.lag_bytes {
        lines.add("new log", format!("{} since the checkpoint, from the whole server", HumanBytes(bytes)));
    }
    if let Some(records) = status.log.lag_records {
        lines.add("new log", format!("{} since the checkpoint", counted(records, "record")));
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
    for (name, bytes) in &status.state_bytes {
        lines.add("state", format!("{} in {name}", HumanBytes(*bytes)));
    }
    for (name, rows) in &status.late_rows {
        lines.add("late rows", format!("{} in {name}", HumanCount(*rows)));
    }
}
