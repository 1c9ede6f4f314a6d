//! Loads a buffer of new rows in the background, so that the server works while the next buffer is filled.
//!
//! **Invariant.** The load holds the session, and the sink joins it before it does anything else there. So its rows come
//! before all later changes, in the target or, if the server has refused them, in the stage.
//!
//! **Crashes.** The load is a part of the open transaction, and is lost with it.

use std::sync::Arc;

use pipeline_api::{Code, Error, Result};
use tokio_util::task::AbortOnDropHandle;

use super::SqlSink;
use super::apply::takes_inserts_directly;
use super::buffer::Buffer;
use super::work::Work;

pub struct Loading {
    table: usize,
    /// It gives the buffer back if the server has refused it.
    task: AbortOnDropHandle<Result<Option<Buffer>>>,
}

impl SqlSink {
    /// The table that has all buffered changes, if those are new rows that can go straight into its target.
    pub(super) fn table_to_load(&self) -> Option<usize> {
        let busy = self.busy_groups.iter().flat_map(|&group| self.groups[group].tables());
        let mut buffered = busy.filter(|&index| !self.tables[index].buffer.is_empty());
        let index = buffered.next().filter(|_| buffered.next().is_none())?;
        let table = &self.tables[index];
        (table.may_skip_stage() && takes_inserts_directly(table) && table.buffer.has_only_inserts()).then_some(index)
    }

    pub(super) async fn begin_loading(&mut self, index: usize) {
        let mut session = self.session.clone().lock_owned().await;
        let config = self.config.clone();
        let table = &mut self.tables[index];
        let buffer = std::mem::take(&mut table.buffer);
        let (id, name, mapping) = (table.id().clone(), table.name.clone(), Arc::clone(&table.mapping));
        table.is_written = true;
        self.buffered_bytes = 0;

        // A load rejects no row.
        let mut rejections = self.rejections.clone();
        let load = async move {
            let mut work = Work::begin(&config, &mut session, &mut rejections).await?;
            work.begin_attempt().await?;
            let outcome = work.load_target(&name, &mapping, buffer.target_lines(buffer.entries())).await;
            let outcome = work.end_attempt(outcome).await.map_err(|error| config.within(error, &id, &name))?;
            Ok(outcome.err().map(|_| buffer))
        };
        self.loading = Some(Loading { table: index, task: AbortOnDropHandle::new(tokio::spawn(load)) });
        // A new task waits for its thread, which would otherwise fill the whole next buffer first.
        tokio::task::yield_now().await;
    }

    pub(super) async fn join_loading(&mut self) -> Result<()> {
        let Some(Loading { table: index, task }) = self.loading.take() else { return Ok(()) };
        let outcome = task.await.map_err(|cause| Error::new(Code::Internal, format!("a load has failed: {cause}")))?;
        let Some(refused) = outcome? else { return Ok(()) };

        let mut session = self.session.lock().await;
        let mut work = Work::begin(&self.config, &mut session, &mut self.rejections).await?;
        let table = &mut self.tables[index];
        let later = std::mem::replace(&mut table.buffer, refused);
        work.stage_buffer(table).await?;
        table.buffer = later;
        Ok(())
    }
}
