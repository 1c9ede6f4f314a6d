//! What can be told of a file with no server in reach.

mod against;
mod schema_file;

use std::path::Path;
use std::sync::Arc;

use pipeline_api::{Declared, FoundTable, Problem, Selector, TableId, TableSchema};

use crate::config::Pipeline;
use crate::plan::{PlanInputs, Knowledge, Topology, Plan};
pub use against::{Finding, compare};
pub use schema_file::SchemaFile;

/// The source's tables, as far as they are known.
pub struct Known {
    pub ids: Vec<TableId>,
    /// Those whose columns are known too.
    pub found: Vec<FoundTable>,
    pub knowledge: Knowledge,
}

impl Known {
    /// From the file, and from the schema file beside it.
    pub fn offline(pipeline: &Pipeline, file: &Path, problems: &mut Vec<Problem>) -> Self {
        let mut known = Self { ids: Vec::new(), found: Vec::new(), knowledge: Knowledge::Complete };
        match pipeline.source.declared() {
            Declared::Tables(tables) => tables.into_iter().for_each(|schema| known.add(schema)),
            Declared::Patterns { tables, excluded, parts, place } => {
                let takes = |id: &TableId| tables.matches(id) && !excluded.matches(id);
                let schemas = SchemaFile::read(file).unwrap_or_else(|problem| {
                    problems.push(problem.at(place));
                    None
                });
                let is_current = schemas.as_ref().is_some_and(|schemas| schemas.covers(tables));
                known.found =
                    schemas.iter().flat_map(SchemaFile::tables).filter(|table| takes(&table.schema.id)).collect();
                known.ids = known.found.iter().map(|table| table.schema.id.clone()).collect();
                let is_literal = tables.patterns().iter().all(|pattern| pattern.is_literal());
                let rules = pipeline
                    .transforms
                    .iter()
                    .map(|rule| &rule.tables)
                    .chain(pipeline.watermarks.iter().map(|rule| &rule.tables));
                let rules = rules
                    .chain(pipeline.operators.iter().flat_map(|operator| &operator.inputs).map(|input| &input.tables));
                for pattern in
                    tables.patterns().iter().chain(rules.filter(|_| !is_current).flat_map(Selector::patterns))
                {
                    let id = pattern
                        .literal_id(parts)
                        .filter(|id| takes(id) && !known.ids.iter().any(|known| pattern.matches(known)));
                    if let Some(id) = id.as_ref().filter(|_| schemas.is_some()) {
                        let note = Problem::note(format!(
                            "{id} is not in {}, so its columns are not checked",
                            SchemaFile::path(file).display()
                        ));
                        problems.push(note.at(place).fix("`pipeline schema FILE` brings that up to date"));
                    }
                    known.ids.extend(id);
                }
                known.knowledge = if is_literal || is_current { Knowledge::Complete } else { Knowledge::Literals };
            }
        }
        if !pipeline.is_whole {
            known.knowledge = Knowledge::Doubtful;
        }
        known
    }

    /// It replaces a table with its id.
    pub fn add(&mut self, schema: Arc<TableSchema>) {
        self.ids.retain(|id| *id != schema.id);
        self.found.retain(|table| table.schema.id != schema.id);
        self.ids.push(schema.id.clone());
        self.found.push(FoundTable { schema, estimated_rows: None, old_rows_fix: None });
    }

    pub fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.found.iter().map(|table| table.schema.clone()).collect()
    }

    /// The plan of a first start.
    pub fn plan(&self, pipeline: &Pipeline, problems: &mut Vec<Problem>) -> Plan {
        let topology = Topology::new(pipeline, &self.ids, self.knowledge, problems);
        Plan::default().next(pipeline, topology, &self.tables(), &PlanInputs::default(), problems)
    }
}
