//! Checks that the slot can be read, adopted or created.

use pipeline_api::{Code, Problem, Result, SourceState, Warning};
use pipeline_cdc::SKIP_LOG;

use super::server::ServerFacts;
use crate::client::Session;
use crate::config::{PostgresConfig, Startup};
use crate::publication::Publication;
use crate::slot::{self, Slot};
use crate::state::State;

pub struct SlotCheck<'a> {
    pub session: &'a Session,
    pub config: &'a PostgresConfig,
    pub server: &'a ServerFacts,
    pub publication: Option<&'a Publication>,
    /// The source's part of the checkpoint, if there is a checkpoint.
    pub saved: Option<&'a SourceState>,
    /// What `saved` holds. It is also `None` for a checkpoint from before the source was first opened.
    pub state: Option<&'a State>,
}

impl SlotCheck<'_> {
    pub async fn problems(&self) -> Result<Vec<Problem>> {
        let name = &self.config.slot;
        let slot = slot::find(self.session, name).await?;
        let slot = slot.as_ref();

        let mut problems = Vec::new();
        problems.extend(slot.and_then(Slot::nearly_lost));
        match slot.and_then(|slot| slot.active_pid) {
            Some(pid) => {
                let message = format!("slot {name} is in use by server process {pid}");
                problems.push(Problem::warning(Warning::SlotInUse, message));
            }
            None => problems.extend(self.server.lacks_free_sender()),
        }

        let problem = match self.state {
            // The next start makes a new slot, whatever has become of this one.
            Some(state) if state.details.abandoned => return Ok(problems),
            Some(state) => slot::find_gap(self.session, self.config, name, state).await?,
            None => self.first_start_problem(slot),
        };
        if let Some(problem) = problem {
            problems.push(problem);
        } else if slot.is_some() && self.publication.is_none() {
            problems.push(self.missing_publication());
        }
        Ok(problems)
    }

    fn first_start_problem(&self, slot: Option<&Slot>) -> Option<Problem> {
        let config = self.config;
        let name = &config.slot;
        match slot {
            None if config.startup == Startup::CommittedOffset && config.slot_is_named => {
                let message = format!("`committed-offset` goes on from slot {name}, and there is no such slot");
                let fix = "correct `slot.name`; or, to start from now, use `latest-offset`";
                Some(Problem::error(message).fix(fix).with_code(Code::NotFound))
            }
            None => self.server.lacks_free_slot(),
            // With a checkpoint, the slot would be one that a first start made before it crashed.
            Some(_) if self.saved.is_none() && !config.slot_is_named => {
                let message = format!("slot {name} exists, but this pipeline has no state");
                let fix = format!(
                    "restore `state.dir`; or adopt the slot with `slot.name: {name}`; or, {}",
                    self.drop_advice()
                );
                Some(Problem::error(message).fix(fix).with_code(Code::StateMismatch))
            }
            Some(slot) => slot.adoption_problem(config),
        }
    }

    /// Creating the publication now would not help. The server decodes each change with the catalog of its time, in which
    /// a later publication does not exist.
    fn missing_publication(&self) -> Problem {
        let message = format!("slot {} exists, but publication {} does not", self.config.slot, self.config.publication);
        let fix = match self.state {
            Some(_) => SKIP_LOG.to_owned(),
            None => format!("name the slot's own with `debezium.publication.name`; or, {}", self.drop_advice()),
        };
        Problem::error(message).fix(fix).with_code(Code::NotFound)
    }

    fn drop_advice(&self) -> String {
        format!("if nothing needs it: SELECT pg_drop_replication_slot('{}');", self.config.slot)
    }
}
