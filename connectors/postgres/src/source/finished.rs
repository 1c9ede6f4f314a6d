//! Stands in for the source when an earlier run with `scan.startup.mode: snapshot` has ended.
//!
//! **Crashes.** That run may have been killed before it dropped its slot, so closing this source drops the slot too.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use pipeline_api::{
    Code, ConstantDefault, Error, Output, Rename, Resnapshot, Result, RowSet, Source, SourceState, Step, TableId,
    TableSchema,
};
use pipeline_cdc::CapturedTable;

use crate::config::PostgresConfig;
use crate::slot::teardown;
use crate::state::State;

pub struct FinishedSource {
    pub config: PostgresConfig,
    pub state: State,
}

#[async_trait]
impl Source for FinishedSource {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.state.details.tables.iter().map(|table| table.declared_schema(&self.config.capture.type_mapping)).collect()
    }

    async fn step(&mut self, _: &mut dyn Output, _: Instant) -> Result<Step> {
        Ok(Step { caught_up: true, finished: true, ..Step::default() })
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        self.state.store()
    }

    async fn close(self: Box<Self>) -> Result<()> {
        if self.state.details.made_slot {
            teardown::drop_after_snapshot(&self.config).await?;
        }
        Ok(())
    }

    fn as_resnapshot(&mut self) -> Option<&mut dyn Resnapshot> {
        Some(self)
    }
}

/// This refuses every re-snapshot, with a message that says how to get one.
impl Resnapshot for FinishedSource {
    fn copy_again(&mut self, _: &TableId) -> Result<()> {
        let message = "the snapshot has finished; `pipeline resnapshot FILE --skip-log` takes it again";
        Err(Error::new(Code::InvalidRequest, message))
    }

    fn repair(&mut self, table: &TableId, _: &RowSet) -> Result<()> {
        self.copy_again(table)
    }

    fn parts(&mut self) -> Vec<(TableId, RowSet)> {
        Vec::new()
    }

    fn backfills(&mut self) -> Vec<TableId> {
        Vec::new()
    }

    fn hold(&mut self, _: BTreeSet<TableId>) {}

    fn copy_anew(&mut self, table: &TableId, _is_known: bool) -> Result<()> {
        self.copy_again(table)
    }

    fn backfill(&mut self, table: &TableId) -> Result<()> {
        self.copy_again(table)
    }

    fn unfinished(&mut self) -> BTreeSet<TableId> {
        BTreeSet::new()
    }

    fn cancel_copy(&mut self, _: &TableId) {}

    fn take_defaults(&mut self) -> Vec<ConstantDefault> {
        Vec::new()
    }

    fn take_altered(&mut self) -> BTreeSet<TableId> {
        BTreeSet::new()
    }

    fn take_renames(&mut self) -> Vec<Rename> {
        Vec::new()
    }

    fn read_default(&mut self, table: &TableId) -> Result<()> {
        self.copy_again(table)
    }
}
