//! The running sink, which turns events into the steps of a journal.
//!
//! **Invariant.** Nothing is sent before the checkpoint that has its journal is stored. So the source never repeats a
//! change that an index has had, and each change keeps its one version.
//!
//! **Crashes.** A journal that no checkpoint has is lost, with nothing of it sent. The next connection sends the rest of
//! any other at its first start, when it knows which tables are about to be replaced.
//!
//! `outbox` gathers the steps, and `table` decides which ones an event calls for.

mod outbox;
mod table;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::section::Section;
use pipeline_api::{
    Backlog, Code, CommitPoint, Damage, Error, Event, Marker, Prepared, RejectedRow, Rejections, Result, Sink,
    SinkContext, SinkFiles, SinkTable, TableId, now_micros,
};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use uuid::Uuid;

use self::outbox::Outbox;
use self::table::Table;
use crate::config::ElasticsearchConfig;
use crate::sender::{Sender, of_table};
use crate::state::{self, Commit, State, TableState};

const BUFFER_BYTES: usize = 6 << 20;
/// While the last commit is still being sent, the next one may grow to this size. Then the source waits.
const MOST_UNSENT_BYTES: u64 = 32 << 20;

pub struct SearchSink {
    /// A commit holds this from its preparation until it has been sent.
    sender: Arc<Mutex<Sender>>,
    server: String,
    folder: PathBuf,
    /// The state as of the last commit. Its tables are in `tables` and `idle`.
    state: State,
    tables: BTreeMap<TableId, Table>,
    /// The tables that are not in the plan.
    idle: BTreeMap<TableId, TableState>,
    /// The states of all tables, unless one has changed since the last commit.
    section: Option<Section>,
    outbox: Outbox,
    rejections: Rejections,
    point: CommitPoint,
    /// The tables of a commit that may have left rejected documents, which no checkpoint has yet.
    unreported: Vec<TableId>,
    has_rejected: bool,
    sent_at: i64,
}

impl SearchSink {
    pub async fn connect(config: &ElasticsearchConfig, context: SinkContext<'_>) -> Result<Self> {
        let sender = Sender::connect(config, context.rejections.clone()).await?;
        let progress = sender.progress();
        // The clock keeps the versions of a new state above any that an emptied index still remembers.
        let number = progress.step.max(now_micros() as u64);
        Ok(Self {
            state: State {
                version: state::VERSION,
                destination: progress.destination,
                reported_step: progress.step,
                ..State::default()
            },
            server: sender.server(),
            sender: Arc::new(Mutex::new(sender)),
            folder: context.folder.to_owned(),
            tables: BTreeMap::new(),
            idle: BTreeMap::new(),
            section: None,
            outbox: Outbox::new(context.folder, number, context.budget.part(BUFFER_BYTES), config.most_document_bytes),
            rejections: context.rejections,
            point: CommitPoint { is_copying: true, splits_transaction: false },
            unreported: Vec::new(),
            has_rejected: false,
            sent_at: now_micros(),
        })
    }

    /// Sends what is left of the commit that has been recovered.
    async fn finish_commit(&self, sender: &mut Sender, planned: &[SinkTable]) -> Result<()> {
        let Some(commit) = &self.state.commit else { return Ok(()) };
        let is_replaced = |id: &TableId| match planned.iter().find(|table| table.schema.id == *id) {
            Some(table) => table.is_renewed && table.origins.len() == 1,
            None => self.idle.get(id).is_none_or(|state| state.is_copied),
        };
        sender.send(commit, &self.folder, &is_replaced).await
    }

    fn tables_section(&mut self) -> Result<Section> {
        let section = match self.section.take() {
            Some(section) => section,
            None => {
                Section::new(&Vec::from_iter(self.tables.values().filter_map(Table::state).chain(self.idle.values())))?
            }
        };
        Ok(self.section.insert(section).clone())
    }
}

