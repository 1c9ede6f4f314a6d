//! Applies the durable stages of a group to its targets, all or nothing.

use pipeline_api::{Code, CommitPoint, Error, Result};

use super::apply::{NetStage, NetStages};
use super::table::Table;
use super::work::Work;
use crate::dialect::{Outcome, StageLife};
use crate::groups::Group;
use crate::records::Cut;
use crate::statements::{APPLIED, Side, WRITES, any_of};

/// How hard a publication tries.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// It gives up at the first refusal, and so rejects no row.
    Quick,
    Full,
}

impl Work<'_> {
    /// The group's buffers must be empty.
    pub async fn publish_if_ready(
        &mut self,
        group: &Group,
        tables: &mut [Table],
        point: CommitPoint,
        effort: Effort,
    ) -> Result<()> {
        if group.tables().any(|index| tables[index].is_held(point)) {
            return Ok(());
        }
        let mut stages = NetStages::new();
        for index in group.tables() {
            if tables[index].record.pending.is_some() {
                let name = self.open_stage(&mut tables[index]).await?;
                stages.insert(index, NetStage { name, life: StageLife::Durable, writes: None, has_removes: true });
            }
        }
        if stages.is_empty() {
            return Ok(());
        }

        // The row that a change needs may be one that a snapshot has yet to bring.
        let may_wait = point.is_copying && group.tables().any(|index| tables[index].is_constrained);
        self.connection.execute("SAVEPOINT publication").await?;
        let is_published = self.publish(group, tables, &stages, effort, may_wait).await?;
        if !is_published {
            self.connection.execute("ROLLBACK TO SAVEPOINT publication").await?;
        }
        self.connection.execute("RELEASE SAVEPOINT publication").await?;

        for (index, stage) in stages {
            let table = &mut tables[index];
            if is_published {
                table.record.pending = None;
                table.is_written = true;
                self.spent_stages.push(stage.name);
            } else if effort == Effort::Full {
                table.pending().awaits_copy = true;
            }
        }
        Ok(())
    }

    async fn publish(
        &mut self,
        group: &Group,
        tables: &[Table],
        stages: &NetStages,
        effort: Effort,
        may_wait: bool,
    ) -> Result<bool> {
        let pending =
            || stages.keys().filter_map(|&index| Some((&tables[index], tables[index].record.pending.as_ref()?)));
        let is_history = pending().all(|(_, pending)| pending.is_history);
        let needs_replay = is_history && pending().any(|(table, pending)| pending.has_moves && table.is_referenced());
        for (&index, stage) in stages {
            self.connection.analyze_stage(&stage.name).await?;
            // A replay needs every change of a key.
            if !is_history || tables[index].mapping.key.is_empty() {
                self.net(&tables[index], &stage.name).await?;
            }
        }

        if !needs_replay {
            self.begin_attempt().await?;
            let outcome = async {
                if is_history {
                    self.net_keyed(tables, stages).await?;
                }
                self.apply_stages(group, tables, stages).await
            };
            let outcome = outcome.await;
            if self.end_attempt(outcome).await?.is_ok() {
                return Ok(true);
            }
        }
        if effort == Effort::Quick {
            return Ok(false);
        }

        self.check_unaltered(&Vec::from_iter(group.tables().map(|index| &tables[index]))).await?;
        for stage in pending().filter_map(|(_, pending)| pending.stage.as_ref()) {
            self.connection.index_stage(&self.config.stage_name(&stage.name)).await?;
        }
        if is_history {
            self.replay(tables, stages).await?;
            self.net_keyed(tables, stages).await?;
        }
        self.resolve(group, tables, stages, may_wait).await
    }

    async fn net_keyed(&mut self, tables: &[Table], stages: &NetStages) -> Outcome<()> {
        for (&index, stage) in stages.iter().filter(|(index, _)| !tables[**index].mapping.key.is_empty()) {
            self.net(&tables[index], &stage.name).await?;
        }
        Ok(())
    }

    /// Leaves a stage no two changes of one row, and gives it the deletes that its cuts call for.
    async fn net(&mut self, table: &Table, stage: &str) -> Result<()> {
        let Some(pending) = &table.record.pending else { return Ok(()) };
        let statements = table.statements(self.dialect, stage);
        let mut old_rows = Vec::new();
        let mut staged_rows = Vec::new();
        for Cut { sweep, after } in &pending.cuts {
            let untold = || {
                let message = "the rows of one partition or origin cannot be told, since a column of theirs has another kind of type there";
                Error::new(Code::UnsupportedTable, message)
                    .with_fix("give that column the kind of type that the source has")
            };
            let swept = |side| {
                statements.sweeps(sweep, side).ok_or_else(|| self.config.within(untold(), table.id(), &table.name))
            };
            old_rows.push(swept(Side::Target)?);
            staged_rows.push(format!("(s.seq <= {after} AND {})", swept(Side::Stage("s"))?));
        }
        let has_cuts = !pending.cuts.is_empty();
        let old_rows = any_of(old_rows);
        let staged_rows = any_of(staged_rows);

        let steps = match (has_cuts, table.mapping.key.is_empty()) {
            (false, _) if !pending.has_repeats => Vec::new(),
            (false, _) => vec![statements.net()],
            (true, true) => vec![
                self.dialect.delete_join(&table.target.own_rows, "(SELECT 1) one", &old_rows),
                format!("UPDATE {stage} s SET action = {APPLIED} WHERE {staged_rows}"),
                statements.net(),
            ],
            (true, false) => vec![
                statements.stage_deletes(&old_rows),
                statements.net(),
                format!("UPDATE {stage} s SET action = 'd' WHERE {WRITES} AND {staged_rows}"),
            ],
        };
        for sql in steps {
            self.run(table, &sql).await.map_err(|failure| self.place(failure.into(), table))?;
        }
        if has_cuts {
            self.connection.analyze_stage(stage).await?;
        }
        Ok(())
    }

    /// Says of which table an error is, unless it says so already.
    pub fn place(&self, error: Error, table: &Table) -> Error {
        if error.table().is_some() { error } else { self.config.within(error, table.id(), &table.name) }
    }
}
