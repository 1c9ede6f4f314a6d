//! `run --dry-run`: the plan and some rows, with nothing created or changed anywhere.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use indicatif::HumanCount;
use pipeline_api::{Event, Output, Problem, Result, Severity, SinkTable, TableId, UnreadableRecord};
use pipeline_formats::ObjectWriter;
use serde::Serialize;
use serde_json::value::RawValue;

use super::report::{self, PlainFormat};
use super::{Exit, show};
use pipeline_plan::config::{Document, Pipeline};
use pipeline_runtime::engine::{self, Inspected, OnEdit};
use pipeline_flow::{Flow};

/// Of each table, since a filter may pass few of them.
const ROWS_READ: usize = 200;
const ROWS_SHOWN: usize = 3;

#[derive(Default, Serialize)]
struct Report {
    pipeline: String,
    sources: Vec<SourceTable>,
    outputs: Vec<OutputTable>,
    actions: Vec<String>,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct SourceTable {
    table: String,
    estimated_rows: Option<u64>,
    read_by: Vec<String>,
    /// Whether some sink takes it.
    delivered: bool,
}

#[derive(Serialize)]
struct OutputTable {
    sink: String,
    table: String,
    from: Vec<String>,
    columns: Vec<String>,
    key: Vec<String>,
    sample: Vec<Box<RawValue>>,
}

struct Sampler {
    flow: Flow,
    /// By sink and table.
    rows: BTreeMap<(usize, TableId), Vec<Box<RawValue>>>,
}

impl Sampler {
    fn collect(&mut self) -> Result<()> {
        for pipeline_flow::SinkEvent { sink, event } in self.flow.outbox.drain(..).flat_map(|delivery| delivery.events) {
            let Event::Changes(batch) = event else { continue };
            let shown = self.rows.entry((sink, batch.schema.id.clone())).or_default();
            let writer = ObjectWriter::new(&batch, 0..batch.schema.columns.len());
            for row in batch.iter().filter_map(|change| change.new).take(ROWS_SHOWN - shown.len()) {
                let mut json = Vec::new();
                writer.write(Some(row), &mut json);
                shown.push(serde_json::from_slice(&json)?);
            }
        }
        Ok(())
    }

    async fn sample(&mut self, pipeline: &Pipeline) -> Result<()> {
        let tables: Vec<TableId> = self
            .flow
            .plan
            .captured
            .iter()
            .filter(|id| self.flow.plan.table_plans.get(id).is_some_and(|lane| !lane.is_provisional))
            .cloned()
            .collect();
        // As in a snapshot, the watermarks stand still.
        self.flow.observe_source(&[], |_| true, std::time::Instant::now());
        pipeline.source.sample(&tables, ROWS_READ, self).await?;
        self.flow.end_input();
        self.flow.work_until_idle()?;
        self.collect()
    }
}

#[async_trait]
impl Output for Sampler {
    async fn emit(&mut self, event: Event) -> Result<()> {
        self.flow.accept(&event).and_then(|()| self.collect())
    }

