//! Looks at the catalog now and then, for what the log does not tell: new tables, defaults, rewrites and partitions.
//!
//! It goes on while the sinks are stalled, because a table that has lost its key must leave the publication all the same.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pipeline_api::{Error, HeldBack, Problem, Result, TableId, lock};
use pipeline_cdc::SKIP_LOG;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::catalog::{self, CatalogTable};
use crate::client::Session;
use crate::config::PostgresConfig;
use crate::inspect::TableCheck;
use crate::publication;
use crate::slot;

const INTERVAL: Duration = Duration::from_secs(5);

/// Finds the tables to capture, and keeps the publication in step with them.
pub struct CatalogPoller {
    config: PostgresConfig,
    /// Its own, because altering a publication can wait for a lock.
    session: Session,
    /// The tables that the last survey accepted.
    accepted: HashSet<TableId>,
    /// Those that it did not.
    held_back: Vec<HeldBack>,
    warned: HashSet<String>,
}

impl CatalogPoller {
    pub async fn new(config: &PostgresConfig, accepted: HashSet<TableId>) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            session: Session::connect(&config.server).await?,
            accepted,
            held_back: Vec::new(),
            warned: HashSet::new(),
        })
    }

    pub async fn poll(&mut self) -> Result<Vec<CatalogTable>> {
        let session = &self.session;
        let config = &self.config;
        let dropped = || Problem::error(format!("publication {} has been dropped", config.publication)).fix(SKIP_LOG);
        let publication = publication::find(session, config).await?.ok_or_else(dropped)?;
        if let Some(refusal) = publication.refusal(config) {
            return Err(refusal.into());
        }

        let check = TableCheck { session, config, publication: Some(&publication) };
        let mut tables = Vec::new();
        let mut held_back = Vec::new();
        for found in catalog::discover(session, config).await?.tables {
            if let Some(problem) = check.breaks_writes(&found) {
                held_back.push(HeldBack::because_of(found.id(), problem));
                continue;
            }
            // A table with a captured one's name must not be left out quietly, and must not be published unchecked.
            let is_captured = self.accepted.contains(found.id());
            let refusal = match found.table.membership {
                Some(_) if is_captured => check.log_gaps(&found).into_iter().next(),
                _ => check.problems(&found).into_iter().find(Problem::is_error),
            };
            match refusal {
                Some(refusal) if is_captured => return Err(Error::from(refusal)),
                Some(refusal) => held_back.push(HeldBack::because_of(found.id(), refusal)),
                None => tables.push(found),
            }
        }

        let alignment = publication.align(session, config, &tables).await?;
        if alignment.has_changed || !alignment.locked.is_empty() {
            tables.retain(|found| alignment.locked.iter().all(|locked| locked.table != *found.id()));
            let oids: Vec<u32> = tables.iter().map(|found| found.table.oid).collect();
            tables = catalog::describe(session, config, &oids).await?;
        }
        held_back.extend(alignment.locked);

        let nearly_lost = slot::find(session, &config.slot).await?.and_then(|slot| slot.nearly_lost());
        for warning in held_back.iter().map(HeldBack::warning).chain(nearly_lost) {
            if self.warned.insert(warning.message.clone()) {
                tracing::warn!("{}", Error::from(warning));
            }
        }
        self.accepted = tables.iter().map(|found| found.id().clone()).collect();
        self.held_back = held_back;
        Ok(tables)
    }
}

struct Latest {
    /// `None` once it has been taken. Nothing follows an error.
    survey: Option<Result<Vec<CatalogTable>>>,
    held_back: Vec<HeldBack>,
}

pub struct CatalogWatch {
    latest: Arc<Mutex<Latest>>,
    surveyed: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl CatalogWatch {
    /// `hurry` brings the next survey forward.
    pub fn start(mut surveyor: CatalogPoller, hurry: Arc<Notify>) -> Self {
        let latest = Arc::new(Mutex::new(Latest { survey: None, held_back: surveyor.held_back.clone() }));
        let surveyed = Arc::new(Notify::new());
        let task = tokio::spawn({
            let latest = latest.clone();
            let surveyed = surveyed.clone();
            async move {
                let mut has_failed = false;
                while !has_failed {
                    let _ = tokio::time::timeout(INTERVAL, hurry.notified()).await;
                    let survey = surveyor.poll().await;
                    has_failed = survey.is_err();
                    *lock(&latest) = Latest { survey: Some(survey), held_back: surveyor.held_back.clone() };
                    surveyed.notify_one();
                }
            }
        });
        Self { latest, surveyed, _task: AbortOnDropHandle::new(task) }
    }

    pub async fn next(&self) -> Result<Vec<CatalogTable>> {
        loop {
            match self.take()? {
                Some(survey) => return Ok(survey),
                None => self.surveyed.notified().await,
            }
        }
    }

    pub fn take(&self) -> Result<Option<Vec<CatalogTable>>> {
        lock(&self.latest).survey.take().transpose()
    }

    pub fn held_back(&self) -> Vec<HeldBack> {
        lock(&self.latest).held_back.clone()
    }
}
