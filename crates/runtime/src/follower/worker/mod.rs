//! Keeps a follower's sink connected, and tries again after every error that may pass.
//!
//! **Invariant.** Nothing of a connection is used after its error. The next one recovers, as after a crash.
//!
//! **Crashes.** A table is given up only in memory, so the next session comes to the same decision.

mod delivery;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use pipeline_api::journal::Extent;
use pipeline_api::{Claims, Code, Error, Response, Result, Scope, Sink, SinkTable, TableId};
use pipeline_plan::config::{Pipeline, SinkBlock};
use tokio::sync::{mpsc, oneshot};
use uuid::Uuid;

use super::connection::{Connection, whole_state};
use super::standing::Follower;
use super::tables::{self, Tables};
use crate::checkpoint::Ledger;
use crate::engine::{Backoff, NewSecrets, Progress};
use crate::recovery::OnEdit;

/// What all followers of a session work with.
#[derive(Clone)]
pub struct Surroundings {
    pub pipeline: Arc<Pipeline>,
    pub ledger: Ledger,
    pub lineage: Uuid,
    pub claims: Claims,
    pub on_edit: OnEdit,
    pub has_new_secrets: NewSecrets,
    /// The paused tables whose changes wait in spools, since no snapshot could make up for them.
    pub spooled: BTreeSet<TableId>,
}

pub enum Order {
    /// The queue says what the tables are.
    Continue,
    Restart(Restart),
}

/// The tables that the sink is to have once its queue is empty.
pub struct Restart {
    pub tables: Vec<SinkTable>,
    pub file: Extent,
    /// It gets the tables that the sink was to rename, and has not.
    pub reply: oneshot::Sender<Vec<TableId>>,
}

enum Failure {
    /// The worker may try again by itself.
    OfSink(Error),
    /// Only a new session can deal with it.
    OfSession(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::OfSink(error)
    }
}

pub struct Worker {
    follower: Arc<Follower>,
    around: Surroundings,
    /// The sink's place in the file.
    index: usize,
    progress: Arc<Mutex<Progress>>,
    orders: mpsc::UnboundedReceiver<Order>,
    /// The tables at the place that the sink has come to.
    tables: Tables,
    restart: Option<Restart>,
    /// The tables whose queued events the sink refuses, and which the session's first plan no longer needs.
    given_up: BTreeSet<TableId>,
    /// The session's first order is still to be carried out.
    is_first_order: bool,
    backoff: Backoff,
}

impl Worker {
    pub fn new(
        follower: Arc<Follower>,
        around: Surroundings,
        index: usize,
        progress: Arc<Mutex<Progress>>,
        orders: mpsc::UnboundedReceiver<Order>,
    ) -> Self {
        let tables = Tables::default();
        let backoff = Backoff::default();
        let given_up = BTreeSet::new();
        Self {
            follower,
            around,
            index,
            progress,
            orders,
            tables,
            restart: None,
            given_up,
            is_first_order: true,
            backoff,
        }
    }

    fn block(&self) -> &SinkBlock {
        &self.around.pipeline.sinks[self.index]
    }

    fn read_tables(&self, file: Option<&Extent>) -> Result<Vec<SinkTable>, Failure> {
        let Surroundings { pipeline, ledger, .. } = &self.around;
        ledger
            .store
            .sink_folder()
            .and_then(|folder| tables::read(file, &folder, &pipeline.sources))
            .map_err(Failure::OfSession)
    }

