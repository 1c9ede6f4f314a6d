//! Finds an order for staged changes that a constraint has refused, and rejects those for which there is none.
//!
//! Changes from the log are first replayed one by one, as the source made them. Whatever is left is tried in ever smaller
//! parts, again and again for as long as some part goes through.
//!
//! No row is deleted here while another refers to it. A cascade would take rows that the source still has.

use std::collections::VecDeque;

use pipeline_api::{Code, Error, Result};

use super::apply::{NetStage, NetStages};
use super::table::Table;
use super::work::{Refusal, Work};
use crate::dialect::{Failure, Outcome, Row};
use crate::groups::Group;
use crate::statements::{ALL_ROWS, APPLIED, Action, REMOVES, Side, WRITES, list};

const PAGE_ROWS: usize = 1000;
/// After this many passes, inserting rows anew is quicker than waiting for a long chain of unique values to unwind.
const PASSES_BEFORE_REINSERTING: usize = 4;

#[derive(Clone, Copy)]
struct Step {
    seq: i64,
    action: Action,
    log_order: i64,
}

/// Reads one stage in its order.
struct Cursor<'a> {
    table: &'a Table,
    stage: &'a NetStage,
    page: VecDeque<Step>,
    last_seq: i64,
    applied: Vec<i64>,
}

/// What a pass does with a single row that the server refuses.
#[derive(Clone, Copy, PartialEq)]
enum Rejecting {
    Nothing,
    BadRows,
    All,
}

#[derive(Clone, Copy)]
struct Pass {
    rejecting: Rejecting,
    is_backwards: bool,
}

