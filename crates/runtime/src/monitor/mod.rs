//! A run's figures. The engine keeps them current, and the display, the status file and HTTP show them.

mod figures;
mod history;
pub mod http;
mod meter;
mod metrics;
mod status;
mod status_file;

pub use figures::{Figures, LogPoint, Monitor};
pub use meter::Meter;
pub use status::{
    Committed, HeldBackTable, Phase, SinkStatus, SnapshotStatus, SourceStatus, Status, TablePhase, TableStatus, now,
    seconds,
};
pub use status_file::{OWNER_TIMEOUT, StatusFile, StatusWriter};
