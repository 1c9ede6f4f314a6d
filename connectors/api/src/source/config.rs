//! What every `source` block must answer.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{
    Identities, LogRetention, Notes, Outage, Output, Source, SourceFlinkExport, SourceInference, SourceLag,
    SourceReplay, SourceScan, SourceSetup, SourceState,
};
use crate::{
    Change, MemoryBudget, Place, Problem, Result, Selector, ShardAssignment, TableId, TableSchema, Warning,
    WrittenTables,
};

/// A `source` block that has been read from the file. It holds no connection, and may be called from several tasks at once.
///
/// The methods up to [`Self::abandon_log`] are required. Each of the others offers an optional ability, and the engine
/// refuses a command that needs one which is absent.
#[async_trait]
pub trait SourceConfig: Send + Sync {
    /// How the engine must treat this source. The answer never changes, and is asked for often.
    fn properties(&self) -> SourceProperties;

    /// The settings that a stored state belongs to, in words that hold no secret. `validate --against` compares them.
    fn identity(&self) -> String;

    /// What the file alone tells of the tables.
    fn declared(&self) -> Declared<'_>;

    /// What the file alone tells of one table, beyond its schema.
    fn table_properties(&self, table: &TableId) -> TableProperties;

    /// Says for people where a logged change stands in the source, such as `LSN 0/1A2B3C8`.
    fn locate(&self, table: &TableId, change: &Change) -> String;

    /// Looks at the server and changes nothing. `validate --connect` and the start of every run call it. With a `saved`
    /// state, it reports an error if the log no longer reaches back that far.
    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection;

    /// Emits up to `rows` rows of each of these tables, for a dry run. It changes nothing, and needs no right but to read.
    /// The rows have the columns that [`Self::inspect`] finds with the same `saved` state.
    async fn sample(
        &self,
        tables: &[TableId],
        saved: Option<&SourceState>,
        rows: usize,
        output: &mut dyn Output,
    ) -> Result<()>;

    /// Creates what is missing on the server, and continues from `context.saved`. It must fail if the log no longer
    /// reaches back that far.
    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>>;

    /// Turns a state whose log may be lost into one that goes on from the present, and that re-snapshots every table if
    /// the source can. `resnapshot --skip-log` asks for this.
    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState>;

    /// Writes a [`SourceState::position`] for people, such as `LSN 0/1A2B3C8`. Without this, they are shown its JSON.
    fn describe_position(&self, position: &serde_json::Value) -> String {
        position.to_string()
    }

    /// The first of a sink's tables that this source would capture. Only a database can have any.
    async fn first_captured(&self, _written: &WrittenTables) -> Result<Option<TableId>> {
        Ok(None)
    }

    /// Without this, `init` prints each problem's own fix.
    fn as_setup(&self) -> Option<&dyn SourceSetup> {
        None
    }

    /// Without this, `init` cannot write a declared table.
    fn as_inference(&self) -> Option<&dyn SourceInference> {
        None
    }

    /// Without this, a source that takes no snapshot cannot give a table again.
    fn as_replay(&self) -> Option<&dyn SourceReplay> {
        None
    }

    /// Without this, `verify` is refused.
    fn as_scannable(&self) -> Option<&dyn SourceScan> {
        None
    }

    /// Without this, `status` shows no lag in bytes or records.
    fn as_lag(&self) -> Option<&dyn SourceLag> {
        None
    }

    /// Only a source that makes its server keep the log has this. Without it, the server keeps its log by its own rules,
    /// and a rewind is refused unless [`Self::inspect`] finds that the log still reaches back.
    fn as_log_retention(&self) -> Option<&dyn LogRetention> {
        None
    }

    /// Without this, `--shard` is refused.
    fn as_shardable(&self) -> Option<&dyn SourceSharding> {
        None
    }

    /// Without this, `export flink` is refused.
    fn as_flink_export(&self) -> Option<&dyn SourceFlinkExport> {
        None
    }
}

/// Lets several instances share one file, each with its own tables or partitions.
#[async_trait]
pub trait SourceSharding: Send + Sync {
    /// The same source for one shard. It reads only that shard's part, and has its own names on the server.
    fn for_shard(&self, assignment: &ShardAssignment) -> Box<dyn SourceConfig>;

    /// Fails if [`Self::inherit`] would. It changes nothing.
    async fn check_inherit(&self, formers: &[SourceState]) -> Result<()>;

    /// Returns this shard's state, given those of all the former shards in order, and prepares the server for it.
    /// A crash may repeat the call.
    async fn inherit(&self, formers: &[SourceState]) -> Result<SourceState>;
}

