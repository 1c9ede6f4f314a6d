//! Applies staged changes one by one, in the order in which the source made them.

use std::collections::VecDeque;

use pipeline_api::{Code, Result};

use super::apply::{NetStage, NetStages};
use super::resolve::{PAGE_ROWS, bad_stage, number};
use super::table::Table;
use super::work::Work;
use crate::dialect::{Failure, Outcome};
use crate::statements::{Action, list};

/// Any further ones wait until the replay has ended.
const MOST_POSTPONED_DELETES: usize = 100_000;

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

/// A delete that has been refused. The log has a parent's delete before the changes that its cascade has made.
struct Postponed {
    cursor: usize,
    seq: i64,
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

        let mut postponed = Vec::<Postponed>::new();
        let mut has_postponed = vec![false; cursors.len()];
        while let Some(index) = earliest(&cursors) {
            let Some(step) = self.next_step(&mut cursors[index]).await? else { continue };
            // This change may need the deleted row's unique values, or bring its key back.
            if step.action != Action::Delete && has_postponed[index] {
                has_postponed.fill(false);
                for Postponed { cursor, seq } in std::mem::take(&mut postponed).into_iter().rev() {
                    self.retry_delete(&mut cursors[cursor], seq).await?;
                }
            }

            let cursor = &mut cursors[index];
            let is_move = step.action == Action::MoveFrom
                && cursor.page.front().is_some_and(|next| next.action == Action::MoveTo && next.seq == step.seq + 1);

            let mut seqs = vec![step.seq];
            self.begin_attempt().await?;
            let outcome = if is_move {
                seqs.extend(self.next_step(cursor).await?.map(|next| next.seq));
                self.move_row(cursor, step.seq).await
            } else {
                let row = format!("s.seq = {}", step.seq);
                self.apply_part(cursor.table, cursor.stage, step.action.removes(), &row).await
            };
            if self.end_attempt(outcome).await?.is_ok() {
                cursor.applied.extend(seqs);
            } else if step.action == Action::Delete && postponed.len() < MOST_POSTPONED_DELETES {
                postponed.push(Postponed { cursor: index, seq: step.seq });
                has_postponed[index] = true;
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

    async fn retry_delete(&mut self, cursor: &mut Cursor<'_>, seq: i64) -> Result<()> {
        self.begin_attempt().await?;
        let outcome = self.apply_part(cursor.table, cursor.stage, true, &format!("s.seq = {seq}")).await;
        if self.end_attempt(outcome).await?.is_ok() {
            cursor.applied.push(seq);
        }
        Ok(())
    }

    /// No update may set a column that is `GENERATED ALWAYS`, so that is switched off for this statement. No reader sees
    /// it so, since the transaction holds the table's lock.
    async fn move_row(&mut self, cursor: &Cursor<'_>, old_seq: i64) -> Outcome<()> {
        let Cursor { table, stage, .. } = *cursor;
        let statements = table.statements(self.dialect, &stage.name);
        if let Some(alter) = statements.generate_identities("BY DEFAULT") {
            self.run(table, &alter).await.map_err(|failure| match failure {
                // The row is then deleted and inserted, if its constraints allow that.
                Failure::Other(error) if error.code() == Code::PermissionDenied => {
                    Failure::Conflict(error.message().to_string())
                }
                failure => failure,
            })?;
        }
        let moved = self.run(table, &statements.move_key(old_seq)).await?;
        if let Some(alter) = statements.generate_identities("ALWAYS") {
            self.run(table, &alter).await?;
        }
        // A cascade may have moved the row already, or the target may never have had it.
        if moved == 0 {
            self.write_rows(table, stage, &format!("s.seq = {}", old_seq + 1)).await?;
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
}

/// The cursor whose next change came first.
fn earliest(cursors: &[Cursor]) -> Option<usize> {
    let orders = cursors.iter().enumerate().filter_map(|(index, cursor)| Some((cursor.page.front()?.log_order, index)));
    orders.min().map(|(_, index)| index)
}
