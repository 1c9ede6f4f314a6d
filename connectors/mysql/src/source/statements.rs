//! Applies a logged statement to the captured tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{Code, Error, Event, Output, Result, TableId};
use pipeline_cdc::{Purpose, SKIP_LOG};

use crate::binlog::events::Statement;
use crate::binlog::rows::Stamp;
use crate::catalog::table::Table;
use crate::ddl::parser::{self as ddl, Alteration, RowEffect};
use crate::source::capture::Capture;
use crate::source::evolve;

/// The table of which this is the working copy, as gh-ost and pt-online-schema-change name it.
fn migrated_table(id: &TableId) -> Option<TableId> {
    let name = id.name().strip_prefix('_')?;
    let name = name.strip_suffix("_gho").or(name.strip_suffix("_new"))?;
    Some(TableId::new(id.namespace().iter().map(String::as_str).chain([name])))
}

impl Capture {
    /// The captured table that a statement at `position` means by `id`, unless its copy already holds that statement.
    fn affected(&self, id: &TableId, position: u64) -> Option<Arc<Table>> {
        let is_same =
            |other: &&TableId| self.folds_case && other.to_string().to_lowercase() == id.to_string().to_lowercase();
        let collector = self.tables.get(id).or_else(|| self.tables.get(self.tables.keys().find(is_same)?))?;
        (collector.table.since < position).then(|| collector.table.clone())
    }

    pub async fn take_statement(
        &mut self,
        statement: &Statement<'_>,
        stamp: Stamp,
        output: &mut dyn Output,
    ) -> Result<()> {
        let effects = ddl::effects(&String::from_utf8_lossy(statement.text), &statement.database, statement.is_strict);
        if effects.iter().any(|effect| !matches!(effect, RowEffect::Write(_))) {
            self.flush(output).await?;
            if std::str::from_utf8(statement.text).is_err() {
                let ids: Vec<TableId> = self.tables.keys().filter(|id| !id.to_string().is_ascii()).cloned().collect();
                self.distrust(&ids, stamp, "a statement that is not in UTF-8 may have changed it")?;
            }
        }
        for effect in effects {
            self.take_effect(effect, stamp, output).await?;
        }
        Ok(())
    }

    /// Has these tables copied again. Their collected rows must have been emitted.
    pub fn distrust(&mut self, ids: &[TableId], stamp: Stamp, reason: &str) -> Result<()> {
        for old in ids.iter().filter_map(|id| self.affected(id, stamp.position)).collect::<Vec<_>>() {
            let mut table = (*old).clone();
            table.needs_copy(Purpose::Repair, reason);
            self.apply(&old, table)?;
        }
        Ok(())
    }

    async fn take_effect(&mut self, effect: RowEffect, stamp: Stamp, output: &mut dyn Output) -> Result<()> {
        let position = stamp.position;
        match effect {
            RowEffect::Create(id) => {
                self.wants_survey |= self.config.captures(&id) && !self.tables.contains_key(&id);
                self.track_migration(&id, position, |migration| *migration = Some(Vec::new()));
            }
            RowEffect::Alter(id, alterations) => match self.affected(&id, position) {
                Some(old) => self.apply(&old, evolve::altered(&old, &alterations))?,
                None => {
                    self.wants_survey |= self.config.captures(&id);
                    self.track_migration(&id, position, |migration| {
                        migration.iter_mut().for_each(|all| all.push(alterations.clone()))
                    });
                }
            },
            RowEffect::Rename(pairs) => self.rename(pairs, position, output).await?,
            RowEffect::Truncate(id) => {
                if let Some(table) = self.affected(&id, position) {
                    self.snapshot
                        .absorb(Event::Truncate { schema: table.schema.clone(), time: stamp.time }, output)
                        .await?;
                }
            }
            RowEffect::Drop(id) => self.drop_table(&id, position, output).await?,
            RowEffect::DropDatabase(name) => {
                for id in self.tables.keys().map(|id| TableId::new([name.as_str(), id.name()])).collect::<Vec<_>>() {
                    self.drop_table(&id, position, output).await?;
                }
            }
            RowEffect::Write(id) if self.affected(&id, position).is_some() => {
                return Err(Error::new(Code::UnsupportedChange, format!(
                    "a change to {id} was logged as a statement, without its rows. Set binlog_format = ROW in every session; then {SKIP_LOG}"
                )));
            }
            RowEffect::Write(_) => self.warn_once(
                "a session logs statements instead of rows. What they change through views, triggers or functions is not captured".to_owned(),
            ),
        }
        Ok(())
    }