/// The fixed facts about a source. There is no default, so a new source must state each.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SourceProperties {
    /// A database's name for itself in Debezium's records. It is empty for any other source.
    pub product: &'static str,
    pub rereading: Rereading,
    /// All tables share one log. A change has been emitted by a step that ends between transactions exactly if its
    /// [position](Change::position) lies below that step's [offset](crate::Step::offset).
    pub has_one_log: bool,
    /// Every table has [partitions](Source::partitions).
    pub has_partitions: bool,
    /// The source ends by itself.
    pub is_bounded: bool,
}

/// Whether a source can give a table's rows a second time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rereading {
    /// It takes no snapshot, so an edit of the file applies to what comes from then on, unless the user asks for a
    /// [replay](SourceConfig::as_replay).
    Never,
    /// It can take a snapshot, and so offers [`Source::as_resnapshot`].
    Snapshots {
        /// A first start begins with a snapshot of every table, and the source may take another whenever it needs one.
        is_automatic: bool,
    },
    /// Every run reads it from its start, so no state outlasts a run.
    EveryRun,
}

impl SourceProperties {
    /// Whether the source can give a table's rows again.
    pub fn can_copy(&self) -> bool {
        self.rereading != Rereading::Never
    }

    /// Whether a first start gives the rows that are there already.
    pub fn starts_whole(&self) -> bool {
        matches!(self.rereading, Rereading::Snapshots { is_automatic: true } | Rereading::EveryRun)
    }

    pub fn is_stateless(&self) -> bool {
        self.rereading == Rereading::EveryRun
    }
}

/// The tables of a source, as far as the file tells.
pub enum Declared<'a> {
    /// The file gives each table with its columns. One that has none takes them from its records.
    Tables(Vec<Arc<TableSchema>>),
    /// Only a server knows which tables these patterns match.
    Patterns {
        tables: &'a Selector,
        excluded: &'a Selector,
        /// How many parts a table's id has.
        parts: usize,
        place: Place,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct TableProperties {
    pub change_mode: ChangeMode,
    /// The table has updates and deletes, and the file wants only its inserts. The engine drops any other change.
    pub is_append_only: bool,
    /// The database that holds the table.
    pub database: Option<String>,
    /// The metadata columns that the file lists for transforms.
    pub metadata: Vec<String>,
    /// The columns that decide which partition a row is in, if the file says.
    pub key_fields: Vec<String>,
}

impl TableProperties {
    /// For a table of which nothing else is known.
    pub fn of(change_mode: ChangeMode) -> Self {
        Self { change_mode, is_append_only: false, database: None, metadata: Vec::new(), key_fields: Vec::new() }
    }
}

/// What a table's changes can be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeMode {
    /// The table has inserts alone.
    Appends,
    /// An insert may bring a key that is there already, and then replaces that row.
    Upserts,
    /// Each key's changes form a valid history: an insert, any number of updates, a delete, and so on.
    Changes,
}

/// A table that [`SourceConfig::inspect`] has found.
#[derive(Debug, Clone)]
pub struct FoundTable {
    pub schema: Arc<TableSchema>,
    pub estimated_rows: Option<u64>,
    /// If its updates and deletes come without their whole old rows, what would change that.
    pub old_rows_fix: Option<String>,
}

/// What [`SourceConfig::inspect`] has found.
#[derive(Debug, Default)]
pub struct Inspection {
    pub tables: Vec<FoundTable>,
    /// The identities that the server's catalog tells. There may be none.
    pub identities: Identities,
    pub notes: Notes,
    /// The tables that the file names and that other shards have.
    pub elsewhere: BTreeSet<TableId>,
    pub problems: Vec<Problem>,
    /// What a run would create or alter on the server.
    pub actions: Vec<String>,
    /// The sources of a list that are down. Their tables are given as the state has them.
    pub outages: Vec<Outage>,
}

impl Inspection {
    /// Adds the error that ended the inspection early, if one did, and gives `place` to the problems that have none.
    pub fn conclude(mut self, outcome: Result<()>, place: Place) -> Self {
        if let Err(error) = outcome {
            self.problems.push(error.into());
        }
        for problem in &mut self.problems {
            problem.place.get_or_insert(place);
        }
        self
    }
}

/// What the engine gives a source to open it.
#[derive(Clone, Copy)]
pub struct SourceContext<'a> {
    pub saved: &'a SourceState,
    /// A folder whose files last as long as the checkpoints do.
    pub folder: &'a Path,
    /// Another such folder, for the source's own keyed state.
    pub store_folder: &'a Path,
    /// How many snapshot reads may run at once.
    pub parallelism: usize,
    /// Every buffer takes its size from this.
    pub budget: MemoryBudget,
    /// A sink or a join holds rows, which would lack a new column's default unless the source reads them again.
    pub backfills: bool,
    /// The warnings that the file says it knows of.
    pub acknowledged: &'a [Warning],
    /// See [`Inspection::outages`].
    pub outages: &'a [Outage],
}
