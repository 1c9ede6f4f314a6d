//! `run --dry-run`: the plan and some rows, with nothing created or changed anywhere.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use pipeline_api::{
    Event, FoundTable, Output, Problem, Result, Severity, SinkTable, SourceState, TableId, UnreadableRecord, counted,
};
use pipeline_flow::{Flow, SinkEvent, Timeline};
use pipeline_formats::ObjectWriter;
use pipeline_plan::config::{Document, Pipeline};
use pipeline_plan::plan::{Plan, Renewal};
use pipeline_runtime::recovery::{Inspected, OnEdit, inspect_as_stored};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::cli::exit::Exit;
use crate::cli::output::logging;
use crate::cli::output::report::{self, PlainFormat};

/// More rows of each table are read than shown, since a filter may pass few of them.
const ROWS_READ: usize = 200;
const ROWS_SHOWN: usize = 3;

#[derive(Default, Serialize)]
struct Report {
    pipeline: String,
    sources: Vec<SourceTable>,
    outputs: Vec<OutputTable>,
    actions: Vec<String>,
    #[serde(skip)]
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct JsonReport {
    #[serde(flatten)]
    report: Report,
    problems: Vec<serde_json::Value>,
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

/// Takes the source's sample through the flow, and keeps the first rows that each sink would get.
struct Sampler {
    flow: Flow,
    /// The rows as JSON, by the sink's index and the table.
    rows: BTreeMap<(usize, TableId), Vec<Box<RawValue>>>,
}

impl Sampler {
    async fn sample(&mut self, pipeline: &Pipeline, saved: Option<&SourceState>) -> Result<()> {
        let plan = &self.flow.plan;
        let can_run = |id: &&TableId| plan.table_plans.get(id).is_some_and(|table| !table.is_provisional);
        let tables: Vec<TableId> = plan.history.captured.iter().filter(can_run).cloned().collect();

        // As in a snapshot, the watermarks stand still.
        self.flow.observe_source(&[], |_| true, Instant::now());
        pipeline.source.sample(&tables, saved, ROWS_READ, self).await?;
        self.flow.end_input();
        self.flow.work_until_idle()?;
        self.collect_rows()
    }

    fn collect_rows(&mut self) -> Result<()> {
        for SinkEvent { sink, event } in self.flow.outbox.drain(..).flat_map(|delivery| delivery.events) {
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

    fn into_outputs(mut self, pipeline: &Pipeline) -> Vec<OutputTable> {
        let mut outputs = Vec::new();
        for (index, sink) in pipeline.sinks.iter().enumerate() {
            for SinkTable { schema, origins, .. } in self.flow.plan.sink_tables(sink) {
                outputs.push(OutputTable {
                    sink: sink.key.clone(),
                    table: schema.id.to_string(),
                    from: origins.iter().map(TableId::to_string).collect(),
                    columns: schema.columns.iter().map(|column| format!("{} {}", column.name, column.ty)).collect(),
                    key: schema.key_columns().map(|column| column.name.clone()).collect(),
                    sample: self.rows.remove(&(index, schema.id.clone())).unwrap_or_default(),
                });
            }
        }
        outputs
    }
}

#[async_trait]
impl Output for Sampler {
    async fn emit(&mut self, event: Event) -> Result<()> {
        self.flow.accept(&event)?;
        self.collect_rows()
    }

    async fn reject(&mut self, record: UnreadableRecord) -> Result<()> {
        self.flow.reject(record)
    }
}

impl SourceTable {
    fn new(pipeline: &Pipeline, plan: &Plan, found: &FoundTable) -> Self {
        let stream = &plan.topology.streams[&found.schema.id];
        Self {
            table: found.schema.id.to_string(),
            estimated_rows: found.estimated_rows,
            read_by: stream.reading_steps().map(|step| step.title(pipeline)).collect(),
            delivered: stream.targets.iter().any(|target| !plan.topology.targets[target].sinks.is_empty()),
        }
    }

    fn to_line(&self) -> String {
        let mut line = format!("  {}", self.table);
        if let Some(rows) = self.estimated_rows.filter(|rows| *rows > 0) {
            line += &format!(", about {}", counted(rows, "row"));
        }
        if !self.read_by.is_empty() {
            line += &format!(", for {}", self.read_by.join(" and "));
        }
        if !self.delivered {
            line += "; no sink takes it";
        }
        line
    }
}

impl OutputTable {
    fn to_lines(&self) -> String {
        let Self { sink, table, from, columns, key, sample } = self;
        let from = if *from == [table.clone()] { String::new() } else { format!(", from {}", from.join(", ")) };
        let key = if key.is_empty() { "no key".to_owned() } else { format!("key {}", key.join(", ")) };
        let mut lines = format!("  {table} to {sink}{from}\n    {}; {key}", columns.join(", "));
        for row in sample {
            lines += &format!("\n    {:.400}", row.get());
        }
        lines
    }
}

impl Report {
    /// Fills the report as far as it can, even if this ends in an error.
    async fn fill(&mut self, pipeline: &Arc<Pipeline>, on_edit: OnEdit) -> Result<()> {
        let Inspected { problems, found, plan, renewal, actions, saved, .. } =
            inspect_as_stored(pipeline, on_edit).await?;
        self.problems = problems.into_iter().map(soften_if_about_writing).collect();
        self.actions = actions;
        if self.problems.iter().any(Problem::is_error) {
            return Ok(());
        }

        let source = pipeline.source.properties();
        if !source.is_stateless() {
            self.add_state_actions(pipeline, &plan, &renewal);
        }
        self.sources = found.iter().map(|table| SourceTable::new(pipeline, &plan, table)).collect();

        let flow = Flow::transient(pipeline.clone(), plan, Timeline::of(source))?;
        let mut sampler = Sampler { flow, rows: BTreeMap::new() };
        let outcome = sampler.sample(pipeline, saved.as_ref()).await;
        self.outputs = sampler.into_outputs(pipeline);
        outcome
    }

    fn add_state_actions(&mut self, pipeline: &Pipeline, plan: &Plan, renewal: &Renewal) {
        self.actions.extend(renewal.resnapshots(&plan.topology).map(|id| format!("copy {id} again")));
        self.actions.extend(renewal.states.iter().map(|name| format!("reset the state of {name}")));
        if let Some(folder) = pipeline.state.local()
            && !folder.exists()
        {
            self.actions.push(format!("create the state folder {}", folder.display()));
        }
    }

    fn to_text(&self) -> String {
        let mut lines = vec![format!("pipeline {} would read", self.pipeline)];
        lines.extend(self.sources.iter().map(SourceTable::to_line));
        lines.push("\nand write".to_owned());
        lines.extend(self.outputs.iter().map(OutputTable::to_lines));

        let heading = if self.actions.is_empty() { "It would create and alter nothing." } else { "It would first" };
        lines.push(format!("\n{heading}"));
        lines.extend(self.actions.iter().map(|action| format!("  {action}")));
        lines.join("\n")
    }
}

/// A dry run needs no right but to read, so an error that concerns only writing becomes a note.
fn soften_if_about_writing(problem: Problem) -> Problem {
    if !problem.is_about_writing || !problem.is_error() {
        return problem;
    }
    let message = format!("a real run would stop here: {}", problem.message);
    Problem { severity: Severity::Note, message, ..problem }
}

pub async fn execute(
    file: &Path,
    document: &Document,
    pipeline: Arc<Pipeline>,
    on_edit: OnEdit,
    format: PlainFormat,
) -> Exit {
    let mut report = Report { pipeline: pipeline.name.clone(), ..Report::default() };
    if let Err(error) = report.fill(&pipeline, on_edit).await {
        report.problems.push(error.into());
    }
    let exit = if report.problems.iter().any(Problem::is_error) { Exit::Failure } else { Exit::Success };

    if format == PlainFormat::Json {
        let problems = report::to_json(file, &document.review(std::mem::take(&mut report.problems)));
        report::print(&serde_json::to_string(&JsonReport { report, problems }).unwrap_or_default());
    } else {
        if !report.outputs.is_empty() {
            report::print(&report.to_text());
        }
        logging::print_problems(file, document, report.problems);
    }
    exit
}
