//! `pipeline savepoint`: takes a savepoint from outside the running pipeline, or shows one.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use pipeline_api::{Code, Error, Result, Shard, SourceConfig, TableId};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::History;
use pipeline_plan::shard;
use pipeline_runtime::checkpoint::{self, Request, Savepoint, ShardCount};
use pipeline_runtime::monitor::{self, StatusFile};
use pipeline_runtime::recovery::sink_keys;
use pipeline_storage::{Location, S3Settings};
use serde::Serialize;

use crate::cli::exit::{Exit, fail, invalid, succeed};
use crate::cli::instance::Instance;
use crate::cli::output::report::{self, LabelledLines, PlainFormat};

const STOP_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Arguments {
    /// With --inspect, it is needed only for its S3 settings
    #[arg(required_unless_present = "inspect")]
    file: Option<PathBuf>,
    #[command(flatten)]
    instance: Instance,
    /// A new folder, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "PATH", required_unless_present = "inspect")]
    to: Option<String>,
    /// Stop the pipeline at the savepoint
    #[arg(long)]
    stop: bool,
    /// Make PostgreSQL keep its WAL from the savepoint on, so that `run --rewind` can go back to it
    #[arg(long)]
    keep_log: bool,
    /// Check a savepoint's checksums, and show what it holds
    #[arg(long, value_name = "PATH", conflicts_with_all = ["to", "stop", "keep_log"])]
    inspect: Option<String>,
    #[arg(long, value_enum, default_value = "text")]
    format: PlainFormat,
}

#[derive(Serialize)]
struct Summary {
    path: String,
    pipeline: String,
    taken_at: f64,
    checkpoint: u64,
    position: serde_json::Value,
    tables: Vec<String>,
    /// The windows and joins that it has the state of.
    states: Vec<String>,
    state_bytes: u64,
    kept_log: Option<String>,
}

impl Arguments {
    /// The savepoint's folder. All shards of a pipeline are saved within it.
    fn root(&self, s3: &S3Settings) -> Result<Location, String> {
        let path = self.inspect.as_deref().or(self.to.as_deref()).unwrap_or_default();
        Location::parse(path, Path::new(""), s3)
    }
}

pub fn execute(arguments: &Arguments) -> Exit {
    let Some(file) = &arguments.file else {
        return match arguments.root(&S3Settings::default()) {
            Ok(root) => {
                show(&root, arguments.instance.shard, None, arguments.format).unwrap_or_else(|error| fail(&error))
            }
            Err(cause) => invalid(cause),
        };
    };
    arguments.instance.operate(file, async |pipeline| {
        let root = match arguments.root(&pipeline.s3) {
            Ok(root) => root,
            Err(cause) => return Ok(invalid(cause)),
        };
        if arguments.inspect.is_none() {
            take(&pipeline, &root, arguments).await?;
        }
        show(&root, pipeline.shard(), Some(&*pipeline.source), arguments.format)
    })
}

async fn take(pipeline: &Pipeline, root: &Location, arguments: &Arguments) -> Result<()> {
    let target = shard::folder(root, pipeline.shard());
    ShardCount::check(pipeline)?;
    Savepoint::check_target(&pipeline.state, &target)?;
    if let Some(shard) = pipeline.shard() {
        record_shard_count(root, ShardCount { count: shard.count })?;
    }
    if arguments.stop {
        stop(&pipeline.state).await?;
    }

    // The log is kept first, since the source is told of no position that the state has not passed.
    let retention = pipeline.source.as_log_retention();
    let kept_log = if arguments.keep_log { keep_log(pipeline).await? } else { None };
    let taken = Savepoint::take(&pipeline.state, &target, kept_log.clone());
    if let Some((retention, name)) = retention.zip(kept_log.as_ref())
        && taken.is_err()
    {
        retention.release_log(name).await?;
        tracing::info!("dropped slot {name} again, since there is no savepoint");
    }

    let mut savepoint = taken?;
    if let Err(error) = sink_keys::rekey_savepoint(pipeline, &mut savepoint).await {
        tracing::warn!(
            "{error}. The savepoint is whole, but `--rewind` can go back to it only until its snapshots expire"
        );
        return Ok(());
    }
    // No rewind is possible once the source has released its log, so the sinks need keep nothing then.
    if kept_log.is_some() || retention.is_none() {
        pin_sinks(pipeline, &savepoint).await;
    }
    Ok(())
}

