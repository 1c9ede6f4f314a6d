//! A table that upkeep looks after.

use pipeline_api::{Result, TableId};
use uuid::Uuid;

use crate::commit::{Committer, SharedCommitter, TableState};
use crate::table::Table;

pub struct Target {
    pub id: TableId,
    uuid: Uuid,
    /// The table has rows of several origins.
    pub is_merged: bool,
    pub committer: SharedCommitter,
}

impl Target {
    pub fn new(state: &TableState, committer: &SharedCommitter) -> Self {
        Self { id: state.table.clone(), uuid: state.uuid, is_merged: state.is_merged(), committer: committer.clone() }
    }

    /// Returns `None` if the table has been dropped or replaced.
    pub async fn load(&self, committer: &Committer) -> Result<Option<Table>> {
        committer.catalog.load_same(&self.id, self.uuid).await
    }
}
