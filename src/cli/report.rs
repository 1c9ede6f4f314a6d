use std::path::Path;

use pipeline_api::{Problem, Severity};

/// `FILE:LINE:COLUMN: error: message`, and the fix on a line of its own.
pub fn render(file: &Path, problem: &Problem) -> String {
    let place = problem.place.map(|place| format!(":{}:{}", place.line, place.column)).unwrap_or_default();
    let severity = match problem.severity {
        Severity::Note => "note",
        Severity::Warning => "warning",
        Severity::Error => "error",
    };
    let fix = problem.fix.as_ref().map(|fix| format!("\n  fix: {fix}")).unwrap_or_default();
    with_file(file, &format!("{}{place}: {severity}: {}{fix}", file.display(), problem.message))
}

/// Connectors do not know the file's name, and write FILE in the commands that they suggest.
pub fn with_file(file: &Path, message: &str) -> String {
    message.replace("pipeline resnapshot FILE", &format!("pipeline resnapshot {}", file.display()))
}
