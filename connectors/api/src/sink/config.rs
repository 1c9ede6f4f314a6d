//! What every `sink` block must answer.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use arrow_array::ArrayRef;
use async_trait::async_trait;
use serde_json::Value;
use uuid::Uuid;

use super::{
    Claims, Marker, Rejections, Sink, SinkFlinkExport, SinkIdentity, SinkPeek, SinkRewind, SinkTable, SinkVerify,
    TableMarkers,
};
use crate::{ChangeBatch, ColumnType, MemoryBudget, Problem, Result, RowError, Shard, TableId};

/// A `sink` block that has been read from the file. It holds no connection, and may be called from several tasks at once.
///
/// The methods up to [`Self::connect`] are required. Each of the others offers an optional ability, and the engine
/// refuses a command that needs one which is absent.
#[async_trait]
pub trait SinkConfig: Send + Sync {
    /// How the engine must treat this sink. The answer never changes, and is asked for often.
    fn properties(&self) -> SinkProperties;

    /// Where the sink writes, in words that hold no secret. Checkpoints store this text. If it differs in a later run,
    /// the engine concludes that the new place lacks the earlier rows, and asks for a re-snapshot.
    fn destination(&self) -> String;

    /// What is wrong with giving the sink these tables, as far as can be told without a server. `validate` calls it, and
    /// so does a run before every [`Sink::start`]. An error among the problems stops the run.
    fn check(&self, tables: &[SinkTable]) -> Vec<Problem>;

    /// Whether a column that the sink holds can change its type in this way. For any other change the sink must convert
    /// its rows or fail, unless the table is renewed or its rebuild is [restarted](crate::Rebuild::Restarted).
    fn can_retype(&self, from: &ColumnType, to: &ColumnType) -> bool;

    /// The rows of a batch that the sink cannot hold exactly. The engine stops at such a row or sends it to the
    /// dead-letter table, so [`Sink::write`] never sees one.
    fn screen(&self, batch: &ChangeBatch) -> Vec<RowError>;

    /// Looks at the destination and changes nothing. `validate --connect` and the start of every run call it.
    /// `lineage` is that of the pipeline's state, if it has any. A marker of another lineage is an error to report.
    /// The tables are planned from the source as it is now, so their columns may have other ids than they have in a run.
    async fn inspect(&self, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection;

    /// Connects, and makes sure that no earlier run can commit any more. It creates no table or topic for data.
    ///
    /// A sink of local files can hold a file lock until its last commit has ended, and fail with [`crate::Code::Busy`] if
    /// that lock is taken.
    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>>;

    /// Whether the sink can give all its rows this one value in a new column. See [`SinkTable::defaults`]. Otherwise a
    /// sink that keeps rows gets them all again.
    fn can_fill(&self, _ty: &ColumnType, _value: &ArrayRef) -> bool {
        false
    }

    /// Where a deciding sink keeps its markers, in words. Two sinks of a file must not have the same place.
    fn marker_place(&self) -> Option<String> {
        None
    }

    /// Whether the sink may be able to give a table another name. See [`SinkTable::renamed_from`].
    fn can_rename(&self) -> bool {
        false
    }

    /// Without this, `verify` says that it cannot compare this sink.
    fn as_verifiable(&self) -> Option<&dyn SinkVerify> {
        None
    }

    /// Without this, `peek` passes this sink over.
    fn as_peekable(&self) -> Option<&dyn SinkPeek> {
        None
    }

    /// Without this, a run with `--rewind` is refused.
    fn as_rewindable(&self) -> Option<&dyn SinkRewind> {
        None
    }

    /// Without this, a sink with [`CommitMode::PerTable`] cannot start from a savepoint alone. No other sink is asked.
    fn as_table_markers(&self) -> Option<&dyn TableMarkers> {
        None
    }

    /// Without this, `--shard` is refused.
    fn as_shardable(&self) -> Option<&dyn SinkSharding> {
        None
    }

    /// Without this, a stored state belongs to the sink of the same type and place in the file, and [`Sink::recover`]
    /// must itself refuse a destination that has been replaced.
    fn as_identifiable(&self) -> Option<&dyn SinkIdentity> {
        None
    }

    /// Without this, `export flink` is refused.
    fn as_flink_export(&self) -> Option<&dyn SinkFlinkExport> {
        None
    }
}

/// Lets several instances share one file, each with its own tables or partitions.
#[async_trait]
pub trait SinkSharding: Send + Sync {
    /// The same sink for one shard, with its own names on the server.
    fn for_shard(&self, shard: Shard) -> Box<dyn SinkConfig>;

    /// The last marker of each instance that has run this pipeline with another number of shards, where the sink can tell.
    async fn other_splits(&self) -> Result<Vec<(Option<Shard>, Marker)>>;

