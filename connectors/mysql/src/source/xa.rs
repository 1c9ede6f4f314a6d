//! Keeps the events of an XA transaction from its prepare, which logs its rows, to its commit, which logs none.
//!
//! **Invariant.** A transaction in `prepared` has all of its table maps and row events that matter in the store, in order.
//!
//! **Crashes.** A checkpoint holds the prepared transactions. One that was still being logged is sent again. A commit
//! replays the events as its own, so its counts of rows tell which of them have been emitted.

use mysql_async::binlog::events::Event;
use pipeline_api::{Code, Error, Output, Result};

use super::capture::Capture;
use super::handler::EventHandler;
use super::rows::{MAX_EXTRA_BYTES, Progress};
use crate::binlog::events::{self, Parsed};
use crate::store::KeptEvents;

impl EventHandler {
    /// Keeps a table map or a row event if it belongs to an XA transaction, and returns whether it does.
    pub(super) fn keep_if_undecided(&mut self, event: &Event, table: u64, capture: &mut Capture) -> Result<bool> {
        if !capture.transaction().is_some_and(|transaction| transaction.start.is_xa) {
            return Ok(false);
        }
        let table = self.table_maps.get(table, capture)?;
        if let Some(transaction) = capture.transaction_mut()
            && (table.is_selected || self.cascades.tracks(&table.id))
        {
            let store = &mut self.work.store;
            let kept = transaction.kept.get_or_insert_with(|| KeptEvents::new(store));
            kept.push(store, event.header().event_type_raw(), event.data())?;
        }
        Ok(true)
    }

    /// Notes the open transaction as prepared.
    pub(super) fn prepare(&mut self, capture: &mut Capture) {
        let Some(transaction) = capture.transaction_mut() else { return };
        let Some(xid) = transaction.xid.take() else { return };
        self.forget_prepared(&xid);
        self.details.prepared.extend(transaction.kept.take().map(|kept| (xid.clone(), kept)));
        if !transaction.has_rolled_back_rows {
            self.details.known_xids.insert(xid);
        }
    }

    /// Returns whether all of the transaction's rows were known.
    pub(super) fn forget_prepared(&mut self, xid: &str) -> bool {
        if let Some(kept) = self.details.prepared.remove(xid) {
            self.work.store.discard(kept.space);
        }
        self.details.known_xids.remove(xid)
    }

    /// Applies kept events as those of the open transaction.
    pub(super) async fn replay(
        &mut self,
        kept: KeptEvents,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<Progress> {
        while self.extra_bytes < MAX_EXTRA_BYTES {
            let event = kept.get(&self.work.store, self.replayed_events)?;
            let Some((event_type, body)) = event.split_first() else {
                self.replayed_events = 0;
                return Ok(Progress::Done);
            };
            match events::parse_body(*event_type, body, 0, 0) {
                Some(Parsed::TableMap { table, body }) => self.table_maps.insert(table, body, &self.tracker.config)?,
                Some(Parsed::Rows(rows)) => {
                    if self.apply_rows(&rows, capture, output).await? == Progress::Paused {
                        break;
                    }
                }
                _ => return Err(Error::new(Code::StateDamaged, "the kept rows of an XA transaction are damaged")),
            }
            self.extra_bytes += body.len();
            self.replayed_events += 1;
        }
        Ok(Progress::Paused)
    }
}
