//! Applies a logged statement to the captured tables.

use std::sync::Arc;

use pipeline_api::{Code, Error, Event, Output, Result, TableId};
use pipeline_cdc::{ExistingRows, Purpose, SKIP_LOG};

use super::capture::Capture;
use super::evolve;
use super::renames::{self, NameChange};
use super::schemas::SchemaTracker;
use crate::binlog::ChangeOrigin;
use crate::binlog::events::Statement;
use crate::cascade::Cascades;
use crate::catalog::Table;
use crate::config::is_system_table;
use crate::ddl::{self, Alteration, RowEffect};
use crate::store::Store;

/// The tables as the statements of one transaction find them.
pub struct StatementContext<'a> {
    pub tracker: &'a mut SchemaTracker,
    pub cascades: &'a mut Cascades,
    pub store: &'a mut Store,
    pub capture: &'a mut Capture,
    pub output: &'a mut dyn Output,
    pub origin: ChangeOrigin,
}

impl StatementContext<'_> {
    pub async fn apply(&mut self, statement: &Statement<'_>) -> Result<()> {
        let effects = ddl::effects(&String::from_utf8_lossy(statement.text), &statement.database, statement.mode);
        if effects.iter().any(|effect| !matches!(effect, RowEffect::Write(_))) {
            self.capture.flush(self.output).await?;
            if std::str::from_utf8(statement.text).is_err() {
                let mut ids = self.captured_ids();
                ids.retain(|id| !id.to_string().is_ascii());
                self.require_resnapshots(&ids, "a statement that is not in UTF-8 may have changed it").await?;
            }
        }
        let may_write_indirectly = may_write_indirectly(&effects, statement);
        for effect in effects {
            let ignores_case = self.tracker.dialect.ignores_case_of_tables;
            self.tracker.wants_review |= self.cascades.note_statement(self.store, &effect, ignores_case);
            self.apply_effect(effect).await?;
        }
        if may_write_indirectly { self.refuse_indirect_write(statement) } else { Ok(()) }
    }

    /// Makes the next review take a re-snapshot of each of these tables.
    pub async fn require_resnapshots(&mut self, ids: &[TableId], reason: &str) -> Result<()> {
        self.capture.flush(self.output).await?;
        ids.iter().for_each(|id| self.cascades.distrust(self.store, id));
        let affected: Vec<_> = ids.iter().filter_map(|id| self.affected(id)).collect();
        for old in affected {
            let mut table = (*old).clone();
            table.require_resnapshot(Purpose::Repair, reason);
            self.tracker.replace_table(&old, table, self.capture)?;
        }
        Ok(())
    }

    fn captured_ids(&self) -> Vec<TableId> {
        self.capture.tables().map(|table| table.schema.id.clone()).collect()
    }

    /// The captured table that the statement means by `id`, unless its snapshot already holds the statement.
    fn affected(&self, id: &TableId) -> Option<Arc<Table>> {
        let table = match self.capture.table(id) {
            Some(table) => table,
            None if self.tracker.dialect.ignores_case_of_tables => {
                let name = id.to_string().to_lowercase();
                self.capture.tables().find(|table| table.schema.id.to_string().to_lowercase() == name)?
            }
            None => return None,
        };
        (table.since < self.origin.position).then(|| table.clone())
    }

    fn review_if_selected(&mut self, id: &TableId) {
        if self.tracker.config.captures(id) {
            self.tracker.wants_review = true;
        }
    }

    async fn apply_effect(&mut self, effect: RowEffect) -> Result<()> {
        match effect {
            RowEffect::Create(id) => self.create_table(&id),
            RowEffect::Alter(id, alterations) => self.alter_table(&id, alterations).await?,
            RowEffect::Rename(pairs) => self.rename_tables(renames::net_changes(pairs)).await?,
            RowEffect::Truncate(id) => self.truncate_table(&id).await?,
            RowEffect::Drop(id) => self.drop_table(&id).await?,
            RowEffect::DropDatabase(database) => {
                for id in self.captured_ids() {
                    self.drop_table(&TableId::new([database.as_str(), id.name()])).await?;
                }
            }
            RowEffect::Write(id) => self.refuse_write(&id)?,
        }
        Ok(())
    }

    fn create_table(&mut self, id: &TableId) {
        if self.capture.table(id).is_none() {
            self.review_if_selected(id);
        }
        if let Some(mut original) = self.migrated_table(id) {
            original.migration = Some(Vec::new());
            self.capture.insert_table(original);
        }
    }

    async fn alter_table(&mut self, id: &TableId, alterations: Vec<Alteration>) -> Result<()> {
        if let Some(old) = self.affected(id) {
            tracing::debug!("the binlog shows an ALTER of {id}");
            for alteration in &alterations {
                if let Alteration::DropPartitions(names) | Alteration::EmptyPartitions(names) = alteration {
                    let rows = evolve::with_postponed(&old).partitions.rows(names, &old.schema);
                    self.output.emit(Event::PartitionsDropped { schema: old.schema.clone(), rows }).await?;
                }
            }
            return self.tracker.replace_table(&old, evolve::altered(&old, &alterations), self.capture);
        }
        self.review_if_selected(id);
        if let Some(mut original) = self.migrated_table(id) {
            if let Some(statements) = &mut original.migration {
                statements.push(alterations);
            }
            self.capture.insert_table(original);
        }
        Ok(())
    }

    /// The captured table of which `id` is the working copy in an online migration.
    fn migrated_table(&self, id: &TableId) -> Option<Table> {
        self.affected(&renames::original_of(id)?).map(Arc::unwrap_or_clone)
    }

    async fn truncate_table(&mut self, id: &TableId) -> Result<()> {
        let Some(table) = self.affected(id) else { return Ok(()) };
        let event =
            Event::Truncate { schema: table.schema.clone(), time: self.origin.time, position: self.origin.position };
        self.capture.snapshot.absorb(event, self.output).await
    }

    async fn drop_table(&mut self, id: &TableId) -> Result<()> {
        self.review_if_selected(id);
        let Some(table) = self.affected(id) else { return Ok(()) };
        self.capture.retire_table(&table);
        self.capture.snapshot.absorb(Event::Dropped(table.schema.clone()), self.output).await
    }

    /// A write that was logged as a statement has no rows, so it stops the run if its table is captured.
    fn refuse_write(&self, id: &TableId) -> Result<()> {
        let Some(table) = self.affected(id) else { return Ok(()) };
        let message = format!(
            "a change to {id} was logged as a statement, without its rows. Set binlog_format = ROW in every session; \
             then {SKIP_LOG}"
        );
        Err(Error::new(Code::UnsupportedChange, message).of_table(&table.schema.id))
    }

    /// A write that names no captured table may still reach one through a view, a trigger or a function. A user who may
    /// only read cannot see what those do.
    fn refuse_indirect_write(&self, statement: &Statement) -> Result<()> {
        let is_in_used_database = |id: &TableId| match &statement.used_databases {
            Some(databases) => databases.iter().any(|name| name.to_lowercase() == id.parts()[0].to_lowercase()),
            None => true,
        };
        let may_be_changed = |id: &TableId| is_in_used_database(id) && self.affected(id).is_some();
        if self.tracker.accepts_statements || !self.captured_ids().iter().any(may_be_changed) {
            return Ok(());
        }
        let message = "a write was logged as a statement, and may have changed a captured table through a view, a \
                       trigger or a function";
        let fix = format!(
            "set binlog_format = ROW in every session; then {SKIP_LOG}. If such statements never change a captured \
             table, set `pipeline.acknowledge: [statement-logging]` instead"
        );
        Err(Error::new(Code::UnsupportedChange, message).with_fix(fix))
    }

    async fn rename_tables(&mut self, changes: Vec<NameChange>) -> Result<()> {
        // Two tables may swap their names, so each identity is taken before any table changes.
        let identity_of = |change: &NameChange| Some(self.affected(change.taken_by.as_ref()?)?.identity());
        let identities: Vec<Option<u64>> = changes.iter().map(identity_of).collect();

        for (change, identity) in changes.into_iter().zip(identities) {
            self.review_if_selected(&change.name);
            let Some(old) = self.affected(&change.name) else { continue };
            let Some(successor) = change.taken_by else {
                self.retire_renamed(&old, change.moved_to).await?;
                continue;
            };
            if successor == change.name {
                continue;
            }

            let is_working_copy = renames::original_of(&successor) == Some(change.name);
            let table = match &old.migration {
                Some(statements) if is_working_copy && !statements.is_empty() => evolve::migrated(&old, statements),
                _ => {
                    let identity =
                        identity.unwrap_or_else(|| Table::new_identity(&old.schema.id, self.origin.position));
                    evolve::replaced(&old, identity)
                }
            };
            self.tracker.replace_table(&old, table, self.capture)?;
        }
        Ok(())
    }

    async fn retire_renamed(&mut self, old: &Table, new_name: Option<TableId>) -> Result<()> {
        let config = &self.tracker.config;
        // The index of cascades is by name, and only a snapshot makes up for the time that it takes to fill it again.
        let is_plain = !self.cascades.tracks(&old.schema.id);
        let continued = new_name
            .as_ref()
            .filter(|to| is_plain && config.captures(to) && self.capture.can_continue(&old.schema.id, to));

        let is_continued = continued.is_some();
        let existing_rows = if self.capture.is_read_again(&old.schema.id) {
            ExistingRows::Resnapshot
        } else if config.startup.takes_snapshot() {
            ExistingRows::Snapshot
        } else {
            ExistingRows::Skip
        };
        self.capture.retire_table(&Table {
            migration: None,
            renamed_to: new_name.clone(),
            is_continued,
            ..old.clone()
        });
        if let Some(to) = continued {
            // The statement itself must not count as one that has replaced the table.
            let schema = self.capture.renamed_schema(&old.schema, to);
            let mut table = Table { since: self.origin.position, ..evolve::renamed(old, schema) };
            table.apply_exclusions(&config.capture);
            self.capture.add_table(table, existing_rows)?;
        }
        if let Some(to) = new_name
            && config.capture.selects(&to)
            && (config.startup.takes_snapshot() || (is_continued && existing_rows == ExistingRows::Resnapshot))
        {
            self.capture.snapshot.absorb(Event::Renamed { schema: old.schema.clone(), to }, self.output).await?;
        }
        Ok(())
    }
}

/// Some writes are logged as statements on any server, and change only a table of their own: a hosting service's
/// heartbeat, pt-table-checksum's sums, and the emptying of a MEMORY table after a restart.
fn may_write_indirectly(effects: &[RowEffect], statement: &Statement) -> bool {
    let mut written =
        effects.iter().filter_map(|effect| if let RowEffect::Write(id) = effect { Some(id) } else { None });
    let is_housekeeping = |id: &TableId| is_system_table(id) || id.parts() == ["percona", "checksums"];
    written.clone().next().is_some()
        && !written.any(is_housekeeping)
        && !String::from_utf8_lossy(statement.text).contains("/* generated by server")
}
