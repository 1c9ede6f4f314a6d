use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{
    Change, ChangeBatch, Error, Event, HeldBack, Place, Problem, Result, Selector, ShardAssignment, TableId,
    TableSchema, UnreadableRecord, Visitor,
};

/// A `source` block that has been read.
#[async_trait]
pub trait SourceConfig: Send + Sync {
    /// Looks at the server and changes nothing. `run` and `validate --connect` both rely on it.
    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection;

    /// Creates what is missing on the server, and continues from `context.saved`.
    /// It must fail if the log no longer reaches back that far.
    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>>;

    /// Turns a state whose log may be lost into one that copies every table again and goes on from the present.
    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState>;

    /// What a stopped pipeline leaves on the server, for whoever finds it stopped.
    fn left_behind(&self) -> Option<String>;

    /// What the file alone tells of its tables.
    fn declared(&self) -> Declared<'_>;

    /// The settings that a state belongs to, in words. They hold no secret.
    fn identity(&self) -> String;

    /// Where in the source a logged change stands, for people.
    fn locate(&self, table: &TableId, change: &Change) -> String;

    /// Emits up to `rows` rows of each of these tables, and changes nothing. It needs no right but to read them.
    async fn sample(&self, tables: &[TableId], rows: usize, output: &mut dyn Output) -> Result<()>;

    /// Gives every current row of these tables, in short reads that hold up no writer.
    async fn scan(&self, _tables: &[TableId], _visit: Visitor<'_, ChangeBatch>) -> Result<()> {
        Err(Error::fatal("this source has no current rows to compare the sinks with"))
    }

    /// A [`Step::offset`] that lies after everything that readers can see now, and that the log will reach.
    async fn head(&self) -> Result<u64> {
        Ok(0)
    }

    /// How far a position is behind, and what the server keeps for it. It changes nothing.
    async fn log_status(&self, _position: &serde_json::Value) -> Result<LogStatus> {
        Ok(LogStatus::default())
    }

    /// Whether the server drops its log as soon as a checkpoint is confirmed.
    fn releases_log(&self) -> bool {
        false
    }

