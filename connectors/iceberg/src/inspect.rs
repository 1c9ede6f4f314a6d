//! The checks of `validate`, and of the start of a run. They change nothing.

use futures::TryStreamExt;
use pipeline_api::{Code, Problem, Result, SinkInspection, SinkTable, TableId};
use uuid::Uuid;

use crate::commit::Mismatch;
use crate::concurrency::{CONCURRENT_TABLES, concurrently};
use crate::config::IcebergConfig;
use crate::error::in_table;
use crate::table::{Mode, Settings, Table, alteration, history, partition_spec, properties, schema};

/// Finds what is wrong with these tables, as far as can be told without the catalog.
pub fn check(config: &IcebergConfig, tables: &[SinkTable]) -> Vec<Problem> {
    let settings = &config.settings;
    let mut problems = Vec::new();
    for table in tables {
        if let Err(problem) = check_table(settings, table) {
            problems.push(problem.at(config.place).of_table(&table.schema.id));
        }
        // A migration may drop such a column, and the order of rows is not worth a stop.
        if let Err(error) = check_terms(settings.sort_key(&table.schema.id), &settings.apply_to(table)) {
            let message = format!("the rows of {} are not sorted: {}", table.schema.id, error.message());
            problems.push(Problem::note(message).fix("correct `sort.key`").at(config.place));
        }
    }

    if !tables.is_empty() {
        for (key, id) in settings.unknown_tables(tables) {
            let message = format!("`{key}` names {id}, which is none of this sink's tables so far");
            problems.push(Problem::note(message).at(config.place));
        }
    }
    problems
}

fn check_table(settings: &Settings, planned: &SinkTable) -> Result<(), Problem> {
    let id = &planned.schema.id;
    if let Some((name, _)) = settings.mode.columns().iter().find(|(name, _)| planned.schema.position(name).is_some()) {
        let problem = Problem::error(format!("{id} has a column {name}, and its `sink.mode` adds its own"));
        return Err(problem.fix("rename it in a transform"));
    }

    let mut table = settings.apply_to(planned);
    if settings.mode == Mode::SoftDelete {
        // A row that is marked stays in its partition, so no partition can go by the marks.
        table.schema = planned.schema.clone();
    }
    check_terms(&table.partition_keys, &table).map_err(|error| {
        Problem::from(in_table(error, id)).fix("correct the `partition-keys` of its transform, or `partition.key`")
    })
}

fn check_terms(terms: &[String], planned: &SinkTable) -> Result<()> {
    if !terms.is_empty() {
        partition_spec::from_terms(terms, &schema::create(&planned.schema)?.schema)?;
    }
    Ok(())
}

/// Looks at the warehouse and the catalog.
pub async fn inspect(config: &IcebergConfig, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
    let mut inspector = Inspector { config, lineage, found: SinkInspection::default() };
    if let Err(problem) = check_local_warehouse(config) {
        inspector.found.problems.push(problem);
    }
    if let Err(error) = inspector.inspect_catalog(tables).await {
        inspector.found.problems.push(error.into());
    }

    for problem in &mut inspector.found.problems {
        problem.place = Some(config.place);
    }
    inspector.found
}

fn check_local_warehouse(config: &IcebergConfig) -> Result<(), Problem> {
    let Some(Ok(warehouse)) = config.catalog.local_warehouse().map(std::path::absolute) else {
        return Ok(());
    };
    let name = warehouse.display();
    if warehouse.to_str().is_none_or(|path| path.contains(['#', '?'])) {
        let problem = Problem::error(format!("readers take the warehouse's path for a URL, and {name} is not one"));
        return Err(problem.fix("choose a path without `#` and `?`"));
    }

    if let Some(existing) = warehouse.ancestors().find(|folder| folder.exists())
        && let Err(cause) = tempfile::tempfile_in(existing)
    {
        let message = format!("warehouse {name} cannot be written: {}: {}", existing.display(), cause.kind());
        let problem = Problem::error(message).with_code(Code::Io);
        return Err(problem.fix("name a folder that this user may write to").about_writing());
    }
    Ok(())
}

/// Two databases often have tables of one name, so the fix is a route for the whole namespace.
fn taken_by_other_pipeline(id: &TableId, owner: &str, own_name: &str) -> Problem {
    let pattern: String = id.namespace().iter().map(|part| format!("{part}.")).collect();
    let namespace = own_name.replace(['.', '-'], "_");
    let fix = format!(
        "give this pipeline's tables other names, with `route: {{source-table: '{pattern}\\.*', sink-table: {namespace}.<>, \
         replace-symbol: <>}}`. If you have only renamed the pipeline, set `pipeline.name: {owner}`"
    );
    Problem::error(format!("Iceberg table {id} belongs to pipeline {owner}")).with_code(Code::DestinationTaken).fix(fix)
}

struct Inspector<'a> {
    config: &'a IcebergConfig,
    lineage: Option<Uuid>,
    found: SinkInspection,
}

impl Inspector<'_> {
    async fn inspect_catalog(&mut self, tables: &[SinkTable]) -> Result<()> {
        let catalog = self.config.catalog.find().await?;
        if catalog.is_none() {
            self.found.actions.push(format!("create {}", self.config.describe()));
        }

        let catalog = catalog.as_deref();
        let loads = tables.iter().map(|planned| async move {
            let table = match catalog {
                Some(catalog) => catalog.load(&planned.schema.id).await?,
                None => None,
            };
            Ok((planned, table))
        });
        let mut loaded = concurrently(loads, CONCURRENT_TABLES);
        while let Some((planned, table)) = loaded.try_next().await? {
            match table {
                Some(table) => self.inspect_table(&table, &self.config.settings.apply_to(planned))?,
                None => self.found.actions.push(format!("create Iceberg table {}", planned.schema.id)),
            }
        }
        Ok(())
    }

    fn inspect_table(&mut self, table: &Table, planned: &SinkTable) -> Result<()> {
        let id = &table.id;
        if !table.has_property(properties::MARKER) {
            if let Err(problem) = alteration::match_fields(table, planned) {
                self.found.problems.push(problem);
            }
            self.found.actions.push(format!("take over the empty Iceberg table {id}"));
            return Ok(());
        }

        if let Err(problem) = table.own_marker(self.lineage) {
            let owner = table.marker().ok().map(|marker| marker.pipeline);
            let own_name = &self.config.settings.pipeline;
            self.found.problems.push(match owner {
                Some(owner) if owner != *own_name => taken_by_other_pipeline(id, &owner, own_name),
                _ => problem,
            });
        }
        // A rewind tells this problem by its code, `DestinationRolledBack`, and goes on to repair it.
        if !planned.is_renewed && history::is_rolled_back(table)? {
            self.found.problems.push(in_table(Mismatch::RolledBack.refusal(id), id).into());
        }
        // An error is left out here, since the run reports it when the log gets to that change.
        if let Ok(Some(alteration)) = alteration::plan(table, planned, &self.config.settings) {
            self.found.actions.push(format!("alter Iceberg table {id}: {}", alteration.steps.join(", ")));
        }
        Ok(())
    }
}
