//! A file with no `pipeline.name` takes its name from its own. Renaming it would make it a new pipeline, which delivers
//! every row again while the old one's slot keeps the log.

use std::path::{Path, PathBuf};

use pipeline_api::{Code, Problem, Result, Severity};
use pipeline_plan::config::{self, Pipeline};
use pipeline_storage::Location;

use crate::checkpoint;
use crate::checkpoint::ShardCount;

/// Fails if this is a first start, and a state beside its own belongs to no file in the folder.
pub fn check(pipeline: &Pipeline) -> Result<()> {
    let Some(folder) = &pipeline.unnamed_in else { return Ok(()) };
    let Some(own) = pipeline.state_root().local() else { return Ok(()) };
    if pipeline.source.properties().is_stateless() || is_used(own) {
        return Ok(());
    }
    let mut states = entries(own.parent().unwrap_or(own));
    states.retain(|state| is_used(state));
    if !states.is_empty() {
        for file in entries(folder).iter().filter(|file| is_pipeline_file(file)) {
            let name =
                config::load(pipeline.connectors, file, Severity::Note).pipeline.map(|pipeline| pipeline.name.into());
            let name = name.or(file.file_stem().map(ToOwned::to_owned));
            states.retain(|state| state.file_name() != name.as_deref());
        }
    }
    let Some(orphan) = states.first() else { return Ok(()) };
    let former = orphan.file_name().unwrap_or_default().to_string_lossy();
    let problem = Problem::error(format!(
        "this file has no `pipeline.name` and no state, and the state in {} belongs to no file. It may be this file's, \
         from before a rename",
        orphan.display()
    ));
    let fix = format!(
        "to go on from that state, set `pipeline.name: {former}`. To start a new pipeline, which delivers every row, set \
         `pipeline.name: {}`, and tear the old one down if it will not run again",
        pipeline.name
    );
    Err(problem.with_code(Code::StateMismatch).fix(fix).into())
}

/// A folder that cannot be listed holds nothing that a run could have used.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    let mut paths: Vec<PathBuf> =
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn is_pipeline_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| ["yaml", "yml"].iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// A state that cannot be read counts too.
fn is_used(folder: &Path) -> bool {
    let state = Location::Local(folder.to_owned());
    folder.is_dir() && !matches!((checkpoint::newest(&state), ShardCount::read(&state)), (Ok(None), Ok(None)))
}
