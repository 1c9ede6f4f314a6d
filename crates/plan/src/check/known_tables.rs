//! The source's tables, as far as they are known without a server.

use std::path::Path;
use std::sync::Arc;

use pipeline_api::{Declared, FoundTable, Pattern, Problem, TableId, TableSchema};
use pipeline_sources::SourceBlock;

use super::schema_file::SchemaFile;
use crate::config::Pipeline;
use crate::plan::{History, Knowledge, Plan, PlanInputs, Topology};

pub struct KnownTables {
    pub ids: Vec<TableId>,
    /// The tables whose columns are known too.
    pub found: Vec<FoundTable>,
    pub knowledge: Knowledge,
}

/// The schema file if there is one, and where it would be.
#[derive(Clone, Copy)]
struct Schemas<'a> {
    file: Option<&'a SchemaFile>,
    path: &'a Path,
}

impl KnownTables {
    /// Gathers the tables from the pipeline's file, and from the schema file beside it.
    pub fn offline(pipeline: &Pipeline, file: &Path, problems: &mut Vec<Problem>) -> Self {
        let mut known = Self { ids: Vec::new(), found: Vec::new(), knowledge: Knowledge::Complete };
        let sources = pipeline.sources.blocks();
        let with_patterns = sources.iter().find_map(|source| match source.config.declared() {
            Declared::Patterns { place, .. } => Some(place),
            Declared::Tables(_) => None,
        });
        let schema_file = with_patterns.and_then(|place| {
            SchemaFile::read(file).map_err(|problem| problems.push(problem.at(place))).ok().flatten()
        });
        for source in sources {
            match source.declared_tables() {
                Some(tables) => tables.into_iter().for_each(|schema| known.add(schema)),
                None => {
                    let schemas = Schemas { file: schema_file.as_ref(), path: &SchemaFile::path(file) };
                    known.add_selected_tables(pipeline, source, schemas, problems);
                }
            }
        }
        if !pipeline.is_complete {
            known.knowledge = Knowledge::Doubtful;
        }
        known
    }

    /// Adds the tables that a source's patterns select: those of the schema file, and those that the file names.
    fn add_selected_tables(
        &mut self,
        pipeline: &Pipeline,
        source: &SourceBlock,
        schemas: Schemas,
        problems: &mut Vec<Problem>,
    ) {
        let Declared::Patterns { tables, parts, place, .. } = source.config.declared() else { return };
        for table in schemas.file.iter().flat_map(|file| file.tables()).filter(|table| source.selects(&table.schema.id))
        {
            self.ids.push(table.schema.id.clone());
            self.found.push(table);
        }

        let own_ids = tables.patterns().iter().filter_map(|pattern| pattern.literal_id(parts));
        let mut named = Vec::from_iter(own_ids.map(|id| source.prefix.outer(&id)));
        // Without a current schema file, a table that a rule names is taken to be among those that a wildcard matches.
        let is_current = schemas.file.is_some_and(|file| file.covers(source));
        if !is_current {
            let parts = parts + usize::from(source.prefix.part().is_some());
            let literal_id = |pattern: &Pattern| pattern.literal_id(parts).filter(|id| pattern.matches(id));
            named.extend(rule_patterns(pipeline).filter_map(literal_id));
        }
        for id in named {
            let is_same = |known: &TableId| known.to_string().to_lowercase() == id.to_string().to_lowercase();
            if !source.selects(&id) || self.ids.iter().any(is_same) {
                continue;
            }
            if schemas.file.is_some() {
                let path = schemas.path.display();
                let note = Problem::note(format!("{id} is not in {path}, so its columns are not checked"));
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