    /// Makes the server keep its log from the confirmed position on, and returns the name of what does.
    /// `None` if it keeps its log by its own rules.
    async fn keep_log(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Undoes [`SourceConfig::keep_log`].
    async fn release_log(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// Makes the log readable from `saved` again, with what [`SourceConfig::keep_log`] made. Unless it `applies`, it only
    /// checks that it could. It can be repeated.
    async fn rewind(&self, saved: &SourceState, _kept_log: Option<&str>, applies: bool) -> Result<()> {
        let problems = if applies { Vec::new() } else { self.inspect(Some(saved)).await.problems };
        problems.into_iter().find(Problem::is_error).map_or(Ok(()), |problem| Err(problem.into()))
    }

    /// Names what the pipeline has made on the server and, if it `applies`, removes that.
    async fn tear_down(&self, _saved: &SourceState, _applies: bool) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// From now on it reads only a shard's part, and has its own names on the server.
    fn split(&mut self, _split: &ShardAssignment) {}

    /// Its shard's state, from those of all the former shards in order. Unless it `applies`, it only checks. It can be repeated.
    async fn inherit(&self, _formers: &[SourceState], _applies: bool) -> Result<SourceState> {
        Err(Error::fatal("this source has no shards"))
    }

    /// The columns that decide which partition a table's row is in, if the file says.
    fn key_fields(&self, _table: &TableId) -> Vec<String> {
        Vec::new()
    }

    /// An error names what Flink SQL lacks.
    fn flink_table(&self, _table: &TableId) -> Result<crate::FlinkTable, String> {
        Err("a source other than Kafka".to_owned())
    }

    /// The metadata columns that transforms may name.
    fn metadata(&self) -> &[String] {
        &[]
    }

    /// A database's name for itself in Debezium's records. Empty for any other source.
    fn product(&self) -> &'static str {
        ""
    }

    /// The database that holds a table.
    fn database(&self, _table: &TableId) -> Option<String> {
        None
    }

    fn change_mode(&self, _table: &TableId) -> ChangeMode {
        ChangeMode::Changes
    }

    /// Whether it can give a table's rows again. If not, an edit applies to what comes from then on.
    fn can_copy(&self) -> bool {
        true
    }

    /// Whether a first start gives the rows that are there already.
    fn starts_whole(&self) -> bool {
        self.can_copy()
    }

    /// Whether it ends by itself.
    fn is_bounded(&self) -> bool {
        self.is_stateless()
    }

    /// Whether every run reads it from its start, so that no state outlasts one.
    fn is_stateless(&self) -> bool {
        false
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LogStatus {
    pub lag_bytes: Option<u64>,
    pub lag_records: Option<u64>,
    /// Bytes of log, by what makes the server keep them.
    pub retained: std::collections::BTreeMap<String, u64>,
    pub warnings: Vec<String>,
}

pub enum Declared<'a> {
    Tables(Vec<Arc<TableSchema>>),
    /// Only a server knows which tables these match.
    Patterns {
        tables: &'a Selector,
        excluded: &'a Selector,
        /// How many parts an id has.
        parts: usize,
        place: Place,
    },
}

/// What a table's changes can be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChangeMode {
    /// Inserts alone.
    Appends,
    /// An insert may bring a key that is there already, and then replaces that row.
    Upserts,
    /// Each key's changes form a valid history.
    Changes,
}

#[derive(Debug, Clone)]
pub struct FoundTable {
    pub schema: Arc<TableSchema>,
    pub estimated_rows: Option<u64>,
    /// If its updates and deletes come without their whole old rows, what would change that.
    pub old_rows_fix: Option<String>,
}

/// For each table, a number that stays through a rename and differs once another table has its name. The numbers of its
/// partitions follow.
pub type Identities = std::collections::BTreeMap<TableId, Vec<u64>>;

#[derive(Debug, Default)]
pub struct Inspection {
    pub tables: Vec<FoundTable>,
    /// Only those that the catalog tells.
    pub identities: Identities,
    /// Those that the file names, and that other shards have.
    pub elsewhere: std::collections::BTreeSet<TableId>,
    pub problems: Vec<Problem>,
    /// What a run would create or alter on the server.
    pub actions: Vec<String>,
}

impl Inspection {
    /// Adds the error that ended it early, if one did, and gives `place` to the problems that have none.
    pub fn conclude(mut self, outcome: Result<()>, place: Place) -> Self {
        self.problems.extend(outcome.err().map(Problem::from));
        for problem in &mut self.problems {
            problem.place.get_or_insert(place);
        }
        self
    }
}

pub struct SourceContext<'a> {
    pub saved: &'a SourceState,
    /// A folder that lasts as long as the checkpoints do.
    pub folder: &'a Path,
    /// How many snapshot reads may run at once.
    pub parallelism: usize,
    pub budget: crate::MemoryBudget,
    /// Whether a sink holds rows that would lack a new column's default.
    pub backfills: bool,
}

/// A source's part of a checkpoint. Both values are null until it has been opened.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SourceState {
    /// Where the log continues. Markers carry this too, so it is small.
    pub position: serde_json::Value,
    /// Schemas, snapshot progress and the like.
    pub details: serde_json::Value,
}

/// A [`SourceState`] in a source's own types.
#[derive(Debug, Clone)]
pub struct TypedState<Position, Details> {
    pub position: Position,
    pub details: Details,
}

impl<Position: Serialize + DeserializeOwned, Details: Serialize + DeserializeOwned> TypedState<Position, Details> {
    /// `None` if the source has never been opened.
    pub fn load(saved: &SourceState) -> Result<Option<Self>> {
        if saved.position.is_null() {
            return Ok(None);
        }
        Ok(Some(Self {
            position: Position::deserialize(&saved.position)?,
            details: Details::deserialize(&saved.details)?,
        }))
    }

