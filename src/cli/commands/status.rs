use std::path::PathBuf;
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};
use pipeline_api::{Result, parse_duration};

use super::report::{self, PlainFormat};
use super::{Exit, Instance, fail};
use pipeline_runtime::checkpoint;
use pipeline_plan::config::Pipeline;
use pipeline_runtime::monitor::{self, OWNER_TIMEOUT, StatusFile, Committed, Phase, Status};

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
        if arguments.max_lag.is_some()
            && !pipeline.accepts_held_back_tables()
            && let Some(cause) = status.incompleteness()
        {
            return Ok(fail(&cause));
        }
        Ok(match (arguments.max_lag, status.lag_seconds) {
            (Some(_), None) => fail(&"the lag is not known, since nothing has been delivered"),
            (Some(most), Some(lag)) if lag > most.as_secs_f64() => {
                fail(&format!("the lag of {lag:.1}s is over {most:?}"))
            }
            _ => Exit::Success,
        })
    })
}

async fn gather(pipeline: &Pipeline) -> Result<Status> {
    if checkpoint::newest(&pipeline.state)?.is_none() {
        pipeline_plan::shard::ShardCount::check(pipeline, false)?;
    }
    let is_held = StatusFile::is_running(&pipeline.state)?;
    let claim = StatusFile::read(&pipeline.state)?;
    let mut status = Status { pipeline: pipeline.name.clone(), ..claim.map(|claim| claim.status).unwrap_or_default() };
    if let Some(oldest) = checkpoint::stored(&pipeline.state)?.into_iter().next() {
        status.dead_letters = status.dead_letters.max(oldest.dead_letters);
        if status.checkpoint.as_ref().is_none_or(|shown| shown.id < oldest.id) {
            status.checkpoint =
                Some(Committed { id: oldest.id, position: oldest.source.position, ..Committed::default() });
        }
    }
    let is_silent = monitor::now() - status.updated_at > OWNER_TIMEOUT.as_secs_f64();
    (status.phase, status.error) = match (is_held, status.phase) {
        (true, phase) if !phase.is_running() => (Phase::Connecting, None),
        (true, phase) if is_silent => (phase, Some("its process is there, and has stopped reporting".to_owned())),
        (false, phase) if phase.is_running() => {
            (Phase::Failed, Some("it ended without a last checkpoint; the next run recovers".to_owned()))
        }
        (false, Phase::New) if status.checkpoint.is_some() => (Phase::Stopped, None),
        (_, phase) => (phase, status.error),
    };
    status.healthy &= is_held && !is_silent;
    let position = status.checkpoint.as_ref().map(|checkpoint| checkpoint.position.clone()).unwrap_or_default();
    status.measure_lag();
    status.log = match tokio::time::timeout(SOURCE_TIMEOUT, pipeline.source.log_status(&position)).await {
        Ok(Ok(log)) => log,
        failed => {
            let cause =
                failed.ok().and_then(Result::err).map_or("it does not answer".to_owned(), |error| error.to_string());
            pipeline_api::LogStatus {
                warnings: vec![format!("the source could not be asked: {cause}")],
                ..Default::default()
            }
        }
    };
    Ok(status)
}

fn describe(status: &Status) -> String {
    let stalled = if status.phase.is_running() && !status.healthy { ", with no progress" } else { "" };
    let mut lines = vec![("pipeline", status.pipeline.clone()), ("phase", format!("{}{stalled}", status.phase.name()))];
    lines.extend(status.error.clone().map(|error| ("error", error)));
    lines.extend(status.checkpoint.iter().map(|last| ("checkpoint", format!("{} at {}", last.id, last.position))));
    let lags = [
        status.lag_seconds.map(|seconds| format!("{seconds:.1}s")),
        status.log.lag_bytes.map(|bytes| HumanBytes(bytes).to_string()),
        status.log.lag_records.map(|records| format!("{} records", HumanCount(records))),
    ];
    lines.extend(lags.into_iter().flatten().reduce(|all, one| format!("{all}, {one}")).map(|lag| ("lag", lag)));
    lines.extend(
        status
            .log
            .retained
            .iter()
            .map(|(holder, bytes)| ("retained log", format!("{} by {holder}", HumanBytes(*bytes)))),
    );
    for copy in &status.copies {
        lines.push((
            "copying",
            format!("{}: {} of about {} rows", copy.table, HumanCount(copy.rows), HumanCount(copy.estimated_rows)),
        ));
    }
    for held in &status.held_back {
        lines.push(("held back", format!("{}: {}", held.table, held.reason)));
        lines.push(("", format!("  fix: {}", held.fix)));
    }
    let time = |time: Option<f64>| time.map_or("none yet".to_owned(), report::time);
    for (table, watermark) in &status.watermarks {
        lines.push(("watermark", format!("{table}: {}", time(watermark.time))));
        for partition in watermark.partitions.iter().filter(|partition| !partition.name.is_empty()) {
            lines.push((
                "",
                format!("  {}: {}{}", partition.name, time(partition.time), if partition.idle { ", idle" } else { "" }),
            ));
        }
    }
    lines.extend(status.late_rows.iter().map(|(name, rows)| ("late rows", format!("{} in {name}", HumanCount(*rows)))));
    lines.push(("dead letters", HumanCount(status.dead_letters).to_string()));
    for (sink, at) in &status.last_commits {
        lines.push((
            "last commit",
            at.map_or(format!("{sink}: none yet"), |at| format!("{sink}: {:.1}s ago", monitor::now() - at)),
        ));
    }
    lines.extend(status.log.warnings.iter().map(|warning| ("warning", warning.clone())));
    report::labelled(&lines)
}
