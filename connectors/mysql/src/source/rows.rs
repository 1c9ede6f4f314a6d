//! Applies row events: it buffers their rows, and those that their cascades change.
//!
//! **Invariant.** A row's cascade is followed to its end before the next row is applied. A step may end anywhere in an
//! event, which is then applied again from the first row that has not been.
//!
//! **Crashes.** Only logged rows are counted. The checkpoint holds the cascades as they were after those, so a row that is
//! skipped has no effect on them.

use pipeline_api::{Code, Error, Output, Result, TableId};

use super::capture::Capture;
use super::handler::{EventHandler, unsupported_in};
use super::table_maps::MappedTable;
use crate::binlog::events::Rows;
use crate::binlog::{ChangeOrigin, image};
use crate::cascade::Followed;

/// A step ends once one event has led to this many bytes of further rows.
pub const MAX_EXTRA_BYTES: usize = 1 << 20;

/// Whether an event has been applied to its end.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Progress {
    Done,
    /// The step must end, and the event be applied again.
    Paused,
}

impl EventHandler {
    pub(super) async fn apply_rows(
        &mut self,
        rows: &Rows<'_>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<Progress> {
        let table = self.table_maps.get(rows.table, capture)?;
        let is_wanted = table.is_wanted(capture, &self.tracker.config);
        let is_tracked = self.cascades.needs(&table.id, rows.operation) && !is_skipped(capture);
        if !is_wanted && !is_tracked {
            return Ok(Progress::Done);
        }
        if !is_wanted && !rows.is_complete {
            self.cascades.distrust(&mut self.work.store, &table.id);
            return Ok(Progress::Done);
        }
        if is_wanted && self.prepare_buffer(&table, rows, capture, output).await? == Progress::Paused {
            return Ok(Progress::Paused);
        }

        let completed = if rows.has_json_differences { Some(self.complete_json(&table, rows)?) } else { None };
        let images = completed.as_deref().unwrap_or(rows.images);
        while self.applied_bytes < images.len() {
            let rest = Rows { images: &images[self.applied_bytes..], ..*rows };
            let progress = if is_tracked {
                Box::pin(self.apply_first_row(&table, &rest, is_wanted, capture, output)).await?
            } else {
                self.buffer_rows(&table.id, &rest, capture, output).await?
            };
            if progress == Progress::Paused {
                return Ok(Progress::Paused);
            }
        }
        self.applied_bytes = 0;
        Ok(Progress::Done)
    }

    /// Pauses if the rows have changed their table's schema, and so must wait for a checkpoint.
    async fn prepare_buffer(
        &mut self,
        table: &MappedTable,
        rows: &Rows<'_>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<Progress> {
        let id = &table.id;
        if let Some(budget) = self.tracker.reads.budget
            && rows.images.len() > budget.largest_row()
        {
            return Err(budget.refuse_row(id, rows.images.len()));
        }
        if !rows.is_complete {
            let cause = "rows were logged with columns left out. Set binlog_row_image = FULL in every session";
            return Err(unsupported_in(id, cause));
        }

        if capture.buffer(id).is_none_or(|buffer| !buffer.has_table_map(table.columns())) {
            // A checkpoint lists every table that the transaction has reached, even with no row yet.
            capture.count_rows(id, 0);
            Box::pin(self.tracker.apply_table_map(id, table.columns(), capture, output)).await?;
        }
        Ok(if capture.needs_replan() { Progress::Paused } else { Progress::Done })
    }

    fn complete_json(&self, table: &MappedTable, rows: &Rows) -> Result<Vec<u8>> {
        let logged = self.tracker.parse_table_map(&table.id, table.columns())?;
        let storages: Vec<_> = logged.columns.into_iter().map(|column| column.storage).collect();
        let message = || format!("a partial JSON update of {} does not fit its row", table.id);
        image::complete_json(rows, &storages).ok_or_else(|| Error::new(Code::BadReply, message()))
    }

    /// Buffers the rows up to the first whose boolean holds another number.
    async fn buffer_rows(
        &mut self,
        id: &TableId,
        rows: &Rows<'_>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<Progress> {
        let origin = self.next_origin(capture);
        let skip = capture.rows_to_skip(id);
        let Some(buffer) = capture.buffer_mut(id) else {
            self.applied_bytes += rows.images.len();
            return Ok(Progress::Done);
        };
        let pushed = buffer.push(rows, skip, origin)?;
        capture.count_rows(id, pushed.rows);
        self.applied_bytes += pushed.bytes;

        let Some(column) = pushed.not_boolean else { return Ok(Progress::Done) };
        Box::pin(self.tracker.make_integer(id, column, capture, output)).await?;
        Ok(Progress::Paused)
    }

    async fn apply_first_row(
        &mut self,
        table: &MappedTable,
        rows: &Rows<'_>,
        is_wanted: bool,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<Progress> {
        let id = &table.id;
        if !self.cascades.has_table_map(id, table.columns()) {
            let logged = self.tracker.parse_table_map(id, table.columns())?;
            let charsets = Box::pin(self.tracker.charsets_of(id, &logged)).await?;
            self.cascades.set_table_map(&mut self.work, id, table.columns(), (logged, charsets));
        }
        let row = Rows { images: &rows.images[..self.cascades.first_row_length(id, rows)?], ..*rows };

        let was_applied_earlier = capture.rows_to_skip(id) > 0;
        if !is_wanted {
            capture.count_rows(id, 1);
            self.applied_bytes += row.images.len();
        } else if self.buffer_rows(id, &row, capture, output).await? == Progress::Paused {
            return Ok(Progress::Paused);
        }
        if was_applied_earlier {
            return Ok(Progress::Done);
        }

        let position = self.next_origin(capture).position;
        self.cascades.apply_row(&mut self.work, id, &row, position).await?;
        self.follow_triggers(capture, output).await
    }

    /// Follows the triggers that are waiting, as a part of the open transaction.
    pub(super) async fn follow_triggers(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<Progress> {
        while let Some(child) = self.cascades.next_child().filter(|_| !is_skipped(capture)).cloned() {
            if self.extra_bytes >= MAX_EXTRA_BYTES {
                return Ok(Progress::Paused);
            }
            let origin = self.next_origin(capture);
            let buffer = capture.buffer_mut(&child).filter(|buffer| buffer.table.since < origin.position);
            match Box::pin(self.cascades.follow(&mut self.work, buffer, origin)).await? {
                Followed::Bytes(bytes) => self.extra_bytes += bytes,
                Followed::NotBoolean(id, column) => {
                    Box::pin(self.tracker.make_integer(&id, column, capture, output)).await?;
                    return Ok(Progress::Paused);
                }
            }
        }
        Ok(Progress::Done)
    }

    fn next_origin(&mut self, capture: &Capture) -> ChangeOrigin {
        self.sequence += 1;
        let origin = capture.transaction().map(|transaction| transaction.origin).unwrap_or_default();
        ChangeOrigin { sequence: self.sequence, ..origin }
    }
}

/// Whether no transaction is open whose rows count.
fn is_skipped(capture: &Capture) -> bool {
    capture.transaction().is_none_or(|transaction| transaction.is_skipped)
}
