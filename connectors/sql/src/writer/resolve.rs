//! Finds an order for staged changes that a constraint has refused, and rejects those for which there is none.
//!
//! What a replay has left is tried in ever smaller parts, again and again for as long as some part goes through.
//!
//! No row is deleted here while another refers to it. A cascade would take rows that the source still has.

use pipeline_api::{Code, Error, Result};

use super::apply::{NetStage, NetStages, staged};
use super::table::Table;
use super::work::{Refusal, Work};
use crate::dialect::{Outcome, Row};
use crate::groups::{Group, Layer};
use crate::statements::{ALL_ROWS, APPLIED, Action, REMOVES, Side, WRITES, list};

pub const PAGE_ROWS: usize = 1000;
/// After this many passes, inserting rows anew is quicker than waiting for a long chain of unique values to unwind.
const PASSES_BEFORE_REINSERTING: usize = 4;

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
    /// Returns how many rows meet the condition.
    pub async fn mark(&mut self, stage: &NetStage, rows: &str) -> Result<u64> {
        Ok(self.connection.execute(&format!("UPDATE {} s SET action = {APPLIED} WHERE {rows}", stage.name)).await?)
    }

    /// Applies the removes, or else the writes, that meet a condition.
    pub async fn apply_part(&mut self, table: &Table, stage: &NetStage, removes: bool, rows: &str) -> Outcome<()> {
        if !removes {
            return self.write_rows(table, stage, rows).await;
        }
        self.check_unreferenced(table, stage, rows, &[]).await?;
        self.run(table, &table.statements(self.dialect, &stage.name).delete(REMOVES, rows)).await.map(drop)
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
        for round in 0.. {
            // Only all changes at once get past a cycle, or a constraint that can be deferred.
            self.begin_attempt().await?;
            let outcome = self.apply_stages(group, tables, stages).await;
            if self.end_attempt(outcome).await?.is_ok() {
                return Ok(true);
            }
            if !may_wait && self.reject_orphans(tables, stages).await? {
                continue;
            }
            let has_progressed =
                self.pass(group, tables, stages, Pass { rejecting, is_backwards: round % 2 == 1 }).await?;
            if (!has_progressed || round == PASSES_BEFORE_REINSERTING) && self.reinsert(group, tables, stages).await? {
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

    /// Rejects the writes whose parent is nowhere, and returns whether there were any. One of them on a cycle would make
    /// the server refuse all rows of that cycle.
    async fn reject_orphans(&mut self, tables: &[Table], stages: &NetStages) -> Result<bool> {
        let dialect = self.dialect;
        let staged = || stages.iter().map(|(index, stage)| (&tables[*index], stage));
        let mut has_rejected = false;
        for (table, stage) in staged() {
            for key in table.target.foreign_keys.iter().filter(|key| key.child == table.name) {
                let parent = staged().find(|(parent, _)| parent.name == key.parent);
                let parent = parent.map(|(parent, stage)| parent.statements(dialect, &stage.name));
                let Some(query) = table.statements(dialect, &stage.name).orphans(key, parent) else { continue };
                loop {
                    let rows = self.connection.query(&format!("{query} LIMIT {PAGE_ROWS}")).await?;
                    let seqs = Vec::from_iter(rows.iter().filter_map(|row| number(row, 0)));
                    if seqs.is_empty() {
                        break;
                    }
                    for &seq in &seqs {
                        let cause = format!(
                            "by its foreign key on {}, it refers to a row that {} lacks",
                            key.child_columns.join(", "),
                            key.parent
                        );
                        self.reject(table, stage, seq, Refusal::Conflict(cause)).await?;
                    }
                    self.mark(stage, &format!("s.seq IN ({})", list(seqs.iter().map(i64::to_string)))).await?;
                    has_rejected = true;
                }
            }
        }
        Ok(has_rejected)
    }

    /// Rows that have exchanged their unique values can be deleted and inserted again, if nothing can refer to them, and
    /// the sink has all their values.
    async fn reinsert(&mut self, group: &Group, tables: &[Table], stages: &NetStages) -> Result<bool> {
        self.begin_attempt().await?;
        let outcome = async {
            for (table, stage) in stages.iter().map(|(index, stage)| (&tables[*index], stage)) {
                if !table.is_referenced()
                    && !table.mapping.key.is_empty()
                    && !table.mapping.leaves_columns(&table.target)
                {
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
        let children_first =
            Vec::from_iter(group.tables().rev().filter_map(|index| Some((&tables[index], stages.get(&index)?))));
        let mut has_progressed = false;
        for (table, stage) in children_first.iter().filter(|(table, _)| !table.is_referenced()) {
            has_progressed |= self.apply_in_parts(table, stage, true, pass).await?;
        }
        for layer in &group.layers {
            if layer.is_cyclic {
                has_progressed |= self.write_whole_layer(layer, tables, stages).await?;
            }
            for (table, stage) in staged(layer, tables, stages) {
                has_progressed |= self.apply_in_parts(table, stage, false, pass).await?;
            }
        }
        for (table, stage) in children_first {
            has_progressed |= self.apply_in_parts(table, stage, true, pass).await?;
        }
        Ok(has_progressed)
    }

    /// Rows that refer to each other can only be written together. Returns whether any have been.
    async fn write_whole_layer(&mut self, layer: &Layer, tables: &[Table], stages: &NetStages) -> Result<bool> {
        self.begin_attempt().await?;
        let outcome = self.write_layer(layer, tables, stages).await;
        let mut marked = 0;
        if self.end_attempt(outcome).await?.is_ok() {
            for (_, stage) in staged(layer, tables, stages) {
                marked += self.mark(stage, WRITES).await?;
            }
        }
        Ok(marked > 0)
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

pub fn number(row: &Row, index: usize) -> Option<i64> {
    row.get(index)?.as_ref()?.parse().ok()
}

pub fn bad_stage(stage: &str) -> Error {
    Error::new(Code::DestinationDamaged, format!("someone has changed the sink's own table {stage}"))
        .with_fix("drop it, and run with `--on-edit copy`")
}