#[async_trait]
impl Sink for SearchSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        Ok(None)
    }

    async fn recover(&mut self, saved: &Value) -> Result<()> {
        if saved.is_null() {
            return Ok(());
        }
        let mut state = State::read(saved)?;
        let done = self.sender.lock().await.progress().step;
        if state.steps.is_some_and(|(_, last)| done > last) {
            return Err(Error::new(
                Code::StateMismatch,
                format!("{} holds later changes than the state knows of", self.server),
            )
            .with_fix("check the sink's address; or, if the state is old, run with `--from-savepoint`"));
        }
        state.destination = self.state.destination;
        state.reported_step = state.reported_step.min(done.max(state.number));
        self.outbox.skip_to(state.number);
        self.idle =
            std::mem::take(&mut state.tables).into_iter().map(|table| (table.schema.id.clone(), table)).collect();
        self.state = state;
        Ok(())
    }

    fn damage(&self) -> Vec<Damage> {
        let damage = |(id, table): (&TableId, &TableState)| Damage {
            origins: table.origins.iter().map(|origin| origin.id.clone()).collect(),
            cause: format!("the index of {id} holds later changes than the savepoint"),
        };
        self.idle.iter().filter(|_| self.state.is_rewound).map(damage).collect()
    }

    async fn start(&mut self, tables: &[SinkTable], lineage: Uuid) -> Result<()> {
        let mut sender = self.sender.clone().lock_owned().await;
        sender.lineage = lineage;
        self.finish_commit(&mut sender, tables).await?;

        let mut started = BTreeMap::new();
        for (id, table) in std::mem::take(&mut self.tables) {
            let Some(state) = table.state() else { continue };
            self.idle.insert(id.clone(), state.clone());
            started.insert(id, table.planned.schema);
        }
        for planned in tables {
            let id = &planned.schema.id;
            let table = Table::new(planned, self.idle.remove(id), self.state.is_rewound)
                .map_err(|error| of_table(error, id))?;
            if started.get(id) != Some(&planned.schema) {
                let outcome = if table.is_outdated() {
                    sender.attach(&planned.schema).await.map(drop)
                } else {
                    sender.extend(&planned.schema).await
                };
                outcome.map_err(|error| of_table(error, id))?;
            }
            self.tables.insert(id.clone(), table);
        }
        self.state.is_rewound = false;
        self.section = None;
        Ok(())
    }

    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        let id = &event.schema().id;
        let table =
            self.tables.get_mut(id).ok_or_else(|| Error::new(Code::Internal, format!("{id} is not in the plan")))?;
        if table.is_outdated() || !matches!(event, Event::Changes(_)) {
            self.section = None;
        }
        for (row, op) in table.take_event(event, origin, &mut self.outbox).map_err(|error| of_table(error, id))? {
            let Event::Changes(batch) = event else { break };
            let cause = "its document has more bytes than `record.size.max.bytes`".to_owned();
            self.rejections.push(RejectedRow::of_batch(batch, row, op, self.server.clone(), cause))?;
        }
        if self.outbox.bytes() > MOST_UNSENT_BYTES {
            drop(self.sender.lock().await);
        }
        Ok(())
    }

    fn backlogs(&self) -> Vec<Backlog> {
        let unreported = self.unreported.iter().filter_map(|id| Some((self.tables.get(id)?, self.sent_at)));
        let waiting = self.tables.values().filter_map(|table| Some((table, table.waits_since()?)));
        let mut backlogs = Vec::new();
        for (table, since) in waiting.chain(unreported) {
            let backlog = |origin: &TableId| Backlog {
                origin: origin.clone(),
                since,
                is_full: false,
                needs_checkpoint: self.has_rejected,
            };
            backlogs.extend(table.planned.origins.iter().map(backlog));
        }
        backlogs
    }

    /// Finds out whether the last commit has left anything for a checkpoint to take.
    async fn work(&mut self) -> Result<()> {
        if let Ok(sender) = self.sender.try_lock() {
            self.has_rejected = sender.progress().rejected.iter().any(|(step, _)| *step > self.state.reported_step);
            if !self.has_rejected {
                self.unreported.clear();
            }
        }
        Ok(())
    }

    fn reach(&mut self, point: CommitPoint) {
        self.point = point;
    }

    async fn prepare(&mut self, marker: &Marker, mark_idle: bool) -> Result<Prepared> {
        let mut sender = self.sender.clone().lock_owned().await;
        for (id, table) in &mut self.tables {
            if table.conclude(self.point, &mut self.outbox).map_err(|error| of_table(error, id))? {
                self.section = None;
            }
        }

        let progress = sender.progress();
        let mut rejected = self.rejections.take();
        rejected.extend(
            progress.rejected.iter().filter(|(step, _)| *step > self.state.reported_step).map(|(_, row)| row.clone()),
        );
        let done = progress.step;
        let sealed = self.outbox.seal()?;
        self.has_rejected = false;
        self.sent_at = now_micros();
        self.unreported =
            sealed.iter().flat_map(|sealed| sealed.tables.clone()).filter(|_| self.rejections.are_kept()).collect();

        let commit = sealed.map(|sealed| Commit {
            journal: sealed.journal,
            marker: marker.clone(),
            last_step: sealed.last_step,
        });
        let spent = std::mem::replace(&mut self.state.commit, commit.clone());
        self.state.number = self.outbox.number();
        self.state.steps = Some((done, commit.as_ref().map_or(done, |commit| commit.last_step)));
        self.state.reported_step = done;
        let section = self.tables_section()?;
        let mut state = json!(self.state);
        state["tables"] = section.reference();

        let files = SinkFiles {
            needed: commit.iter().map(|commit| commit.journal.file.clone()).collect(),
            spent: spent.into_iter().map(|commit| commit.journal.file).collect(),
        };
        let folder = self.folder.clone();
        let marker = marker.clone();
        let send = async move {
            sender.forget_rejected(done);
            match commit {
                Some(commit) => sender.send(&commit, &folder, &|_| false).await,
                None if mark_idle => sender.mark(marker).await,
                None => Ok(()),
            }
        };
        let is_settled = self.tables.values().all(|table| table.waits_since().is_none());
        Ok(Prepared { state, sections: vec![section], is_settled, files, rejected, commit: Box::pin(send) })
    }
}
