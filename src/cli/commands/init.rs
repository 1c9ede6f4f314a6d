//! `pipeline init`: writes a starter file from a live database, and prints the script that prepares that database.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use pipeline_api::{Code, Error, FoundTable, Problem, Severity};
use pipeline_plan::config::{self, Document, Pipeline};
use url::Url;

use super::{init_mongodb, init_topic, schema};
use crate::cli::exit::{Exit, block_on, fail, invalid};
use crate::cli::output::{logging, report};
use crate::registry::CONNECTORS;

const USAGE: &str = "write the URL as postgres://USER:PASSWORD@HOST:PORT/DATABASE, likewise with mysql:// or mongodb://, or as kafka://HOST:PORT/TOPIC";

#[derive(clap::Args)]
pub struct Arguments {
    /// postgres://USER@HOST:PORT/DATABASE, mysql://..., mongodb://... or kafka://HOST:PORT/TOPIC. The password is taken from it, or from PGPASSWORD, MYSQL_PWD or MONGODB_PASSWORD
    url: String,
    /// The file to write. By default it is named after the database or the topic
    #[arg(long, value_name = "FILE")]
    to: Option<PathBuf>,
    /// Where the file delivers the tables
    #[arg(long, value_enum, default_value = "print")]
    sink: StarterSink,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum StarterSink {
    /// Iceberg tables in the folder ./warehouse
    Iceberg,
    /// A Kafka topic for each table
    Kafka,
    /// Tables of the same names in another PostgreSQL database
    Postgres,
    /// Tables of the same names on another MySQL or MariaDB server
    Mysql,
    /// Paimon tables in a local folder
    Paimon,
    /// An index for each table, in Elasticsearch or OpenSearch
    Elasticsearch,
    /// A line of JSON for each change, on standard output
    Print,
}

impl StarterSink {
    pub(super) fn block(self) -> &'static str {
        match self {
            Self::Iceberg => "  type: iceberg\n  catalog.properties.warehouse: ./warehouse\n",
            Self::Kafka => "  type: kafka\n  properties.bootstrap.servers: ${KAFKA_BROKERS:-localhost:9092}\n",
            Self::Postgres => concat!(
                "  type: postgres\n  hostname: ${SINK_HOST:-localhost}\n  port: ${SINK_PORT:-5432}\n",
                "  username: ${SINK_USER:-replica}\n  password: ${SINK_PASSWORD:-}\n  database: ${SINK_DATABASE:-replica}\n",
            ),
            Self::Mysql => concat!(
                "  type: mysql\n  hostname: ${SINK_HOST:-localhost}\n  port: ${SINK_PORT:-3306}\n",
                "  username: ${SINK_USER:-replica}\n  password: ${SINK_PASSWORD:-}\n",
            ),
            Self::Paimon => "  type: paimon\n  catalog.properties.warehouse: ./warehouse\n",
            Self::Elasticsearch => "  type: elasticsearch\n  hosts: ${SEARCH_HOSTS:-http://localhost:9200}\n",
            Self::Print => "  type: print\n",
        }
    }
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
pub(super) fn to_yaml(text: &str) -> String {
    let is_plain = text.starts_with(char::is_alphanumeric)
        && text.chars().all(|character| character.is_alphanumeric() || r"._-\*".contains(character))
        && !text.eq_ignore_ascii_case("null");
    if is_plain { text.to_owned() } else { serde_json::json!(text.replace("${", "$${")).to_string() }
}

/// The pattern that matches this name. A dot or a comma can only be written as any character.
pub(super) fn name_pattern(name: &str) -> String {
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

    fn pattern_for_all(&self) -> String {
        name_pattern(&self.name) + if self.has_schemas() { r".\.*.\.*" } else { r".\.*" }
    }

    /// A wildcard for each schema that has tables, so that their new tables are captured too.
    fn patterns_for(&self, tables: &[FoundTable]) -> Vec<String> {
        let database = name_pattern(&self.name);
        if !self.has_schemas() {
            return vec![format!(r"{database}.\.*")];
        }
        let schemas: BTreeSet<&String> = tables.iter().filter_map(|table| table.schema.id.namespace().last()).collect();
        schemas.into_iter().map(|schema| format!(r"{database}.{}.\.*", name_pattern(schema))).collect()
    }

    fn file_text(&self, patterns: &[String], sink: StarterSink) -> String {
        let Self { source_type, login, password_variable, .. } = self;
        let password =
            if self.password.is_some() { format!("  password: ${{{password_variable}}}\n") } else { String::new() };
        let tables: String = patterns.iter().map(|pattern| format!("    - {}\n", to_yaml(pattern))).collect();
        let source = format!("source:\n  type: {source_type}\n{login}{password}  tables:\n{tables}");
        format!("{source}\nsink:\n{}\npipeline:\n  on-table-error: pause\n", sink.block())
    }

    /// Reads the file that would have these patterns. If it has errors, this shows them and returns `None`.
    fn read_file(&self, file: &Path, patterns: &[String], sink: StarterSink) -> Option<(Pipeline, Document)> {
        let variable = |name: &str| self.password.clone().filter(|_| name == self.password_variable);
        let loaded = config::read(&CONNECTORS, self.file_text(patterns, sink), file, &variable, Severity::Error);
        let errors: Vec<Problem> = loaded.problems.into_iter().filter(Problem::is_error).collect();
        for error in &errors {
            fail(&error.clone().into());
        }
        if errors.is_empty() { Some((loaded.pipeline?, loaded.document)) } else { None }
    }
}

/// The file to write for a database or a topic of this name. It must not be there yet.
pub(super) fn new_file(to: Option<&Path>, name: &str) -> Result<PathBuf, String> {
    let stem = name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    let file = match (to, stem.trim_matches('_')) {
        (Some(file), _) => file.to_owned(),
        (None, "") => "pipeline.yaml".into(),
        (None, stem) => format!("{stem}.yaml").into(),
    };
    if file.exists() {
        Err(format!("{} is there already; name another file with --to", file.display()))
    } else {
        Ok(file)
    }
}

pub fn execute(arguments: &Arguments) -> Exit {
    if let Some(address) = arguments.url.strip_prefix("kafka://") {
        return init_topic::execute(address, arguments.to.as_deref(), arguments.sink);
    }
    if ["mongodb://", "mongodb+srv://"].iter().any(|scheme| arguments.url.starts_with(scheme)) {
        return init_mongodb::execute(&arguments.url, arguments.to.as_deref(), arguments.sink);
    }
    let database = match Database::parse(&arguments.url) {
        Ok(database) => database,
        Err(cause) => return invalid(cause),
    };
    match new_file(arguments.to.as_deref(), &database.name) {
        Ok(file) => block_on(write_files(&database, &file, arguments.sink)),
        Err(cause) => invalid(cause),
    }
}

async fn write_files(database: &Database, file: &Path, sink: StarterSink) -> Exit {
    let Some((pipeline, document)) = database.read_file(file, &[database.pattern_for_all()], sink) else {
        return Exit::Invalid;
    };
    let found = pipeline.source.inspect(None).await;
    if found.tables.is_empty() {
        // MySQL shows no table to an account that may read none, and the script puts that right.
        let script = setup_script(&pipeline, &database.name).await.unwrap_or_default();
        report_problems(file, &document, found.problems, &script, "then run `pipeline init` again");
        return Exit::Failure;
    }

    let Some((pipeline, document)) = database.read_file(file, &database.patterns_for(&found.tables), sink) else {
        return Exit::Invalid;
    };
    let password_variable = database.password.as_ref().map(|_| database.password_variable);
    Draft { pipeline, document, database: &database.name, password_variable, note: None }.write(file).await
}

/// A starter file for a database, which has been read without errors.
pub(super) struct Draft<'a> {
    pub pipeline: Pipeline,
    pub document: Document,
    pub database: &'a str,
    /// The variable that the file takes its password from.
    pub password_variable: Option<&'static str>,
    pub note: Option<&'static str>,
}

