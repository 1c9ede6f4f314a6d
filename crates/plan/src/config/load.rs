//! The steps from a file on disk to a [`Pipeline`].

use std::path::Path;

use pipeline_api::{Node, Options, Problem, Severity};

use super::blocks::FileReader;
use super::connectors::Connectors;
use super::document::Document;
use super::expand::Expander;
use super::pipeline::Pipeline;
use super::yaml;

/// All that could be read of a file.
#[derive(Default)]
pub struct Loaded {
    /// The pipeline can be checked further whatever the problems are. It can be run only if none of them is an error.
    pub pipeline: Option<Pipeline>,
    pub problems: Vec<Problem>,
    /// A note for each `${...}` with no value, where that is no error. Offline checks do without secrets, and show none.
    pub missing_values: Vec<Problem>,
    pub document: Document,
    /// The file's tree before any `${...}` is expanded.
    pub root: Option<Node>,
}

/// Reads the file at `path`. `missing` is the severity of a `${...}` with no value.
pub fn load(connectors: &'static Connectors, path: &Path, missing: Severity) -> Loaded {
    load_as(connectors, path, path, missing)
}

/// Reads the file at `actual` as if it were at `path`, which gives the default name and the base of relative paths.
pub fn load_as(connectors: &'static Connectors, actual: &Path, path: &Path, missing: Severity) -> Loaded {
    tracing::debug!("reading the pipeline file {}", actual.display());
    match yaml::read_text(actual) {
        Ok(text) => read(connectors, text, path, &|name| std::env::var(name).ok(), missing),
        Err(cause) => Loaded { problems: vec![yaml::unreadable(&cause)], ..Loaded::default() },
    }
}

/// Reads `text` as if it were the file at `path`. `variable` looks up environment variables.
pub fn read(
    connectors: &'static Connectors,
    text: String,
    path: &Path,
    variable: &dyn Fn(&str) -> Option<String>,
    missing: Severity,
) -> Loaded {
    let mut document = Document { text, acknowledged: Vec::new() };
    let root = match yaml::parse(&document.text) {
        Ok(root) => root,
        Err(problem) => return Loaded { problems: vec![problem], document, ..Loaded::default() },
    };

    let folder = path.parent().unwrap_or(Path::new(""));
    let mut problems = Vec::new();
    let mut expanded = root.clone();
    Expander { folder, variable, missing }.expand(&mut expanded, &mut problems);
    let missing_values = problems.extract_if(.., |problem| !problem.is_error()).collect();

    let mut options = Options::new("the file", &expanded, folder, &mut problems);
    let mut reader = FileReader::new(connectors, &mut options, folder);
    let settings = reader.read_settings(&path.file_stem().unwrap_or_default().to_string_lossy());
    document.acknowledged = settings.acknowledged.clone();
    let pipeline = reader.read_pipeline(settings);
    options.finish();

    Loaded { pipeline, problems, missing_values, document, root: Some(root) }
}
