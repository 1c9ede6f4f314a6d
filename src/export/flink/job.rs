//! The script of the job.

use std::collections::BTreeMap;

use pipeline_api::{Declared, FlinkTable, Node, Problem, SinkTable, TableId, TableSchema};
use pipeline_expressions::Scope;
use pipeline_expressions::flink::{name, string, type_name};
use pipeline_operators::pattern::PatternRule;
use pipeline_plan::config::{Pipeline, SinkBlock, references};
use pipeline_plan::plan::{Origin, Plan};

use super::sql::{ROWTIME, column_names, create_view, interval, refusal, view_name, with_names};
use super::views::{self, Select};
use crate::export::output::Export;

/// The client properties that the script keeps. The others may hold secrets.
const KEPT_PROPERTIES: [&str; 4] = ["bootstrap.servers", "group.id", "auto.offset.reset", "transaction.timeout.ms"];
const SQL_KEYS: [&str; 9] =
    ["projection", "filter", "group-by", "aggregate", "having", "key", "on", "order-by", "measures"];

struct Job<'a> {
    pipeline: &'a Pipeline,
    plan: &'a Plan,
    statements: Vec<String>,
    problems: Vec<Problem>,
}

/// Whether the script depends on this key's value.
pub fn needs_value(key: &str) -> bool {
    match key.strip_prefix("properties.") {
        Some(property) => KEPT_PROPERTIES.contains(&property),
        None => key != "password" && !key.starts_with("state."),
    }
}

/// `root` is the file with nothing expanded.
pub fn write(pipeline: &Pipeline, root: &Node, plan: &Plan) -> Export {
    // A database's tables may not be known here, and the job would then be empty.
    let with_patterns = pipeline.sources.blocks().iter().find(|source| source.has_patterns());
    if let Some(Declared::Patterns { place, .. }) = with_patterns.map(|source| source.config.declared()) {
        let problem = Problem::error("a source other than Kafka cannot be exported")
            .at(place)
            .fix("send its tables to Kafka, and export a file that reads them there");
        return Export { text: String::new(), problems: vec![problem] };
    }

    let mut job = Job { pipeline, plan, statements: Vec::new(), problems: Vec::new() };
    job.add_settings();
    if !pipeline.branches.is_empty() {
        return job.finish();
    }
    job.note_expanded_sql(root);
    for (id, stream) in plan.topology.streams.iter().filter(|(_, stream)| stream.origin.is_source()) {
        if let Err(problem) = job.add_source(id, stream.origin) {
            job.problems.push(problem);
        }
    }
    let with_time = plan.table_plans.iter().filter(|(_, table)| table.time_column.is_some());
    let mut timed = with_time.map(|(id, _)| id.clone()).collect();
    for node in &plan.topology.operators {
        let operator = &pipeline.operators[node.index];
        match views::operator_views(pipeline, plan, operator, &node.inputs, &mut timed) {
            Ok(views) => job.statements.extend(views),
            Err(problem) => job.problems.push(Problem { place: problem.place.or(Some(operator.place)), ..problem }),
        }
    }
    job.add_sinks();
    job.finish()
}

