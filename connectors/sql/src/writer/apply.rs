//! Writes changes of which no two concern one row, with a few statements for each table.
//!
//! A row is updated in place, and deleted only if its key is gone, since a delete would fire the target's cascades.
//! Parents are written before their children, and deleted after them.

use std::collections::BTreeMap;

use pipeline_api::Result;
use uuid::Uuid;

use super::buffer::{Buffer, Entry};
use super::table::Table;
use super::work::Work;
use crate::dialect::{Failure, Outcome, StageLife};
use crate::groups::{Group, Layer};
use crate::inspect::has_rows;
use crate::mapping::Mapping;
use crate::statements::{ALL_ROWS, Action, REMOVES, loaded_columns, stage_columns};
use crate::target::{ForeignKey, Generation, TableName};

/// A stage that has been netted.
pub struct NetStage {
    pub name: String,
    pub life: StageLife,
    /// How many of its rows are writes, if that is known. Otherwise most of them may equal the target's.
    pub writes: Option<u64>,
    pub has_removes: bool,
}

/// By the index of their table.
pub type NetStages = BTreeMap<usize, NetStage>;

impl Work<'_> {
    /// Applies a group's buffers and empties them. Returns `false`, and changes nothing, if the server refuses.
    pub async fn apply_buffers(&mut self, group: &Group, tables: &mut [Table]) -> Result<bool> {
        let mut nets = BTreeMap::new();
        for index in group.tables().filter(|&index| !tables[index].buffer.is_empty()).collect::<Vec<_>>() {
            let table = &mut tables[index];
            let net = table.buffer.net(&table.mapping);
            let (loaded, staged): (Vec<Entry>, Vec<Entry>) = match takes_inserts_directly(table) {
                true => net.into_iter().partition(|entry| entry.action == Action::Insert),
                false => (Vec::new(), net),
            };
            if !staged.is_empty() {
                self.prepare_session_stage(table)
                    .await
                    .map_err(|error| self.config.within(error, table.id(), &table.name))?;
            }
            nets.insert(index, Net { loaded, staged });
        }
        if nets.is_empty() {
            return Ok(true);
        }

        self.begin_attempt().await?;
        let outcome = self.apply_nets(group, tables, &nets).await;
        if self.end_attempt(outcome).await?.is_err() {
            return Ok(false);
        }
        for &index in nets.keys() {
            tables[index].buffer = Buffer::default();
            tables[index].is_written = true;
        }
        Ok(true)
    }

    async fn prepare_session_stage(&mut self, table: &mut Table) -> Result<()> {
        match &table.session_stage {
            Some(stage) => self.connection.empty_stage(stage).await,
            None => {
                let name = self.config.stage_name(&format!("changes_{}", Uuid::new_v4().simple()));
                table.session_stage = Some(
                    self.connection.create_stage(&name, &stage_columns(&table.mapping), StageLife::Session).await?,
                );
                Ok(())
            }
        }
    }

    async fn apply_nets(&mut self, group: &Group, tables: &[Table], nets: &BTreeMap<usize, Net>) -> Outcome<()> {
        let mut stages = NetStages::new();
        for (&index, Net { staged, .. }) in nets {
            let table = &tables[index];
            let Some(name) = table.session_stage.clone().filter(|_| !staged.is_empty()) else { continue };
            let outcome =
                self.connection.load(&name, &loaded_columns(&table.mapping), table.buffer.stage_lines(staged)).await;
            self.of_table(table, outcome)?;
            self.connection.analyze_stage(&name).await?;
            let writes = staged.iter().filter(|entry| !entry.action.removes()).count();
            stages.insert(
                index,
                NetStage {
                    name,
                    life: StageLife::Session,
                    writes: Some(writes as u64),
                    has_removes: writes < staged.len(),
                },
            );
        }
        self.apply_stages(group, tables, &stages).await?;

        for (&index, Net { loaded, .. }) in nets.iter().filter(|(_, net)| !net.loaded.is_empty()) {
            let table = &tables[index];
            let outcome = self.load_target(&table.name, &table.mapping, table.buffer.target_lines(loaded)).await;
            self.of_table(table, outcome)?;
        }
        Ok(())
    }

    pub async fn load_target(&mut self, name: &TableName, mapping: &Mapping, lines: Vec<u8>) -> Outcome<()> {
        let columns = mapping
            .columns
            .iter()
            .map(|column| (self.dialect.identifier(&column.target.name), &column.target.ty.values));
        self.connection.load(&self.dialect.table(name), &Vec::from_iter(columns), lines).await
    }

    pub async fn apply_stages(&mut self, group: &Group, tables: &[Table], stages: &NetStages) -> Outcome<()> {
        let is_constrained = group.tables().any(|index| tables[index].is_constrained);
        if is_constrained {
            self.connection.defer_constraints(true).await?;
        }
        // Nothing refers to these rows, and their unique values may be needed.
        for (&index, stage) in
            stages.iter().filter(|(index, stage)| stage.has_removes && !tables[**index].is_referenced())
        {
            let table = &tables[index];
            self.run(table, &table.statements(self.dialect, &stage.name).delete(REMOVES, ALL_ROWS)).await?;
        }

        for layer in &group.layers {
            self.write_layer(layer, tables, stages).await?;
        }

        for layer in group.layers.iter().rev() {
            let mut removed = staged(layer, tables, stages);
            removed.retain(|(table, stage)| stage.has_removes && table.is_referenced());
            let Some((first, _)) = removed.first() else { continue };
            for (table, stage) in &removed {
                self.check_unreferenced(table, stage, ALL_ROWS, &removed).await?;
            }
            let deletes = Vec::from_iter(
                removed
                    .iter()
                    .map(|(table, stage)| table.statements(self.dialect, &stage.name).delete(REMOVES, ALL_ROWS)),
            );
            let outcome = self.connection.delete_together(&deletes).await;
            self.of_table(first, outcome)?;
        }
        if is_constrained {
            self.connection.defer_constraints(false).await?;
        }
        Ok(())
    }

    pub async fn write_layer(&mut self, layer: &Layer, tables: &[Table], stages: &NetStages) -> Outcome<()> {
        let mut written = staged(layer, tables, stages);
        written.retain(|(_, stage)| stage.writes != Some(0));
        match written[..] {
            [] => Ok(()),
            [(table, stage)] if !layer.is_cyclic => self.write_rows(table, stage, ALL_ROWS).await,
            _ => self.write_cycle(layer, tables, &written).await,
        }
    }

    /// Refuses the removes that meet a condition if the target's cascades would take a row that is to stay. `together` has
    /// the stages whose removes are applied in the same step.
    ///
    /// The rows of a table that the sink does not write go as the user has declared it, but not for a change of key.
    pub async fn check_unreferenced(
        &mut self,
        table: &Table,
        stage: &NetStage,
        rows: &str,
        together: &[(&Table, &NetStage)],
    ) -> Outcome<()> {
        let statements = table.statements(self.dialect, &stage.name);
        let has_moves = table.record.pending.as_ref().is_some_and(|pending| pending.has_moves);
        for key in table.target.references(&table.name) {
            let child_stays = together
                .iter()
                .find(|(child, stage)| child.name == key.child && stage.life == StageLife::Durable)
                .map_or(ALL_ROWS.to_owned(), |(child, stage)| {
                    child.statements(self.dialect, &stage.name).child_stays()
                });
            let (condition, change) = if self.config.writes(&key.child) {
                (child_stays.as_str(), "it is deleted")
            } else if has_moves {
                ("s.action = 'f'", "its key changes, which no update can do here")
            } else {
                continue;
            };
            if self.connection.finds(&statements.referring_row(key, &format!("{rows} AND {condition}"))).await? {
                return Err(Failure::Conflict(format!("{change}, and a row of {} still refers to it", key.child)));
            }
        }
        Ok(())
    }

    /// Updates or inserts the stage's writes that meet a condition.
    pub async fn write_rows(&mut self, table: &Table, stage: &NetStage, rows: &str) -> Outcome<()> {
        // Looking for rows in an empty table that the same statement fills may take the square of their number.
        let is_empty = rows == ALL_ROWS
            && (!table.record.has_rows || stage.writes.is_none())
            && !has_rows(self.connection, &table.target).await?;
        let updated = if is_empty { 0 } else { self.update_rows(table, stage, rows).await? };
        if stage.writes.is_none_or(|writes| updated < writes) {
            self.run(table, &table.statements(self.dialect, &stage.name).insert(rows, is_empty)).await?;
        }
        Ok(())
    }

    async fn update_rows(&mut self, table: &Table, stage: &NetStage, rows: &str) -> Outcome<u64> {
        let statements = table.statements(self.dialect, &stage.name);
        if let Some(query) = statements.changed_identity(rows)
            && self.connection.finds(&query).await?
        {
            return Err(Failure::BadRow("it changes a column that is GENERATED ALWAYS AS IDENTITY there".to_owned()));
        }
        match statements.update(rows, stage.writes.is_none()) {
            Some(update) => self.run(table, &update).await,
            None => Ok(0),
        }
    }

    /// An updated row may refer to a new one, so the inserts come first.
    async fn write_cycle(&mut self, layer: &Layer, tables: &[Table], written: &[(&Table, &NetStage)]) -> Outcome<()> {
        let dialect = self.dialect;
        let mut inserts = Vec::new();
        let mut filled = Vec::new();
        for (table, stage) in written {
            let is_empty = !has_rows(self.connection, &table.target).await?;
            inserts.push(table.statements(dialect, &stage.name).insert(ALL_ROWS, is_empty));
            if !is_empty {
                filled.push((table, stage));
            }
        }
        let own_keys = |index: &usize| {
            tables[*index].target.foreign_keys.iter().filter(|key| key.child == tables[*index].name).collect::<Vec<_>>()
        };
        let keys = Vec::from_iter(layer.tables.iter().flat_map(own_keys));
        let dangling = |key: &ForeignKey| {
            let (table, stage) = written.iter().find(|(table, _)| table.name == key.child)?;
            Some(table.statements(dialect, &stage.name).dangling_row(key))
        };
        let queries = Vec::from_iter(keys.into_iter().filter_map(dangling));
        let outcome = self.connection.insert_together(&inserts, &queries).await;
        self.of_table(written[0].0, outcome)?;

        for (table, stage) in filled {
            self.update_rows(table, &NetStage { name: stage.name.clone(), writes: None, ..**stage }, ALL_ROWS).await?;
        }
        Ok(())
    }
}

/// One table's net changes.
struct Net {
    /// These go straight into the target.
    loaded: Vec<Entry>,
    staged: Vec<Entry>,
}

/// A key that is there after all must make the load fail, so that the row is updated instead.
pub fn takes_inserts_directly(table: &Table) -> bool {
    let mapping = &table.mapping;
    !table.is_constrained
        && mapping.columns.iter().all(|column| column.target.generation != Generation::Computed)
        && (mapping.key.is_empty() || mapping.is_key_enforced(&table.target))
}

pub fn staged<'a>(layer: &Layer, tables: &'a [Table], stages: &'a NetStages) -> Vec<(&'a Table, &'a NetStage)> {
    layer.tables.iter().filter_map(|index| Some((&tables[*index], stages.get(index)?))).collect()
}
