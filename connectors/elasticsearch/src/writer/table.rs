//! Decides which steps one table's events call for.
//!
//! Where every row comes again, the index is built aside and then swapped. Where some rows must stay, a re-snapshot writes
//! in place, and a cut then deletes the documents that it has not written.

use std::sync::Arc;

use pipeline_api::{
    Code, CommitPoint, Error, Event, Op, Rebuild, Result, Retention, SinkTable, Sweep, TableId, now_micros,
};
use pipeline_tables::{StoredRows, SweepState, TableAction, check_masks_reach_kept_rows};

use super::outbox::Outbox;
use crate::mapping::{Edits, keeps_ids};
use crate::state::{Aside, Awaited, Origin, TableState};
use crate::step::Action;

pub struct Table {
    pub planned: SinkTable,
    state: TableState,
    is_dropped: bool,
    started_at: i64,
}

impl Table {
    pub fn new(planned: &SinkTable, stored: Option<TableState>, is_rewound: bool) -> Result<Self> {
        if is_rewound && stored.is_some() && planned.schema.key.is_empty() && !planned.is_renewed {
            let message =
                "its table has no key, and it holds later changes than the savepoint, so those would be doubled";
            return Err(
                Error::new(Code::StateMismatch, message).with_fix("`pipeline resnapshot FILE TABLE`, and run again")
            );
        }
        if let Some(stored) = &stored {
            let stored_rows = StoredRows {
                masks: &stored.masks,
                column_ids: stored.schema.columns.iter().map(|column| column.id).collect(),
                has_kept_rows: stored.origins.iter().any(|origin| origin.sweep.has_skipped_removals()),
            };
            check_masks_reach_kept_rows(planned, &stored_rows)?;
        }
        let mut state = stored.unwrap_or_else(|| TableState {
            schema: planned.schema.clone(),
            origins: Vec::new(),
            aside: None,
            is_copied: false,
            masks: String::new(),
        });
        state.masks.clone_from(&planned.masks);
        state.is_copied = !planned.source.product.is_empty() && !planned.is_append_only && !planned.keeps_deleted_rows;
        for id in &planned.origins {
            if state.origins.iter().all(|origin| origin.id != *id) {
                state.origins.push(Origin { id: id.clone(), sweep: SweepState::default(), mark: None });
            }
        }
        // The cluster may have gone on with a rebuild since the savepoint.
        if is_rewound {
            state.aside.get_or_insert(Aside {
                since: now_micros(),
                awaits: if planned.is_renewed { Awaited::Resnapshot } else { Awaited::Nothing },
            });
        }
        if Edits::between(&state.schema, &planned.schema).is_empty() && keeps_ids(&state.schema, &planned.schema) {
            state.schema = planned.schema.clone();
        }
        Ok(Self { planned: planned.clone(), state, is_dropped: false, started_at: now_micros() })
    }

    /// A table that has been dropped has none.
    pub fn state(&self) -> Option<&TableState> {
        (!self.is_dropped).then_some(&self.state)
    }

    /// Whether the documents of the write index have other fields or ids than the plan's.
    pub fn is_outdated(&self) -> bool {
        !Arc::ptr_eq(&self.state.schema, &self.planned.schema)
    }

    /// Whether a re-snapshot is likely to spare the sink the copy of an outdated index.
    fn expects_resnapshot(&self) -> bool {
        self.planned.rebuild.is_some() || self.planned.is_renewed
    }

    /// Since when readers have been waiting for a new index, if they are.
    pub fn waits_since(&self) -> Option<i64> {
        let is_due = self.is_outdated() && !self.expects_resnapshot();
        self.state.aside.map(|aside| aside.since).or(is_due.then_some(self.started_at)).filter(|_| !self.is_dropped)
    }

