//! `pipeline peek`: prints a few rows of a table as a sink holds them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use pipeline_api::{Code, Error, PeekedRows, Result, Severity, TableId, closest, did_you_mean};
use pipeline_plan::config::{Pipeline, SinkBlock};
use pipeline_runtime::monitor::{Status, StatusFile};
use serde_json::json;

use crate::cli::exit::{Exit, block_on, fail, invalid, succeed};
use crate::cli::instance::{Instance, Shown};
use crate::cli::output::columns;
use crate::cli::output::report::{self, PlainFormat};

/// As text, a longer value is cut.
const MAX_VALUE_CHARS: usize = 300;

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    /// The table's id in the source or in a sink, such as public.orders
    table: String,
    #[command(flatten)]
    instance: Instance,
    /// Read only this sink, by its name in `pipeline status`
    #[arg(long)]
    sink: Option<String>,
    /// How many rows to print. The most recently written are chosen
    #[arg(long, short = 'n', default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,
    #[arg(long, value_enum, default_value = "text")]
    format: PlainFormat,
}

/// What one sink holds of one table.
struct Found<'a> {
    sink: &'a str,
    table: TableId,
    rows: PeekedRows,
}

pub fn execute(arguments: &Arguments) -> Exit {
    let Some((pipeline, _)) = arguments.instance.load(&arguments.file, Severity::Error, Shown::Errors) else {
        return Exit::Invalid;
    };
    let Some(id) = TableId::parse(&arguments.table) else {
        return invalid("write the table as one to three names with dots between them, such as public.orders");
    };
    let is_chosen = |sink: &&SinkBlock| arguments.sink.as_ref().is_none_or(|key| *key == sink.key);
    let sinks: Vec<&SinkBlock> = pipeline.sinks.iter().filter(is_chosen).collect();
    if let Some(key) = arguments.sink.as_ref().filter(|_| sinks.is_empty()) {
        let fix = did_you_mean(key, pipeline.sinks.iter().map(|sink| &sink.key));
        return invalid(format!("the file has no sink {key}\n  fix: {fix}"));
    }

    block_on(async {
        match read(&pipeline, &sinks, id, arguments.limit.into()).await {
            Ok(found) if arguments.format == PlainFormat::Json => succeed(&to_json(&found)),
            Ok(found) => succeed(&found.iter().map(Found::to_text).collect::<Vec<_>>().join("\n\n")),
            Err(error) => fail(&report::error_with_file(&arguments.file, &error)),
        }
    })
}

async fn read<'a>(pipeline: &Pipeline, sinks: &[&'a SinkBlock], id: TableId, limit: usize) -> Result<Vec<Found<'a>>> {
    if sinks.iter().all(|sink| sink.config.as_peekable().is_none()) {
        let error =
            Error::new(Code::Unsupported, format!("the {} sink keeps no rows that could be read back", sinks[0].key));
        return Err(error.with_fix("deliver to a sink that keeps its rows, which `print` does not"));
    }

    let status = StatusFile::last_status(&pipeline.state)?;
    let known = known_tables(&status);
    let tables = ids_in_sinks(pipeline, &id, &known);
    let mut found = Vec::new();
    for sink in sinks {
        let Some(peekable) = sink.config.as_peekable() else { continue };
        for table in tables.iter().cloned() {
            if sink.tables.as_ref().is_none_or(|tables| tables.matches(&table))
                && let Some(rows) = peekable.peek(&table, limit).await?
            {
                found.push(Found { sink: &sink.key, table, rows });
            }
        }
    }
    if !found.is_empty() {
        return Ok(found);
    }

    let is_meant = |table: &str| format!(".{table}").ends_with(&format!(".{id}"));
    if let Some(held) = status.held_back.iter().find(|held| is_meant(&held.table)) {
        let message = format!("{} is held back: {}", held.table, held.reason);
        return Err(Error::new(Code::NotFound, message).with_fix(&held.fix));
    }
    Err(not_found(&id, &known.into_keys().collect()))
}

/// The tables that the last run delivered, by their ids before the routes, each with its ids after them.
fn known_tables(status: &Status) -> BTreeMap<String, BTreeSet<TableId>> {
    let mut known = BTreeMap::new();
    for (id, table) in status.tables.iter().filter(|(_, table)| !table.sinks.is_empty()) {
        known.insert(id.clone(), table.sinks.values().flatten().filter_map(|target| TableId::parse(target)).collect());
    }
    known
}

/// Finds the sinks' ids of a table that the user has named by its id before the routes, or after them.
fn ids_in_sinks(pipeline: &Pipeline, id: &TableId, known: &BTreeMap<String, BTreeSet<TableId>>) -> BTreeSet<TableId> {
    let name = id.to_string();
    let targets: BTreeSet<&TableId> = known.values().flatten().collect();
    if let Some(targets) = known.get(&name) {
        return targets.clone();
    }
    if targets.contains(id) {
        return [id.clone()].into();
    }

    // `orders` stands for `public.orders`, if no other table has that name.
    let suffix = format!(".{name}");
    if let [(_, targets)] = known.iter().filter(|(origin, _)| origin.ends_with(&suffix)).collect::<Vec<_>>()[..] {
        return targets.clone();
    }
    if let [target] = targets.into_iter().filter(|target| target.to_string().ends_with(&suffix)).collect::<Vec<_>>()[..]
    {
        return [target.clone()].into();
    }

    // No run here has told of the table, so the id may be of either kind.
    pipeline.routed_ids(id).chain([id.clone()]).collect()
}

fn not_found<'a>(id: &TableId, known: &'a BTreeSet<String>) -> Error {
    let name = id.to_string();
    let fix = if known.is_empty() || known.contains(&name) {
        "start the pipeline with `pipeline run FILE`, and wait for its first commit".to_owned()
    } else {
        let last_part = |known: &'a String| known.rsplit('.').next().unwrap_or_default();
        match closest(id.name(), known.iter().map(last_part)).filter(|similar| *similar != id.name()) {
            Some(similar) => format!("did you mean `{similar}`?"),
            None => did_you_mean(&name, known),
        }
    };
    Error::new(Code::NotFound, format!("no sink holds a table {id}")).with_fix(fix)
}

impl Found<'_> {
    fn to_text(&self) -> String {
        let PeekedRows { place, columns, rows } = &self.rows;
        if rows.is_empty() {
            return format!("{place} is empty");
        }
        let cell = |value: &Option<String>| match value {
            None => "NULL".to_owned(),
            Some(text) if text.chars().count() > MAX_VALUE_CHARS => format!("{text:.MAX_VALUE_CHARS$}..."),
            Some(text) => text.clone(),
        };
        let mut lines = vec![columns.clone()];
        lines.extend(rows.iter().map(|row| row.iter().map(cell).collect()));
        format!("{place}\n{}", columns::align(&lines))
    }
}

fn to_json(found: &[Found]) -> String {
    let entry = |Found { sink, table, rows }: &Found| json!({ "sink": sink, "table": table.to_string(), "columns": rows.columns, "rows": rows.rows });
    format!("{:#}", json!({ "tables": found.iter().map(entry).collect::<Vec<_>>() }))
}
