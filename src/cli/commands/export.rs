//! `pipeline export`.

use std::path::PathBuf;

use pipeline_api::{Node, Problem, Severity, Shard};
use pipeline_plan::check::KnownTables;
use pipeline_plan::config::{Loaded, references};

use crate::cli::exit::{Exit, invalid, succeed};
use crate::cli::instance::Instance;
use crate::cli::output::logging;
use crate::export::flink;
use crate::export::kubernetes::{self, Deployment};

const DEFAULT_IMAGE: &str = concat!("pipeline:", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Target {
    /// A StatefulSet, with its ConfigMap and its Service
    Kubernetes,
    /// One job with the file's transforms, windows and joins, from Kafka
    FlinkSql,
}

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    #[arg(long, value_enum)]
    to: Target,
    /// For Kubernetes: where the image that the Dockerfile builds has been pushed [default: pipeline:VERSION]
    #[arg(long)]
    image: Option<String>,
    /// For Kubernetes: how many pods the work is split among
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(Shard::MOST)))]
    shards: Option<u32>,
    /// For Kubernetes: the savepoint in a bucket that the pods start from
    #[arg(long, short = 's', value_name = "PATH")]
    from_savepoint: Option<String>,
}

impl Arguments {
    fn check(&self) -> Result<(), &'static str> {
        if self.to == Target::FlinkSql
            && (self.image.is_some() || self.shards.is_some() || self.from_savepoint.is_some())
        {
            return Err("`--image`, `--shards` and `--from-savepoint` go with `--to kubernetes`");
        }
        let is_in_bucket = |path: &str| pipeline_s3::split(path).is_some_and(|(bucket, _)| !bucket.is_empty());
        if self.from_savepoint.as_ref().is_some_and(|path| !is_in_bucket(path)) {
            return Err("a pod can only read a savepoint in a bucket, such as s3://BUCKET/PREFIX");
        }
        if self.image.as_ref().is_some_and(|image| image.is_empty() || image.contains(char::is_whitespace)) {
            return Err("`--image` takes a name such as images.example.com/pipeline:1");
        }
        Ok(())
    }

    fn deployment(&self) -> Deployment<'_> {
        let image = self.image.as_deref().unwrap_or(DEFAULT_IMAGE);
        Deployment { image, shards: self.shards, savepoint: self.from_savepoint.as_deref() }
    }
}

pub fn execute(arguments: &Arguments) -> Exit {
    if let Err(cause) = arguments.check() {
        return invalid(cause);
    }

    let file = &arguments.file;
    let instance = Instance { shard: arguments.shards.map(|count| Shard { index: 0, count }) };
    let Loaded { pipeline, mut problems, missing_values, document, root } = instance.read(file, Severity::Note);
    if let Some(root) = &root {
        require_values(arguments.to, root, &missing_values, &mut problems);
    }
    problems.retain(Problem::is_error);

    let mut output = String::new();
    if let Some((pipeline, root)) = pipeline.zip(root)
        && problems.is_empty()
    {
        let plan = KnownTables::offline(&pipeline, file, &mut problems).plan(&pipeline, &mut problems);
        problems.retain(Problem::is_error);
        let export = match arguments.to {
            Target::Kubernetes => kubernetes::write(&pipeline, &root, &arguments.deployment()),
            Target::FlinkSql => flink::write(&pipeline, &root, &plan),
        };
        output = export.text;
        problems.extend(export.problems);
    }

    let has_error = problems.iter().any(Problem::is_error);
    logging::print_problems(file, &document, problems);
    if has_error { Exit::Invalid } else { succeed(&output) }
}

/// Makes an error of each `${...}` that has no value although the export depends on it.
fn require_values(target: Target, root: &Node, missing_values: &[Problem], problems: &mut Vec<Problem>) {
    for (key, text, place) in root.texts("") {
        let is_needed = match target {
            Target::Kubernetes => kubernetes::needs_value(key, text),
            Target::FlinkSql => flink::needs_value(key),
        };
        if is_needed && references(text).next().is_some() {
            for missing in missing_values.iter().filter(|missing| missing.place == Some(place)) {
                problems.push(Problem { severity: Severity::Error, ..missing.clone() });
            }
        }
    }
}
