use std::collections::BTreeSet;
use std::path::PathBuf;

use pipeline_api::{Selector, Severity, TableId, closest};

use super::{Exit, Instance, display, fail};
use pipeline_runtime::checkpoint::{self, Request};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::Plan;

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    #[command(flatten)]
    instance: Instance,
    /// Table ids or patterns, such as public.orders. The name of a window or a join resets its state
    #[arg(value_name = "TABLE", required_unless_present = "skip_log")]
    tables: Vec<String>,
    /// Give up the log that has not been read, copy every table, and go on from the present. For a log that is lost
    #[arg(long, conflicts_with = "tables")]
    skip_log: bool,
}

pub fn execute(arguments: &Arguments) -> Exit {
    let Some((pipeline, _)) = arguments.instance.load(&arguments.file, Severity::Note, false) else {
        return Exit::Mistake;
    };
    let plan = match checkpoint::newest(&pipeline.state) {
        Ok(Some(newest)) => Plan::restore(&newest.plan),
        Ok(None) if let Err(error) = pipeline_plan::shard::ShardCount::check(&pipeline, false) => return fail(&error),
        Ok(None) => {
            return fail(&format!("there is no checkpoint in {}: a first run copies every table", pipeline.state));
        }
        Err(error) => return fail(&error),
    };
    let mut tables = if arguments.skip_log { plan.captured.clone() } else { BTreeSet::new() };
    for text in &arguments.tables {
        match matching(text, &pipeline, &plan) {
            Ok(matches) => tables.extend(matches),
            Err(cause) => {
                fail(&cause);
                return Exit::Mistake;
            }
        }
    }
    let names = tables.iter().map(TableId::to_string).collect::<Vec<_>>().join(", ");
    if let Err(error) = (Request { tables, skip_log: arguments.skip_log }).leave(&pipeline.state) {
        return fail(&error);
    }
    let fate = match (pipeline.source.can_copy(), arguments.skip_log) {
        (true, _) => "be copied again",
        (false, true) => "go on past the offsets that are lost",
        (false, false) => "start afresh",
    };
    display::print_error(&format!("{names} will {fate}: now if the pipeline is running, or else by its next run"));
    Exit::Success
}

/// A table's id before its routes counts first, then one after them.
fn matching(text: &str, pipeline: &Pipeline, plan: &Plan) -> Result<Vec<TableId>, String> {
    let new = pipeline.operators.iter().map(|operator| (&operator.name, &[][..]));
    let streams: Vec<(&TableId, &[TableId])> = plan.streams().chain(new).collect();
    let own = streams.iter().map(|(id, _)| (*id, *id));
    let routed = streams.iter().flat_map(|(id, targets)| targets.iter().map(move |target| (*id, target)));
    let (own, routed, selector): (Vec<_>, Vec<_>, _) = (own.collect(), routed.collect(), Selector::parse(text));
    // An id as messages show it is taken as it is, whatever characters it holds.
    let is_exact = |name: &TableId| name.to_string() == text;
    let is_match = |name: &TableId| selector.as_ref().is_ok_and(|selector| selector.matches(name));
    for (names, is_named) in
        [(&own, &is_exact as &dyn Fn(&TableId) -> bool), (&routed, &is_exact), (&own, &is_match), (&routed, &is_match)]
    {
        let matches: Vec<TableId> =
            names.iter().filter(|(_, name)| is_named(name)).map(|(id, _)| (*id).clone()).collect();
        if let Some(id) = matches.iter().find(|id| !pipeline.source.can_copy() && plan.captured.contains(id)) {
            return Err(format!(
                "{id} is read from a log alone, and cannot be copied again. To read it anew, start a pipeline with another name"
            ));
        }
        if !matches.is_empty() {
            return Ok(matches);
        }
    }
    selector?;
    let names: Vec<String> = own.iter().chain(&routed).map(|(_, name)| name.to_string()).collect();
    let guess = closest(text, names.iter().map(String::as_str)).map(|name| format!("; did you mean `{name}`?"));
    let owner = if pipeline.shard().is_some() { "this shard" } else { "the pipeline" };
    Err(format!("`{text}` matches none of {owner}'s tables{}", guess.unwrap_or_default()))
}
