//! Which sink gets which table, and in what shape.

mod policy;
mod shape;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Error, Event, Problem, Result, Severity, SinkTable, TableId, TableSchema, closest};
use serde::{Deserialize, Serialize};

use crate::config::{Pipeline, SinkBlock};
pub use policy::{Behavior, Policy};
use policy::{Kind, Verdict};
use shape::{Evolution, Shape};

/// The tables that the user has asked to be copied again.
pub type Renewed = BTreeSet<TableId>;

#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Every table that has ever been captured, as it last was.
    tables: BTreeMap<TableId, Arc<TableSchema>>,
    captured: BTreeSet<TableId>,
    /// By the sink's key.
    shapes: BTreeMap<String, BTreeMap<TableId, Shape>>,
}

/// A plan as a checkpoint holds it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StoredPlan {
    tables: Vec<Arc<TableSchema>>,
    pub captured: BTreeSet<TableId>,
    /// A shape that is the same as its table is left out.
    sinks: BTreeMap<String, Vec<(TableId, Option<Shape>)>>,
}

impl Plan {
    pub fn restore(stored: &StoredPlan) -> Self {
        let tables: BTreeMap<_, _> = stored.tables.iter().map(|table| (table.id.clone(), table.clone())).collect();
        let shape = |(id, shape): &(TableId, Option<Shape>)| {
            Some((id.clone(), shape.clone().or_else(|| tables.get(id).map(Shape::same_as))?))
        };
        let shapes =
            stored.sinks.iter().map(|(key, shapes)| (key.clone(), shapes.iter().filter_map(shape).collect())).collect();
        Self { tables, captured: stored.captured.clone(), shapes }
    }

    pub fn store(&self) -> StoredPlan {
        let shape = |(id, shape): (&TableId, &Shape)| {
            (id.clone(), (self.tables.get(id) != Some(&shape.output)).then(|| shape.clone()))
        };
        StoredPlan {
            tables: self.tables.values().cloned().collect(),
            captured: self.captured.clone(),
            sinks: self.shapes.iter().map(|(key, shapes)| (key.clone(), shapes.iter().map(shape).collect())).collect(),
        }
    }

    /// What is wrong with giving these tables to the file's sinks, after this plan.
    pub fn problems(&self, pipeline: &Pipeline, tables: &[Arc<TableSchema>], renewed: &Renewed) -> Vec<Problem> {
        // Once a pipeline has run, tables come and go with no edit of the file, and that must not stop it.
        let severity = if self.tables.is_empty() { Severity::Error } else { Severity::Warning };
        let mistake = |message: String| Problem { severity, ..Problem::error(message) };
        let names: Vec<String> = tables.iter().map(|table| table.id.to_string()).collect();
        let mut problems = Vec::new();
        for sink in &pipeline.sinks {
            let patterns = sink.tables.iter().flat_map(|selector| selector.patterns());
            for pattern in
                patterns.filter(|pattern| !tables.is_empty() && !tables.iter().any(|table| pattern.matches(&table.id)))
            {
                let mut problem =
                    mistake(format!("`{}` matches none of the source's tables", pattern.text)).at(sink.place);
                problem.fix = closest(&pattern.text, names.iter().map(String::as_str))
                    .map(|name| format!("did you mean `{name}`?"));
                problems.push(problem);
            }
            let is_halfway =
                |id: &&TableId| self.captured.contains(id) && self.shape(sink, id).is_none() && !renewed.contains(id);
            for id in tables
                .iter()
                .map(|table| &table.id)
                .filter(|id| sink.takes(id) && sink.config.keeps_history())
                .filter(is_halfway)
            {
                let problem = Problem::error(format!(
                    "the {} sink would get the changes of {id} without its earlier rows",
                    sink.key
                ));
                problems.push(
                    problem
                        .at(sink.place)
                        .fix(format!("`pipeline resnapshot FILE {id}` copies it again, to every sink")),
                );
            }
        }
        for table in tables.iter().filter(|table| !pipeline.sinks.iter().any(|sink| sink.takes(&table.id))) {
            let problem = mistake(format!("no sink takes table {}", table.id)).at(pipeline.sinks[0].place);
            problems.push(problem.fix("add it to a sink's `tables`, or to the source's `tables.exclude`"));
        }
        problems
    }

    /// The plan for the source's tables as they are now.
    pub fn next(&self, pipeline: &Pipeline, tables: &[Arc<TableSchema>], renewed: &Renewed) -> Result<Self> {
        let mut next = Self {
            tables: self.tables.clone(),
            captured: tables.iter().map(|table| table.id.clone()).collect(),
            ..Self::default()
        };
        next.tables.extend(tables.iter().map(|table| (table.id.clone(), table.clone())));
        for sink in &pipeline.sinks {
            let mut shapes = self.shapes.get(&sink.key).cloned().unwrap_or_default();
            shapes.retain(|id, _| !next.captured.contains(id));
            let evolution =
                Evolution { policy: &sink.policy, can_retype: &|from, to| sink.config.can_retype(from, to) };
            for table in tables.iter().filter(|table| sink.takes(&table.id)) {
                let shape = match self
                    .shape(sink, &table.id)
                    .zip(self.tables.get(&table.id))
                    .filter(|_| !renewed.contains(&table.id))
                {
                    Some((shape, old)) if old == table => shape.clone(),
                    Some((shape, old)) => shape.evolve(old, table, &evolution)?,
                    None => Shape::same_as(table),
                };
                shapes.insert(table.id.clone(), shape);
            }
            next.shapes.insert(sink.key.clone(), shapes);
        }
        Ok(next)
    }

    fn shape(&self, sink: &SinkBlock, table: &TableId) -> Option<&Shape> {
        self.shapes.get(&sink.key)?.get(table)
    }

    pub fn sink_tables(&self, sink: &SinkBlock, renewed: &Renewed) -> Vec<SinkTable> {
        let table =
            |id| Some(SinkTable { schema: self.shape(sink, id)?.output.clone(), is_renewed: renewed.contains(id) });
        self.captured.iter().filter_map(table).collect()
    }

    /// The event as this sink gets it, if it does.
    pub fn route(&self, sink: &SinkBlock, event: &Event) -> Result<Option<Event>> {
        let id = &event.schema().id;
        let Some(shape) = self.shape(sink, id) else { return Ok(None) };
        let schema = shape.output.clone();
        let (kind, done, event) = match event {
            Event::Changes(batch) => return Ok(Some(Event::Changes(shape.fit(batch)?))),
            Event::RecopyStarted(_) => return Ok(Some(Event::RecopyStarted(schema))),
            Event::TruncateSkipped(_) => return Ok(Some(Event::TruncateSkipped(schema))),
            Event::RecopyEnded(_) => return Ok(Some(Event::RecopyEnded(schema))),
            Event::Truncate { time, .. } => (Kind::TruncateTable, "truncated", Event::Truncate { schema, time: *time }),
            Event::Dropped(_) => (Kind::DropTable, "dropped", Event::Dropped(schema)),
        };
        match sink.policy.verdict(kind) {
            Verdict::Apply => Ok(Some(event)),
            Verdict::Skip => {
                tracing::warn!("{id} has been {done}, and the {} sink is set to keep its rows", sink.key);
                Ok((kind == Kind::TruncateTable).then(|| Event::TruncateSkipped(shape.output.clone())))
            }
            Verdict::Stop => Err(Error::fatal(format!(
                "{id} has been {done}, and `schema.change.behavior` is exception. Choose another behavior to go on"
            ))),
        }
    }
}
