//! A pipeline as one Flink SQL job: a table for each topic, a view for each rule, and an INSERT for each sink's table.

use std::collections::BTreeMap;

use pipeline_api::{Declared, FlinkTable, Node, Problem, TableId, TableSchema};
use pipeline_expressions::flink::{name, string, type_name};

use super::flink_rules::{self, ROWTIME, interval};
use pipeline_plan::config::{Pipeline, references};
use pipeline_plan::plan::{Origin, Plan};

pub type Written = Result<String, Problem>;

pub fn refusal(what: impl std::fmt::Display) -> Problem {
    Problem::error(format!("Flink SQL cannot do the same as {what}")).fix("leave that out of the file that is exported")
}

/// What a view of this table is called.
pub fn view(id: &TableId) -> String {
    name(&id.to_string())
}

pub fn column_names(schema: &TableSchema) -> Vec<String> {
    schema.names().map(name).collect()
}

struct Job<'a> {
    pipeline: &'a Pipeline,
    plan: &'a Plan,
    statements: Vec<String>,
    problems: Vec<Problem>,
}

/// Whether the script depends on this key's value. Most client properties are left out of it.
pub fn needs_value(key: &str, _: &str) -> bool {
    let kept = ["bootstrap.servers", "group.id", "auto.offset.reset", "transaction.timeout.ms"];
    let is_left_out = key == "password" || key.starts_with("state.");
    key.strip_prefix("properties.").map_or(!is_left_out, |name| kept.contains(&name))
}

/// The script is of use only if no problem is an error.
pub fn write(pipeline: &Pipeline, root: &Node, plan: &Plan) -> (String, Vec<Problem>) {
    // A database's tables may not be known here, and the job would then be empty.
    if let Declared::Patterns { place, .. } = pipeline.source.declared() {
        let problem = Problem::error("a source other than Kafka cannot be exported").at(place);
        return (String::new(), vec![problem.fix("send its tables to Kafka, and export a file that reads them there")]);
    }
    let mut job = Job { pipeline, plan, statements: Vec::new(), problems: Vec::new() };
    let settings = [
        ("pipeline.name", pipeline.name.clone()),
        ("table.local-time-zone", "UTC".to_owned()),
        ("execution.checkpointing.interval", format!("{} ms", pipeline.checkpoint_interval.as_millis().max(1000))),
    ];
    job.statements.extend(settings.map(|(key, value)| format!("SET '{key}' = {}", string(&value))));
    job.problems.extend(pipeline.dead_letters.iter().map(|(_, place)| refusal("`on-error: dead-letter`").at(*place)));
    job.problems.extend(
        (pipeline.is_batch && !pipeline.source.is_bounded())
            .then(|| refusal("`execution.runtime-mode: BATCH`").fix("set `scan.bounded.mode: latest-offset`")),
    );
    for (key, text, place) in root.texts("") {
        let is_sql = matches!(key, "projection" | "filter" | "group-by" | "aggregate" | "having" | "key");
        let note = Problem::note(format!("the script holds what `${{...}}` gives in `{key}`, which may be a secret"));
        job.problems.extend((is_sql && references(text).next().is_some()).then(|| note.at(place)));
    }
    for (id, stream) in &plan.topology.streams {
        if let Origin::Source { transform, watermark } = stream.origin {
            let outcome = job.source(id, transform, watermark);
            job.problems.extend(outcome.err());
        }
    }
    for (index, inputs) in &plan.topology.operators {
        let operator = &pipeline.operators[*index];
        match flink_rules::operator(pipeline, plan, operator, inputs) {
            Ok(views) => job.statements.extend(views),
            Err(problem) => job.problems.push(Problem { place: problem.place.or(Some(operator.place)), ..problem }),
        }
    }
    let inserts = job.sinks();
    job.statements.push(format!("EXECUTE STATEMENT SET\nBEGIN\n{inserts}END"));
    let script = job.statements.iter().map(|statement| format!("{statement};")).collect::<Vec<_>>().join("\n\n");
    (format!("-- Pipeline {}, for Flink 2.2 with its Kafka connector.\n{script}", pipeline.name), job.problems)
}