impl Draft<'_> {
    /// Writes the file and its schema file, and says what the database still lacks.
    pub async fn write(self, file: &Path) -> Exit {
        let Self { pipeline, document, database, password_variable, note } = self;
        if let Err(cause) = File::create_new(file).and_then(|mut created| created.write_all(document.text.as_bytes())) {
            return fail(&Error::io("write", file, cause));
        }
        logging::print_note(&format!("wrote {}", file.display()));
        if let Some(note) = note {
            logging::print_note(note);
        }
        let found = pipeline.source.inspect(None).await;
        let exit = schema::write(file, &pipeline, &found.tables);

        let script = match setup_script(&pipeline, database).await {
            Ok(script) => script,
            Err(error) => return fail(&error),
        };
        let file_name = report::quoted(&file.to_string_lossy());
        if found.problems.iter().any(Problem::is_error) {
            let next_step = format!("then check it with `pipeline validate --connect {file_name}`");
            report_problems(file, &document, found.problems, &script, &next_step);
            return Exit::Failure;
        }

        logging::print_problems(file, &document, found.problems);
        if !script.is_empty() {
            report::print(&script);
            logging::print_note(
                "note: the pipeline can run now. For tables that are created later, run this script as an administrator",
            );
        }
        let missing_variable = password_variable.filter(|variable| std::env::var_os(variable).is_none());
        let set_password = missing_variable.map(|variable| format!("set {variable} and ")).unwrap_or_default();
        logging::print_note(&format!("next, {set_password}try: pipeline run {file_name} --dry-run"));
        exit
    }
}

async fn setup_script(pipeline: &Pipeline, database: &str) -> Result<String, Error> {
    match pipeline.source.as_setup() {
        Some(setup) => setup.setup_script(database).await,
        None => Ok(String::new()),
    }
}

/// Prints the script on standard output, and of the problems only those that it does not solve.
fn report_problems(file: &Path, document: &Document, mut problems: Vec<Problem>, script: &str, next_step: &str) {
    if script.is_empty() {
        return logging::print_problems(file, document, problems);
    }
    let lacks_rights = problems.iter().any(|problem| problem.code == Code::PermissionDenied);
    problems.retain(|problem| {
        problem.code != Code::PermissionDenied && !problem.fix.as_ref().is_some_and(|fix| script.contains(fix))
    });
    logging::print_problems(file, document, problems);
    report::print(script);
    let fix = format!(
        "read the script that this command has printed, run it as an administrator of that database, and {next_step}"
    );
    let code = if lacks_rights { Code::PermissionDenied } else { Code::ServerSetting };
    fail(&Error::new(code, "the database is not ready for the pipeline").with_fix(fix));
}
