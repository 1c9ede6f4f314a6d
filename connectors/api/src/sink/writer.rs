//! One connection to a sink's destination.

use async_trait::async_trait;
use futures::future::BoxFuture;
use uuid::Uuid;

use super::{Marker, RejectedRow, SinkTable};
use crate::section::Section;
use crate::{Error, Event, Result, TableId};

/// Takes a pipeline's events, and commits them checkpoint by checkpoint.
///
/// The engine calls one method at a time, in this order:
///
/// 1. [`Self::committed_marker`], if the sink decides.
/// 2. [`Self::recover`], if the sink had a part in the checkpoint that counts.
/// 3. [`Self::start`].
/// 4. [`Self::write`] any number of times, and then [`Self::prepare`]. This repeats. After a schema change it goes
///    back to step 3.
///
/// A sink that follows a queue gets the same calls, and a checkpoint is then one of its own commits.
///
/// After any error the sink is dropped, and the engine connects anew and begins at step 1. The process may also be killed
/// at any moment. Either way the source then repeats every event after the checkpoint that counts, possibly in other
/// batches. So a sink that promises exactly once shows nothing before [`Prepared::commit`] runs.
#[async_trait]
pub trait Sink: Send {
    /// The last marker that was committed. Only a sink with [`crate::CommitMode::Deciding`] is asked.
    async fn committed_marker(&mut self) -> Result<Option<Marker>>;

    /// Finishes the commit that `saved` describes, unless that is done already. `saved` is the [`Prepared::state`] of
    /// the checkpoint that counts. The call may itself be cut short and repeated.
    async fn recover(&mut self, saved: &serde_json::Value) -> Result<()>;

    /// The tables that [`Self::recover`] has found to hold wrong rows. The engine asks for a re-snapshot of them where it
    /// can. [`Self::start`] must refuse such a table unless it [is renewed](SinkTable::is_renewed).
    fn damage(&self) -> Vec<Damage> {
        Vec::new()
    }

    /// Creates or alters whatever these tables need. No commit is under way, and nothing has been written since the last.
    /// A crash may repeat the call, so the sink compares with what the destination holds. Columns are known by their
    /// [id](crate::Column::id), which stays through a rename. A table that is no longer listed is left as it is.
    ///
    /// Every row with the former schema has been committed by now, so a dropped column may be erased at once.
    async fn start(&mut self, tables: &[SinkTable], lineage: Uuid) -> Result<()>;

    /// Whether the last start has [renamed](SinkTable::renamed_from) a table to this id. If not, the table is a new one.
    fn has_renamed(&self, _table: &TableId) -> bool {
        false
    }

    /// Accepts an event, which need not be durable or visible yet. The previous commit may still be running.
    /// One table's events come in order. Where a route merges tables, the event concerns only the rows from `origin`.
    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()>;

    /// Tells the sink that every table has been written up to the same point of the log. Only a sink that reorders the
    /// changes of merged tables needs this.
    async fn align(&mut self) -> Result<()> {
        Ok(())
    }

    /// The tables of which the sink has accepted more than it can commit yet, as when it must first read its destination.
    /// A table stays in the list until a [`Self::prepare`] has covered all of it. This is asked after every other call.
    fn backlogs(&self) -> Vec<Backlog> {
        Vec::new()
    }

    /// Works on the [backlogs](Self::backlogs) for a moment. It is called wherever [`Self::write`] may be.
    async fn work(&mut self) -> Result<()> {
        Ok(())
    }

    /// Tells how the source stands after the events so far. It is called just before each [`Self::prepare`].
    fn reach(&mut self, _point: CommitPoint) {}

    /// Makes everything written so far ready to commit, together with `marker`. The previous commit has ended.
    /// With `mark_idle`, the sink stores the marker even if nothing was written.
    async fn prepare(&mut self, marker: &Marker, mark_idle: bool) -> Result<Prepared>;

    /// Ends with an error if the sink finds by itself that it cannot go on, whether or not it is being written to.
    fn watch(&self) -> BoxFuture<'static, Error> {
        Box::pin(std::future::pending())
    }

    /// Completes background work, such as compaction, after the last commit of a run that has ended well.
    async fn finish(self: Box<Self>) {}
}

/// Unless one of these is true, the events so far give all tables as the source had them at one moment.
#[derive(Debug, Clone, Copy)]
pub struct CommitPoint {
    /// Some table may still lack rows that the source holds.
    pub is_copying: bool,
    pub splits_transaction: bool,
}

/// A commit that is ready.
pub struct Prepared {
    /// The checkpoint stores this, unless it is null. It must hold everything that [`Sink::recover`] needs, and no
    /// secret. Every later release must be able to read it.
    pub state: serde_json::Value,
    /// The sections that `state` refers to. A sink with many tables keeps those that have not changed.
    pub sections: Vec<Section>,
    /// The sink has nothing under way that a later marker would not tell of, such as a backlog.
    pub is_settled: bool,
    pub files: SinkFiles,
    /// The rows that this commit leaves out. Once it counts, the engine sends them to the dead-letter table.
    pub rejected: Vec<RejectedRow>,
    /// The engine runs this once the checkpoint is stored, while [`Sink::write`] goes on. An error from it means that
    /// the outcome is unknown.
    pub commit: BoxFuture<'static, Result<()>>,
}

impl Prepared {
    /// For a sink that has delivered everything already.
    pub fn delivered() -> Self {
        Self::new(serde_json::Value::Null, Box::pin(async { Ok(()) }))
    }

    /// For a sink whose commit holds all that has been written.
    pub fn new(state: serde_json::Value, commit: BoxFuture<'static, Result<()>>) -> Self {
        Self {
            state,
            sections: Vec::new(),
            is_settled: true,
            files: SinkFiles::default(),
            rejected: Vec::new(),
            commit,
        }
    }
}

/// The names of a sink's files in [`crate::SinkContext::folder`]. A file may only grow.
#[derive(Debug, Default)]
pub struct SinkFiles {
    /// The state needs these, and the sink has made them durable. They go into savepoints, and to a state on S3.
    pub needed: Vec<String>,
    /// The engine removes these once the checkpoint is committed.
    pub spent: Vec<String>,
}

/// The changes of one table that wait inside a sink.
#[derive(Debug, Clone)]
pub struct Backlog {
    /// The table before its routes.
    pub origin: TableId,
    /// Readers have the source's log up to this time, in microseconds since 1970.
    pub since: i64,
    /// So much is waiting that the table's snapshot should pause.
    pub is_full: bool,
    /// Nothing more can happen before a checkpoint.
    pub needs_checkpoint: bool,
}

/// A table that an accident has left with wrong rows, and that a re-snapshot of its origins puts right with no loss.
#[derive(Debug, Clone)]
pub struct Damage {
    pub origins: Vec<TableId>,
    pub cause: String,
}
