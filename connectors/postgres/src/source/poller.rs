//! Polls the catalog for what the log does not tell: new tables, defaults, rewrites and partitions.
//!
//! **Invariant.** A table is added to our publication only after it has passed its checks, and it is dropped from it once
//! it would make the application's writes fail. For that reason the polling goes on while the sinks are stalled.

use std::collections::HashSet;

use pipeline_api::{Code, Error, HeldBack, Problem, Result};
use pipeline_cdc::SKIP_LOG;

use crate::catalog::{self, CatalogTable};
use crate::client::Session;
use crate::config::PostgresConfig;
use crate::inspect::TableCheck;
use crate::publication::Publications;
use crate::slot;

/// Finds the tables to capture, and keeps the publication in step with them.
pub struct CatalogPoller {
    config: PostgresConfig,
    /// The poller has a session of its own, because altering a publication can wait for a lock.
    pub session: Session,
    /// The oids of the tables that the last poll accepted.
    accepted: HashSet<u32>,
    /// The selected tables that the last poll did not accept.
    pub held_back: Vec<HeldBack>,
    /// The last poll could not publish a table, because another session had locked it.
    pub has_met_lock: bool,
    /// One of the accepted tables is partitioned.
    pub has_partitions: bool,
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
            has_met_lock: false,
            has_partitions: false,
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

        for held_back in &selection.held_back {
            self.warn_once(held_back.warning());
        }
        self.check_slot().await?;

        self.accepted = selection.accepted.iter().map(|found| found.table.oid).collect();
        self.has_partitions = selection.accepted.iter().any(|found| found.table.is_partitioned);
        self.held_back = selection.held_back;
        Ok(selection.accepted)
    }

    pub async fn check_slot(&mut self) -> Result<()> {
        if let Some(warning) = slot::find(&self.session, &self.config.slot).await?.and_then(|slot| slot.nearly_lost()) {
            self.warn_once(warning);
        }
        Ok(())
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
    async fn publish(&mut self, publications: &Publications, selection: &mut Selection) -> Result<()> {
        let update = publications.set_tables(&self.session, &self.config, &selection.accepted).await?;
        if update.has_added || !update.locked.is_empty() {
            // The tables are described again, since publishing one gives it a new membership.
            let is_locked = |found: &CatalogTable| update.locked.iter().any(|locked| locked.table == *found.id());
            let oids: Vec<u32> =
                selection.accepted.iter().filter(|found| !is_locked(found)).map(|found| found.table.oid).collect();
            selection.accepted = catalog::describe(&self.session, &self.config, &oids).await?;
        }
        self.has_met_lock = !update.locked.is_empty();
        selection.held_back.extend(update.locked);
        Ok(())
    }

    fn warn_once(&mut self, warning: Problem) {
        if self.warned.insert(warning.message.clone()) {
            tracing::warn!("{}", Error::from(warning));
        }
    }
}
