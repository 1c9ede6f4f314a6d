use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{
    Inspection, Options, Place, Problem, Result, Secret, Selector, Source, SourceConfig, SourceContext, SourceState,
    TableId,
};

use crate::state::State;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Startup {
    Initial,
    /// Copy the tables, then end.
    Snapshot,
    LatestOffset,
    CommittedOffset,
}

impl Startup {
    pub fn copies(self) -> bool {
        matches!(self, Self::Initial | Self::Snapshot)
    }
}

#[derive(Debug, Clone)]
pub struct Server {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Secret,
    pub database: String,
    pub ssl: SslMode,
    pub connect_timeout: Duration,
    pub application: String,
}

#[derive(Debug, Clone)]
pub struct PostgresConfig {
    pub(crate) pipeline: String,
    pub(crate) server: Server,
    pub(crate) place: Place,
    pub(crate) tables: Selector,
    pub(crate) tables_place: Place,
    pub(crate) excluded: Selector,
    /// Matches schema, table and column.
    text_columns: Selector,
    pub(crate) ids_have_database: bool,
    pub(crate) slot: String,
    /// Only a slot that the file names may be adopted.
    pub(crate) slot_is_named: bool,
    pub(crate) publication: String,
    pub(crate) startup: Startup,
    pub(crate) range_rows: u64,
}

const LONGEST_NAME: usize = 63;

impl PostgresConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        let tables = options.require("tables", "shop.public.orders").selector("tables").unwrap_or_default();
        let ssl_modes = [
            ("disable", SslMode::Disable),
            ("allow", SslMode::Prefer),
            ("prefer", SslMode::Prefer),
            ("require", SslMode::Require),
        ];
        let server = Server {
            host: (options.require("hostname", "localhost"))
                .text_where("hostname", is_host, "write a host's name or address alone, with no URL around it")
                .unwrap_or_default(),
            port: options.number("port", 1..=65535).unwrap_or(5432) as u16,
            user: options.require("username", "cdc").text("username").unwrap_or_default(),
            password: options.secret("password").unwrap_or_default(),
            database: database_of(&tables, options),
            ssl: options.choice("ssl.mode", &ssl_modes).unwrap_or(SslMode::Prefer),
            connect_timeout: options.duration("connect.timeout").unwrap_or(Duration::from_secs(30)),
            application: format!("pipeline {pipeline}"),
        };
        let named_slot = options.text_where("slot.name", is_slot_name, "use up to 63 of a-z, 0-9 and _");
        let slot = named_slot.clone().unwrap_or_else(|| slot_name_for(pipeline));
        let is_name = |name: &str| (1..=LONGEST_NAME).contains(&name.len());
        let publication = options.text_where("debezium.publication.name", is_name, "use 1 to 63 bytes");
        let startups = [
            ("initial", Startup::Initial),
            ("snapshot", Startup::Snapshot),
            ("latest-offset", Startup::LatestOffset),
            ("committed-offset", Startup::CommittedOffset),
        ];
        let config = Self {
            pipeline: pipeline.to_owned(),
            server,
            place: options.place("type"),
            tables,
            tables_place: options.place("tables"),
            excluded: options.selector("tables.exclude").unwrap_or_default(),
            text_columns: options.selector("text-columns").unwrap_or_default(),
            ids_have_database: options.flag("table-id.include-database").unwrap_or(false),
            publication: publication.unwrap_or_else(|| slot.clone()),
            slot,
            slot_is_named: named_slot.is_some(),
            startup: options.choice("scan.startup.mode", &startups).unwrap_or(Startup::Initial),
            range_rows: options.number("scan.incremental.snapshot.chunk.size", 1..=u32::MAX.into()).unwrap_or(100_000),
        };
        if let Some(short) = config.text_columns.patterns().iter().find(|pattern| pattern.parts.len() != 3) {
            options
                .report("text-columns", Problem::error(format!("`{}` must name schema, table and column", short.text)));
        }
        options.choice("decoding.plugin.name", &[("pgoutput", ())]);
        options.ignore(pipeline_snapshot::FLINK_TUNING_KEYS);
        options.ignore(&["scan.lsn-commit.checkpoints-num-delay", "server-time-zone", "heartbeat.interval"]);
        options.refuse(&["ssl.ca", "ssl.cert", "ssl.key", "metadata.list"]);
        options.choice("schema-change.enabled", &[("true", ())]);
        options.refuse(&["debezium.", "jdbc.properties.", "scan.incremental.snapshot.chunk.key-column"]);
        config
    }

    pub(crate) fn table_id(&self, namespace: &str, name: &str) -> TableId {
        let database = self.ids_have_database.then_some(self.server.database.as_str());
        TableId::new(database.into_iter().chain([namespace, name]))
    }

    pub(crate) fn is_text_column(&self, table: &TableId, column: &str) -> bool {
        let namespace = table.namespace().last().map_or("", String::as_str);
        self.text_columns.matches(&TableId::new([namespace, table.name(), column]))
    }

    pub(crate) fn captures(&self, id: &TableId) -> bool {
        self.tables.matches(id) && !self.excluded.matches(id)
    }
}

/// Every pattern starts with the name of the database to connect to.
fn database_of(tables: &Selector, options: &mut Options) -> String {
    let mut database = None;
    for pattern in tables.patterns() {
        let text = &pattern.text;
        let problem = match pattern.literal(0) {
            _ if pattern.parts.len() != 3 => Problem::error(format!("`{text}` must name database, schema and table"))
                .fix(format!("write it as `DATABASE.{}{text}`", if pattern.parts.len() == 1 { "public." } else { "" })),
            None => Problem::error(format!("the database in `{text}` must be a name, not a pattern")),
            Some(name) if *database.get_or_insert(name) != name => {
                Problem::error(format!("`{text}` is in another database than the tables before it"))
                    .fix("give each database a pipeline of its own")
            }
            Some(_) => continue,
        };
        options.report("tables", problem);
    }
    database.unwrap_or_default().to_owned()
}

/// A URL here could carry a password into every message that names the server.
fn is_host(host: &str) -> bool {
    !host.is_empty() && !host.contains(['/', '@', ' '])
}

fn is_slot_character(character: char) -> bool {
    matches!(character, 'a'..='z' | '0'..='9' | '_')
}

fn is_slot_name(name: &str) -> bool {
    (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_slot_character)
}

fn slot_name_for(pipeline: &str) -> String {
    let name = pipeline.to_lowercase();
    name.chars()
        .map(|character| if is_slot_character(character) { character } else { '_' })
        .take(LONGEST_NAME)
        .collect()
}

#[async_trait]
impl SourceConfig for PostgresConfig {
    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection {
        crate::inspect::inspect(self, saved).await
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        crate::open::open(self, context).await
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        state.abandon_log();
        state.store()
    }

    fn left_behind(&self) -> Option<String> {
        let slot = &self.slot;
        Some(format!(
            "while it is stopped, slot {slot} makes PostgreSQL keep its WAL. \
             If the pipeline will not run again: SELECT pg_drop_replication_slot('{slot}');"
        ))
    }
}
