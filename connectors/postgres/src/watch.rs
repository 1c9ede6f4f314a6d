//! Looks at the catalog now and then, for what the log does not tell: new tables, defaults, rewrites and partitions.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use pipeline_api::{Error, Problem, Result, TableId};
use pipeline_snapshot::{SKIP_LOG, left_out};
use tokio::sync::{Notify, mpsc};
use tokio_util::task::AbortOnDropHandle;

use crate::catalog::{self, Found};
use crate::config::PostgresConfig;
use crate::connect::Session;
use crate::inspect::TableCheck;
use crate::{publication, slot};

const INTERVAL: Duration = Duration::from_secs(5);

/// Finds the tables to capture, and keeps the publication in step with them.
pub struct Surveyor {
    config: PostgresConfig,
    /// Its own, because altering a publication can wait for a lock.
    session: Session,
    /// The tables that the last survey accepted.
    accepted: HashSet<TableId>,
    warned: HashSet<String>,
}

impl Surveyor {
    pub async fn new(config: &PostgresConfig, accepted: HashSet<TableId>) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            session: Session::connect(&config.server).await?,
            accepted,
            warned: HashSet::new(),
        })
    }

    pub async fn survey(&mut self) -> Result<Vec<Found>> {
        let (session, config) = (&self.session, &self.config);
        let dropped = || Problem::error(format!("publication {} has been dropped", config.publication)).fix(SKIP_LOG);
        let publication = publication::find(session, config).await?.ok_or_else(dropped)?;
        if let Some(refusal) = publication.refusal(config) {
            return Err(refusal.into());
        }
        let slot = slot::find(session, &config.slot).await?;
        let mut warnings = Vec::from_iter(slot.and_then(|slot| slot.nearly_lost(&config.slot)));

        let check = TableCheck { session, config, publication: Some(&publication) };
        let mut tables = Vec::new();
        for found in catalog::discover(session, config).await?.tables {
            // A table with a captured one's name must not be left out quietly, and must not be published unchecked.
            let is_captured = self.accepted.contains(found.id());
            let refusal = match found.table.membership {
                Some(_) if is_captured => check.unpublished(&found),
                _ => check.problems(&found).into_iter().find(Problem::is_error),
            };
            match refusal {
                Some(refusal) if is_captured => return Err(Error::from(refusal)),
                Some(refusal) => warnings.push(left_out(refusal)),
                None => tables.push(found),
            }
        }
        if publication.hold(session, config, &tables).await? {
            tables =
                catalog::describe(session, config, &tables.iter().map(|found| found.table.oid).collect::<Vec<_>>())
                    .await?;
        }
        for warning in warnings {
            if self.warned.insert(warning.message.clone()) {
                tracing::warn!("{}", Error::from(warning));
            }
        }
        self.accepted = tables.iter().map(|found| found.id().clone()).collect();
        Ok(tables)
    }
}

pub struct Watch {
    surveys: mpsc::Receiver<Result<Vec<Found>>>,
    _task: AbortOnDropHandle<()>,
}

impl Watch {
    /// `hurry` brings the next survey forward.
    pub fn start(mut surveyor: Surveyor, hurry: Arc<Notify>) -> Self {
        let (sender, surveys) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            while let Ok(permit) = sender.reserve().await {
                let _ = tokio::time::timeout(INTERVAL, hurry.notified()).await;
                permit.send(surveyor.survey().await);
            }
        });
        Self { surveys, _task: AbortOnDropHandle::new(task) }
    }

    pub async fn next(&mut self) -> Result<Vec<Found>> {
        self.surveys.recv().await.unwrap_or_else(|| Err(Error::fatal("the catalog is no longer being watched")))
    }

    pub fn take(&mut self) -> Result<Option<Vec<Found>>> {
        self.surveys.try_recv().ok().transpose()
    }
}
