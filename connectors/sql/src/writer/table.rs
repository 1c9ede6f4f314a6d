//! One planned table, and what each event does to it in memory.

use std::sync::Arc;

use pipeline_api::{
    Change, ChangeBatch, Changes, Code, CommitPoint, Condition, Error, Event, Op, RejectedRow, Rejections, Result,
    SinkTable, Sweep, TableId, ValueSet, now_micros, text,
};
use pipeline_tables::{InsertMode, TableAction};

use super::buffer::{Buffer, NewEntry};
use crate::config::SqlSinkConfig;
use crate::dialect::{Dialect, Row};
use crate::line::{LineWriter, Part, cells};
use crate::mapping::{Mapping, ORIGIN_ID};
use crate::records::{Cut, Pending, TableRecord};
use crate::statements::{Action, Statements};
use crate::target::{TableName, Target};

pub struct Table {
    pub planned: SinkTable,
    pub name: TableName,
    pub target: Target,
    /// While this has alterations, the table is being rebuilt. Its stage then has the new columns, and its target the old.
    pub mapping: Arc<Mapping>,
    pub record: TableRecord,
    /// The record as the database has it.
    pub stored: Option<TableRecord>,
    pub buffer: Buffer,
    /// The number of the last change.
    pub last_seq: i64,
    /// A constraint of the target may refuse a change for coming too early.
    pub is_constrained: bool,
    /// The open transaction has changed the target's rows.
    pub is_written: bool,
    pub session_stage: Option<String>,
    pub sequences: Vec<Sequence>,
}

/// A sequence that must stay ahead of a column.
pub struct Sequence {
    pub name: String,
    pub column: usize,
    /// The greatest value since the sequence was last raised.
    pub greatest: Option<i64>,
}

impl Table {
    pub fn new(
        planned: SinkTable,
        target: Target,
        mapping: Mapping,
        record: TableRecord,
        stored: Option<TableRecord>,
    ) -> Self {
        let mut table = Self {
            planned,
            name: record.name.clone(),
            target,
            mapping: Arc::new(mapping),
            last_seq: record.pending.as_ref().map_or(0, |pending| pending.last_seq),
            record,
            stored,
            buffer: Buffer::default(),
            is_constrained: false,
            is_written: false,
            session_stage: None,
            sequences: Vec::new(),
        };
        table.follow_mapping();
        table
    }

    /// Brings what depends on the target and the mapping in line with them.
    pub fn follow_mapping(&mut self) {
        self.is_constrained = !self.target.foreign_keys.is_empty() || self.mapping.has_other_unique_key(&self.target);
        let columns = self.mapping.columns.iter().enumerate();
        let sequences = columns.filter_map(|(column, mapped)| {
            Some(Sequence { name: mapped.target.sequence.clone()?, column, greatest: None })
        });
        self.sequences = sequences.collect();
    }

    pub fn id(&self) -> &TableId {
        &self.planned.schema.id
    }

