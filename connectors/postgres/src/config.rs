//! The options of a `source` block with `type: postgres`.

use pipeline_api::{
    ExcludedColumn, Login, Options, Place, Problem, Result, Selector, ShardAssignment, SourceState, TableId,
};
use pipeline_cdc::CaptureOptions;

use crate::catalog::{ColumnAddress, Exclusions};
use crate::client::Server;
use crate::help;
use crate::state::State;

/// The most bytes that PostgreSQL allows in a name.
pub const MAX_NAME_BYTES: usize = 63;

/// The values of `scan.startup.mode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Startup {
    /// Takes a snapshot, and follows the log.
    Initial,
    /// Takes a snapshot, and then ends.
    Snapshot,
    /// Follows the log from the present.
    LatestOffset,
    /// Follows the log from the slot's confirmed position.
    CommittedOffset,
}

impl Startup {
    pub fn takes_snapshot(self) -> bool {
        matches!(self, Self::Initial | Self::Snapshot)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PublicationKind {
    AllChanges,
    /// This one has the append-only tables. The server asks no replica identity of a table whose updates no
    /// publication takes.
    Inserts,
}

impl PublicationKind {
    pub const ALL: [Self; 2] = [Self::AllChanges, Self::Inserts];
}

/// A PostgreSQL `source` block that has been read from the file.
#[derive(Debug, Clone)]
pub struct PostgresConfig {
    pub(crate) pipeline: String,
    pub(crate) server: Server,
    pub(crate) place: Place,
    pub(crate) capture: CaptureOptions,
    pub(crate) exclusions: Exclusions,
    /// Table ids begin with the name of the database.
    pub(crate) ids_have_database: bool,
    pub(crate) slot: String,
    /// The file names the slot. Only then may the pipeline adopt a slot that it has not made.
    pub(crate) slot_is_named: bool,
    pub(crate) publication: String,
    pub(crate) startup: Startup,
}

impl PostgresConfig {
    /// Reads the block, and reports its problems to `options`.
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        options.explain(help::SOURCE);
        let named_slot = options.text_where("slot.name", is_slot_name, "use up to 63 of a-z, 0-9 and _");
        let slot = named_slot.clone().unwrap_or_else(|| default_slot_name(pipeline));
        let publication = options.text_where("debezium.publication.name", has_valid_length, "use 1 to 63 bytes");
        let startups = [
            ("initial", Startup::Initial),
            ("snapshot", Startup::Snapshot),
            ("latest-offset", Startup::LatestOffset),
            ("committed-offset", Startup::CommittedOffset),
        ];

        let mut login = Login::read(options, "PostgreSQL", 5432);
        pipeline_iam::rds::read(options, &mut login);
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
            exclusions: Exclusions::default(),
            ids_have_database: options.flag("table-id.include-database").unwrap_or(false),
            publication: publication.unwrap_or_else(|| slot.clone()),
            slot,
            slot_is_named: named_slot.is_some(),
            startup: options.choice("scan.startup.mode", &startups).unwrap_or(Startup::Initial),
        }
    }

    /// The same source for one shard, with a slot and a publication of its own.
    pub(crate) fn of_shard(&self, assignment: &ShardAssignment) -> Self {
        let mut config = self.clone();
        let suffix = format!("_{}", assignment.shard.label().replace('-', "_"));
        config.slot = with_suffix(&self.slot, &suffix);
        config.publication = with_suffix(&self.publication, &suffix);
        config.pipeline = format!("{} {}", self.pipeline, assignment.shard);
        config.server.application = format!("pipeline {}", config.pipeline);
        config.capture.split = Some(assignment.clone());
        config
    }

    /// The name of the publication of this kind.
    pub(crate) fn publication_name(&self, kind: PublicationKind) -> String {
        match kind {
            PublicationKind::AllChanges => self.publication.clone(),
            PublicationKind::Inserts => with_suffix(&self.publication, "_inserts"),
        }
    }

    /// The kind of publication that is to hold a table.
    pub(crate) fn publication_kind(&self, id: &TableId) -> PublicationKind {
        if self.capture.is_append_only(id) { PublicationKind::Inserts } else { PublicationKind::AllChanges }
    }

    /// The kinds of publication that the file needs.
    pub(crate) fn publication_kinds(&self) -> &'static [PublicationKind] {
        if self.capture.has_append_only_tables() { &PublicationKind::ALL } else { &[PublicationKind::AllChanges] }
    }

    /// The same source, without the tables that `saved` has paused and the columns that it has excluded.
    pub(crate) fn with_state(&self, saved: Option<&SourceState>) -> Result<Self> {
        let mut config = self.clone();
        config.capture.leave_out_paused(saved);
        let stored = saved.map(State::load).transpose()?.flatten().map(|state| state.details.exclusions);
        config.exclusions = Exclusions::restore(&stored.unwrap_or_default(), &self.capture);
        Ok(config)
    }

    /// Returns the column if it is excluded. Without its `attnum`, only its name tells.
    pub(crate) fn excluded_column(
        &self,
        oid: u32,
        table: &TableId,
        number: Option<i16>,
        name: &str,
    ) -> Option<ExcludedColumn> {
        match number {
            Some(number) => self.exclusions.find(&self.capture, ColumnAddress { table: oid, number }, table, name),
            None => self.capture.excluded_column(table, name),
        }
    }

    pub(crate) fn table_id(&self, namespace: &str, name: &str) -> TableId {
        if self.ids_have_database {
            TableId::new([self.server.database.as_str(), namespace, name])
        } else {
            TableId::new([namespace, name])
        }
    }

    /// What goes before a table's id to make it a pattern for `tables`.
    pub(crate) fn pattern_prefix(&self) -> String {
        if self.ids_have_database { String::new() } else { format!("{}.", self.server.database) }
    }
}

/// The database to connect to, whose name every pattern must start with.
fn database_of(tables: &Selector, options: &mut Options) -> String {
    let mut database = None;
    for pattern in tables.patterns() {
        let text = &pattern.text;
        let problem = match pattern.literal(0) {
            _ if pattern.parts.len() != 3 => {
                let schema = if pattern.parts.len() == 1 { "public." } else { "" };
                Problem::error(format!("`{text}` must name database, schema and table"))
                    .fix(format!("write it as `DATABASE.{schema}{text}`"))
            }
            None => Problem::error(format!("the database in `{text}` must be a name, not a pattern"))
                .fix("give each database a source of its own, in a list"),
            Some(name) if database.is_some_and(|first| first != name) => {
                Problem::error(format!("`{text}` is in another database than the tables before it"))
                    .fix("give each database a source of its own, in a list")
            }
            Some(name) => {
                database = Some(name);
                continue;
            }
        };
        options.report("tables", problem);
    }
    database.unwrap_or_default().to_owned()
}

/// Shortens `name` as far as is needed for the suffix to fit.
fn with_suffix(name: &str, suffix: &str) -> String {
    let end = name.floor_char_boundary(MAX_NAME_BYTES - suffix.len());
    format!("{}{suffix}", &name[..end])
}

fn has_valid_length(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
}

fn is_slot_character(character: char) -> bool {
    matches!(character, 'a'..='z' | '0'..='9' | '_')
}

fn is_slot_name(name: &str) -> bool {
    has_valid_length(name) && name.chars().all(is_slot_character)
}

fn default_slot_name(pipeline: &str) -> String {
    pipeline
        .to_lowercase()
        .chars()
        .map(|character| if is_slot_character(character) { character } else { '_' })
        .take(MAX_NAME_BYTES)
        .collect()
}
