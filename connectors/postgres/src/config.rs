use async_trait::async_trait;
use pipeline_api::{
    Change, Declared, Inspection, Login, Options, Output, Place, Problem, Result, Selector, ShardAssignment, Source,
    SourceConfig, SourceContext, SourceState, TableId,
};

use pipeline_cdc::CaptureOptions;

use crate::lsn::Lsn;
use crate::slot::retention;
use crate::state::State;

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
    pub login: Login,
    pub database: String,
    pub application: String,
    /// Limits the size of a row. Only a run has one.
    pub budget: Option<pipeline_api::MemoryBudget>,
}

#[derive(Debug, Clone)]
pub struct PostgresConfig {
    pub(crate) pipeline: String,
    pub(crate) server: Server,
    pub(crate) place: Place,
    pub(crate) capture: CaptureOptions,
    pub(crate) ids_have_database: bool,
    pub(crate) slot: String,
    /// Only a slot that the file names may be adopted.
    pub(crate) slot_is_named: bool,
    pub(crate) publication: String,
    pub(crate) startup: Startup,
}

const LONGEST_NAME: usize = 63;

impl PostgresConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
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
        let login = Login::read(options, "PostgreSQL", 5432);
        let capture = CaptureOptions::read(options, "shop.public.orders");
        options.choice("decoding.plugin.name", &[("pgoutput", ())]);
        options.ignore(&["scan.lsn-commit.checkpoints-num-delay"]);
        Self {
            pipeline: pipeline.to_owned(),
            server: Server {
                login,
                database: database_of(&capture.tables, options),
                application: format!("pipeline {pipeline}"),
                budget: None,
            },
            place: options.place("type"),
            capture,
            ids_have_database: options.flag("table-id.include-database").unwrap_or(false),
            publication: publication.unwrap_or_else(|| slot.clone()),
            slot,
            slot_is_named: named_slot.is_some(),
            startup: options.choice("scan.startup.mode", &startups).unwrap_or(Startup::Initial),
        }
    }

    pub(crate) fn table_id(&self, namespace: &str, name: &str) -> TableId {
        let database = self.ids_have_database.then_some(self.server.database.as_str());
        TableId::new(database.into_iter().chain([namespace, name]))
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
            None => Problem::error(format!("the database in `{text}` must be a name, not a pattern"))
                .fix("give each database a pipeline of its own"),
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
        let mut inspection = Inspection::default();
        let outcome = crate::inspect::inspect(self, saved, &mut inspection).await;
        inspection.conclude(outcome, self.place)
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        let server = Server { budget: Some(context.budget), ..self.server.clone() };
        crate::source::open(&Self { server, ..self.clone() }, context).await
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        state.details.abandon_log();
        state.store()
    }

    fn declared(&self) -> Declared<'_> {
        self.capture.declared(if self.ids_have_database { 3 } else { 2 })
    }

    fn identity(&self) -> String {
        format!("PostgreSQL database {}, slot {} and publication {}", self.server.database, self.slot, self.publication)
    }

    fn locate(&self, _: &TableId, change: &Change) -> String {
        format!("LSN {}", Lsn(change.position))
    }

    async fn sample(&self, tables: &[TableId], rows: usize, output: &mut dyn Output) -> Result<()> {
        crate::snapshot::sample(self, tables, rows, output).await
    }

    async fn scan(
        &self,
        tables: &[TableId],
        visit: pipeline_api::Visitor<'_, pipeline_api::ChangeBatch>,
    ) -> Result<()> {
        crate::snapshot::scan(self, tables, visit).await
    }

    async fn head(&self) -> Result<u64> {
        Ok(crate::client::Session::connect(&self.server).await?.mark_log().await?.0)
    }

    async fn log_status(&self, position: &serde_json::Value) -> Result<pipeline_api::LogStatus> {
        retention::log_status(self, position).await
    }

    fn releases_log(&self) -> bool {
        true
    }

    async fn keep_log(&self) -> Result<Option<String>> {
        retention::keep_log(self).await.map(Some)
    }

    async fn release_log(&self, name: &str) -> Result<()> {
        crate::slot::drop(&crate::client::Session::connect(&self.server).await?, name).await
    }

    async fn rewind(&self, saved: &SourceState, kept_log: Option<&str>, applies: bool) -> Result<()> {
        retention::rewind(self, saved, kept_log, applies).await
    }

    async fn tear_down(&self, saved: &SourceState, applies: bool) -> Result<Vec<String>> {
        retention::tear_down(self, saved, applies).await
    }

    fn split(&mut self, split: &ShardAssignment) {
        let suffix = format!("_{}", split.shard.label().replace('-', "_"));
        for name in [&mut self.slot, &mut self.publication] {
            name.truncate(name.floor_char_boundary(LONGEST_NAME - suffix.len()));
            name.push_str(&suffix);
        }
        self.pipeline = format!("{} {}", self.pipeline, split.shard);
        self.server.application = format!("pipeline {}", self.pipeline);
        self.capture.split = Some(split.clone());
    }

    async fn inherit(&self, formers: &[SourceState], applies: bool) -> Result<SourceState> {
        crate::source::inherit::inherit(self, formers, applies).await
    }

    fn is_bounded(&self) -> bool {
        matches!(self.startup, Startup::Snapshot)
    }

    fn starts_whole(&self) -> bool {
        self.startup.copies()
    }

    fn product(&self) -> &'static str {
        "postgresql"
    }

    fn metadata(&self) -> &[String] {
        &self.capture.metadata
    }

    fn database(&self, _: &TableId) -> Option<String> {
        Some(self.server.database.clone())
    }

    fn left_behind(&self) -> Option<String> {
        let slot = &self.slot;
        Some(format!(
            "while it is stopped, slot {slot} makes PostgreSQL keep its WAL. \
             If the pipeline will not run again: `pipeline teardown FILE`, or SELECT pg_drop_replication_slot('{slot}');"
        ))
    }
}
