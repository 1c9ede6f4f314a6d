//! The running sink.
//!
//! **Invariant.** One transaction holds every change to the targets, the stages and the records since the last marker, and
//! the new marker. Its last statement checks the fence. So the targets and the stages together always have exactly the
//! changes up to the marker.
//!
//! A change is written straight to its target unless that could break a constraint, or show readers a table that never
//! was. Then it waits in a durable stage, and is published at a commit where the source's tables are whole.
//!
//! **Crashes.** An open transaction is lost, and the source repeats its changes. A start commits by itself, and only does
//! what can be done twice. A stage that no record names is dropped by the next connection.
//!
//! - `buffer` holds changes in memory, and `table` turns each event into those.
//! - `work` is what the following steps share.
//! - `apply` writes changes that have one row for each key. `staging` fills the durable stages.
//! - `loading` does the simplest of those writes in the background.
//! - `publish` empties the stages. If a constraint refuses that, `replay` tries the source's order, and `resolve` any other.
//! - `alter` gives a target its planned columns, and `start` does that for all.

mod alter;
mod apply;
mod buffer;
mod loading;
mod publish;
mod replay;
mod resolve;
mod staging;
mod start;
mod table;
mod work;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::section::Section;
use pipeline_api::{
    Backlog, Code, CommitPoint, Damage, Error, Event, Marker, Prepared, Rejections, Result, Sink, SinkContext,
    SinkTable, TableId, fault, lock,
};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use self::loading::Loading;
use self::publish::Effort;
use self::table::Table;
use self::work::{Session, Work};
use crate::config::{SqlSinkConfig, State};
use crate::groups::Group;

const BUFFER_BYTES: usize = 12 << 20;
/// Every constraint has been checked by then, so a commit only waits for the disk and for any standby.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(50);

pub struct SqlSink {
    config: SqlSinkConfig,
    /// A commit holds this from its preparation until it has ended.
    session: Arc<Mutex<Session>>,
    marker: Option<Marker>,
    destination: String,
    rejections: Rejections,
    tables: Vec<Table>,
    indexes: HashMap<TableId, usize>,
    groups: Vec<Group>,
    /// For each table, the index of its group.
    group_of: Vec<usize>,
    /// The groups with a table that has had an event since the last commit, or that has a stage.
    busy_groups: BTreeSet<usize>,
    buffered_bytes: usize,
    most_buffered_bytes: usize,
    loading: Option<Loading>,
    point: CommitPoint,
    /// [`State::tables`]. It is absent until the first start.
    known_tables: Option<Section>,
    renamed: BTreeSet<TableId>,
    /// This is set from a recovery that has gone back to a savepoint until the next start.
    rewound: Option<Vec<Damage>>,
}

impl SqlSink {
    pub async fn connect(config: SqlSinkConfig, context: SinkContext<'_>) -> Result<Self> {
        let mut connection = config.dialect.connect().await?;
        let records = config.records();
        let writer = config.writer();
        connection.begin().await?;
        records.create(&mut *connection).await?;

        // An instance that has been replaced must not end its successor's session.
        let own_fence = *lock(&config.fence);
        if let Some((stored, own_fence)) = records.writer(&mut *connection, &writer).await?.zip(own_fence)
            && stored.fence > own_fence
            && stored.instance != config.instance.to_string()
        {
            return Err(records.fenced());
        }
        connection.become_writer(records.schema, xxh3_64(format!("{} {writer}", records.schema).as_bytes())).await?;
        let own = records.raise_fence(&mut *connection, &writer, config.instance).await?;
        connection.execute("COMMIT").await?;
        *lock(&config.fence) = Some(own.fence);

        Ok(Self {
            marker: own.marker.clone(),
            destination: own.destination.clone(),
            session: Arc::new(Mutex::new(Session::new(connection, own))),
            config,
            rejections: context.rejections,
            tables: Vec::new(),
            indexes: HashMap::new(),
            groups: Vec::new(),
            group_of: Vec::new(),
            busy_groups: BTreeSet::new(),
            buffered_bytes: 0,
            most_buffered_bytes: context.budget.part(BUFFER_BYTES),
            loading: None,
            // Nothing tells yet where the stages have been left.
            point: CommitPoint { is_copying: true, splits_transaction: true },
            known_tables: None,
            renamed: BTreeSet::new(),
            rewound: None,
        })
    }

    /// Empties the buffers. With a `point`, the events so far are all that a commit is to hold.
    async fn flush(&mut self, session: &mut Session, point: Option<CommitPoint>) -> Result<()> {
        let mut work = Work::begin(&self.config, session, &mut self.rejections).await?;
        let tables = &mut self.tables;
        for group in self.busy_groups.iter().map(|&index| &self.groups[index]) {
            // Only between two transactions has the sink had the changes of every table up to the same point.
            let is_in_order = point.is_some_and(|point| !point.splits_transaction)
                || !group.tables().any(|index| tables[index].is_constrained);
            let is_direct = is_in_order && group.tables().all(|index| tables[index].may_skip_stage());
            if is_direct && work.apply_buffers(group, tables).await? {
                continue;
            }
            for index in group.tables() {
                work.stage_buffer(&mut tables[index]).await?;
            }
            if let Some(point) = point {
                work.publish_if_ready(group, tables, point, Effort::Full).await?;
            }
        }
        self.buffered_bytes = 0;
        Ok(())
    }

