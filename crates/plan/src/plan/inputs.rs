//! What a plan is made from, beside the file and the history.

use std::sync::Arc;

use pipeline_api::{Identities, Notes, TableSchema};

use super::masks::Masks;
use super::pause::Pause;
use super::renewal::Renewal;

/// The inputs of [`super::Plan::compile`].
#[derive(Default)]
pub struct PlanInputs<'a> {
    pub renewal: Renewal,
    /// The tables as the source's catalog has them, which may be ahead of its log.
    pub catalog: &'a [Arc<TableSchema>],
    /// The tables that steps read, as they will be once the log has caught up with the catalog.
    pub coming: &'a [Arc<TableSchema>],
    /// The catalog has just been read.
    pub is_catalog_current: bool,
    /// The tables themselves come from the catalog, so their columns cannot be traced to those of the history.
    pub is_inspection: bool,
    pub notes: Notes,
    /// The result of [`super::History::screen`]. The caller leaves out the tables that these masks hold back.
    pub masks: Masks,
    /// The source leaves these tables out.
    pub paused: Vec<Pause>,
}

/// The source's tables at this point of a run, for [`super::Plan::advance`].
pub struct CurrentTables<'a> {
    pub tables: &'a [Arc<TableSchema>],
    pub identities: &'a Identities,
    pub notes: &'a Notes,
    /// See [`PlanInputs::catalog`].
    pub catalog: &'a [Arc<TableSchema>],
    /// See [`PlanInputs::is_catalog_current`].
    pub is_catalog_current: bool,
}
