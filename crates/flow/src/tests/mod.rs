//! Seeded changes go through a plan, in batches of any size and with crashes, and a naive model says what must come out.

mod joins;
mod sequences;
mod table_joins;
mod tops;
mod windows;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;
use pipeline_api::{Change, Event, Op, Problem, Severity, text};
use pipeline_formats::{DeclaredFormat, RecordReader};
use pipeline_plan::check::KnownTables;
use pipeline_plan::config::{self, Connectors, Pipeline};
use pipeline_plan::plan::Renewal;
use pipeline_state::StateConfig;
use serde_json::json;

use crate::{Flow, OperatorSetup, SinkEvent, StoredOperators, Timeline};

/// Times are seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    id: i64,
    key: Option<i64>,
    value: Option<i64>,
    time: i64,
}

#[derive(Debug, Clone, Copy)]
struct Input {
    table: usize,
    old: Option<Row>,
    new: Option<Row>,
}

/// A table, and its old and new row as text.
type Output = (String, Option<String>, Option<String>);

const DELAY: i64 = 5;
/// With this watermark, no new row is late.
const PATIENT: &str = "watermark: {source-table: a, column: t, delay: 60s}\n";
/// Each is the longest batch, and the memory of the state.
const LIMITS: [(usize, usize); 2] = [(2, 1 << 20), (70, 60_000)];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Tables {
    Inserted,
    Keyless,
    Keyed,
}

static CONNECTORS: Connectors = Connectors {
    sources: &[("file", |options, _| Box::new(pipeline_local::FileConfig::read(options)))],
    sinks: &[("print", |_, _| Box::new(pipeline_local::Print::Lines))],
    disabled: &[],
};

fn inputs(random: &mut Rng, count: i64, tables: usize, has_updates: bool) -> Vec<Input> {
    let mut rows = vec![Vec::<Row>::new(); tables];
    let input = |id: i64| {
        let table = random.usize(..tables);
        let behind = if random.u8(..8) == 0 { 60 } else { 8 };
        let mut maybe = |most: i64| (random.u8(..10) > 0).then(|| random.i64(0..most));
        let fresh = Row { id, key: maybe(3), value: maybe(6), time: 1000 + id - random.i64(0..behind) };
        let rows = &mut rows[table];
        let old = (has_updates && !rows.is_empty() && random.u8(..5) < 2)
            .then(|| rows.remove(random.usize(rows.len().saturating_sub(12)..rows.len())));
        let new = match (old, random.u8(..3)) {
            (None, _) => Some(fresh),
            (Some(_), 0) => None,
            (Some(old), 1) => Some(Row { value: fresh.value, ..old }),
            (Some(old), _) => Some(Row { id: old.id, ..fresh }),
        };
        rows.extend(new);
        Input { table, old, new }
    };
    (0..count).map(input).collect()
}

/// The rows that a table has after these inputs, in the order of their last change.
fn final_rows(inputs: &[Input], table: usize) -> Vec<Row> {
    let mut rows = Vec::new();
    for input in inputs.iter().filter(|input| input.table == table) {
        rows.retain(|row| Some(*row) != input.old);
        rows.extend(input.new);
    }
    rows
}

fn pipeline(rules: &str, has_updates: bool) -> Arc<Pipeline> {
    pipeline_of(rules, if has_updates { Tables::Keyless } else { Tables::Inserted })
}

fn pipeline_of(rules: &str, tables: Tables) -> Arc<Pipeline> {
    let format = match tables {
        Tables::Inserted => "json",
        Tables::Keyless => "debezium-json",
        Tables::Keyed => "debezium-json, primary-keys: id",
    };
    let table =
        |name| format!("{{name: {name}, path: x, format: {format}, columns: 'id BIGINT, k INT, v INT, t TIMESTAMP'}}");
    let text =
        format!("source: {{type: file, tables: [{}, {}]}}\nsink: {{type: print}}\n{rules}", table("a"), table("b"));
    let loaded = config::read(&CONNECTORS, text, Path::new("test.yaml"), &|_| None, Severity::Error);
    assert!(!loaded.problems.iter().any(Problem::is_error), "{:?}", loaded.problems);
    loaded.pipeline.unwrap().into()
}

fn timestamp(seconds: i64) -> String {
    let mut out = Vec::new();
    text::timestamp(seconds * 1_000_000, false, &mut out);
    String::from_utf8(out).unwrap()
}

fn nullable(value: Option<i64>) -> String {
    value.map_or("NULL".to_owned(), |value| value.to_string())
}

/// The operators' state, with how many inputs and outputs came before it.
#[derive(Default)]
struct Checkpoint {
    operators: StoredOperators,
    inputs: usize,
    outputs: usize,
}

struct Run {
    flow: Flow,
    outputs: Vec<Output>,
}

