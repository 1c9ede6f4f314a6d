//! Runs a pipeline: one session after another, each recovering from the last checkpoint.

mod cadence;
mod commit;
mod inspect;
mod session;
mod sinks;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use pipeline_api::{CopyProgress, Error, Problem};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::checkpoint::Store;
use crate::config::Pipeline;
pub use inspect::{Inspected, OnEdit, inspect_as_stored};
use session::{Ending, Session};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What a run is doing, for the display.
#[derive(Debug, Clone, Default)]
pub struct Status {
    pub is_connected: bool,
    pub copies: Vec<CopyProgress>,
    /// Rows and changes that have come from the source since the run began.
    pub changes: u64,
    pub dead_letters: u64,
    pub lag: Duration,
}

pub struct Run {
    pub pipeline: Arc<Pipeline>,
    pub until_caught_up: bool,
    pub on_edit: OnEdit,
    pub stop: CancellationToken,
    pub status: watch::Sender<Status>,
    /// Shows what the checks before each session find.
    pub report: Box<dyn Fn(Vec<Problem>) + Send + Sync>,
}

impl Run {
    pub async fn execute(&self) -> Result<(), Error> {
        let store = Arc::new(Store::open(&self.pipeline.state_dir)?);
        let (mut pause, mut has_connected) = (FIRST_PAUSE, false);
        loop {
            let mut session = Session::new(self, store.clone());
            let outcome = session.run().await;
            has_connected |= session.has_source();
            if session.has_made_progress() {
                pause = FIRST_PAUSE;
            }
            session.shut_down().await;
            self.status.send_modify(|status| status.is_connected = false);
            match outcome {
                Ok(Ending::Done) => return Ok(()),
                Ok(Ending::Requested) => {}
                Err(error) if error.is_transient() => {
                    tracing::warn!("{error}; trying again in {}s", pause.as_secs());
                    if self.stop.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
                        return Ok(());
                    }
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
                Err(error) => {
                    let left_behind = self.pipeline.source.left_behind().filter(|_| has_connected);
                    return Err(Error::fatal(format!(
                        "{error}{}",
                        left_behind.map(|note| format!("\nnote: {note}")).unwrap_or_default()
                    )));
                }
            }
        }
    }
}
