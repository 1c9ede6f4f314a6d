use std::path::{Path, PathBuf};

use pipeline_api::{Declared, FoundTable, Problem, Severity};

use super::{Exit, block_on, display, fail, show};
use pipeline_plan::check::SchemaFile;
use pipeline_plan::config::{self, Document, Pipeline};

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
}

pub fn execute(Arguments { file }: &Arguments) -> Exit {
    // The schema file that is there may be what makes the rules look wrong, so they are not held against it.
    let loaded = config::load(file, Severity::Error);
    let Some(pipeline) = loaded.pipeline.filter(|_| !loaded.problems.iter().any(Problem::is_error)) else {
        show(file, &loaded.document, loaded.problems);
        return Exit::Mistake;
    };
    if let Declared::Tables(_) = pipeline.source.declared() {
        display::print_error(&format!(
            "{} declares its tables' columns itself, so it needs no schema file",
            file.display()
        ));
        return Exit::Success;
    }
    block_on(async {
        match read_tables(file, &loaded.document, &pipeline).await {
            Some((found, _)) => write(file, &pipeline, &found),
            None => Exit::Failure,
        }
    })
}

/// With the problems that would keep a run from starting. `None` if those leave it unsure of the tables, which it then shows.
pub async fn read_tables(
    file: &Path,
    document: &Document,
    pipeline: &Pipeline,
) -> Option<(Vec<FoundTable>, Vec<Problem>)> {
    let inspection = pipeline.source.inspect(None).await;
    if inspection.tables.is_empty() {
        show(file, document, inspection.problems.into_iter().filter(Problem::is_error).collect());
        return None;
    }
    Some((inspection.tables, inspection.problems))
}

pub fn write(file: &Path, pipeline: &Pipeline, found: &[FoundTable]) -> Exit {
    let Declared::Patterns { tables, .. } = pipeline.source.declared() else { return Exit::Success };
    match SchemaFile::new(tables, found).write(file) {
        Ok(path) => display::print_error(&format!(
            "wrote {}, with {} table{}",
            path.display(),
            found.len(),
            if found.len() == 1 { "" } else { "s" }
        )),
        Err(error) => return fail(&error),
    }
    Exit::Success
}
