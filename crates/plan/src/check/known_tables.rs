//! The source's tables, as far as they are known without a server.

use std::path::Path;
use std::sync::Arc;

use pipeline_api::{Declared, FoundTable, Pattern, Problem, TableId, TableSchema};

use super::schema_file::SchemaFile;
use crate::config::Pipeline;
use crate::plan::{History, Knowledge, Plan, PlanInputs, Topology};

pub struct KnownTables {
    pub ids: Vec<TableId>,
    /// The tables whose columns are known too.
    pub found: Vec<FoundTable>,
    pub knowledge: Knowledge,
}

impl KnownTables {
    /// Gathers the tables from the pipeline's file, and from the schema file beside it.
    pub fn offline(pipeline: &Pipeline, file: &Path, problems: &mut Vec<Problem>) -> Self {
        let mut known = Self { ids: Vec::new(), found: Vec::new(), knowledge: Knowledge::Complete };
        match pipeline.source.declared() {
            Declared::Tables(tables) => {
                for schema in tables {
                    known.add(schema);
                }
            }
            Declared::Patterns { .. } => known.add_selected_tables(pipeline, file, problems),
        }
        if !pipeline.is_complete {
            known.knowledge = Knowledge::Doubtful;
        }
        known
    }

    /// Adds the tables that the source's patterns select: those of the schema file, and those that the file names.
    fn add_selected_tables(&mut self, pipeline: &Pipeline, file: &Path, problems: &mut Vec<Problem>) {
        let Declared::Patterns { tables, excluded, parts, place } = pipeline.source.declared() else { return };
        let is_selected = |id: &TableId| tables.matches(id) && !excluded.matches(id);

        let schema_file = SchemaFile::read(file).unwrap_or_else(|problem| {
            problems.push(problem.at(place));
            None
        });
        if let Some(schema_file) = &schema_file {
            self.found = schema_file.tables().filter(|table| is_selected(&table.schema.id)).collect();
            self.ids = self.found.iter().map(|table| table.schema.id.clone()).collect();
        }

        // Without a current schema file, a table that a rule names is taken to be among those that a wildcard matches.
        let is_current = schema_file.as_ref().is_some_and(|schema_file| schema_file.covers(tables));
        let mut patterns = Vec::from_iter(tables.patterns());
        if !is_current {
            patterns.extend(rule_patterns(pipeline));
        }
        for pattern in patterns {
            let Some(id) = pattern.literal_id(parts) else { continue };
            if !is_selected(&id) || self.ids.iter().any(|known| pattern.matches(known)) {
                continue;
            }
            if schema_file.is_some() {
                let path = SchemaFile::path(file);
                let note = Problem::note(format!("{id} is not in {}, so its columns are not checked", path.display()));
                problems.push(note.at(place).fix("`pipeline schema FILE` brings that up to date"));
            }
            self.ids.push(id);
        }

        if !is_current && !tables.patterns().iter().all(Pattern::is_literal) {
            self.knowledge = Knowledge::Literals;
        }
    }

    /// Adds a table, in place of any with the same id.
    pub fn add(&mut self, schema: Arc<TableSchema>) {
        self.ids.retain(|id| *id != schema.id);
        self.found.retain(|table| table.schema.id != schema.id);
        self.ids.push(schema.id.clone());
        if !schema.columns.is_empty() {
            self.found.push(FoundTable { schema, estimated_rows: None, old_rows_fix: None });
        }
    }

    pub fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.found.iter().map(|table| table.schema.clone()).collect()
    }

    /// The plan that a first start would make for these tables.
    pub fn plan(&self, pipeline: &Pipeline, problems: &mut Vec<Problem>) -> Plan {
        let topology = Topology::new(pipeline, &self.ids, self.knowledge, problems);
        Plan::compile(pipeline, &History::default(), topology, &self.tables(), &PlanInputs::default(), problems)
    }
}

/// The table patterns of the transforms, watermarks and operators.
fn rule_patterns(pipeline: &Pipeline) -> impl Iterator<Item = &Pattern> {
    let transforms = pipeline.transforms.iter().map(|rule| &rule.tables);
    let watermarks = pipeline.watermarks.iter().map(|rule| &rule.tables);
    let inputs = pipeline.operators.iter().flat_map(|operator| &operator.inputs).map(|input| &input.tables);
    let branches = pipeline.branches.iter().map(|rule| &rule.tables);
    transforms.chain(branches).chain(watermarks).chain(inputs).flat_map(|selector| selector.patterns())
}
