//! `pipeline schema`: writes the source's table schemas beside the pipeline file.

use std::path::{Path, PathBuf};

use pipeline_api::{FoundTable, Problem, Severity, counted};
use pipeline_plan::check::SchemaFile;
use pipeline_plan::config::{self, Document, Loaded, Pipeline};

use crate::cli::exit::{Exit, block_on, fail};
use crate::cli::output::logging;
use crate::registry::CONNECTORS;

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
}

pub fn execute(Arguments { file }: &Arguments) -> Exit {
    // The schema file that is there may be what makes the rules look wrong, so they are not checked against it.
    let Loaded { pipeline, problems, document, .. } = config::load(&CONNECTORS, file, Severity::Error);
    let Some(pipeline) = pipeline.filter(|_| !problems.iter().any(Problem::is_error)) else {
        logging::print_problems(file, &document, problems);
        return Exit::Invalid;
    };
    if !pipeline.sources.have_patterns() {
        logging::print_note(&format!(
            "{} declares its tables' columns itself, so it needs no schema file",
            file.display()
        ));
        return Exit::Success;
    }

    block_on(async {
        match read_tables(file, &document, &pipeline).await {
            Some(tables) => write(file, &pipeline, &tables),
            None => Exit::Failure,
        }
    })
}

/// Asks the sources for their tables. If one has none to give, this shows the errors and returns `None`.
async fn read_tables(file: &Path, document: &Document, pipeline: &Pipeline) -> Option<Vec<FoundTable>> {
    let mut inspection = pipeline.source.inspect(None).await;
    let sources = &pipeline.sources;
    inspection.tables.retain(|table| sources.of(&table.schema.id).has_patterns());
    let has_tables = |name: &str| inspection.tables.iter().any(|table| sources.of(&table.schema.id).name == name);
    if !sources.blocks().iter().all(|source| !source.has_patterns() || has_tables(&source.name)) {
        inspection.problems.retain(Problem::is_error);
        logging::print_problems(file, document, inspection.problems);
        return None;
    }
    Some(inspection.tables)
}

pub fn write(file: &Path, pipeline: &Pipeline, found: &[FoundTable]) -> Exit {
    match SchemaFile::new(&pipeline.sources, found).write(file) {
        Ok(path) => {
            logging::print_note(&format!("wrote {}, with {}", path.display(), counted(found.len(), "table")));
            Exit::Success
        }
        Err(error) => fail(&error),
    }
}