    async fn reject(&mut self, record: UnreadableRecord) -> Result<()> {
        self.flow.reject(record)
    }
}

async fn examine(pipeline: &Arc<Pipeline>, on_edit: OnEdit, report: &mut Report) -> Result<()> {
    let Inspected { problems, found, plan, renewal, actions, .. } =
        engine::inspect_as_stored(pipeline, on_edit).await?;
    let soften = |problem: Problem| match problem.is_about_writing && problem.is_error() {
        true => Problem {
            severity: Severity::Note,
            message: format!("a real run would stop here: {}", problem.message),
            ..problem
        },
        false => problem,
    };
    (report.problems, report.actions) = (problems.into_iter().map(soften).collect(), actions);
    if report.problems.iter().any(Problem::is_error) {
        return Ok(());
    }
    if !pipeline.source.is_stateless() {
        report.actions.extend(renewal.copies(&plan.topology).map(|id| format!("copy {id} again")));
        report.actions.extend(renewal.states.iter().map(|name| format!("reset the state of {name}")));
        report.actions.extend(
            pipeline
                .state
                .local()
                .filter(|folder| !folder.exists())
                .map(|folder| format!("create the state folder {}", folder.display())),
        );
    }
    for table in &found {
        let stream = &plan.topology.streams[&table.schema.id];
        let read_by = stream.readers.iter().map(|(index, _)| pipeline.operators[*index].title()).collect();
        let delivered = stream.targets.iter().any(|target| !plan.topology.targets[target].sinks.is_empty());
        report.sources.push(SourceTable {
            table: table.schema.id.to_string(),
            estimated_rows: table.estimated_rows,
            read_by,
            delivered,
        });
    }
    let mut sampler = Sampler {
        flow: Flow::transient(pipeline.clone(), plan, pipeline_flow::Timeline::of(pipeline.source.properties()))?,
        rows: BTreeMap::new(),
    };
    let outcome = sampler.sample(pipeline).await;
    for (index, sink) in pipeline.sinks.iter().enumerate() {
        for SinkTable { schema, origins, .. } in sampler.flow.plan.sink_tables(sink) {
            report.outputs.push(OutputTable {
                sink: sink.key.clone(),
                table: schema.id.to_string(),
                from: origins.iter().map(TableId::to_string).collect(),
                columns: schema.columns.iter().map(|column| format!("{} {}", column.name, column.ty)).collect(),
                key: schema.key_columns().map(|column| column.name.clone()).collect(),
                sample: sampler.rows.remove(&(index, schema.id.clone())).unwrap_or_default(),
            });
        }
    }
    outcome
}

impl Report {
    fn text(&self) -> String {
        let mut lines = vec![format!("pipeline {} would read", self.pipeline)];
        for SourceTable { table, estimated_rows, read_by, delivered } in &self.sources {
            let rows = estimated_rows
                .filter(|rows| *rows > 0)
                .map(|rows| format!(", about {} rows", HumanCount(rows)))
                .unwrap_or_default();
            let readers = if read_by.is_empty() { String::new() } else { format!(", for {}", read_by.join(" and ")) };
            lines.push(format!("  {table}{rows}{readers}{}", if *delivered { "" } else { "; no sink takes it" }));
        }
        lines.push("\nand write".to_owned());
        for OutputTable { sink, table, from, columns, key, sample } in &self.outputs {
            let from = if *from == [table.clone()] { String::new() } else { format!(", from {}", from.join(", ")) };
            let key = if key.is_empty() { "no key".to_owned() } else { format!("key {}", key.join(", ")) };
            lines.push(format!("  {table} to {sink}{from}\n    {}; {key}", columns.join(", ")));
            lines.extend(sample.iter().map(|row| format!("    {:.400}", row.get())));
        }
        lines.push(
            if self.actions.is_empty() { "\nIt would create and alter nothing." } else { "\nIt would first" }
                .to_owned(),
        );
        lines.extend(self.actions.iter().map(|action| format!("  {action}")));
        lines.join("\n")
    }
}

pub async fn execute(
    file: &Path,
    document: &Document,
    pipeline: &Arc<Pipeline>,
    on_edit: OnEdit,
    format: PlainFormat,
) -> Exit {
    let mut report = Report { pipeline: pipeline.name.clone(), ..Report::default() };
    let outcome = examine(pipeline, on_edit, &mut report).await;
    report.problems.extend(outcome.err().map(Problem::from));
    let exit = if report.problems.iter().any(Problem::is_error) { Exit::Failure } else { Exit::Success };
    if format == PlainFormat::Json {
        report.problems = report::named(file, &document.review(report.problems));
        report::print(&serde_json::to_string(&report).unwrap_or_default());
    } else {
        if !report.outputs.is_empty() {
            report::print(&report.text());
        }
        show(file, document, report.problems);
    }
    exit
}
