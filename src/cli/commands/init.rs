use std::io::Write;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use pipeline_api::{Error, Problem, Severity, TableId};
use url::Url;

use super::{Exit, block_on, display, fail, schema, show};
use pipeline_plan::config;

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

struct Database {
    kind: &'static str,
    /// The file names this, and never holds the password.
    variable: &'static str,
    /// The source's keys before `password`.
    login: String,
    password: Option<String>,
    name: String,
}

/// Any text as a YAML value.
fn scalar(text: &str) -> String {
    let is_plain = text.starts_with(char::is_alphanumeric)
        && text.chars().all(|c| c.is_alphanumeric() || r"._-\*".contains(c))
        && !text.eq_ignore_ascii_case("null");
    if is_plain { text.to_owned() } else { serde_json::json!(text.replace("${", "$${")).to_string() }
}

/// The pattern that matches this name. A dot or a comma can only be written as any character.
fn pattern(name: &str) -> String {
    name.split(['.', ','])
        .map(|part| regex::escape(part).replace(r"\-", "-").replace(' ', "[ ]"))
        .collect::<Vec<_>>()
        .join(r"\.")
}

impl Database {
    fn parse(text: &str) -> Result<Self, String> {
        let url =
            Url::parse(text.strip_prefix("jdbc:").unwrap_or(text)).map_err(|cause| format!("{cause}; {USAGE}"))?;
        let (kind, variable) = match url.scheme() {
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
        let port = url.port().map(|port| format!("  port: {port}\n")).unwrap_or_default();
        let mut login =
            format!("  hostname: {}\n{port}  username: {}\n", scalar(host), scalar(&decode(url.username())));
        for (key, value) in url.query_pairs() {
            if key != "sslmode" {
                return Err("the only parameter that the URL may have is `sslmode`".to_owned());
            }
            login += &format!("  ssl.mode: {}\n", scalar(&value));
        }
        Ok(Self {
            kind,
            variable,
            login,
            password: url.password().map(decode).or_else(|| std::env::var(variable).ok()),
            name,
        })
    }

    fn pattern(&self, parts: &[String]) -> String {
        let database = (self.kind == "postgres").then_some(&self.name);
        database.into_iter().chain(parts).map(|part| pattern(part)).collect::<Vec<_>>().join(".")
    }

    fn file(&self, patterns: &[String]) -> String {
        let Self { kind, login, variable, .. } = self;
        let password = if self.password.is_some() { format!("  password: ${{{variable}}}\n") } else { String::new() };
        let tables: String = patterns.iter().map(|pattern| format!("    - {}\n", scalar(pattern))).collect();
        format!(
            "source:\n  type: {kind}\n{login}{password}  tables:\n{tables}\nsink:\n  type: print\n\
             # To Kafka:\n#  type: kafka\n#  properties.bootstrap.servers: localhost:9092\n\
             # To Iceberg:\n#  type: iceberg\n#  catalog.properties.warehouse: ./warehouse\n"
        )
    }
}

pub fn execute(arguments: &Arguments) -> Exit {
    let mistake = |cause: &str| {
        fail(&cause);
        Exit::Mistake
    };
    let database = match Database::parse(&arguments.url) {
        Ok(database) => database,
        Err(cause) => return mistake(&cause),
    };
    let stem = database.name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    let file = arguments.to.clone().unwrap_or_else(|| {
        format!("{}.yaml", Some(stem.trim_matches('_')).filter(|stem| !stem.is_empty()).unwrap_or("pipeline")).into()
    });
    if file.exists() {
        return mistake(&format!("{} is there already; name another file with --to", file.display()));
    }
    let read = |patterns: &[String]| {
        let loaded = config::read(database.file(patterns), &file, &|_| database.password.clone(), Severity::Error);
        let errors: Vec<Problem> = loaded.problems.into_iter().filter(Problem::is_error).collect();
        for error in &errors {
            fail(&Error::from(error.clone()));
        }
        loaded.pipeline.filter(|_| errors.is_empty()).map(|pipeline| (pipeline, loaded.document))
    };
    let everything =
        format!("{}{}", pattern(&database.name), if database.kind == "postgres" { r".\.*.\.*" } else { r".\.*" });
    let Some((pipeline, document)) = read(&[everything]) else { return Exit::Mistake };
    block_on(async {
        let Some((found, _)) = schema::read_tables(&file, &document, &pipeline).await else { return Exit::Failure };
        let mut ids: Vec<&TableId> = found.iter().map(|table| &table.schema.id).collect();
        ids.sort();
        let each = |id: &&TableId| {
            if ids.len() > MOST_LISTED {
                database.pattern(id.namespace()) + r".\.*"
            } else {
                database.pattern(id.parts())
            }
        };
        let mut patterns: Vec<String> = ids.iter().map(each).collect();
        patterns.dedup();
        let Some((pipeline, document)) = read(&patterns) else { return Exit::Mistake };
        if let Err(cause) =
            std::fs::File::create_new(&file).and_then(|mut created| created.write_all(document.text.as_bytes()))
        {
            return fail(&Error::io("write", &file, cause));
        }
        display::print_error(&format!("wrote {}", file.display()));
        let exit = schema::write(&file, &pipeline, &found);
        show(&file, &document, pipeline.source.inspect(None).await.problems);
        let export =
            if database.password.is_some() { format!("set {} and ", database.variable) } else { String::new() };
        display::print_error(&format!("next, {export}try: pipeline run {} --dry-run", file.display()));
        exit
    })
}
