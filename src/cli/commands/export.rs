use std::path::PathBuf;

use pipeline_api::{Problem, Severity, Shard};

use super::{Exit, Instance, fail, show, succeed};
use pipeline_plan::check::Known;
use pipeline_plan::config::{Loaded, references};
use crate::export::kubernetes::Deployment;
use crate::export::{flink, kubernetes};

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
    /// For Kubernetes: the savepoint on S3 that the pods start from
    #[arg(long, short = 's', value_name = "PATH")]
    from_savepoint: Option<String>,
}

pub fn execute(Arguments { file, to, image, shards, from_savepoint }: &Arguments) -> Exit {
    if *to == Target::FlinkSql && (image.is_some() || shards.is_some() || from_savepoint.is_some()) {
        return fail(&"`--image`, `--shards` and `--from-savepoint` go with `--to kubernetes`").max(Exit::Mistake);
    }
    if from_savepoint.as_ref().is_some_and(|path| pipeline_s3::split(path).is_none_or(|(bucket, _)| bucket.is_empty()))
    {
        return fail(&"a pod can only read a savepoint at s3://BUCKET/PREFIX").max(Exit::Mistake);
    }
    if image.as_ref().is_some_and(|image| image.is_empty() || image.contains(char::is_whitespace)) {
        return fail(&"`--image` takes a name such as images.example.com/pipeline:1").max(Exit::Mistake);
    }
    let instance = Instance { shard: shards.map(|count| Shard { index: 0, count }) };
    let Loaded { pipeline, mut problems, document, root } = instance.read(file, Severity::Note);
    let needs_value = if *to == Target::FlinkSql { flink::needs_value } else { kubernetes::needs_value };
    for (key, text, place) in root.iter().flat_map(|root| root.texts("")) {
        if needs_value(key, text) && references(text).next().is_some() {
            let missing = problems.iter_mut().filter(|problem| problem.place == Some(place));
            missing.for_each(|problem| problem.severity = Severity::Error);
        }
    }
    problems.retain(Problem::is_error);
    let mut output = String::new();
    if let Some((pipeline, root)) = pipeline.zip(root).filter(|_| problems.is_empty()) {
        let plan = Known::offline(&pipeline, file, &mut problems).plan(&pipeline, &mut problems);
        problems.retain(Problem::is_error);
        let image = image.as_deref().unwrap_or(concat!("pipeline:", env!("CARGO_PKG_VERSION")));
        let deployment = Deployment { image, shards: *shards, savepoint: from_savepoint.as_deref() };
        let (written, found) = match to {
            Target::Kubernetes => kubernetes::write(&pipeline, (&document.text, &root), &deployment),
            Target::FlinkSql => flink::write(&pipeline, &root, &plan),
        };
        output = written;
        problems.extend(found);
    }
    let is_sound = !problems.iter().any(Problem::is_error);
    show(file, &document, problems);
    if is_sound { succeed(&output) } else { Exit::Mistake }
}