    pub fn statements<'a>(&'a self, dialect: &'a dyn Dialect, stage: &'a str) -> Statements<'a> {
        Statements { dialect, name: &self.name, target: &self.target, mapping: &self.mapping, stage }
    }

    pub fn is_referenced(&self) -> bool {
        self.target.references(&self.name).next().is_some()
    }

    /// Only a replay changes a key in place, so that the rows which refer to it can follow.
    pub fn may_skip_stage(&self) -> bool {
        self.record.pending.is_none()
            && self.planned.rebuild.is_none()
            && !(self.is_referenced() && self.buffer.has_moves())
    }

    /// Whether readers must not see the table's changes so far.
    pub fn is_held(&self, point: CommitPoint) -> bool {
        self.planned.rebuild.is_some()
            || self.record.origins.iter().any(|origin| origin.mark.is_some())
            || (point.is_copying && self.record.pending.as_ref().is_some_and(|pending| pending.awaits_copy))
            || (point.splits_transaction && self.is_constrained)
    }

    /// From this call until the table is published, its changes go to its stage.
    pub fn pending(&mut self) -> &mut Pending {
        let since = if self.buffer.is_empty() { now_micros() } else { self.buffer.since };
        self.record.pending.get_or_insert_with(|| Pending {
            since,
            stage: None,
            last_seq: 0,
            cuts: Vec::new(),
            awaits_copy: false,
            is_history: true,
            has_repeats: false,
            has_moves: false,
        })
    }

    pub fn take_event(
        &mut self,
        config: &SqlSinkConfig,
        event: &Event,
        origin: &TableId,
        rejections: &mut Rejections,
    ) -> Result<()> {
        let unplanned = || Error::new(Code::Internal, format!("{origin} is not routed to {}", event.schema().id));
        let index = self.record.origins.iter().position(|known| known.id == *origin).ok_or_else(unplanned)?;
        let mut retention = self.planned.retention;
        retention.deleted_rows &= self.record.has_rows || self.last_seq > 0 || !matches!(event, Event::Reset(_));
        let state = &mut self.record.origins[index];
        state.sweep.check_adds_no_kept_row(event, retention)?;

        match state.sweep.apply(event, retention) {
            TableAction::Write { batch, mode } => return self.buffer_changes(config, batch, mode, origin, rejections),
            TableAction::MarkOldRows => {
                state.mark = Some(self.last_seq);
                self.pending().is_history = false;
            }
            TableAction::SweepOldRows(sweep) => {
                if let Some(mark) = state.mark.take() {
                    self.cut(sweep, origin, mark);
                }
            }
            TableAction::Remove(sweep) => self.cut(sweep, origin, self.last_seq),
            TableAction::Truncate(sweep) => {
                state.mark = None;
                self.cut(sweep, origin, self.last_seq);
            }
            TableAction::Drop => {
                state.mark = None;
                self.record.is_dropped = self.record.origins.len() == 1;
                self.cut(Sweep::all(), origin, self.last_seq);
            }
            TableAction::Nothing => state.mark = state.mark.filter(|_| state.sweep.is_resnapshotting),
        }

        match (event, &mut self.record.pending) {
            (Event::Reset(_), Some(pending)) => pending.awaits_copy = true,
            (Event::RecopyEnded(_), Some(pending)) if self.planned.origins.len() == 1 => pending.awaits_copy = false,
            _ => {}
        }
        Ok(())
    }

    fn cut(&mut self, mut sweep: Sweep, origin: &TableId, after: i64) {
        if self.mapping.has_origin_column() {
            sweep.read =
                sweep.read.and(&[Condition { column: ORIGIN_ID, values: ValueSet::Texts(vec![origin.to_string()]) }]);
        } else if let Some(conditions) = self.planned.origin_rows.get(origin).filter(|_| self.record.origins.len() > 1)
        {
            sweep.read = sweep.read.and(conditions);
        }
        let pending = self.pending();
        if !sweep.takes_none() {
            pending.is_history = false;
            pending.cuts.retain(|earlier| earlier.sweep != sweep || earlier.after > after);
            pending.cuts.push(Cut { sweep, after });
        }
    }

    fn buffer_changes(
        &mut self,
        config: &SqlSinkConfig,
        batch: &ChangeBatch,
        mode: InsertMode,
        origin: &TableId,
        rejections: &mut Rejections,
    ) -> Result<()> {
        if self.buffer.is_empty() {
            self.buffer.since =
                batch.iter().next().map(|change| change.time).filter(|time| *time > 0).unwrap_or_else(now_micros);
        }
        if matches!(batch.changes, Changes::Read { .. }) || batch.iter().any(|change| change.op == Op::Read) {
            self.buffer.has_reads = true;
            // A snapshot's rows are from different moments, so they may break a constraint that the source never broke.
            if self.is_constrained {
                self.pending().awaits_copy = true;
            }
        }

        let mapping = self.mapping.clone();
        let origin = mapping.has_origin_column().then(|| origin.to_string());
        let writer = LineWriter::new(&mapping.columns, &batch.rows, origin.as_deref());
        let mut is_moving = false;
        let mut changes = batch.iter().peekable();
        while let Some(change) = changes.next() {
            let starts_move = change.moves_key
                && change.op == Op::Delete
                && changes.peek().is_some_and(|next| next.moves_key && next.op == Op::Insert);
            let old = match (change.old, change.new) {
                (Some(row), _) if mapping.key.is_empty() => Some((row, Part::OldRow, Action::Delete)),
                (Some(row), None) => {
                    Some((row, Part::Key, if starts_move { Action::MoveFrom } else { Action::Delete }))
                }
                _ => None,
            };
            let new = change.new.map(|row| (row, Part::NewRow, self.write_action(&change, mode, is_moving)));
            is_moving = starts_move;

            for (row, part, action) in old.into_iter().chain(new) {
                self.last_seq += 1;
                let entry =
                    NewEntry { row: row as usize, part, action, seq: self.last_seq, log_order: change.sequence };
                match self.buffer.push(&writer, entry) {
                    Ok(line) => note_numbers(&mut self.sequences, line),
                    Err(error) => {
                        let cause = format!("column {}: {}", error.column.unwrap_or_default(), error.cause);
                        rejections.push(RejectedRow::of_batch(
                            batch,
                            error.row,
                            change.op,
                            config.dialect.server(),
                            cause,
                        ))?;
                    }
                }
            }
        }
        Ok(())
    }

    fn write_action(&self, change: &Change, mode: InsertMode, is_moving: bool) -> Action {
        if self.mapping.key.is_empty() {
            Action::Insert
        } else if is_moving {
            Action::MoveTo
        } else if change.op == Op::Update || change.may_replace || mode == InsertMode::Upsert {
            Action::Upsert
        } else {
            Action::Insert
        }
    }

    /// `row` has a text for each column of the mapping.
    pub fn rejected_row(&self, config: &SqlSinkConfig, row: Row, action: Action, cause: String) -> RejectedRow {
        let schema = &self.planned.schema;
        let key = schema
            .key
            .iter()
            .map(|&index| row.get(index).cloned().flatten().unwrap_or_else(|| "NULL".to_owned()))
            .collect();
        let op = match action {
            Action::Insert | Action::MoveTo => Op::Insert,
            Action::Upsert => Op::Update,
            Action::Delete | Action::MoveFrom => Op::Delete,
        };
        let members = schema.names().map(str::to_owned).zip(row.into_iter().map(serde_json::Value::from));
        RejectedRow::new(schema, key, op, config.dialect.server(), cause)
            .with_row(serde_json::Value::Object(members.collect()).to_string())
    }
}

fn note_numbers(sequences: &mut [Sequence], line: &[u8]) {
    for sequence in sequences {
        let cell = cells(line).nth(sequence.column).flatten();
        let number = cell.and_then(|cell| text::parse_decimal(&cell, 0)).and_then(|number| i64::try_from(number).ok());
        sequence.greatest = sequence.greatest.max(number);
    }
}
