//! `pipeline init mongodb://...`: writes a starter file with columns that suit a sample of each collection.

use std::path::Path;

use percent_encoding::percent_decode_str;
use pipeline_api::{Code, Error, Problem, Result, Severity};
use pipeline_plan::config::{self, Document, Pipeline};

use super::init::{Draft, StarterSink, name_pattern, new_file, to_yaml};
use crate::cli::exit::{Exit, block_on, fail, invalid};
use crate::cli::output::logging;
use crate::registry::CONNECTORS;

const USAGE: &str = "write the URL as mongodb://USER:PASSWORD@HOST:PORT/DATABASE?OPTIONS";
const PASSWORD_VARIABLE: &str = "MONGODB_PASSWORD";

struct Starter {
    /// The URL without its login and its database.
    uri: String,
    username: Option<String>,
    password: Option<String>,
    database: String,
    sink: StarterSink,
}

pub fn execute(url: &str, to: Option<&Path>, sink: StarterSink) -> Exit {
    let Some(starter) = Starter::parse(url, sink) else { return invalid(USAGE.to_owned()) };
    match new_file(to, &starter.database) {
        Ok(file) => block_on(async { write_files(&starter, &file).await.unwrap_or_else(|error| fail(&error)) }),
        Err(cause) => invalid(cause),
    }
}

impl Starter {
    /// A connection string may have several hosts, so it is no URL that the `url` crate reads.
    fn parse(url: &str, sink: StarterSink) -> Option<Self> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (scheme, rest) = url.split_once("://")?;
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (hosts, rest) = rest.split_once('/')?;
        let (database, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (username, password) = login.split_once(':').map_or((login, None), |(name, rest)| (name, Some(rest)));
        if hosts.is_empty() || database.is_empty() {
            return None;
        }

        // Here the path names the database to capture, so it does not also name that of the user.
        let query = if options.is_empty() { String::new() } else { format!("/?{options}") };
        let username = Some(decode(username)).filter(|name| !name.is_empty());
        let password = password.map(decode).or_else(|| std::env::var(PASSWORD_VARIABLE).ok());
        Some(Self {
            uri: format!("{scheme}://{hosts}{query}"),
            password: password.filter(|_| username.is_some()),
            username,
            database: decode(database),
            sink,
        })
    }

    /// `tables` are the lines of that list.
    fn read_file(&self, file: &Path, tables: &str) -> Result<(Pipeline, Document)> {
        let mut text = format!("source:\n  type: mongodb\n  uri: {}\n", to_yaml(&self.uri));
        if let Some(username) = &self.username {
            text += &format!("  username: {}\n", to_yaml(username));
        }
        if self.password.is_some() {
            text += &format!("  password: ${{{PASSWORD_VARIABLE}}}\n");
        }
        text += &format!("  tables:\n{tables}\nsink:\n{}\npipeline:\n  on-table-error: pause\n", self.sink.block());

        let variable = |name: &str| self.password.clone().filter(|_| name == PASSWORD_VARIABLE);
        let loaded = config::read(&CONNECTORS, text, file, &variable, Severity::Error);
        if let Some(problem) = loaded.problems.into_iter().find(Problem::is_error) {
            return Err(problem.into());
        }
        let pipeline = loaded.pipeline.ok_or_else(|| Error::new(Code::Internal, "the starter file cannot be read"))?;
        Ok((pipeline, loaded.document))
    }

    /// The block of `tables` for one collection, or nothing if it is best delivered whole.
    async fn declaration(&self, file: &Path, collection: &str) -> Result<String> {
        let pattern = format!("{}.{}", name_pattern(&self.database), name_pattern(collection));
        let mut block = format!("    - name: {}\n", to_yaml(&pattern));
        let (pipeline, _) = self.read_file(file, &block)?;
        let Some(inference) = pipeline.source.as_inference() else { return Ok(String::new()) };
        let options = inference.infer_table().await?;
        for (key, value) in &options {
            block += &format!("      {key}: {}\n", to_yaml(value));
        }
        let is_usable = !options.is_empty() && self.read_file(file, &block).is_ok();
        Ok(if is_usable { block } else { String::new() })
    }
}

async fn write_files(starter: &Starter, file: &Path) -> Result<Exit> {
    let wildcard = format!("    - {}\n", to_yaml(&format!(r"{}.\.*", name_pattern(&starter.database))));
    let (pipeline, document) = starter.read_file(file, &wildcard)?;
    let found = pipeline.source.inspect(None).await;
    if found.tables.is_empty() {
        logging::print_problems(file, &document, found.problems);
        return Ok(Exit::Failure);
    }

    let mut declarations = String::new();
    for table in &found.tables {
        declarations += &starter.declaration(file, table.schema.id.name()).await?;
    }
    let (pipeline, document) = starter.read_file(file, &format!("{declarations}{wildcard}"))?;
    let draft = Draft {
        pipeline,
        document,
        database: &starter.database,
        password_variable: starter.password.as_ref().map(|_| PASSWORD_VARIABLE),
        note: (!declarations.is_empty()).then_some(
            "note: its columns are a guess from a sample, and other fields are not delivered. Remove a collection's block \
             to get its whole documents",
        ),
    };
    Ok(draft.write(file).await)
}