impl Run {
    fn open(pipeline: &Arc<Pipeline>, state: &StateConfig, saved: &StoredOperators) -> Flow {
        let mut problems = Vec::new();
        let plan = KnownTables::offline(pipeline, Path::new(""), &mut problems).plan(pipeline, &mut problems);
        assert!(!problems.iter().any(Problem::is_error), "{problems:?}");
        let setup = OperatorSetup {
            state: state.clone(),
            partitions: None,
            timeline: Timeline::Recorded,
            saved,
            renewal: &Renewal::default(),
            previous: &Default::default(),
        };
        let mut flow = Flow::open(pipeline.clone(), plan, setup).unwrap();
        flow.observe_source(&[], |_| false, Instant::now());
        flow
    }

    /// As a source does, it gives one batch for each table.
    fn accept(&mut self, inputs: &[Input], first: usize) {
        let plan = self.flow.plan.clone();
        for (table, id) in plan.history.captured.iter().enumerate() {
            let mut reader = RecordReader::plain(plan.table_plans[id].input(), DeclaredFormat::DebeziumJson);
            for (input, sequence) in inputs.iter().zip(first as u64..).filter(|(input, _)| input.table == table) {
                let row = |row: Option<Row>| {
                    row.map(|row| json!({ "id": row.id, "k": row.key, "v": row.value, "t": timestamp(row.time) }))
                };
                let op = match (input.old, input.new) {
                    (None, _) => Op::Insert,
                    (_, None) => Op::Delete,
                    _ => Op::Update,
                };
                let record =
                    json!({ "op": char::from(op.letter()), "before": row(input.old), "after": row(input.new) });
                reader
                    .push_value(
                        record.to_string().as_bytes(),
                        Change { sequence, position: 1 + sequence / 3, ..Change::default() },
                    )
                    .unwrap();
            }
            self.flow.accept(&Event::Changes(reader.finish().unwrap())).unwrap();
        }
        self.flow.observe_source(&[], |_| false, Instant::now());
    }

    fn drain(&mut self) {
        self.flow.work_until_idle().unwrap();
        self.collect();
    }

    fn collect(&mut self) {
        for SinkEvent { event, .. } in self.flow.outbox.drain(..).flat_map(|delivery| delivery.events) {
            let Event::Changes(batch) = event else { continue };
            let columns = || batch.schema.columns.iter().zip(batch.rows.columns());
            let row = |row: Option<u32>| {
                row.map(|row| {
                    columns()
                        .map(|(column, array)| text::value(&column.ty, array, row as usize))
                        .collect::<Vec<_>>()
                        .join(" ")
                })
            };
            self.outputs
                .extend(batch.iter().map(|change| (batch.schema.id.to_string(), row(change.old), row(change.new))));
        }
    }
}

/// With `memory` of few bytes, state goes to disk. Checkpoints are taken with changes still in the queues.
fn run(
    pipeline: &Arc<Pipeline>,
    inputs: &[Input],
    random: &mut Rng,
    (longest_batch, memory): (usize, usize),
) -> Vec<Output> {
    let folder = tempfile::tempdir().unwrap();
    let state = StateConfig { memory, ..StateConfig::within(folder.path(), Default::default()) };
    let mut saved = Checkpoint::default();
    let mut run = Run { flow: Run::open(pipeline, &state, &saved.operators), outputs: Vec::new() };
    let mut next = 0;
    while next < inputs.len() {
        let end = inputs.len().min(next + random.usize(1..=longest_batch));
        run.accept(&inputs[next..end], next);
        next = end;
        if next > inputs.len() / 4 {
            run.flow.observe_loads(&Default::default());
        }
        if random.bool() {
            run.flow.work().unwrap();
            run.collect();
        }
        match random.usize(..600 / longest_batch) {
            0..3 => {
                let stored = serde_json::to_string(&run.flow.checkpoint().unwrap().stored).unwrap();
                saved = Checkpoint {
                    operators: serde_json::from_str(&stored).unwrap(),
                    inputs: next,
                    outputs: run.outputs.len(),
                };
            }
            3 => {
                run.flow = Run::open(pipeline, &state, &saved.operators);
                next = saved.inputs;
                run.outputs.truncate(saved.outputs);
            }
            _ => {}
        }
        run.drain();
    }
    run.flow.end_input();
    run.drain();
    run.outputs
}

/// The rows that a table's changes leave. It fails on an old row that is not there.
fn rows(outputs: &[Output], table: &str) -> Vec<String> {
    let mut counts = BTreeMap::<&String, usize>::new();
    for (_, old, new) in outputs.iter().filter(|(id, ..)| id == table) {
        if let Some(old) = old {
            let count = counts.entry(old).or_default();
            *count = count.checked_sub(1).unwrap_or_else(|| panic!("{old} was never given"));
        }
        new.iter().for_each(|new| *counts.entry(new).or_default() += 1);
    }
    counts.into_iter().flat_map(|(row, count)| std::iter::repeat_n(row.clone(), count)).collect()
}

fn sorted(mut rows: Vec<String>) -> Vec<String> {
    rows.sort();
    rows
}
