//! What a run is given.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use pipeline_plan::config::Pipeline;
use tokio_util::sync::CancellationToken;

use crate::monitor::Monitor;
use crate::recovery::{OnEdit, Reporter, Restore};

/// Whether the pipeline would now be given other secrets. If so, an error that may pass ends the run too, so that its
/// caller can start the next with them.
pub type NewSecrets = Arc<dyn Fn() -> bool + Send + Sync>;

pub struct Run {
    pub pipeline: Arc<Pipeline>,
    /// The run ends once it has delivered all that the source held at its start.
    pub until_caught_up: bool,
    /// The run waits while another instance owns the state.
    pub is_standby: bool,
    pub on_edit: OnEdit,
    pub restore: Option<Restore>,
    /// Cancelling this ends the run after a last checkpoint.
    pub stop: CancellationToken,
    pub monitor: Arc<Monitor>,
    /// Shows what the checks before each session find.
    pub report: Box<Reporter>,
    pub has_new_secrets: NewSecrets,
    pub reached: Reached,
}

/// How far a run has come, which decides what its failure leaves to do.
#[derive(Default)]
pub struct Reached {
    /// The savepoint has been put into the state.
    pub savepoint: AtomicBool,
    /// The source has been opened, and may have created something on its server.
    pub source: AtomicBool,
    /// The number of the lease that it has held on a state in a bucket, or zero.
    pub lease: AtomicU64,
    /// What it writes in each later entry of that lease.
    pub claim: std::sync::OnceLock<uuid::Uuid>,
}
