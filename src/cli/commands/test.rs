use std::path::PathBuf;

use serde_json::json;

use super::Exit;
use super::report::{self, Format};
use crate::fixture::{self, Outcome};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "FIXTURE")]
    fixtures: Vec<PathBuf>,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

pub fn execute(arguments: &Arguments) -> Exit {
    let mut exits = Vec::new();
    let mut entries = Vec::new();
    for fixture in &arguments.fixtures {
        let (exit, file, problems) = match fixture::run(fixture) {
            Outcome::Passed => (Exit::Success, fixture.clone(), Vec::new()),
            Outcome::Failed(problems) => (Exit::Failure, fixture.clone(), problems),
            Outcome::Wrong(file, problems) => (Exit::Mistake, file, problems),
        };
        exits.push(exit);
        if arguments.format == Format::Json {
            entries.push(json!({ "fixture": fixture.to_string_lossy(), "ok": exit == Exit::Success, "file": file.to_string_lossy(), "problems": problems }));
            continue;
        }
        let render = if arguments.format == Format::Github { report::annotate } else { report::render };
        problems.iter().for_each(|problem| report::print(&render(&file, problem)));
        report::print(&format!("{}: {}", fixture.display(), if exit == Exit::Success { "ok" } else { "failed" }));
    }
    let passed = exits.iter().filter(|exit| **exit == Exit::Success).count();
    report::print(&match arguments.format {
        Format::Json => json!({ "fixtures": entries }).to_string(),
        _ => format!("{passed} passed, {} failed", exits.len() - passed),
    });
    exits.into_iter().max().unwrap_or(Exit::Success)
}
