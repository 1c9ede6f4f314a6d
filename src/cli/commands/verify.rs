//! `pipeline verify`.

use std::path::PathBuf;
use std::sync::Arc;

use indicatif::HumanCount;
use pipeline_api::{Code, Error, Problem, Result, TableId, counted};
use pipeline_plan::config::Pipeline;
use pipeline_runtime::checkpoint::{self, Request};
use pipeline_runtime::monitor::StatusFile;
use pipeline_runtime::recovery::{OnEdit, inspect_as_stored, sink_keys};
use pipeline_runtime::verify::{Fault, Verdict, Verification, verify};

use crate::cli::exit::{Exit, fail_check};
use crate::cli::instance::Instance;
use crate::cli::output::logging;
use crate::cli::output::report::{self, PlainFormat};

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    #[command(flatten)]
    instance: Instance,
    #[arg(long, value_enum, default_value = "text")]
    format: PlainFormat,
    /// Make the running pipeline, or its next run, deliver the differences
    #[arg(long)]
    repair: bool,
}

pub fn execute(arguments: &Arguments) -> Exit {
    arguments.instance.operate(&arguments.file, async |pipeline| compare(pipeline, arguments).await)
}

async fn compare(pipeline: Pipeline, arguments: &Arguments) -> Result<Exit> {
    let Some(mut newest) = checkpoint::newest(&pipeline.state)? else {
        let message = format!("there is no checkpoint in {}, so nothing has been delivered", pipeline.state);
        return Err(Error::new(Code::InvalidRequest, message));
    };
    sink_keys::rekey(&pipeline, &mut newest).await?;
    let inspected = inspect_as_stored(&pipeline, OnEdit::Continue).await?;
    let is_obstacle = |problem: &Problem| problem.is_error() && !problem.is_about_writing;
    if let Some(problem) = inspected.problems.into_iter().find(is_obstacle) {
        return Err(problem.into());
    }

    let is_running = StatusFile::is_running(&pipeline.state)?;
    let status = StatusFile::last_status(&pipeline.state)?;
    let incompleteness = status.incompleteness(&pipeline);
    let is_idle_shard = pipeline.shard().is_some() && inspected.plan.history.captured.is_empty();
    let pipeline = Arc::new(pipeline);
    let Verification { verdicts, repair } = verify(&pipeline, inspected.plan, &newest).await?;
    let different: u64 = verdicts.iter().map(|verdict| verdict.different).sum();
    let held_back = status.held_back.iter().map(|held| format!("{}: held back, since {}", held.table, held.reason));
    let held_back = held_back
        .chain(status.paused.iter().map(|paused| format!("{}: paused, since {}", paused.table, paused.reason)));
    report::print(&match arguments.format {
        PlainFormat::Text if is_idle_shard => "this shard has no table".to_owned(),
        PlainFormat::Text => verdicts.iter().map(describe).chain(held_back).collect::<Vec<_>>().join("\n"),
        PlainFormat::Json => format!(
            "{:#}",
            serde_json::json!({"different": different, "tables": verdicts, "held_back": status.held_back, "paused": status.paused})
        ),
    });

    if different > 0 && arguments.repair {
        request_repair(&pipeline, repair)?;
    } else if different > 0 {
        let caveat = if is_running {
            ""
        } else {
            "The pipeline is not running, so this includes what has changed since it stopped. "
        };
        let message = format!(
            "keys that differ: {}. {caveat}`pipeline verify --repair FILE` delivers the differences",
            HumanCount(different)
        );
        return Err(Error::new(Code::DestinationChanged, message));
    }
    if let Some(cause) = incompleteness {
        return Ok(fail_check(cause));
    }
    if !is_idle_shard && verdicts.iter().all(|verdict| verdict.skipped.is_some()) {
        return Ok(fail_check("no table could be compared"));
    }
    Ok(Exit::Success)
}

fn request_repair(pipeline: &Pipeline, request: Request) -> Result<()> {
    let tables = request.repairs.iter().map(|(id, _)| id).chain(&request.tables);
    let names = tables.map(TableId::to_string).collect::<Vec<_>>().join(", ");
    request.leave(&pipeline.state)?;
    logging::print_note(&format!("{names} will be repaired: now if the pipeline is running, or else by its next run"));
    Ok(())
}

fn describe(verdict: &Verdict) -> String {
    let Verdict { sink, table, skipped_columns, differences, .. } = verdict;
    if let Some(reason) = &verdict.skipped {
        return format!("{table} in {sink}: not compared, since {reason}");
    }
    let outcome = if verdict.different == 0 {
        "equal".to_owned()
    } else {
        format!("{} DIFFERENT", HumanCount(verdict.different))
    };
    let mut text = format!("{table} in {sink}: {}, {outcome}", counted(verdict.rows, "row"));
    if verdict.changed > 0 {
        text += &format!("; left out, since they were being written: {}", HumanCount(verdict.changed));
    }
    if verdict.kept > 0 {
        text += &format!("; kept on purpose: {}", HumanCount(verdict.kept));
    }
    if !skipped_columns.is_empty() {
        text += &format!("; without {}", skipped_columns.join(", "));
    }
    for difference in differences {
        // A key may hold anything, and must not pass for another line.
        let key = difference.key.replace(char::is_control, "\u{fffd}");
        text += &match &difference.fault {
            Fault::Missing => format!("\n  missing  {key}"),
            Fault::Extra => format!("\n  extra    {key}"),
            Fault::Altered(columns) => format!("\n  altered  {key}: {}", columns.join(", ")),
        };
    }
    if verdict.different > differences.len() as u64 {
        text += &format!("\n  and {} more", HumanCount(verdict.different - differences.len() as u64));
    }
    text
}
