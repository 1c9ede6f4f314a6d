use std::path::{Path, PathBuf};

use pipeline_api::{Error, Result, Severity, Shard};

use super::{Exit, Instance, display, fail, report};
use pipeline_runtime::checkpoint::{self, Lease, Store};
use pipeline_plan::config::Pipeline;
use pipeline_runtime::monitor::StatusFile;
use pipeline_runtime::checkpoint::ShardCount;

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    #[command(flatten)]
    instance: Instance,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

pub fn execute(arguments: &Arguments) -> Exit {
    arguments.instance.operate(&arguments.file, async |pipeline| {
        let state = &pipeline.state;
        refuse_if_running(&pipeline)?;
        let Some(newest) = checkpoint::newest(state)? else {
            ShardCount::check(&pipeline, false)?;
            let hint = if pipeline.source.releases_log() {
                ". `pipeline status FILE` shows whether a slot is left"
            } else {
                ""
            };
            report::print(&report::with_file(
                &arguments.file,
                &format!("there is no state in {state}, so there is nothing to remove{hint}"),
            ));
            return Ok(Exit::Success);
        };
        if newest.pipeline != pipeline.name {
            return Err(Error::fatal(format!(
                "the state in {state} belongs to pipeline {}, so nothing was removed",
                newest.pipeline
            )));
        }
        refuse_if_awaited(&arguments.file, &pipeline).await?;
        let saved = newest.source;
        let own_state = format!("the state in {state}");
        let doomed: Vec<String> =
            pipeline.source.tear_down(&saved, false).await?.into_iter().chain([own_state]).collect();
        if !arguments.yes && !is_confirmed(&doomed) {
            return Ok(fail(&"nothing was removed. Answer yes, or pass `--yes`"));
        }
        refuse_if_running(&pipeline)?;
        let store = Store::open(state, Lease::take(state)?)?;
        // The state goes last, since it tells what the pipeline has made.
        pipeline.source.tear_down(&saved, true).await?;
        store.remove_all()?;
        ShardCount::tidy(pipeline.state_root())?;
        doomed.iter().for_each(|part| report::print(&format!("removed {part}")));
        Ok(Exit::Success)
    })
}

fn refuse_if_running(pipeline: &Pipeline) -> Result<()> {
    let running = || Error::fatal(format!("pipeline {} is running. Stop it first", pipeline.name));
    if StatusFile::is_running(&pipeline.state)? { Err(running()) } else { Ok(()) }
}

/// A new shard's slot starts as a copy of an old one's. The server is asked, since the states may be on other machines.
async fn refuse_if_awaited(file: &Path, pipeline: &Pipeline) -> Result<()> {
    let is_newer = |census: &ShardCount| Some(census.count) != pipeline.shard().map(|shard| shard.count);
    let newer =
        ShardCount::read(pipeline.state_root())?.filter(|census| is_newer(census) && pipeline.source.releases_log());
    for shard in newer.into_iter().flat_map(|census| Shard::all(census.count)) {
        let Some(heir) = Instance { shard: Some(shard) }.read(file, Severity::Error).pipeline else { continue };
        if heir.source.log_status(&serde_json::Value::Null).await?.retained.is_empty() {
            return Err(Error::fatal(format!(
                "shard {shard} has not started, and needs the old slots to\n  fix: start it from the savepoint; or, to retire the pipeline, tear down the new shards first"
            )));
        }
    }
    Ok(())
}

fn is_confirmed(doomed: &[String]) -> bool {
    display::print_error(&format!(
        "This removes, for good:\n  {}\nDelivered data stays, and the pipeline can never continue it. Go on? [y/N]",
        doomed.join("\n  ")
    ));
    let answer = std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}
