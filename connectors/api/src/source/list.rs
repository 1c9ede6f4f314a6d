//! What the engine and a list of sources tell each other. A connector needs none of this.

use super::Step;
use crate::{Error, TableId};

/// A source that cannot be reached, and that a run can start without.
#[derive(Debug, Clone)]
pub struct Outage {
    /// Its name in the file.
    pub source: String,
    pub error: Error,
}

/// Each row of one table takes values from another, once. So it must not come while that other table is stale.
#[derive(Debug, Clone)]
pub struct Lookup {
    pub table: TableId,
    pub looked_up: TableId,
}

/// How the source of a table stands beside the others.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SourceCondition {
    Flowing,
    /// It is down, waits, or has yet to catch up. The table's silence says nothing of its event time.
    Behind,
    /// The table will have no further row, although other tables may.
    Ended,
}

/// How one source of a list stands.
#[derive(Debug, Clone)]
pub struct SourceProgress {
    pub name: String,
    pub step: Step,
    pub outage: Option<Error>,
    /// The name of the source that some of its tables wait for, because of a [`Lookup`].
    pub waits_for: Option<String>,
}
