//! `pipeline init`: writes a starter file from a live database.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use pipeline_api::{Error, FoundTable, Problem, Severity, TableId};
use pipeline_plan::config::{self, Document, Pipeline};
use url::Url;

use super::schema;
use crate::cli::exit::{Exit, block_on, fail, invalid};
use crate::cli::output::logging;
use crate::registry::CONNECTORS;

/// With more tables, the file gets a wildcard for each schema.
const MOST_LISTED: usize = 50;
const USAGE: &str =
    "write the URL as postgres://USER:PASSWORD@HOST:PORT/DATABASE or mysql://USER:PASSWORD@HOST:PORT/DATABASE";

#[derive(clap::Args)]
pub struct Arguments {
    /// postgres://USER@HOST:PORT/DATABASE or mysql://... The password is taken from it, or from PGPASSWORD or MYSQL_PWD
    url: String,
    /// The file to write. By default it is named after the database
    #[arg(long, value_name = "FILE")]
    to: Option<PathBuf>,
}

/// The database that the URL names.
struct Database {
    source_type: &'static str,
    /// The file names this variable, and never holds the password.
    password_variable: &'static str,
    /// The lines of the `source` block that come before `password`.
    login: String,
    password: Option<String>,
    name: String,
}

/// Writes any text as a YAML value.
fn to_yaml(text: &str) -> String {
    let is_plain = text.starts_with(char::is_alphanumeric)
        && text.chars().all(|character| character.is_alphanumeric() || r"._-\*".contains(character))
        && !text.eq_ignore_ascii_case("null");
    if is_plain { text.to_owned() } else { serde_json::json!(text.replace("${", "$${")).to_string() }
}

/// The pattern that matches this name. A dot or a comma can only be written as any character.
fn name_pattern(name: &str) -> String {
    let escape = |part: &str| regex::escape(part).replace(r"\-", "-").replace(' ', "[ ]");
    name.split(['.', ',']).map(escape).collect::<Vec<_>>().join(r"\.")
}

impl Database {
    fn parse(text: &str) -> Result<Self, String> {
        let url =
            Url::parse(text.strip_prefix("jdbc:").unwrap_or(text)).map_err(|cause| format!("{cause}; {USAGE}"))?;
        let (source_type, password_variable) = match url.scheme() {
            "postgres" | "postgresql" => ("postgres", "PGPASSWORD"),
            "mysql" | "mariadb" => ("mysql", "MYSQL_PWD"),
            _ => return Err(USAGE.to_owned()),
        };
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let name = decode(url.path().trim_start_matches('/'));
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if name.is_empty() || host.is_empty() || url.username().is_empty() {
            return Err(USAGE.to_owned());
        }

        let mut login = format!("  hostname: {}\n", to_yaml(host));
        if let Some(port) = url.port() {
            login += &format!("  port: {port}\n");
        }
        login += &format!("  username: {}\n", to_yaml(&decode(url.username())));
        for (key, value) in url.query_pairs() {
            if key != "sslmode" {
                return Err("the only parameter that the URL may have is `sslmode`".to_owned());
            }
            login += &format!("  ssl.mode: {}\n", to_yaml(&value));
        }

        let password = url.password().map(decode).or_else(|| std::env::var(password_variable).ok());
        Ok(Self { source_type, password_variable, login, password, name })
    }

    /// Whether a table's id starts with its schema. Otherwise it starts with the database.
    fn has_schemas(&self) -> bool {
        self.source_type == "postgres"
    }

    fn default_file(&self) -> PathBuf {
        let stem = self.name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        match stem.trim_matches('_') {
            "" => "pipeline.yaml".into(),
            stem => format!("{stem}.yaml").into(),
        }
    }

    fn pattern_for_all(&self) -> String {
        name_pattern(&self.name) + if self.has_schemas() { r".\.*.\.*" } else { r".\.*" }
    }

    /// The pattern for a table's id, or for its first parts.
    fn pattern(&self, parts: &[String]) -> String {
        let database = self.has_schemas().then_some(&self.name);
        database.into_iter().chain(parts).map(|part| name_pattern(part)).collect::<Vec<_>>().join(".")
    }

    fn patterns_for(&self, tables: &[FoundTable]) -> Vec<String> {
        let mut ids: Vec<&TableId> = tables.iter().map(|table| &table.schema.id).collect();
        ids.sort();

        let mut patterns = Vec::new();
        for id in ids {
            if tables.len() > MOST_LISTED {
                patterns.push(self.pattern(id.namespace()) + r".\.*");
            } else {
                patterns.push(self.pattern(id.parts()));
            }
        }
        patterns.dedup();
        patterns
    }

    fn file_text(&self, patterns: &[String]) -> String {
        let Self { source_type, login, password_variable, .. } = self;
        let password =
            if self.password.is_some() { format!("  password: ${{{password_variable}}}\n") } else { String::new() };
        let tables: String = patterns.iter().map(|pattern| format!("    - {}\n", to_yaml(pattern))).collect();
        format!(
            "source:\n  type: {source_type}\n{login}{password}  tables:\n{tables}\nsink:\n  type: print\n\
             # To Kafka:\n#  type: kafka\n#  properties.bootstrap.servers: localhost:9092\n\
             # To Iceberg:\n#  type: iceberg\n#  catalog.properties.warehouse: ./warehouse\n"
        )
    }

    /// Reads the file that would have these patterns. If it has errors, this shows them and returns `None`.
    fn read_file(&self, file: &Path, patterns: &[String]) -> Option<(Pipeline, Document)> {
        let loaded =
            config::read(&CONNECTORS, self.file_text(patterns), file, &|_| self.password.clone(), Severity::Error);
        let errors: Vec<Problem> = loaded.problems.into_iter().filter(Problem::is_error).collect();
        for error in &errors {
            fail(Error::from(error.clone()));
        }
        if errors.is_empty() { Some((loaded.pipeline?, loaded.document)) } else { None }
    }
}

pub fn execute(arguments: &Arguments) -> Exit {
    let database = match Database::parse(&arguments.url) {
        Ok(database) => database,
        Err(cause) => return invalid(cause),
    };
    let file = arguments.to.clone().unwrap_or_else(|| database.default_file());
    if file.exists() {
        return invalid(format!("{} is there already; name another file with --to", file.display()));
    }
    block_on(write_files(&database, &file))
}

async fn write_files(database: &Database, file: &Path) -> Exit {
    let Some((pipeline, document)) = database.read_file(file, &[database.pattern_for_all()]) else {
        return Exit::Invalid;
    };
    let Some(tables) = schema::read_tables(file, &document, &pipeline).await else { return Exit::Failure };

    let Some((pipeline, document)) = database.read_file(file, &database.patterns_for(&tables)) else {
        return Exit::Invalid;
    };
    if let Err(cause) = File::create_new(file).and_then(|mut created| created.write_all(document.text.as_bytes())) {
        return fail(Error::io("write", file, cause));
    }
    logging::print_note(&format!("wrote {}", file.display()));
    let exit = schema::write(file, &pipeline, &tables);

    logging::print_problems(file, &document, pipeline.source.inspect(None).await.problems);
    let set_password =
        if database.password.is_some() { format!("set {} and ", database.password_variable) } else { String::new() };
    logging::print_note(&format!("next, {set_password}try: pipeline run {} --dry-run", file.display()));
    exit
}