    /// Returns the rows that are too large.
    pub fn take_event(&mut self, event: &Event, origin: &TableId, outbox: &mut Outbox) -> Result<Vec<(usize, Op)>> {
        let unplanned = || Error::new(Code::Internal, format!("{origin} is not routed to it"));
        let index = self.state.origins.iter().position(|known| known.id == *origin).ok_or_else(unplanned)?;
        let retention = self.planned.retention;
        let is_alone = self.state.origins.len() == 1;
        let own = &mut self.state.origins[index];
        own.sweep.check_adds_no_kept_row(event, retention)?;

        match own.sweep.apply(event, retention) {
            TableAction::Write { batch, .. } => {
                self.update_columns(outbox)?;
                return outbox.push_changes(batch);
            }
            TableAction::MarkOldRows => {
                let is_whole = matches!(event, Event::RecopyStarted(recopy) if recopy.rows.is_all());
                if is_whole && is_alone && retention == Retention::default() {
                    own.mark = None;
                    self.rebuild(false, Awaited::Resnapshot, outbox)?;
                } else {
                    own.mark = Some(outbox.number());
                }
            }
            TableAction::SweepOldRows(sweep) => {
                if let Some(mark) = own.mark.take() {
                    self.cut(sweep, origin, mark, outbox)?;
                }
            }
            TableAction::Truncate(sweep) if is_alone && sweep.takes_all() => {
                own.mark = None;
                self.rebuild(
                    false,
                    if matches!(event, Event::Reset(_)) { Awaited::Copies } else { Awaited::Nothing },
                    outbox,
                )?;
            }
            TableAction::Truncate(sweep) | TableAction::Remove(sweep) => {
                self.cut(sweep, origin, outbox.number(), outbox)?
            }
            TableAction::Drop if is_alone => {
                self.is_dropped = true;
                outbox.push_step(&self.state.schema, Action::Drop)?;
            }
            TableAction::Drop => self.cut(Sweep::all(), origin, outbox.number(), outbox)?,
            TableAction::Nothing => own.mark = own.mark.filter(|_| own.sweep.is_resnapshotting),
        }

        match (event, &mut self.state.aside) {
            (Event::RecopyEnded(_), Some(aside)) => aside.awaits = Awaited::Nothing,
            (Event::TruncateSkipped(_), Some(Aside { awaits: Awaited::Resnapshot, .. })) => {
                let message = "it was being built anew, and the file now keeps rows that only the old index has";
                return Err(
                    Error::new(Code::SchemaChange, message).with_fix("let the re-snapshot end under the former file")
                );
            }
            _ => {}
        }
        Ok(Vec::new())
    }

    fn rebuild(&mut self, copies: bool, awaits: Awaited, outbox: &mut Outbox) -> Result<()> {
        let edits = Edits::between(&self.state.schema, &self.planned.schema);
        self.state.schema = self.planned.schema.clone();
        self.state.aside = Some(Aside { since: self.state.aside.map_or_else(now_micros, |aside| aside.since), awaits });
        outbox.push_step(&self.planned.schema, Action::Rebuild { edits, copies })
    }

    /// Gives an outdated index the planned fields, by a copy of its documents unless they all come again.
    fn update_columns(&mut self, outbox: &mut Outbox) -> Result<()> {
        if !self.is_outdated() {
            return Ok(());
        }
        let is_read_again = self.expects_resnapshot() || self.state.origins.iter().any(|origin| origin.mark.is_some());
        if !keeps_ids(&self.state.schema, &self.planned.schema) && !is_read_again {
            return Err(Error::new(Code::SchemaChange, "its table's key has changed, so its documents need new ids")
                .with_fix("`pipeline resnapshot FILE TABLE`"));
        }
        let awaits = self.state.aside.map_or(Awaited::Nothing, |aside| aside.awaits);
        let is_restarted =
            self.planned.rebuild == Some(Rebuild::Restarted) && self.planned.retention == Retention::default();
        self.rebuild(!is_restarted, awaits, outbox)
    }

    fn cut(&mut self, mut sweep: Sweep, origin: &TableId, up_to: u64, outbox: &mut Outbox) -> Result<()> {
        if let Some(conditions) = self.planned.origin_rows.get(origin).filter(|_| self.state.origins.len() > 1) {
            sweep.read = sweep.read.and(conditions);
        }
        if sweep.takes_none() {
            return Ok(());
        }
        self.update_columns(outbox)?;
        outbox.push_step(&self.planned.schema, Action::Cut { sweep, up_to })
    }

    /// Adds the steps that end a commit. Returns whether there are any.
    pub fn conclude(&mut self, point: CommitPoint, outbox: &mut Outbox) -> Result<bool> {
        if self.waits_since().is_none() || self.planned.rebuild.is_some() {
            return Ok(false);
        }
        let is_updated = self.is_outdated() && !self.expects_resnapshot();
        if is_updated {
            self.update_columns(outbox)?;
        }
        let is_whole = |aside: &mut Aside| {
            aside.awaits == Awaited::Nothing || (aside.awaits == Awaited::Copies && !point.is_copying)
        };
        if self.state.aside.take_if(is_whole).is_none() {
            return Ok(is_updated);
        }
        outbox.push_step(&self.planned.schema, Action::Swap)?;
        Ok(true)
    }
}
