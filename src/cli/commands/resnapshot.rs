//! `pipeline resnapshot`: leaves a request in the state, which a running or a later run takes up.

use std::collections::BTreeSet;
use std::path::PathBuf;

use pipeline_api::{Code, Error, Result, Selector, Severity, TableId, closest};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{History, Knowledge, Renewal, Topology};
use pipeline_runtime::checkpoint::{self, Request, ShardCount};
use pipeline_runtime::recovery::check_replay;

use crate::cli::exit::{Exit, block_on, fail, invalid};
use crate::cli::instance::{Instance, Shown};
use crate::cli::output::logging;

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
    /// The source whose log is given up, if the file has a list of them
    #[arg(long, value_name = "NAME", requires = "skip_log", conflicts_with = "tables")]
    source: Option<String>,
}

/// A name by which the user may ask for a table.
struct Alias<'a> {
    name: &'a TableId,
    /// The table's id before its routes.
    table: &'a TableId,
}

pub fn execute(arguments: &Arguments) -> Exit {
    let Some((pipeline, _)) = arguments.instance.load(&arguments.file, Severity::Note, Shown::Errors) else {
        return Exit::Invalid;
    };
    let history = match read_history(&pipeline) {
        Ok(history) => history,
        Err(error) => return fail(&error),
    };

    let mut request = Request::default();
    let mut tables = BTreeSet::new();
    if arguments.skip_log {
        match log_to_skip(&pipeline, &history, arguments.source.as_deref()) {
            Ok(skipping) => request = skipping,
            Err(cause) => return invalid(cause),
        }
        tables = std::mem::take(&mut request.tables);
    }
    for text in &arguments.tables {
        match find_tables(text, &pipeline, &history) {
            Ok(found) => tables.extend(found),
            Err(cause) => return invalid(cause),
        }
    }

    if pipeline.source.as_replay().is_some() && !arguments.skip_log {
        let ids = Vec::from_iter(history.captured.iter().cloned());
        let topology = Topology::new(&pipeline, &ids, Knowledge::Doubtful, &mut Vec::new());
        let renewal = Renewal::requested(&pipeline, &topology, tables.clone());
        let exit = block_on(async {
            let problems =
                check_replay(&pipeline, &topology, &renewal).await.unwrap_or_else(|error| vec![error.into()]);
            if let Some(problem) = problems.iter().find(|problem| problem.is_error()) {
                return fail(&problem.clone().into());
            }
            problems.iter().for_each(|problem| logging::print_note(&format!("warning: {}", problem.message)));
            Exit::Success
        });
        if exit != Exit::Success {
            return exit;
        }
        tables.extend(renewal.resnapshots(&topology).cloned());
    }

    let names = tables.iter().map(TableId::to_string).collect::<Vec<_>>().join(", ");
    let is_copied = |id: &TableId| !history.captured.contains(id) || pipeline.sources.of(id).properties.can_copy();
    let takes_snapshots = pipeline.sources.have_patterns() && tables.iter().all(is_copied);
    if let Err(error) = (Request { tables, ..request }).leave(&pipeline.state) {
        return fail(&error);
    }
    let effect = if takes_snapshots {
        "be copied again"
    } else if arguments.skip_log {
        "go on past the offsets that are lost"
    } else {
        "be read again from the start"
    };
    logging::print_note(&format!("{names} will {effect}: now if the pipeline is running, or else by its next run"));
    Exit::Success
}

/// The request that gives up a source's log, with the tables that it has had.
fn log_to_skip(pipeline: &Pipeline, history: &History, name: Option<&str>) -> Result<Request, String> {
    let sources = &pipeline.sources;
    if !sources.is_list() && name.is_none() {
        return Ok(Request { tables: history.captured.clone(), skip_log: true, ..Request::default() });
    }
    let Some(source) = name.filter(|_| sources.is_list()).and_then(|name| sources.named(name)) else {
        let names = Vec::from_iter(sources.blocks().iter().map(|source| source.name.as_str())).join(", ");
        return Err(match sources.is_list() {
            true => format!("say whose log is given up with `--source NAME`. The sources are: {names}"),
            false => "the file has a single source, so leave out `--source`".to_owned(),
        });
    };
    let paused = history.paused.iter().flat_map(|pause| &pause.tables);
    let tables = history.captured.iter().chain(paused).filter(|id| source.selects(id)).cloned().collect();
    Ok(Request { tables, skipped_logs: [source.name.clone()].into(), ..Request::default() })
}

fn read_history(pipeline: &Pipeline) -> Result<History> {
    let Some(newest) = checkpoint::newest(&pipeline.state)? else {
        ShardCount::check(pipeline)?;
        let message = format!("there is no checkpoint in {}: a first run copies every table", pipeline.state);
        return Err(Error::new(Code::InvalidRequest, message));
    };
    Ok(History::restore(&newest.plan))
}

/// The tables that an argument names. A table's id before its routes counts first, and then one after them.
fn find_tables(text: &str, pipeline: &Pipeline, history: &History) -> Result<Vec<TableId>, String> {
    let mut own_ids = Vec::new();
    let mut routed_ids = Vec::new();
    for (table, targets) in history.streams() {
        own_ids.push(Alias { name: table, table });
        routed_ids.extend(targets.iter().map(|name| Alias { name, table }));
    }
    own_ids.extend(history.paused.iter().flat_map(|pause| &pause.tables).map(|table| Alias { name: table, table }));
    // A step that is new to the file is not in the history yet.
    own_ids.extend(pipeline.operators.iter().map(|operator| Alias { name: &operator.name, table: &operator.name }));
    own_ids.extend(pipeline.branches.iter().map(|rule| Alias { name: &rule.name, table: &rule.name }));

    // An id as messages show it is taken as it is, whatever characters it holds.
    let is_exact = |name: &TableId| name.to_string() == text;
    let mut found = select(&own_ids, is_exact).or_else(|| select(&routed_ids, is_exact));
    // A table that returns is in no stored plan for as long as a sink refuses it without a re-snapshot.
    found = found.or_else(|| history.delivered().find(|id| is_exact(id)).map(|id| vec![id.clone()]));
    if found.is_none() {
        let selector = Selector::parse_beside(text, &pipeline.sources.first_parts())?;
        let is_match = |name: &TableId| selector.matches(name);
        found = select(&own_ids, is_match).or_else(|| select(&routed_ids, is_match));
    }

    let Some(tables) = found else {
        let names: Vec<String> = own_ids.iter().chain(&routed_ids).map(|alias| alias.name.to_string()).collect();
        let guess = closest(text, names.iter().map(String::as_str)).map(|name| format!("; did you mean `{name}`?"));
        let owner = if pipeline.shard().is_some() { "this shard" } else { "the pipeline" };
        return Err(format!("`{text}` matches none of {owner}'s tables{}", guess.unwrap_or_default()));
    };
    Ok(tables)
}

/// Returns `None` if no name is accepted.
fn select(aliases: &[Alias], accept: impl Fn(&TableId) -> bool) -> Option<Vec<TableId>> {
    let tables: Vec<TableId> =
        aliases.iter().filter(|alias| accept(alias.name)).map(|alias| alias.table.clone()).collect();
    (!tables.is_empty()).then_some(tables)
}
