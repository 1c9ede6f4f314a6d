//! Takes the place of a source that is down, for one session.
//!
//! **Invariant.** It emits nothing, and each checkpoint has the source's state and tables as the last one had them.
//!
//! **Crashes.** It stores nothing of its own. Once the source answers again, the session ends and the next opens it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use pipeline_api::section::Section;
use pipeline_api::{
    Error, Identities, Inspection, Notes, Output, Problem, Result, Source, SourceState, Step, TableId, TableSchema,
    lock,
};
use tokio_util::task::AbortOnDropHandle;

use crate::SourceBlock;
use crate::known::Known;

const LONGEST_DELAY: Duration = Duration::from_secs(10);

/// The error of an inspection whose errors may all pass.
pub fn passing_error(inspection: &Inspection) -> Option<Error> {
    let mut errors = inspection.problems.iter().filter(|problem| problem.is_error());
    errors.clone().all(Problem::is_transient).then(|| errors.next().cloned().map(Error::from))?
}

pub struct StandIn {
    known: Known,
    position: serde_json::Value,
    details: Section,
}

/// Looks at a source again and again, and ends when no error that may pass is left.
pub struct Watch(AbortOnDropHandle<()>);

impl Watch {
    pub fn start(block: SourceBlock, saved: SourceState, mut delay: Duration) -> Self {
        Self(AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                tokio::time::sleep(delay).await;
                if passing_error(&block.config.inspect(Some(&saved)).await).is_none() {
                    *lock(&block.last_outage) = None;
                    return;
                }
                delay = LONGEST_DELAY.min(2 * delay);
            }
        })))
    }

    pub fn has_ended(&self) -> bool {
        self.0.is_finished()
    }
}

impl StandIn {
    pub fn new(known: Known, saved: &SourceState) -> Result<Self> {
        Ok(Self { known, position: saved.position.clone(), details: Section::new(&saved.details)? })
    }
}

#[async_trait]
impl Source for StandIn {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.known.tables()
    }

    async fn step(&mut self, _output: &mut dyn Output, deadline: Instant) -> Result<Step> {
        tokio::time::sleep_until(deadline.into()).await;
        Ok(Step::default())
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        Ok(SourceState {
            position: self.position.clone(),
            details: self.details.reference(),
            sections: vec![self.details.clone()],
            ..SourceState::default()
        })
    }

    async fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }

    fn unloaded_tables(&self) -> BTreeSet<TableId> {
        self.known.ids().cloned().collect()
    }

    fn identities(&self) -> Identities {
        self.known.identities()
    }

    fn notes(&self) -> Notes {
        self.known.notes()
    }
}