    /// `recovered` is absent if the session has started without the sink. This ends well only after the intake has gone.
    pub async fn run(mut self, mut recovered: Option<Box<dyn Sink>>) -> Result<()> {
        let Some(order) = self.orders.recv().await else { return Ok(()) };
        self.take(order);
        let mut is_inspected = recovered.is_some();
        loop {
            let attempt = async {
                let sink = match recovered.take() {
                    Some(sink) => sink,
                    None => self.reconnect(is_inspected).await?,
                };
                is_inspected = true;
                self.deliver(sink).await
            };
            let error = match attempt.await {
                Ok(()) => return Ok(()),
                Err(Failure::OfSession(error)) => return Err(error),
                Err(Failure::OfSink(error)) => error,
            };
            self.follower.standing.send_modify(|standing| standing.is_started = false);
            if !self.give_up_table(&error) {
                self.back_off(error).await?;
            }
            if self.orders.is_closed() {
                return Ok(());
            }
        }
    }

    fn take(&mut self, order: Order) {
        match order {
            Order::Continue => self.is_first_order = false,
            Order::Restart(restart) => self.restart = Some(restart),
        }
    }

    async fn reconnect(&mut self, is_inspected: bool) -> Result<Box<dyn Sink>, Failure> {
        let Surroundings { pipeline, ledger, lineage, claims, on_edit, .. } = &self.around;
        let block = self.block();
        // A commit may be finished only once it is stored.
        self.follower.wait_until(|standing| !standing.awaits_checkpoint).await;
        // A connection fences the earlier ones, which must not be those of an instance that has replaced this one.
        ledger.store.lease.check(&ledger.store.state).map_err(Failure::OfSession)?;
        let mut connection = Connection::open(pipeline, block, &ledger.store, claims).await?;

        // The checks of a session's start deal with what a sink has lost, so such a finding ends this session.
        let start_over = |cause: &str| Failure::OfSession(Error::new(Code::Conflict, cause));
        let queue = self.follower.standing.borrow().queue.clone();
        if let Some(identity) = block.config.as_identifiable().filter(|_| self.given_up.is_empty()) {
            let tables = Tables::of(&self.read_tables(queue.contents.tables.last())?);
            let mut losses = identity.losses(&whole_state(&queue.settled)?).await?;
            losses.retain(|loss| tables.get(&loss.table).is_some() && !(loss.is_edit && is_inspected));
            if let Some(loss) = losses.first() {
                return Err(start_over(&loss.cause));
            }
        }
        let stand = connection.recover(block, queue, *lineage, *on_edit).await?;
        if let Some(damage) = connection.sink.damage().first().filter(|_| self.given_up.is_empty()) {
            return Err(start_over(&damage.cause));
        }
        self.follower.settle(stand, false);
        Ok(connection.sink)
    }

    /// A queued event that the sink refuses would block the very edit or re-snapshot that cures its table. Returns whether
    /// the error is of such a table.
    fn give_up_table(&mut self, error: &Error) -> bool {
        let (Scope::Row(id) | Scope::Table(id)) = error.scope() else { return false };
        let Some(restart) = self.restart.as_ref().filter(|_| self.is_first_order && !error.is_transient()) else {
            return false;
        };
        let Some(queued) = self.tables.get(id) else { return false };
        let is_needed = match restart.tables.iter().find(|table| table.schema.id == *id) {
            Some(next) => !next.is_renewed,
            None => queued.origins.iter().any(|origin| self.around.spooled.contains(origin)),
        };
        if is_needed || !self.given_up.insert(id.clone()) {
            return false;
        }
        let key = &self.follower.key;
        tracing::warn!(
            "the changes of {id} that wait for the {key} sink are dropped, since that table is copied again or left out: {}",
            error.message()
        );
        true
    }

    /// Waits after an error that may pass. Any other error is returned.
    async fn back_off(&mut self, error: Error) -> Result<()> {
        if !matches!(error.response(), Response::Retry) || (self.around.has_new_secrets)() {
            return Err(error);
        }
        let key = &self.follower.key;
        let error = error.of_sink(key);
        let wait = self.backoff.next();
        tracing::warn!("{}; trying again in {}s, while the {key} sink's changes wait", error.report(), wait.as_secs());
        self.follower.monitor.figures().follower_failed(key, &error);
        tokio::time::sleep(wait).await;
        Ok(())
    }
}
