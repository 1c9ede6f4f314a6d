//! `pipeline teardown`: removes what a pipeline has made on its source, and then its state.
//!
//! **Crashes.** The state goes last, since it tells what the pipeline has made. So the command can be repeated.

use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use pipeline_api::{Code, Error, Result, Severity, Shard};
use pipeline_plan::config::Pipeline;
use pipeline_runtime::checkpoint::{self, Lease, ShardCount, Store};
use pipeline_runtime::monitor::StatusFile;

use crate::cli::exit::{Exit, fail, succeed};
use crate::cli::instance::Instance;
use crate::cli::output::{logging, report};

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
    arguments.instance.operate(&arguments.file, async |pipeline| tear_down(&pipeline, arguments).await)
}

async fn tear_down(pipeline: &Pipeline, arguments: &Arguments) -> Result<Exit> {
    let state = &pipeline.state;
    let retention = pipeline.source.as_log_retention();
    refuse_if_running(pipeline)?;
    let Some(newest) = checkpoint::newest(state)? else {
        ShardCount::check(pipeline)?;
        let hint = if retention.is_some() { ". `pipeline status FILE` shows whether a slot is left" } else { "" };
        let message = format!("there is no state in {state}, so there is nothing to remove{hint}");
        return Ok(succeed(&report::with_file(&arguments.file, &message)));
    };
    if newest.pipeline != pipeline.name {
        let message = format!("the state in {state} belongs to pipeline {}, so nothing was removed", newest.pipeline);
        return Err(Error::new(Code::StateMismatch, message));
    }

    let mut objects = Vec::new();
    if let Some(retention) = retention {
        refuse_if_new_shards_wait(&arguments.file, pipeline).await?;
        objects = retention.owned_objects(&newest.source).await?;
    }
    for (key, queue) in newest.queues.iter().filter(|(_, queue)| queue.bytes() > 0) {
        objects.push(format!("{} of changes that the {key} sink has yet to commit", HumanBytes(queue.bytes())));
    }
    objects.push(format!("the state in {state}"));
    if !arguments.yes && !ask_to_remove(&objects) {
        return Ok(fail(&Error::new(Code::InvalidRequest, "nothing was removed. Answer yes, or pass `--yes`")));
    }

    // The pipeline may have been started while the question stood.
    refuse_if_running(pipeline)?;
    let store = Store::open(state, Lease::take(state)?)?;
    if let Some(retention) = retention {
        retention.tear_down(&newest.source).await?;
    }
    store.remove_all()?;
    ShardCount::tidy(pipeline.state_root())?;

    for object in objects {
        report::print(&format!("removed {object}"));
    }
    Ok(Exit::Success)
}

fn refuse_if_running(pipeline: &Pipeline) -> Result<()> {
    if StatusFile::is_running(&pipeline.state)? {
        return Err(Error::new(Code::AlreadyRunning, format!("pipeline {} is running. Stop it first", pipeline.name)));
    }
    Ok(())
}

/// A new shard's slot starts as a copy of an old one's. The server is asked, since the states may be on other machines.
async fn refuse_if_new_shards_wait(file: &Path, pipeline: &Pipeline) -> Result<()> {
    let Some(ShardCount { count }) = ShardCount::read(pipeline.state_root())? else { return Ok(()) };
    if pipeline.shard().is_some_and(|own| own.count == count) {
        return Ok(());
    }

    for shard in Shard::all(count) {
        let Some(successor) = Instance { shard: Some(shard) }.read(file, Severity::Error).pipeline else { continue };
        let Some(source) = successor.source.as_lag() else { continue };
        if source.log_status(&serde_json::Value::Null).await?.retained.is_empty() {
            let message = format!("shard {shard} has not started, and needs the old slots to");
            let fix = "start it from the savepoint; or, to retire the pipeline, tear down the new shards first";
            return Err(Error::new(Code::InvalidRequest, message).with_fix(fix));
        }
    }
    Ok(())
}

fn ask_to_remove(objects: &[String]) -> bool {
    logging::print_note(&format!(
        "This removes, for good:\n  {}\nDelivered data stays, and the pipeline can never continue it. Go on? [y/N]",
        objects.join("\n  ")
    ));
    let answer = std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}