impl Job<'_> {
    fn create_table(&mut self, label: &str, schema: &TableSchema, more: Vec<String>, table: FlinkTable) {
        let required = |nullable: bool| if nullable || !table.has_primary_key { "" } else { " NOT NULL" };
        let columns = schema
            .columns
            .iter()
            .map(|column| format!("{} {}{}", name(&column.name), type_name(&column.ty), required(column.nullable)));
        let key = schema.key_columns().map(|column| name(&column.name)).collect::<Vec<_>>().join(", ");
        let parts: Vec<_> = columns
            .chain(more)
            .chain(table.has_primary_key.then(|| format!("PRIMARY KEY ({key}) NOT ENFORCED")))
            .collect();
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

    fn source(&mut self, id: &TableId, transform: Option<usize>, watermark: Option<usize>) -> Result<(), Problem> {
        let (pipeline, Some(lane)) = (self.pipeline, self.plan.table_plans.get(id)) else { return Ok(()) };
        let mut table = pipeline.source.flink_table(id).map_err(refusal)?;
        let input = lane.transform.as_ref().map_or(&lane.output, |transform| &transform.input);
        let label = name(&format!("{id}$source"));
        let (mut columns, filter) = match transform.map(|index| &pipeline.transforms[index]) {
            Some(rule) if rule.rule.is_soft_delete => return Err(refusal("a soft delete").at(rule.place)),
            Some(rule) => flink_rules::select_list(&rule.rule, pipeline.zone, (input, &[]), &lane.output)?,
            None => (column_names(input), String::new()),
        };
        let mut more = Vec::new();
        if let Some((time, rule)) = lane.time_column.zip(watermark.map(|index| &pipeline.watermarks[index])) {
            if rule.max_ahead.is_some() {
                return Err(refusal("`max-ahead`").at(rule.place));
            }
            more.push(format!("{ROWTIME} AS CAST({} AS {}(3))", columns[time], lane.output.columns[time].ty));
            more.push(format!(
                "WATERMARK FOR {ROWTIME} AS {ROWTIME} - {}",
                interval(rule.delay).map_err(|problem| problem.at(rule.place))?
            ));
            table.options.insert("scan.watermark.emit.strategy".to_owned(), "on-event".to_owned());
            table.options.extend(
                rule.idle_timeout
                    .map(|micros| ("scan.watermark.idle-timeout".to_owned(), format!("{} ms", micros / 1000))),
            );
        }
        columns = flink_rules::named(columns, &lane.output, lane.time_column.is_some());
        self.create_table(&label, input, more, table);
        self.statements.push(flink_rules::create_view(&view(id), &columns, &format!("{label}{filter}")));
        Ok(())
    }

    fn sinks(&mut self) -> String {
        let mut inserts = String::new();
        for sink in &self.pipeline.sinks {
            for planned in self.plan.sink_tables(sink) {
                let schema = &planned.schema;
                let label = name(&format!("{}${}", planned.schema.id, sink.key));
                let table = match &planned.origins[..] {
                    [origin] => sink.config.flink_table(&planned).map(|table| (table, origin)),
                    _ => Err(format!("the merged table {}", schema.id)),
                };
                match table {
                    Ok((table, origin)) => {
                        self.create_table(&label, schema, Vec::new(), table);
                        inserts += &format!(
                            "INSERT INTO {label} SELECT {} FROM {};\n",
                            column_names(schema).join(", "),
                            view(origin)
                        );
                    }
                    Err(what) => self.problems.push(refusal(what).at(sink.place)),
                }
            }
        }
        // A sink that cannot be exported is named once.
        let unique: BTreeMap<_, _> =
            self.problems.drain(..).map(|problem| (problem.message.clone(), problem)).collect();
        self.problems.extend(unique.into_values());
        inserts
    }
}