impl Work<'_> {
    /// Applies each change that can be applied in its turn, and marks it.
    pub async fn replay(&mut self, tables: &[Table], stages: &NetStages) -> Result<()> {
        let cursor = |(index, stage): (&usize, _)| Cursor {
            table: &tables[*index],
            stage,
            page: VecDeque::new(),
            last_seq: 0,
            applied: Vec::new(),
        };
        let mut cursors = Vec::from_iter(stages.iter().map(cursor));
        for cursor in &mut cursors {
            self.turn_page(cursor).await?;
        }

        let next_order = |cursor: &&mut Cursor| cursor.page.front().map(|step| step.log_order);
        while let Some(cursor) = cursors.iter_mut().filter(|cursor| !cursor.page.is_empty()).min_by_key(next_order) {
            let Some(step) = self.next_step(cursor).await? else { continue };
            let is_move = step.action == Action::MoveFrom
                && cursor.page.front().is_some_and(|next| next.action == Action::MoveTo && next.seq == step.seq + 1);
            let moving =
                cursor.table.statements(self.dialect, &cursor.stage.name).move_key(step.seq).filter(|_| is_move);

            let mut seqs = vec![step.seq];
            self.begin_attempt().await?;
            let outcome = match moving {
                Some(moving) => {
                    seqs.extend(self.next_step(cursor).await?.map(|next| next.seq));
                    self.move_row(cursor, &moving, step.seq + 1).await
                }
                None => {
                    self.apply_part(cursor.table, cursor.stage, step.action.removes(), &format!("s.seq = {}", step.seq))
                        .await
                }
            };
            if self.end_attempt(outcome).await?.is_ok() {
                cursor.applied.extend(seqs);
            }
            if cursor.applied.len() >= PAGE_ROWS {
                self.mark_applied(cursor).await?;
            }
        }
        for cursor in &mut cursors {
            self.mark_applied(cursor).await?;
        }
        Ok(())
    }

    /// A cascade may have moved the row already, or the target may never have had it.
    async fn move_row(&mut self, cursor: &Cursor<'_>, moving: &str, new_seq: i64) -> Outcome<()> {
        if self.run(cursor.table, moving).await? == 0 {
            self.write_rows(cursor.table, cursor.stage, &format!("s.seq = {new_seq}")).await?;
        }
        Ok(())
    }

    async fn next_step(&mut self, cursor: &mut Cursor<'_>) -> Result<Option<Step>> {
        let step = cursor.page.pop_front();
        if cursor.page.is_empty() {
            self.turn_page(cursor).await?;
        }
        Ok(step)
    }

    async fn turn_page(&mut self, cursor: &mut Cursor<'_>) -> Result<()> {
        let Cursor { stage, last_seq, .. } = cursor;
        let query = format!(
            "SELECT seq, action, log_order FROM {} WHERE seq > {last_seq} ORDER BY seq LIMIT {PAGE_ROWS}",
            stage.name
        );
        for row in self.connection.query(&query).await? {
            let action = row.get(1).and_then(|letter| Action::parse(letter.as_deref()?));
            let Some(((seq, action), log_order)) = number(&row, 0).zip(action).zip(number(&row, 2)) else {
                return Err(bad_stage(&stage.name));
            };
            cursor.page.push_back(Step { seq, action, log_order });
            *last_seq = seq;
        }
        Ok(())
    }

    async fn mark_applied(&mut self, cursor: &mut Cursor<'_>) -> Result<()> {
        if !cursor.applied.is_empty() {
            let seqs = list(cursor.applied.drain(..).map(|seq| seq.to_string()));
            self.mark(cursor.stage, &format!("s.seq IN ({seqs})")).await?;
        }
        Ok(())
    }

    async fn mark(&mut self, stage: &NetStage, rows: &str) -> Result<()> {
        self.connection.execute(&format!("UPDATE {} s SET action = {APPLIED} WHERE {rows}", stage.name)).await?;
        Ok(())
    }

    /// Applies the removes, or else the writes, that meet a condition.
    async fn apply_part(&mut self, table: &Table, stage: &NetStage, removes: bool, rows: &str) -> Outcome<()> {
        if !removes {
            return self.write_rows(table, stage, rows).await;
        }
        let statements = table.statements(self.dialect, &stage.name);
        for key in table.target.references(&table.name).filter(|key| self.config.writes(&key.child)) {
            if self.connection.finds(&statements.referring_row(key, rows)).await? {
                return Err(Failure::Conflict(format!("it is deleted, and a row of {} still refers to it", key.child)));
            }
        }
        self.run(table, &statements.delete(REMOVES, rows)).await.map(drop)
    }

    /// Applies what is left in netted stages. With `may_wait`, it returns `false` instead of rejecting any row.
    pub async fn resolve(
        &mut self,
        group: &Group,
        tables: &[Table],
        stages: &NetStages,
        may_wait: bool,
    ) -> Result<bool> {
        let rejecting = if may_wait { Rejecting::Nothing } else { Rejecting::BadRows };
        for number in 0.. {
            // Only all changes at once get past a cycle, or a constraint that can be deferred.
            self.begin_attempt().await?;
            let outcome = self.apply_stages(group, tables, stages).await;
            if self.end_attempt(outcome).await?.is_ok() {
                return Ok(true);
            }
            let has_progressed =
                self.pass(group, tables, stages, Pass { rejecting, is_backwards: number % 2 == 1 }).await?;
            if (!has_progressed || number == PASSES_BEFORE_REINSERTING) && self.reinsert(group, tables, stages).await? {
                return Ok(true);
            }
            if !has_progressed {
                break;
            }
        }
        if !may_wait {
            self.pass(group, tables, stages, Pass { rejecting: Rejecting::All, is_backwards: false }).await?;
        }
        Ok(!may_wait)
    }

    /// Rows that have exchanged their unique values can be deleted and inserted again, if nothing can refer to them.
    async fn reinsert(&mut self, group: &Group, tables: &[Table], stages: &NetStages) -> Result<bool> {
        self.begin_attempt().await?;
        let outcome = async {
            for (table, stage) in stages.iter().map(|(index, stage)| (&tables[*index], stage)) {
                if !table.is_referenced() && !table.mapping.key.is_empty() {
                    self.run(table, &table.statements(self.dialect, &stage.name).delete(WRITES, ALL_ROWS)).await?;
                }
            }
            self.apply_stages(group, tables, stages).await
        };
        let outcome = outcome.await;
        Ok(self.end_attempt(outcome).await?.is_ok())
    }

    /// Tries every change that is left. Returns whether any has been applied or rejected.
    async fn pass(&mut self, group: &Group, tables: &[Table], stages: &NetStages, pass: Pass) -> Result<bool> {
        let staged = || group.tables().filter_map(|index| Some((&tables[index], stages.get(&index)?)));
        let removes = || staged().rev().map(|(table, stage)| (table, stage, true));
        let early_removes = removes().filter(|(table, ..)| !table.is_referenced());
        let writes = staged().map(|(table, stage)| (table, stage, false));

        let mut has_progressed = false;
        for (table, stage, removes) in Vec::from_iter(early_removes.chain(writes).chain(removes())) {
            has_progressed |= self.apply_in_parts(table, stage, removes, pass).await?;
        }
        Ok(has_progressed)
    }

    async fn apply_in_parts(&mut self, table: &Table, stage: &NetStage, removes: bool, pass: Pass) -> Result<bool> {
        let which = if removes { REMOVES } else { WRITES };
        let mut has_progressed = false;
        let mut ranges = vec![(i64::MIN + 1, i64::MAX)];
        while let Some((from, to)) = ranges.pop() {
            let rows = format!("s.seq BETWEEN {from} AND {to}");
            let ends = self
                .connection
                .query(&format!("SELECT MIN(s.seq), MAX(s.seq) FROM {} s WHERE {which} AND {rows}", stage.name))
                .await?;
            let Some((first, last)) = ends.first().and_then(|ends| number(ends, 0).zip(number(ends, 1))) else {
                continue;
            };

            self.begin_attempt().await?;
            let outcome = self.apply_part(table, stage, removes, &rows).await;
            match self.end_attempt(outcome).await? {
                Ok(()) => {}
                Err(_) if first < last => {
                    let middle = first + (last - first) / 2;
                    let halves = [(middle + 1, last), (first, middle)];
                    ranges.extend(if pass.is_backwards { [halves[1], halves[0]] } else { halves });
                    continue;
                }
                Err(refusal @ Refusal::BadRow(_)) if pass.rejecting != Rejecting::Nothing => {
                    self.reject(table, stage, first, refusal).await?
                }
                Err(refusal) if pass.rejecting == Rejecting::All => self.reject(table, stage, first, refusal).await?,
                Err(_) => continue,
            }
            self.mark(stage, &format!("{which} AND {rows}")).await?;
            has_progressed = true;
        }
        Ok(has_progressed)
    }

    async fn reject(&mut self, table: &Table, stage: &NetStage, seq: i64, refusal: Refusal) -> Result<()> {
        let statements = table.statements(self.dialect, &stage.name);
        let values = list(table.mapping.columns.iter().map(|column| statements.value(Side::Stage("s"), column)));
        let query = format!("SELECT {values}, s.action FROM {} s WHERE s.seq = {seq}", stage.name);
        let mut row = self.connection.query(&query).await?.pop().unwrap_or_default();
        let action =
            row.pop().flatten().and_then(|letter| Action::parse(&letter)).ok_or_else(|| bad_stage(&stage.name))?;
        self.rejections.push(table.rejected_row(self.config, row, action, refusal.into_cause()))
    }
}

fn number(row: &Row, index: usize) -> Option<i64> {
    row.get(index)?.as_ref()?.parse().ok()
}

fn bad_stage(stage: &str) -> Error {
    Error::new(Code::DestinationDamaged, format!("someone has changed the sink's own table {stage}"))
        .with_fix("drop it, and run with `--on-edit copy`")
}
