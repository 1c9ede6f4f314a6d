//! Fills the durable stages, in which changes wait until they can be published.

use pipeline_api::Result;
use uuid::Uuid;

use super::buffer::Buffer;
use super::table::Table;
use super::work::Work;
use crate::dialect::StageLife;
use crate::line::cells;
use crate::mapping::Mapping;
use crate::records::{Records, Stage};
use crate::statements::{loaded_columns, stage_columns};

pub fn column_types(mapping: &Mapping) -> Vec<(u32, String)> {
    mapping.columns.iter().map(|column| (column.planned.id, column.target.ty.base.clone())).collect()
}

impl Work<'_> {
    pub fn stage_table(&self, stage: &Stage) -> String {
        self.dialect.table(&self.config.stage_name(&stage.name))
    }

    /// Each stage has a new name, so that an instance which has been replaced can harm none of its successor's.
    pub async fn create_stage(&mut self, table: &Table) -> Result<Stage> {
        let name = format!("{}{}", Records::stage_prefix(&self.config.writer()), Uuid::new_v4().simple());
        let created = self
            .connection
            .create_stage(&self.config.stage_name(&name), &stage_columns(&table.mapping), StageLife::Durable)
            .await;
        created.map_err(|error| self.config.within(error, table.id(), &table.name))?;
        tracing::debug!("the changes of {} wait in {name}", table.name);
        Ok(Stage { name, columns: column_types(&table.mapping) })
    }

    /// Returns how statements name the table's stage, which it creates if need be.
    pub async fn open_stage(&mut self, table: &mut Table) -> Result<String> {
        let stage = match table.record.stage() {
            Some(stage) => stage.clone(),
            None => self.create_stage(table).await?,
        };
        let name = self.stage_table(&stage);
        table.pending().stage = Some(stage);
        Ok(name)
    }

    /// Moves every buffered change to the stage. A row that the stage's types refuse is rejected.
    pub async fn stage_buffer(&mut self, table: &mut Table) -> Result<()> {
        if table.buffer.is_empty() {
            return Ok(());
        }
        let stage = self.open_stage(table).await?;
        let buffer = std::mem::take(&mut table.buffer);
        let pending = table.pending();
        pending.is_history &= !buffer.has_reads;
        pending.has_repeats |= !buffer.has_only_inserts();
        pending.has_moves |= buffer.has_moves();
        self.load_all(table, &stage, &buffer).await
    }

    async fn load_all(&mut self, table: &Table, stage: &str, buffer: &Buffer) -> Result<()> {
        let columns = loaded_columns(&table.mapping);
        let mut parts = vec![buffer.entries()];
        while let Some(entries) = parts.pop() {
            self.begin_attempt().await?;
            let outcome = self.connection.load(stage, &columns, buffer.stage_lines(entries)).await;
            let Err(refusal) = self.end_attempt(self.of_table(table, outcome)).await? else { continue };
            if let [entry] = entries {
                let row =
                    cells(buffer.line(entry)).map(|cell| cell.map(|cell| String::from_utf8_lossy(&cell).into_owned()));
                self.rejections.push(table.rejected_row(
                    self.config,
                    row.collect(),
                    entry.action,
                    refusal.into_cause(),
                ))?;
            } else {
                let (first, second) = entries.split_at(entries.len() / 2);
                parts.extend([second, first]);
            }
        }
        Ok(())
    }
}