    pub fn store(&self) -> Result<SourceState> {
        Ok(SourceState {
            position: serde_json::to_value(&self.position)?,
            details: serde_json::to_value(&self.details)?,
        })
    }
}

/// Where a source sends its events. It waits while the sinks are behind.
#[async_trait]
pub trait Output: Send {
    async fn emit(&mut self, event: Event) -> Result<()>;

    /// Fails, unless the file has a dead-letter table.
    async fn reject(&mut self, record: UnreadableRecord) -> Result<()>;
}

/// How a source stands after a step.
#[derive(Debug, Clone, Copy, Default)]
pub struct Step {
    /// Only part of a transaction has been emitted. A checkpoint here is safe, but shows readers that part.
    pub inside_transaction: bool,
    /// The position in the log as a number that never falls.
    pub offset: u64,
    /// How far the log has been read behind the present. It is zero only on evidence that the source has nothing more.
    pub lag: Duration,
    pub copying: bool,
    /// Everything that was committed before it was opened has been emitted.
    pub caught_up: bool,
    /// It will emit nothing more.
    pub finished: bool,
    /// The next step must wait for a checkpoint, because [`Source::tables`] may have changed. Every event before that
    /// checkpoint has the old schemas, and every event after it the new ones.
    pub replan: bool,
}

#[derive(Debug, Clone)]
pub struct CopyProgress {
    pub table: TableId,
    pub rows: u64,
    pub estimated_rows: u64,
}

#[derive(Debug, Clone)]
pub struct Partition {
    pub table: TableId,
    pub number: u32,
    /// For people, and for stored state.
    pub name: String,
    /// It may hold records that have not been read.
    pub has_backlog: bool,
    pub has_ended: bool,
    /// When the source last looked for its records, if that may be a while ago. Nothing is known of its silence since.
    pub looked_at: Option<Instant>,
}

/// After any error a source is dropped, and opened again from a checkpoint.
#[async_trait]
pub trait Source: Send {
    fn tables(&self) -> Vec<Arc<TableSchema>>;

    /// Emits a bounded amount of what is ready, waiting until `deadline` at most for there to be any.
    async fn step(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<Step>;

    /// The state from which [`SourceConfig::open`] gives exactly the events that have not been emitted yet.
    fn checkpoint(&mut self) -> Result<SourceState>;

    /// Every sink has committed the latest [`Source::checkpoint`], so the log before it may go.
    fn confirm(&mut self) -> Result<()>;

    /// Copies a table again, beside the log. A checkpoint follows before the next step.
    fn copy_again(&mut self, table: &TableId) -> Result<()>;

    /// Copies a table whose events the engine has been dropping. With `is_known`, the sinks hold earlier rows of it.
    fn copy_anew(&mut self, table: &TableId, _is_known: bool) -> Result<()> {
        self.copy_again(table)
    }

    /// Gives up a table's copy, since the engine drops its events.
    fn cancel_copy(&mut self, _table: &TableId) {}

    /// When one of them changes, a step asks for a new plan before that table's next event.
    fn identities(&self) -> Identities {
        Identities::new()
    }

    /// The tables that the file selects and that cannot be captured just now.
    fn held_back(&self) -> Vec<HeldBack> {
        Vec::new()
    }

    /// What keeps the server from sending its log, if that is known.
    fn obstacle(&self) -> Option<String> {
        None
    }

    /// The tables whose snapshot has not ended.
    fn copies(&self) -> Vec<CopyProgress>;

    /// The logs of the tables that have several. [`Change::partition`] is an index of it, and it only grows.
    fn partitions(&self) -> &[Partition] {
        &[]
    }

    /// Stops reading these partitions, and reads all others.
    fn pause(&mut self, _partitions: &[u32]) {}

    /// Ends a run whose last checkpoint has been confirmed.
    async fn close(self: Box<Self>) -> Result<()>;
}
