//! Polls the catalog for what the log does not tell: new tables, defaults, rewrites and partitions.
//!
//! **Invariant.** A table is added to our publication only after it has passed its checks, and it is dropped from it once
//! it would make the application's writes fail. For that reason the polling goes on while the sinks are stalled.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pipeline_api::{Code, Error, HeldBack, Problem, Result, lock};
use pipeline_cdc::SKIP_LOG;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::catalog::{self, CatalogTable};
use crate::client::Session;
use crate::config::PostgresConfig;
use crate::inspect::TableCheck;
use crate::publication::Publications;
use crate::slot;

const INTERVAL: Duration = Duration::from_secs(5);

/// Finds the tables to capture, and keeps the publication in step with them.
pub struct CatalogPoller {
    config: PostgresConfig,
    /// The poller has a session of its own, because altering a publication can wait for a lock.
    session: Session,
    /// The oids of the tables that the last poll accepted.
    accepted: HashSet<u32>,
    /// The selected tables that the last poll did not accept.
    held_back: Vec<HeldBack>,
    /// The warnings that have been logged, so that none is logged twice.
    warned: HashSet<String>,
}

/// The selected tables, sorted by whether they can be captured.
#[derive(Default)]
struct Selection {
    accepted: Vec<CatalogTable>,
    held_back: Vec<HeldBack>,
}

impl CatalogPoller {
    /// `accepted` has the oids of the tables that are being captured already.
    pub async fn new(config: &PostgresConfig, accepted: HashSet<u32>) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            session: Session::connect(&config.server).await?,
            accepted,
            held_back: Vec::new(),
            warned: HashSet::new(),
        })
    }

    /// Returns the tables to capture, all of which are published by then.
    pub async fn poll(&mut self) -> Result<Vec<CatalogTable>> {
        let publications = self.find_publications().await?;
        let mut selection = self.check_tables(&publications).await?;
        self.publish(&publications, &mut selection).await?;
        tracing::trace!(
            "polled the catalog: {} tables to capture, {} held back",
            selection.accepted.len(),
            selection.held_back.len()
        );

        let slot = slot::find(&self.session, &self.config.slot).await?;
        for held_back in &selection.held_back {
            self.warn_once(held_back.warning());
        }
        if let Some(warning) = slot.and_then(|slot| slot.nearly_lost()) {
            self.warn_once(warning);
        }

        self.accepted = selection.accepted.iter().map(|found| found.table.oid).collect();
        self.held_back = selection.held_back;
        Ok(selection.accepted)
    }

    async fn find_publications(&self) -> Result<Publications> {
        let publications = Publications::find(&self.session, &self.config).await?;
        if let Some(&kind) = self.config.publication_kinds().iter().find(|kind| publications.get(**kind).is_none()) {
            let message = format!("publication {} has been dropped", self.config.publication_name(kind));
            return Err(Error::new(Code::NotFound, message).with_fix(SKIP_LOG));
        }
        match publications.problem() {
            Some(problem) => Err(problem.into()),
            None => Ok(publications),
        }
    }

    /// Holds back the new tables that fail their checks. A captured table that fails them is an error.
    async fn check_tables(&self, publications: &Publications) -> Result<Selection> {
        let check = TableCheck { session: &self.session, config: &self.config, publications };
        let mut selection = Selection::default();
        for found in catalog::discover(&self.session, &self.config).await?.tables {
            if let Some(problem) = check.breaks_writes(&found) {
                selection.held_back.push(HeldBack::because_of(found.id(), problem));
                continue;
            }

            // A table that has taken a captured table's name counts as new, since a restore gives it its key and its
            // grants only after its rows.
            let is_captured = self.accepted.contains(&found.table.oid);
            let problem = if is_captured && found.table.membership.is_some() {
                check.log_gaps(&found).into_iter().next()
            } else {
                check.problems(&found).into_iter().find(Problem::is_error)
            };
            match problem {
                Some(problem) if is_captured => return Err(Error::from(problem).of_table(found.id())),
                Some(problem) => selection.held_back.push(HeldBack::because_of(found.id(), problem)),
                None => selection.accepted.push(found),
            }
        }
        Ok(selection)
    }

    /// Makes the publication have the accepted tables, and holds back those that are locked.
    async fn publish(&self, publications: &Publications, selection: &mut Selection) -> Result<()> {
        let update = publications.set_tables(&self.session, &self.config, &selection.accepted).await?;
        if update.has_added || !update.locked.is_empty() {
            // The tables are described again, since publishing one gives it a new membership.
            let is_locked = |found: &CatalogTable| update.locked.iter().any(|locked| locked.table == *found.id());
            let oids: Vec<u32> =
                selection.accepted.iter().filter(|found| !is_locked(found)).map(|found| found.table.oid).collect();
            selection.accepted = catalog::describe(&self.session, &self.config, &oids).await?;
        }
        selection.held_back.extend(update.locked);
        Ok(())
    }

    fn warn_once(&mut self, warning: Problem) {
        if self.warned.insert(warning.message.clone()) {
            tracing::warn!("{}", Error::from(warning));
        }
    }
}

/// Runs a [`CatalogPoller`] in the background until it is dropped, and keeps its latest result.
pub struct CatalogWatch {
    latest: Arc<Mutex<LatestPoll>>,
    /// This is notified after each poll.
    polled: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

struct LatestPoll {
    /// This is `None` once it has been taken. No poll follows an error.
    tables: Option<Result<Vec<CatalogTable>>>,
    held_back: Vec<HeldBack>,
}

impl CatalogWatch {
    /// Notifying `altered` brings the next poll forward.
    pub fn start(poller: CatalogPoller, altered: Arc<Notify>) -> Self {
        let latest = Arc::new(Mutex::new(LatestPoll { tables: None, held_back: poller.held_back.clone() }));
        let polled = Arc::new(Notify::new());
        let task = tokio::spawn(poll_until_error(poller, altered, latest.clone(), polled.clone()));
        Self { latest, polled, _task: AbortOnDropHandle::new(task) }
    }

    /// Waits for a result that has not been taken, and takes it.
    pub async fn next(&self) -> Result<Vec<CatalogTable>> {
        loop {
            match self.take()? {
                Some(tables) => return Ok(tables),
                None => self.polled.notified().await,
            }
        }
    }

    /// Takes the latest result, unless that has been taken already.
    pub fn take(&self) -> Result<Option<Vec<CatalogTable>>> {
        lock(&self.latest).tables.take().transpose()
    }

    pub fn held_back(&self) -> Vec<HeldBack> {
        lock(&self.latest).held_back.clone()
    }
}

async fn poll_until_error(
    mut poller: CatalogPoller,
    altered: Arc<Notify>,
    latest: Arc<Mutex<LatestPoll>>,
    polled: Arc<Notify>,
) {
    loop {
        let _ = tokio::time::timeout(INTERVAL, altered.notified()).await;
        let tables = poller.poll().await;
        let has_failed = tables.is_err();
        *lock(&latest) = LatestPoll { tables: Some(tables), held_back: poller.held_back.clone() };
        polled.notify_one();
        if has_failed {
            return;
        }
    }
}
