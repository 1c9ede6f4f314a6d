//! `pipeline init kafka://...`: writes a starter file from a sample of a topic's records.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use pipeline_api::{Code, Error, Problem, Result, Severity};
use pipeline_plan::config;

use super::init::{StarterSink, new_file, to_yaml};
use crate::cli::exit::{Exit, block_on, fail, invalid};
use crate::cli::output::{logging, report};
use crate::registry::CONNECTORS;

/// `address` is the URL without its scheme.
pub fn execute(address: &str, to: Option<&Path>, sink: StarterSink) -> Exit {
    let parts = address.split_once('/').filter(|(brokers, topic)| !brokers.is_empty() && !topic.is_empty());
    let Some((brokers, topic)) = parts.filter(|_| !address.contains(['@', '?'])) else {
        return invalid(
            "write the URL as kafka://HOST:PORT/TOPIC. A cluster that needs a login needs a file by hand".to_owned(),
        );
    };
    let file = match new_file(to, topic) {
        Ok(file) => file,
        Err(cause) => return invalid(cause),
    };
    block_on(async {
        match write_file(&Starter { brokers, topic, sink }, &file).await {
            Ok(()) => Exit::Success,
            Err(error) => fail(&error),
        }
    })
}

struct Starter<'a> {
    brokers: &'a str,
    topic: &'a str,
    sink: StarterSink,
}

impl Starter<'_> {
    fn text(&self, table_options: &[(&str, String)]) -> String {
        let mut source = format!("source:\n  type: kafka\n  properties.bootstrap.servers: {}\n", to_yaml(self.brokers));
        if table_options.iter().any(|(_, value)| value == "avro-confluent") {
            source += "  avro-confluent.url: ${SCHEMA_REGISTRY:-http://localhost:8081}\n";
        }
        let name = self.topic.rsplit('.').find(|part| !part.is_empty()).unwrap_or("records").replace('-', "_");
        source += &format!("  tables:\n    - name: {}\n      topic: {}\n", to_yaml(&name), to_yaml(self.topic));
        for (key, value) in table_options {
            source += &format!("      {key}: {}\n", to_yaml(value));
        }
        format!("{source}\nsink:\n{}", self.sink.block())
    }
}

async fn write_file(starter: &Starter<'_>, file: &Path) -> Result<()> {
    let loaded = config::read(&CONNECTORS, starter.text(&[]), file, &|_| None, Severity::Error);
    if let Some(problem) = loaded.problems.into_iter().find(Problem::is_error) {
        return Err(problem.into());
    }
    let inference = loaded.pipeline.as_ref().and_then(|pipeline| pipeline.source.as_inference());
    let inference = inference.ok_or_else(|| Error::new(Code::Unsupported, "this build has no Kafka source"))?;
    let options = inference.infer_table().await?;
    if options.is_empty() {
        let message = format!("there is no topic {}, or it has no record to go by", starter.topic);
        return Err(Error::new(Code::NotFound, message).with_fix("check its name, or send it a record"));
    }

    let written = File::create_new(file).and_then(|mut created| created.write_all(starter.text(&options).as_bytes()));
    written.map_err(|cause| Error::io("write", file, cause))?;
    logging::print_note(&format!("wrote {}", file.display()));
    if options.iter().any(|(key, _)| *key == "columns") {
        logging::print_note(
            "note: its columns are a guess from the first records. Check the types of numbers and times",
        );
    }
    logging::print_note(&format!("next, try: pipeline run {} --dry-run", report::quoted(&file.to_string_lossy())));
    Ok(())
}