    /// Takes over tables from the shards of a savepoint. It finishes the commits that the `formers` states hold for
    /// `tables`, marks those with `lineage`, and returns the state that they then have. A crash may repeat the call.
    async fn inherit(
        &self,
        formers: &[&Value],
        tables: &BTreeSet<TableId>,
        lineage: Uuid,
        cache: &Path,
    ) -> Result<Value>;
}

/// The fixed facts about a sink. There is no default, so a new sink must state each.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SinkProperties {
    pub commit_mode: CommitMode,
    pub contents: Contents,
    /// The sink reads each column's [`crate::TypeHint`], so a change of a hint calls [`Sink::start`] again.
    pub reads_hints: bool,
    /// Each schema must be able to read the records of the one before. So a column that is new or has been nullable is
    /// always given to the sink as nullable, unless it is in the key.
    pub reads_old_records: bool,
    /// The sink can build a table out of its readers' sight. See [`SinkTable::rebuild`].
    pub can_rebuild: bool,
    /// A row's key has the names of its columns, so every row needs a new key when one of those is renamed.
    pub keys_by_name: bool,
    /// The sink can void a part of a table's rows. Otherwise a table with no key is always read again whole.
    pub can_reset_part: bool,
    /// Two tables that are merged into one keep their own rows, even where their keys are equal.
    pub keeps_origins_apart: bool,
    /// A re-snapshot does not make up for changes that the sink has missed.
    pub needs_every_change: bool,
    /// The sink writes to this machine's disk, which a Kubernetes pod would lose.
    pub writes_local_files: bool,
    /// The time between two commits if the file sets none and the usual one is too short.
    pub preferred_interval: Option<Duration>,
}

/// How a sink makes a checkpoint's rows visible.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CommitMode {
    /// One transaction holds all rows and the marker, and is lost with the process. Its commit therefore decides whether
    /// the checkpoint happened, or for a follower whether its own commit did.
    Deciding {
        /// How long written events may wait for their checkpoint before the server aborts the transaction. Without
        /// such a limit, a run ends without its last checkpoint sooner than show the sink a part of a transaction.
        longest_wait: Option<Duration>,
    },
    /// [`Sink::prepare`] makes the rows durable but not visible. Each table then commits on its own, with a marker, and
    /// [`Sink::recover`] can finish those commits after a crash.
    PerTable,
    /// Rows become visible as they are written. After a crash, those since the last checkpoint come again.
    AtLeastOnce,
}

/// What readers find in a sink.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    /// Each table's current rows. The sink also gets the rows that are read only to fill a new column.
    CurrentRows,
    /// Each table's changes from its snapshot on, so the sink cannot take over a table half way.
    History,
    /// Nothing lasts, as on a terminal.
    Nothing,
}

impl SinkProperties {
    pub fn decides(&self) -> bool {
        matches!(self.commit_mode, CommitMode::Deciding { .. })
    }

    /// How long written events may wait for their commit, if there is a limit.
    pub fn longest_wait(&self) -> Option<Duration> {
        match self.commit_mode {
            CommitMode::Deciding { longest_wait } => longest_wait,
            CommitMode::PerTable | CommitMode::AtLeastOnce => None,
        }
    }

    pub fn shows_whole_transactions(&self) -> bool {
        self.commit_mode == CommitMode::Deciding { longest_wait: None }
    }

    pub fn marks_tables(&self) -> bool {
        self.commit_mode == CommitMode::PerTable
    }

    pub fn keeps_rows(&self) -> bool {
        self.contents == Contents::CurrentRows
    }
}

/// What [`SinkConfig::inspect`] has found.
#[derive(Debug, Default)]
pub struct SinkInspection {
    pub problems: Vec<Problem>,
    /// Where a deciding sink keeps its markers, if it has none there.
    pub unmarked: Option<String>,
    /// What a run would create or alter there, such as `create topic orders`.
    pub actions: Vec<String>,
    /// A sink that is a database tells what it writes, so that a pipeline which would read that again is refused.
    pub written: Option<WrittenTables>,
}

#[derive(Debug)]
pub struct WrittenTables {
    /// What tells the database from every other, in the form in which a source of the same product finds it.
    pub database: String,
    /// Each has its schema and its name there.
    pub tables: Vec<TableId>,
}

/// What the engine lends to a sink for one connection.
pub struct SinkContext<'a> {
    /// An empty folder for files that can be made again. It is emptied at every start.
    pub cache: &'a Path,
    /// A folder for the [files](crate::Prepared::files) that go with checkpoints. All sinks share it.
    pub folder: &'a Path,
    /// Every buffer takes its size from this.
    pub budget: MemoryBudget,
    pub claims: Claims,
    /// This takes the rows that the destination refuses although [`SinkConfig::screen`] has let them pass.
    pub rejections: Rejections,
}
