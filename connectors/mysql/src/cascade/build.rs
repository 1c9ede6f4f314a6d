//! Fills an index from one read of its table, while the log goes on.
//!
//! **Invariant.** From its start, a build journals every logged change of the table and every trigger into it. Once the
//! read has ended, it applies those that the read has not seen. The index is then exact at the log's position.
//!
//! **Crashes.** No checkpoint names a build, so it starts again.

use pipeline_api::{Result, TableId};
use pipeline_state::bytes::{Cursor, Key};

use super::index::{Index, JOURNAL, Layout, Trigger, Workspace};
use crate::catalog::{ForeignKey, Table};
use crate::snapshot::{CellRead, Piece, View};
use crate::types::cell::{self, Row};

/// This many journal entries are applied in one step.
const ENTRIES_PER_STEP: u64 = 16_000;
/// In place of a foreign key's number, this marks a logged change of the table itself.
const OWN_CHANGE: u16 = u16::MAX;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BuildStatus {
    Running,
    Exact,
    /// The build must start again.
    Failed,
}

pub struct Build {
    pub id: TableId,
    pub index: Index,
    read: CellRead,
    /// This is known once the read has begun.
    view: Option<View>,
    has_read_all: bool,
    refers_to_itself: bool,
    /// The positions of the entries that must not be applied twice, until the view has been compared with them.
    unrepeatable: Vec<u64>,
    journaled: u64,
    applied: u64,
}

impl Build {
    pub fn start(work: &mut Workspace, keys: &[ForeignKey], table: Table, layout: Layout) -> Self {
        let id = table.schema.id.clone();
        Self {
            refers_to_itself: keys.iter().any(|key| key.parent == id),
            id,
            index: Index { space: work.store.new_space(), layout },
            read: CellRead::start(work.reads.clone(), table),
            view: None,
            has_read_all: false,
            unrepeatable: Vec::new(),
            journaled: 0,
            applied: 0,
        }
    }

    pub fn note_change(&mut self, work: &mut Workspace, position: u64, rows: [Option<&Row>; 2]) -> Result<()> {
        if !self.index.layout.has_key() {
            self.note_unrepeatable(position);
        }
        self.journal(work, position, OWN_CHANGE, rows)
    }

    pub fn note_trigger(&mut self, work: &mut Workspace, position: u64, trigger: &Trigger) -> Result<()> {
        // A row that is deleted or nulled too early is put back by its own later change. One that is moved is not, and
        // neither are the rows that refer to it.
        let moves_rows = trigger.new.iter().flatten().any(Option::is_some);
        if moves_rows || self.refers_to_itself || !self.index.layout.has_key() {
            self.note_unrepeatable(position);
        }
        self.journal(work, position, trigger.key as u16, [Some(&trigger.old), trigger.new.as_ref()])
    }

    fn note_unrepeatable(&mut self, position: u64) {
        if self.view.is_none_or(|view| view.leaves_in_doubt(position)) && self.unrepeatable.last() != Some(&position) {
            self.unrepeatable.push(position);
        }
    }

    fn journal(&mut self, work: &mut Workspace, position: u64, key: u16, rows: [Option<&Row>; 2]) -> Result<()> {
        let mut entry = [&position.to_be_bytes()[..], &key.to_be_bytes()].concat();
        for row in rows {
            cell::write_row(&mut entry, row.map_or(&[], Vec::as_slice));
        }
        work.store.entries.put(&self.entry_key(self.journaled), &entry)?;
        self.journaled += 1;
        Ok(())
    }

    fn entry_key(&self, number: u64) -> Key {
        self.index.space.key(JOURNAL, &number.to_be_bytes())
    }

    /// Does a bounded amount of work. Every transaction before `cursor` must have been journaled.
    pub async fn advance(&mut self, work: &mut Workspace, keys: &[ForeignKey], cursor: u64) -> Result<BuildStatus> {
        while !self.has_read_all {
            match self.read.try_next()? {
                None => break,
                Some(Piece::Abandoned) => return Ok(BuildStatus::Failed),
                Some(Piece::Start(view)) => self.view = Some(view),
                Some(Piece::End) => self.has_read_all = true,
                Some(Piece::Rows(rows)) => {
                    for row in &rows {
                        self.index.change(work, None, Some(row)).await?;
                    }
                    break;
                }
            }
        }
        let Some(view) = self.view else { return Ok(BuildStatus::Running) };
        if self.unrepeatable.drain(..).any(|position| view.leaves_in_doubt(position)) {
            tracing::debug!("the read of {} may or may not have seen a change, so it starts again", self.id);
            return Ok(BuildStatus::Failed);
        }
        if !self.has_read_all {
            return Ok(BuildStatus::Running);
        }

        for _ in 0..ENTRIES_PER_STEP.min(self.journaled - self.applied) {
            if !self.apply_next_entry(work, keys, view).await? {
                return Ok(BuildStatus::Failed);
            }
        }
        let is_exact = self.applied == self.journaled && cursor >= view.end;
        Ok(if is_exact { BuildStatus::Exact } else { BuildStatus::Running })
    }

    /// Returns `false` if only the server can tell what the entry has done.
    async fn apply_next_entry(&mut self, work: &mut Workspace, keys: &[ForeignKey], view: View) -> Result<bool> {
        let entry_key = self.entry_key(self.applied);
        let entry = work.store.entries.get(&entry_key)?;
        work.store.entries.remove(&entry_key)?;
        self.applied += 1;

        let mut cursor = Cursor::new(&entry);
        let position = u64::from_be_bytes(cursor.array());
        let key = u16::from_be_bytes(cursor.array());
        let [old, new] = [(); 2].map(|()| Some(cell::read_row(&mut cursor)).filter(|row| !row.is_empty()));
        if position <= view.sees_through {
            return Ok(true);
        }

        if key == OWN_CHANGE {
            self.index.change(work, old.as_ref(), new.as_ref()).await?;
            return Ok(true);
        }
        self.follow(work, keys, Trigger { key: key.into(), old: old.unwrap_or_default(), new, from: Vec::new() }).await
    }

    /// Follows a trigger within the table, and returns whether it could. The indexes of its descendants are built later.
    async fn follow(&self, work: &mut Workspace, keys: &[ForeignKey], trigger: Trigger) -> Result<bool> {
        let layout = &self.index.layout;
        let mut triggers = vec![trigger];
        while let Some(trigger) = triggers.last_mut() {
            let Some((old, new)) = self.index.next_change(work, trigger).await? else {
                triggers.pop();
                continue;
            };
            if !trigger.is_predictable(keys) {
                return Ok(false);
            }
            self.index.change(work, Some(&old), new.as_ref()).await?;
            for (number, key) in keys.iter().enumerate().filter(|(_, key)| key.parent == self.id) {
                let new_values = new.as_ref().and_then(|new| layout.pick(new, &key.referenced));
                let old_values = layout.pick(&old, &key.referenced);
                triggers.extend(old_values.and_then(|old_values| Trigger::new(number, key, old_values, new_values)));
            }
        }
        Ok(true)
    }
}