/// Fails if the folder holds a savepoint of another number of shards.
fn record_shard_count(root: &Location, own: ShardCount) -> Result<()> {
    let holds_unsplit_savepoint = ShardCount::read(root)?.is_none() && Savepoint::is_at(root)?;
    if holds_unsplit_savepoint || own.create(root)? != own {
        return Err(Error::new(Code::InvalidRequest, format!("{root} holds another savepoint. Name a new folder")));
    }
    Ok(())
}

/// Returns the name of what keeps the log, if the source has such a thing.
async fn keep_log(pipeline: &Pipeline) -> Result<Option<String>> {
    let Some(retention) = pipeline.source.as_log_retention() else {
        tracing::warn!(
            "`--keep-log` has no effect here: this source keeps its log for as long as its own settings say"
        );
        return Ok(None);
    };
    let slot = retention.keep_log().await?;
    tracing::warn!("{}", retention.describe_kept_log(&slot));
    Ok(Some(slot))
}

async fn pin_sinks(pipeline: &Pipeline, savepoint: &Savepoint) {
    for sink in &pipeline.sinks {
        if let Some(saved) = savepoint.committed().sinks.get(&sink.key)
            && let Some(rewind) = sink.config.as_rewindable()
            && let Err(error) = rewind.pin(saved).await
        {
            tracing::warn!(
                "{error}. The savepoint is whole, but `--rewind` can go back to it only until that snapshot expires"
            );
        }
    }
}

/// Asks each run that owns the state to stop, until none does. A standby may take over from the first.
async fn stop(state: &Location) -> Result<()> {
    let started = Instant::now();
    let mut asked_run = None;
    while StatusFile::is_running(state)? {
        if let Some(file) = StatusFile::read(state)?
            && file.status.phase.is_running()
            && asked_run != Some(file.run)
        {
            Request::leave_stop(state, file.run)?;
            asked_run = Some(file.run);
        }
        if started.elapsed() > STOP_TIMEOUT {
            let message =
                "the pipeline has not stopped in two minutes, so no savepoint was taken. See `pipeline status FILE`";
            return Err(Error::new(Code::AlreadyRunning, message));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Only a `source` can put the position into words, so without one the position is only in the JSON.
fn show(root: &Location, shard: Option<Shard>, source: Option<&dyn SourceConfig>, format: PlainFormat) -> Result<Exit> {
    let (savepoint, location) = checkpoint::open_savepoint(root, shard)?;
    let checkpoint = savepoint.committed();
    let history = History::restore(&checkpoint.plan);
    let summary = Summary {
        path: location.to_string(),
        pipeline: checkpoint.pipeline.clone(),
        taken_at: monitor::seconds(savepoint.taken_at),
        checkpoint: checkpoint.id,
        position: checkpoint.source.position.clone(),
        tables: history.captured.iter().map(TableId::to_string).collect(),
        states: history.fingerprints().states.keys().map(TableId::to_string).collect(),
        state_bytes: savepoint.check_files(&location)?,
        kept_log: savepoint.kept_log.clone(),
    };
    Ok(succeed(&match format {
        PlainFormat::Text => summary.to_text(source),
        PlainFormat::Json => format!("{:#}", serde_json::json!(summary)),
    }))
}

impl Summary {
    fn to_text(&self, source: Option<&dyn SourceConfig>) -> String {
        let mut lines = LabelledLines::default();
        lines.add("savepoint", &self.path);
        lines.add("pipeline", &self.pipeline);
        lines.add("taken", format!("{} UTC", report::time(self.taken_at)));
        let position = source.map(|source| format!(" at {}", source.describe_position(&self.position)));
        lines.add("checkpoint", format!("{}{}", self.checkpoint, position.unwrap_or_default()));
        lines.add("tables", self.tables.join(", "));
        if !self.states.is_empty() {
            lines.add("state", format!("{} of {}", HumanBytes(self.state_bytes), self.states.join(", ")));
        }
        if let Some(slot) = &self.kept_log {
            lines.add("kept log", format!("slot {slot}"));
        }
        lines.into_text()
    }
}
