use std::path::PathBuf;

use pipeline_api::{Selector, Severity, TableId, closest};

use super::{Exit, display, fail, load};
use crate::checkpoint::{self, Request};
use crate::plan::Renewed;

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    /// Table ids or patterns, such as public.orders
    #[arg(value_name = "TABLE", required_unless_present = "skip_log")]
    tables: Vec<String>,
    /// Give up the log that has not been read, copy every table, and go on from the present. For a log that is lost
    #[arg(long, conflicts_with = "tables")]
    skip_log: bool,
}

pub fn execute(arguments: &Arguments) -> Exit {
    let Some(pipeline) = load(&arguments.file, Severity::Note) else { return Exit::Mistake };
    let captured = match checkpoint::newest(&pipeline.state_dir) {
        Ok(Some(newest)) => newest.plan.captured,
        Ok(None) => {
            return fail(&format!(
                "there is no checkpoint in {}: a first run copies every table",
                pipeline.state_dir.display()
            ));
        }
        Err(error) => return fail(&error),
    };
    let mut tables = if arguments.skip_log { captured.clone() } else { Renewed::new() };
    for text in &arguments.tables {
        match matching(text, &captured) {
            Ok(matches) => tables.extend(matches),
            Err(cause) => {
                fail(&cause);
                return Exit::Mistake;
            }
        }
    }
    let names = tables.iter().map(TableId::to_string).collect::<Vec<_>>().join(", ");
    if let Err(error) = (Request { tables, skip_log: arguments.skip_log }).leave(&pipeline.state_dir) {
        return fail(&error);
    }
    display::print_error(&format!(
        "{names} will be copied again: now if the pipeline is running, or else by its next run"
    ));
    Exit::Success
}

fn matching(text: &str, captured: &Renewed) -> Result<Vec<TableId>, String> {
    // An id as messages show it is taken as it is, whatever characters it holds.
    if let Some(id) = captured.iter().find(|id| id.to_string() == text) {
        return Ok(vec![id.clone()]);
    }
    let selector = Selector::parse(text)?;
    let matches: Vec<TableId> = captured.iter().filter(|id| selector.matches(id)).cloned().collect();
    if !matches.is_empty() {
        return Ok(matches);
    }
    let names: Vec<String> = captured.iter().map(TableId::to_string).collect();
    let guess = closest(text, names.iter().map(String::as_str)).map(|name| format!("; did you mean `{name}`?"));
    Err(format!("`{text}` matches none of the pipeline's tables{}", guess.unwrap_or_default()))
}