    fn keep_staged_groups(&mut self) {
        self.busy_groups
            .retain(|&group| self.groups[group].tables().any(|index| self.tables[index].record.pending.is_some()));
    }
}

#[async_trait]
impl Sink for SqlSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        Ok(self.marker.clone())
    }

    /// A commit is whole or has not happened, so there is none to finish.
    async fn recover(&mut self, saved: &Value) -> Result<()> {
        if !State::read(saved)?.is_rewound {
            return Ok(());
        }
        let mut session = self.session.lock().await;
        let work = Work::begin(&self.config, &mut session, &mut self.rejections).await?;
        let records = self.config.records().tables_by_name(work.connection).await?;
        let own = records.into_values().filter(|record| record.writer == self.config.writer());
        let damage = own.map(|record| Damage {
            cause: format!("the sink's table {} holds later changes than the savepoint", record.name),
            origins: record.origins.into_iter().map(|origin| origin.id).collect(),
        });
        self.rewound = Some(damage.collect());
        Ok(())
    }

    fn damage(&self) -> Vec<Damage> {
        self.rewound.clone().unwrap_or_default()
    }

    async fn start(&mut self, tables: &[SinkTable], lineage: Uuid) -> Result<()> {
        self.join_loading().await?;
        let mut session = self.session.clone().lock_owned().await;
        self.start_tables(&mut session, tables, lineage).await
    }

    fn has_renamed(&self, table: &TableId) -> bool {
        self.renamed.contains(table)
    }

    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        let id = &event.schema().id;
        let &index =
            self.indexes.get(id).ok_or_else(|| Error::new(Code::Internal, format!("{id} is not in the plan")))?;
        let table = &mut self.tables[index];
        let bytes_before = table.buffer.bytes();
        table.take_event(&self.config, event, origin, &mut self.rejections)?;
        self.buffered_bytes += table.buffer.bytes() - bytes_before;
        self.busy_groups.insert(self.group_of[index]);

        if self.buffered_bytes < self.most_buffered_bytes {
            return Ok(());
        }
        self.join_loading().await?;
        if let Some(index) = self.table_to_load() {
            self.begin_loading(index).await;
            return Ok(());
        }
        let mut session = self.session.clone().lock_owned().await;
        self.flush(&mut session, None).await
    }

    fn backlogs(&self) -> Vec<Backlog> {
        let mut backlogs = Vec::new();
        for table in
            self.busy_groups.iter().flat_map(|&group| self.groups[group].tables()).map(|index| &self.tables[index])
        {
            let Some(pending) = &table.record.pending else { continue };
            let backlog = |origin: &TableId| Backlog {
                origin: origin.clone(),
                since: pending.since,
                is_full: false,
                needs_checkpoint: false,
            };
            backlogs.extend(table.planned.origins.iter().map(backlog));
        }
        backlogs
    }

    fn reach(&mut self, point: CommitPoint) {
        self.point = point;
    }

    async fn prepare(&mut self, marker: &Marker, _mark_idle: bool) -> Result<Prepared> {
        self.join_loading().await?;
        let mut session = self.session.clone().lock_owned().await;
        self.flush(&mut session, Some(self.point)).await?;
        let busy = Vec::from_iter(self.busy_groups.iter().flat_map(|&group| self.groups[group].tables()));
        let mut work = Work::begin(&self.config, &mut session, &mut self.rejections).await?;
        work.conclude(&busy, &mut self.tables).await?;
        work.pass_fence(Some(marker)).await?;
        self.keep_staged_groups();

        let tables = self.known_tables.as_ref().map_or(json!([]), Section::reference);
        let state = json!({"version": State::VERSION, "destination": self.destination, "tables": tables});
        let server = self.config.dialect.server();
        let commit = async move {
            let overdue = || {
                Error::new(
                    Code::OutcomeUnknown,
                    format!("{server} has not answered a commit within {COMMIT_TIMEOUT:?}"),
                )
            };
            tokio::time::timeout(COMMIT_TIMEOUT, session.commit()).await.map_err(|_| overdue())??;
            fault::point("sql-committed");
            session.drop_spent_stages().await
        };
        Ok(Prepared {
            sections: Vec::from_iter(self.known_tables.clone()),
            is_settled: self.busy_groups.is_empty(),
            rejected: self.rejections.take(),
            ..Prepared::new(state, Box::pin(commit))
        })
    }

    async fn finish(self: Box<Self>) {
        if let Ok(session) = Arc::try_unwrap(self.session) {
            session.into_inner().close().await;
        }
    }
}
