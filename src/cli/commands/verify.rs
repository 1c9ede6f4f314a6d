use std::path::PathBuf;
use std::sync::Arc;

use indicatif::HumanCount;
use pipeline_api::{Error, Problem};

use super::report::{self, PlainFormat};
use super::{Exit, Instance, fail};
use pipeline_runtime::checkpoint;
use pipeline_runtime::engine::{OnEdit, inspect_as_stored};
use pipeline_runtime::monitor::StatusFile;
use pipeline_plan::plan::Plan;
use pipeline_runtime::verify::{Fault, Verdict, verify};

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    #[command(flatten)]
    instance: Instance,
    #[arg(long, value_enum, default_value = "text")]
    format: PlainFormat,
}

pub fn execute(arguments: &Arguments) -> Exit {
    arguments.instance.operate(&arguments.file, async |pipeline| {
        let absent =
            || Error::fatal(format!("there is no checkpoint in {}, so nothing has been delivered", pipeline.state));
        let mut newest = checkpoint::newest(&pipeline.state)?.ok_or_else(absent)?;
        pipeline_runtime::engine::sink_keys::rekey(&pipeline, &mut newest).await?;
        let inspected = inspect_as_stored(&pipeline, OnEdit::Continue).await?;
        let is_obstacle = |problem: &Problem| problem.is_error() && !problem.is_about_writing;
        if let Some(problem) = inspected.problems.into_iter().find(is_obstacle) {
            return Err(problem.into());
        }
        let is_running = StatusFile::is_running(&pipeline.state)?;
        let is_idle_shard = pipeline.shard().is_some() && inspected.plan.captured.is_empty();
        let verdicts = verify(&Arc::new(pipeline), inspected.plan, &Plan::restore(&newest.plan)).await?;
        let different: u64 = verdicts.iter().map(|verdict| verdict.different).sum();
        report::print(&match arguments.format {
            PlainFormat::Text if is_idle_shard => "this shard has no table".to_owned(),
            PlainFormat::Text => verdicts.iter().map(describe).collect::<Vec<_>>().join("\n"),
            PlainFormat::Json => format!("{:#}", serde_json::json!({"different": different, "tables": verdicts})),
        });
        let stopped = if is_running {
            ""
        } else {
            "The pipeline is not running, so this includes what has changed since it stopped. "
        };
        match different {
            0 if !is_idle_shard && verdicts.iter().all(|verdict| verdict.skipped.is_some()) => {
                Ok(fail(&"no table could be compared"))
            }
            0 => Ok(Exit::Success),
            _ => Err(Error::fatal(format!(
                "keys that differ: {}. {stopped}`pipeline resnapshot FILE TABLE` copies a table again",
                HumanCount(different)
            ))),
        }
    })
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
    let mut text = format!("{table} in {sink}: {} rows, {outcome}", HumanCount(verdict.rows));
    if verdict.changed > 0 {
        text += &format!("; {} were being written, and are left out", HumanCount(verdict.changed));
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