    async fn drop_table(&mut self, id: &TableId, position: u64, output: &mut dyn Output) -> Result<()> {
        self.wants_survey |= self.config.captures(id);
        let Some(table) = self.affected(id, position) else { return Ok(()) };
        self.retire(&table);
        output.emit(Event::Dropped(table.schema.clone())).await
    }

    fn track_migration(
        &mut self,
        working_copy: &TableId,
        position: u64,
        change: impl FnOnce(&mut Option<Vec<Vec<Alteration>>>),
    ) {
        if let Some(old) = migrated_table(working_copy).and_then(|id| self.affected(&id, position)) {
            let mut table = (*old).clone();
            change(&mut table.migration);
            self.insert(table);
        }
    }

    async fn rename(&mut self, pairs: Vec<(TableId, TableId)>, position: u64, output: &mut dyn Output) -> Result<()> {
        // Which table each name ends up with, by that table's name before.
        let mut holders: BTreeMap<TableId, Option<TableId>> = BTreeMap::new();
        for (from, to) in pairs {
            let holder = holders.insert(from.clone(), None).unwrap_or(Some(from));
            holders.insert(to, holder);
        }
        let identities: BTreeMap<TableId, u64> = (holders.values().flatten())
            .filter_map(|holder| Some((holder.clone(), self.affected(holder, position)?.identity())))
            .collect();
        let mut new_names: BTreeMap<TableId, TableId> =
            holders.iter().filter_map(|(name, holder)| Some((holder.clone()?, name.clone()))).collect();
        for (id, holder) in holders {
            self.wants_survey |= self.config.captures(&id);
            let Some(old) = self.affected(&id, position) else { continue };
            let mut table = Table { migration: None, ..(*old).clone() };
            match (holder, &old.migration) {
                (None, _) => {
                    table.renamed_to = new_names.remove(&id);
                    self.retire(&table);
                    let is_copied = |to: &TableId| self.config.capture.selects(to) && self.config.startup.copies();
                    if let Some(to) = table.renamed_to.filter(is_copied) {
                        output.emit(Event::Renamed { schema: table.schema, to }).await?;
                    }
                    continue;
                }
                (Some(holder), _) if holder == id => continue,
                // The working copy has the same rows, so the swap is the ALTER that was run on it.
                (Some(holder), Some(statements)) if migrated_table(&holder) == Some(id) && !statements.is_empty() => {
                    // Those tools copy with INSERT IGNORE, which cuts values to fit and leaves duplicates out.
                    if statements
                        .iter()
                        .flatten()
                        .any(|alteration| matches!(alteration, Alteration::Retype { .. } | Alteration::AddUniqueKey))
                    {
                        table.needs_copy(Purpose::Repair, "an online migration may have changed its rows");
                    }
                    table = statements.iter().fold(table, |table, alterations| evolve::altered(&table, alterations));
                }
                (Some(holder), _) => {
                    let known = identities.get(&holder).copied();
                    table.successor = known.unwrap_or_else(|| Table::new_identity(&old.schema.id, position));
                    table.needs_copy(Purpose::Repair, "another table has taken its name");
                }
            }
            self.apply(&old, table)?;
        }
        Ok(())
    }
}
