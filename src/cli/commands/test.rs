//! `pipeline test`.

use std::path::{Path, PathBuf};

use pipeline_api::Problem;
use serde_json::json;

use crate::cli::exit::Exit;
use crate::cli::output::report::{self, Format};
use crate::fixture::{self, Outcome};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "FIXTURE")]
    fixtures: Vec<PathBuf>,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

struct TestResult<'a> {
    fixture: &'a Path,
    exit: Exit,
    /// The file that the problems are in: the fixture, or its pipeline's file.
    file: PathBuf,
    problems: Vec<Problem>,
}

impl<'a> TestResult<'a> {
    fn of(fixture: &'a Path) -> Self {
        let passed = Self { fixture, exit: Exit::Success, file: fixture.to_owned(), problems: Vec::new() };
        match fixture::run(fixture) {
            Outcome::Passed => passed,
            Outcome::Failed(problems) => Self { exit: Exit::Failure, problems, ..passed },
            Outcome::Invalid { file, problems } => Self { fixture, exit: Exit::Invalid, file, problems },
        }
    }

    fn has_passed(&self) -> bool {
        self.exit == Exit::Success
    }

    fn print(&self, format: Format) {
        for problem in &self.problems {
            report::print(&format.render(&self.file, problem));
        }
        report::print(&format!("{}: {}", self.fixture.display(), if self.has_passed() { "ok" } else { "failed" }));
    }

    fn to_json(&self) -> serde_json::Value {
        json!({
            "fixture": self.fixture.to_string_lossy(),
            "ok": self.has_passed(),
            "file": self.file.to_string_lossy(),
            "problems": self.problems,
        })
    }
}

pub fn execute(arguments: &Arguments) -> Exit {
    let mut results = Vec::new();
    for fixture in &arguments.fixtures {
        let result = TestResult::of(fixture);
        if arguments.format != Format::Json {
            result.print(arguments.format);
        }
        results.push(result);
    }

    if arguments.format == Format::Json {
        let entries: Vec<_> = results.iter().map(TestResult::to_json).collect();
        report::print(&json!({ "fixtures": entries }).to_string());
    } else {
        let passed = results.iter().filter(|result| result.has_passed()).count();
        report::print(&format!("{passed} passed, {} failed", results.len() - passed));
    }
    results.iter().map(|result| result.exit).max().unwrap_or(Exit::Success)
}