impl Job<'_> {
    fn add_settings(&mut self) {
        let pipeline = self.pipeline;
        self.set("pipeline.name", &pipeline.name);
        self.set("table.local-time-zone", "UTC");
        self.set(
            "execution.checkpointing.interval",
            &format!("{} ms", pipeline.checkpoint_interval.as_millis().max(1000)),
        );

        for rule in &pipeline.branches {
            self.problems.push(refusal("a transform with a `name`").at(rule.name_place));
        }
        if let Some(dead_letters) = &pipeline.dead_letters {
            self.problems.push(refusal("`on-error: dead-letter`").at(dead_letters.place));
        }
        if pipeline.is_batch && !pipeline.source.properties().is_bounded {
            self.problems
                .push(refusal("`execution.runtime-mode: BATCH`").fix("set `scan.bounded.mode: latest-offset`"));
        }
    }

    fn set(&mut self, key: &str, value: &str) {
        self.statements.push(format!("SET '{key}' = {}", string(value)));
    }

    fn note_expanded_sql(&mut self, root: &Node) {
        // The conditions of a pattern stand under the names of its variables.
        let patterns = self.pipeline.operators.iter().filter_map(|operator| operator.rule_as::<PatternRule>());
        let variables = Vec::from_iter(patterns.flat_map(|rule| &rule.elements));
        let is_variable = |key: &str| variables.iter().any(|variable| variable.name == key);
        for (key, text, place) in root.texts("") {
            if (SQL_KEYS.contains(&key) || is_variable(key)) && references(text).next().is_some() {
                let note = format!("the script holds what `${{...}}` gives in `{key}`, which may be a secret");
                self.problems.push(Problem::note(note).at(place));
            }
        }
    }

    /// `computed` has the computed columns and the watermark, which follow the table's own columns.
    fn create_table(&mut self, label: &str, schema: &TableSchema, computed: Vec<String>, table: FlinkTable) {
        let mut parts = Vec::new();
        for column in &schema.columns {
            let constraint = if table.has_primary_key && !column.nullable { " NOT NULL" } else { "" };
            parts.push(format!("{} {}{constraint}", name(&column.name), type_name(&column.ty)));
        }
        parts.extend(computed);
        if table.has_primary_key {
            let key: Vec<String> = schema.key_columns().map(|column| name(&column.name)).collect();
            parts.push(format!("PRIMARY KEY ({}) NOT ENFORCED", key.join(", ")));
        }

        let options: Vec<_> =
            table.options.iter().map(|(key, value)| format!("{} = {}", string(key), string(value))).collect();
        self.statements.push(format!(
            "CREATE TABLE {label} (\n  {}\n) WITH (\n  {}\n)",
            parts.join(",\n  "),
            options.join(",\n  ")
        ));
        if !table.left_out.is_empty() {
            let note =
                format!("{label} lacks the client properties {}, which may hold secrets", table.left_out.join(", "));
            self.problems.push(Problem::note(note).fix("add those that Flink needs, in the Java client's names"));
        }
    }

    /// Adds a source's table, and the view that applies its transform.
    fn add_source(&mut self, id: &TableId, origin: Origin) -> Result<(), Problem> {
        let pipeline = self.pipeline;
        let Some(table_plan) = self.plan.table_plans.get(id) else { return Ok(()) };
        let source = pipeline.source.as_flink_export().ok_or_else(|| refusal("a source other than Kafka"))?;
        let mut table = source.flink_table(id).map_err(refusal)?;

        let output = &table_plan.output;
        let input = table_plan.transform.as_ref().map_or(output, |transform| &transform.input);
        let select = match origin.transform().map(|index| &pipeline.transforms[index]) {
            Some(transform) if transform.rule.is_soft_delete => {
                return Err(refusal("a soft delete").at(transform.place));
            }
            Some(transform) => Select::of(&transform.rule, Scope::new(pipeline.zone, &input.columns), input, output)?,
            None => Select { values: column_names(input), where_clause: String::new() },
        };

        let mut computed = Vec::new();
        let watermark = origin.watermark().map(|index| &pipeline.watermarks[index]);
        if let Some((time, rule)) = table_plan.time_column.zip(watermark) {
            if rule.max_ahead.is_some() {
                return Err(refusal("`max-ahead`").at(rule.place));
            }
            if rule.advances_when_idle {
                return Err(refusal("`advance-when-idle`").at(rule.place));
            }
            let delay = interval(rule.delay).map_err(|problem| problem.at(rule.place))?;
            computed.push(format!("{ROWTIME} AS CAST({} AS {}(3))", select.values[time], output.columns[time].ty));
            computed.push(format!("WATERMARK FOR {ROWTIME} AS {ROWTIME} - {delay}"));
            table = table.with("scan.watermark.emit.strategy", "on-event");
            if let Some(micros) = rule.idle_timeout {
                table = table.with("scan.watermark.idle-timeout", format!("{} ms", micros / 1000));
            }
        }

        let label = name(&format!("{id}$source"));
        self.create_table(&label, input, computed, table);
        let mut columns = with_names(select.values, output);
        if table_plan.time_column.is_some() {
            columns.push(ROWTIME.to_owned());
        }
        self.statements.push(create_view(&view_name(id), &columns, &format!("{label}{}", select.where_clause)));
        Ok(())
    }

    fn add_sinks(&mut self) {
        let mut inserts = String::new();
        for sink in &self.pipeline.sinks {
            for table in self.plan.sink_tables(sink) {
                match self.add_sink_table(sink, &table) {
                    Ok(insert) => inserts += &insert,
                    Err(what) => self.problems.push(refusal(what).at(sink.place)),
                }
            }
        }
        self.statements.push(format!("EXECUTE STATEMENT SET\nBEGIN\n{inserts}END"));
    }

    /// Returns the INSERT that fills the table. An error names what Flink SQL lacks.
    fn add_sink_table(&mut self, sink: &SinkBlock, table: &SinkTable) -> Result<String, String> {
        let schema = &table.schema;
        let [origin] = &table.origins[..] else { return Err(format!("the merged table {}", schema.id)) };
        let export = sink.config.as_flink_export().ok_or("a sink other than Kafka and print")?;

        let label = name(&format!("{}${}", schema.id, sink.key));
        self.create_table(&label, schema, Vec::new(), export.flink_table(table)?);
        Ok(format!("INSERT INTO {label} SELECT {} FROM {};\n", column_names(schema).join(", "), view_name(origin)))
    }

    fn finish(self) -> Export {
        let statements: Vec<String> = self.statements.iter().map(|statement| format!("{statement};")).collect();
        let heading = format!("-- Pipeline {}, for Flink 2.2 with its Kafka connector.", self.pipeline.name);
        // A sink that cannot be exported is named once, however many tables it has.
        let unique: BTreeMap<_, _> =
            self.problems.into_iter().map(|problem| (problem.message.clone(), problem)).collect();
        Export { text: format!("{heading}\n{}", statements.join("\n\n")), problems: unique.into_values().collect() }
    }
}
