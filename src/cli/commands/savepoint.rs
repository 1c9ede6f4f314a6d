use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use pipeline_api::{Error, Result, Shard, TableId};
use serde::Serialize;

use super::report::{self, PlainFormat};
use super::{Exit, Instance, fail, succeed};
use pipeline_runtime::checkpoint::{Request, Savepoint};
use pipeline_plan::config::Pipeline;
use pipeline_storage::{Location, S3Settings};
use pipeline_runtime::monitor::{self, StatusFile};
use pipeline_plan::plan::Plan;
use pipeline_runtime::checkpoint::ShardCount;
use pipeline_plan::shard;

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

pub fn execute(arguments: &Arguments) -> Exit {
    let locate = |s3: &S3Settings| {
        let path = arguments.inspect.as_ref().or(arguments.to.as_ref()).map_or("", String::as_str);
        Location::parse(path, Path::new(""), s3).map_err(|fix| fail(&fix).max(Exit::Mistake))
    };
    let Some(file) = &arguments.file else {
        return locate(&S3Settings::default())
            .and_then(|root| show(&root, arguments.instance.shard, arguments.format).map_err(|error| fail(&error)))
            .unwrap_or_else(|exit| exit);
    };
    arguments.instance.operate(file, async |pipeline| {
        let Ok(root) = locate(&pipeline.s3) else { return Ok(Exit::Mistake) };
        if arguments.inspect.is_none() {
            take(&pipeline, &root, arguments).await?;
        }
        show(&root, pipeline.shard(), arguments.format)
    })
}

/// All shards of a pipeline are saved to one `root`.
async fn take(pipeline: &Pipeline, root: &Location, arguments: &Arguments) -> Result<()> {
    let target = &checkpoint::shard_folder(root, pipeline.shard());
    ShardCount::check(pipeline, false)?;
    Savepoint::check_target(&pipeline.state, target)?;
    if let Some(own) = pipeline.shard().map(|shard| ShardCount { count: shard.count })
        && ((ShardCount::read(root)?.is_none() && Savepoint::is_at(root)?) || own.create(root)? != own)
    {
        return Err(Error::fatal(format!("{root} holds another savepoint. Name a new folder")));
    }
    if arguments.stop {
        stop(&pipeline.state).await?;
    }
    // First, since the source is told of no position that the state has not passed.
    let kept_log = if arguments.keep_log { pipeline.source.keep_log().await? } else { None };
    match &kept_log {
        Some(slot) => tracing::warn!(
            "slot {slot} makes PostgreSQL keep all WAL from here on. When the savepoint has served: SELECT pg_drop_replication_slot('{slot}');"
        ),
        None if arguments.keep_log => tracing::warn!(
            "`--keep-log` has no effect here: this source keeps its log for as long as its own settings say"
        ),
        None => {}
    }
    let savepoint = Savepoint::take(&pipeline.state, target, kept_log.clone());
    if let (Err(_), Some(name)) = (&savepoint, &kept_log) {
        pipeline.source.release_log(name).await?;
        tracing::info!("dropped slot {name} again, since there is no savepoint");
    }
    let mut savepoint = savepoint?;
    if let Err(error) = pipeline_runtime::engine::sink_keys::rekey_savepoint(pipeline, &mut savepoint).await {
        tracing::warn!(
            "{error}. The savepoint is whole, but `--rewind` can go back to it only until its snapshots expire"
        );
        return Ok(());
    }
    for sink in pipeline.sinks.iter().filter(|_| arguments.keep_log || !pipeline.source.releases_log()) {
        if let Some(saved) = savepoint.committed().sinks.get(&sink.key)
            && let Err(error) = sink.config.pin(saved).await
        {
            tracing::warn!(
                "{error}. The savepoint is whole, but `--rewind` can go back to it only until that snapshot expires"
            );
        }
    }
    Ok(())
}

async fn stop(state: &Location) -> Result<()> {
    let started = Instant::now();
    let mut asked = None;
    while StatusFile::is_running(state)? {
        if let Some(claim) =
            StatusFile::read(state)?.filter(|claim| claim.status.phase.is_running() && Some(claim.run) != asked)
        {
            Request::leave_stop(state, *asked.insert(claim.run))?;
        }
        if started.elapsed() > STOP_TIMEOUT {
            return Err(Error::fatal(
                "the pipeline has not stopped in two minutes, so no savepoint was taken. See `pipeline status FILE`",
            ));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

fn show(root: &Location, shard: Option<Shard>, format: PlainFormat) -> Result<Exit> {
    let (savepoint, location) = &checkpoint::open_savepoint(root, shard)?;
    let checkpoint = savepoint.committed();
    let state_bytes = savepoint.check_files(location)?;
    let plan = Plan::restore(&checkpoint.plan);
    let summary = Summary {
        path: location.to_string(),
        pipeline: checkpoint.pipeline.clone(),
        taken_at: monitor::seconds(savepoint.taken_at),
        checkpoint: checkpoint.id,
        position: checkpoint.source.position.clone(),
        tables: plan.captured.iter().map(TableId::to_string).collect(),
        states: plan.recipes().states.keys().map(TableId::to_string).collect(),
        state_bytes,
        kept_log: savepoint.kept_log.clone(),
    };
    if format == PlainFormat::Json {
        return Ok(succeed(&format!("{:#}", serde_json::json!(summary))));
    }
    let mut lines = vec![
        ("savepoint", summary.path),
        ("pipeline", summary.pipeline),
        ("taken", format!("{} UTC", report::time(summary.taken_at))),
        ("checkpoint", format!("{} at {}", summary.checkpoint, summary.position)),
        ("tables", summary.tables.join(", ")),
    ];
    lines.extend(
        (!summary.states.is_empty())
            .then(|| ("state", format!("{} of {}", HumanBytes(state_bytes), summary.states.join(", ")))),
    );
    lines.extend(summary.kept_log.map(|slot| ("kept log", format!("slot {slot}"))));
    Ok(succeed(&report::labelled(&lines)))
}
