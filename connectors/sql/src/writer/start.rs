//! Creates, renames, takes over and alters the targets, so that they can take the planned tables.
//!
//! Each group is committed by itself, since a transaction holds a lock for every table that it has changed. Where DDL is
//! part of a transaction, the end of a rebuild shows readers the new columns together with their values.

use std::collections::{BTreeMap, BTreeSet};

use arrow_array::Array;
use pipeline_api::section::Section;
use pipeline_api::{ChangeMode, Code, Error, Result, SinkTable};
use pipeline_tables::{StoredRows, SweepState, check_masks_reach_kept_rows};
use uuid::Uuid;

use super::SqlSink;
use super::publish::Effort;
use super::table::Table;
use super::work::{Session, Work, altered};
use crate::groups;
use crate::inspect::{Survey, check_foreign_keys, has_rows};
use crate::line::checked_text;
use crate::mapping::{Mapping, ORIGIN_ID, Wanted, needs_origin_column};
use crate::records::{Origin, Records, TableRecord};
use crate::target::TableName;

/// What all tables of one start share.
struct Start<'a> {
    lineage: Uuid,
    names: &'a [TableName],
    survey: Survey,
    /// The stages that the database has of this writer.
    stages: BTreeSet<String>,
    is_first: bool,
    is_rewound: bool,
}

impl SqlSink {
    pub(super) async fn start_tables(
        &mut self,
        session: &mut Session,
        planned: &[SinkTable],
        lineage: Uuid,
    ) -> Result<()> {
        let config = &self.config;
        let mut work = Work::begin(config, session, &mut self.rejections).await?;
        work.retire(&std::mem::take(&mut self.tables)).await?;
        let names = planned.iter().map(|table| config.target_name(&table.schema.id)).collect::<Result<Vec<_>, _>>()?;
        self.renamed.clear();
        for (table, name) in planned.iter().zip(&names) {
            if work.rename(table, name, lineage).await.map_err(|error| config.within(error, &table.schema.id, name))? {
                self.renamed.insert(table.schema.id.clone());
            }
        }

        let prefix = Records::stage_prefix(&config.writer());
        let mut start = Start {
            lineage,
            names: &names,
            survey: Survey::take(config, work.connection, &names).await?,
            stages: work.connection.list_tables(config.records().schema, &prefix).await?.into_iter().collect(),
            is_first: self.known_tables.is_none(),
            is_rewound: self.rewound.take().is_some(),
        };
        let idle = work.tend_idle_tables(&mut start).await?;
        work.create_missing(planned, &mut start).await?;
        let mut wanted = Vec::new();
        for (table, name) in planned.iter().zip(&names) {
            let opened =
                work.open(table, name, &start).await.map_err(|error| config.within(error, &table.schema.id, name))?;
            self.tables.push(opened.0);
            wanted.push(opened.1);
        }

        let tables = &mut self.tables;
        config.remember_names(&names);
        self.groups = groups::find(&Vec::from_iter(tables.iter().map(|table| (&table.name, &table.target))));
        self.group_of = vec![0; tables.len()];
        for (number, group) in self.groups.iter().enumerate() {
            let indexes = Vec::from_iter(group.tables());
            let stored_before = Vec::from_iter(indexes.iter().map(|&index| tables[index].stored.clone()));
            for &index in &indexes {
                let table = &mut tables[index];
                self.group_of[index] = number;
                work.restage(table).await.map_err(|error| work.place(error, table))?;
                work.follow_plan(table, &wanted[index]).await.map_err(|error| work.place(error, table))?;
                config.remember(table.id(), table.mapping.clone());
            }
            if indexes.len() > 1
                && indexes.iter().zip(&stored_before).any(|(&index, before)| tables[index].stored != *before)
            {
                work.describe_again(&indexes, tables).await?;
            }
            work.publish_if_ready(group, tables, self.point, Effort::Quick).await?;
            work.conclude(&indexes, tables).await?;
            if indexes.iter().zip(&stored_before).any(|(&index, before)| tables[index].stored != *before) {
                work.commit().await?;
            }
        }

        let records = || tables.iter().map(|table| &table.record).chain(&idle);
        let used = BTreeSet::from_iter(records().filter_map(TableRecord::stage).map(|stage| &stage.name));
        let unused = start.stages.iter().filter(|name| !used.contains(name));
        work.spent_stages.extend(unused.map(|name| config.dialect.table(&config.stage_name(name))));
        self.known_tables = Some(Section::new(&Vec::from_iter(records().map(|record| &record.id)))?);
        self.indexes = tables.iter().enumerate().map(|(index, table)| (table.id().clone(), index)).collect();
        self.busy_groups = (0..self.groups.len()).collect();
        self.keep_staged_groups();

        Work::begin(&self.config, session, &mut self.rejections).await?.pass_fence(None).await?;
        session.commit().await?;
        session.drop_spent_stages().await
    }
}

impl Work<'_> {
    /// Lets go of the tables of the last start. The checks of a session must look at any that has been replaced since.
    async fn retire(&mut self, tables: &[Table]) -> Result<()> {
        if tables.is_empty() {
            return Ok(());
        }
        let now = self.connection.describe(&Vec::from_iter(tables.iter().map(|table| table.name.clone()))).await?;
        for table in tables {
            if now.get(&table.name).is_none_or(|now| now.incarnation != table.target.incarnation) {
                return Err(altered(table));
            }
            if let Some(stage) = &table.session_stage {
                self.connection.drop_session_stage(stage).await?;
            }
        }
        Ok(())
    }

    /// A foreign key names the columns of both its tables, so an ALTER of one changes how the other is described.
    async fn describe_again(&mut self, indexes: &[usize], tables: &mut [Table]) -> Result<()> {
        let mut now =
            self.connection.describe(&Vec::from_iter(indexes.iter().map(|&index| tables[index].name.clone()))).await?;
        for &index in indexes {
            let table = &mut tables[index];
            table.target.foreign_keys = now.remove(&table.name).ok_or_else(|| altered(table))?.foreign_keys;
        }
        Ok(())
    }

    /// Returns whether the table's rows are now under its new name. A crash may have left only its record to move.
    async fn rename(&mut self, planned: &SinkTable, to: &TableName, lineage: Uuid) -> Result<bool> {
        let Some(Ok(from)) = planned.renamed_from.as_ref().map(|id| self.config.target_name(id)) else {
            return Ok(false);
        };
        let records = self.config.records();
        let survey = Survey::take(self.config, self.connection, &[from.clone(), to.clone()]).await?;
        let own = |name| {
            survey.records.get(name).filter(|record| record.writer == self.config.writer() && record.lineage == lineage)
        };
        let Some(mut record) = own(&from).cloned() else {
            return Ok(own(to).is_some() && survey.targets.contains_key(to));
        };

        match (survey.targets.contains_key(&from), survey.targets.contains_key(to)) {
            (true, false) => self.connection.rename_table(&from, to).await?,
            (false, true) if own(to).is_none() => {}
            _ if from == *to => {}
            _ => return Ok(false),
        }
        record.id = planned.schema.id.clone();
        record.name = to.clone();
        for (origin, id) in record.origins.iter_mut().zip(&planned.origins) {
            origin.id = id.clone();
        }
        records.forget(self.connection, &from).await?;
        records.store(self.connection, &record).await?;
        self.commit().await?;
        tracing::info!("renamed the sink's table {from} to {to}");
        Ok(true)
    }

    /// Drops the targets of the tables that the source has dropped. Returns the other records that are not in the plan.
    async fn tend_idle_tables(&mut self, start: &mut Start<'_>) -> Result<Vec<TableRecord>> {
        let planned = BTreeSet::from_iter(start.names);
        let is_idle = |record: &&TableRecord| {
            record.writer == self.config.writer() && record.lineage == start.lineage && !planned.contains(&record.name)
        };
        let mut idle = Vec::new();
        for mut record in Vec::from_iter(start.survey.records.values().filter(is_idle).cloned()) {
            if !std::mem::take(&mut record.is_dropped) {
                if record.stage().is_some() && start.is_first {
                    tracing::warn!(
                        "{} is not being captured, so its last changes stay out of the sink's table until it is",
                        record.id
                    );
                }
                idle.push(record);
                continue;
            }

            let records = self.config.records();
            match self
                .connection
                .execute(&format!("DROP TABLE IF EXISTS {}", self.dialect.table(&record.name)))
                .await
                .map_err(Error::from)
            {
                Ok(_) => records.forget(self.connection, &record.name).await?,
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => {
                    tracing::warn!(
                        "the sink's table {} has been emptied, and cannot be dropped: {}",
                        record.name,
                        error.message()
                    );
                    self.connection.execute("ROLLBACK").await?;
                    self.connection.begin().await?;
                    records.store(self.connection, &record).await?;
                    idle.push(record);
                }
            }
            self.commit().await?;
        }
        Ok(idle)
    }

    async fn create_missing(&mut self, planned: &[SinkTable], start: &mut Start<'_>) -> Result<()> {
        let mut created = Vec::new();
        for (table, name) in
            planned.iter().zip(start.names).filter(|(_, name)| !start.survey.targets.contains_key(name))
        {
            let outcome = async {
                self.config.records().forget(self.connection, name).await?;
                let wanted = Wanted::of(table, false, self.dialect, self.connection).await?;
                self.connection.create_table(&wanted.new_table(name)).await?;
                self.commit().await
            };
            outcome.await.map_err(|error: Error| self.config.within(error, &table.schema.id, name))?;
            tracing::info!("created table {name} in {}", self.dialect.server());
            start.survey.records.remove(name);
            created.push(name.clone());
        }
        if !created.is_empty() {
            start.survey.targets.extend(self.connection.describe(&created).await?);
        }
        Ok(())
    }

    /// The table as its record and its target have it, with the alterations that are due.
    async fn open(&mut self, planned: &SinkTable, name: &TableName, start: &Start<'_>) -> Result<(Table, Wanted)> {
        let gone = || Error::new(Code::Conflict, format!("someone has dropped the sink's table {name}"));
        let target = start.survey.targets.get(name).ok_or_else(gone)?;
        let stored = start.survey.own_record(self.config, name, Some(start.lineage)).cloned();
        if stored.is_none() {
            start.survey.check_takeover(self.config, self.connection, name).await?;
        }
        check_foreign_keys(self.config, planned, name, target, start.names)?;

        let mut record = stored
            .clone()
            .unwrap_or_else(|| TableRecord::new(&planned.schema.id, name, &self.config.writer(), start.lineage));
        record.id = planned.schema.id.clone();
        record.is_dropped = false;
        // The checks before a session have reported these losses, and the user has decided.
        if start.is_first && record.has_rows {
            record.has_rows = has_rows(self.connection, target).await?;
        }
        if let Some(pending) = &mut record.pending {
            pending.stage.take_if(|stage| !start.stages.contains(&stage.name));
        }
        let layout = record.layout(target).cloned();
        if let Some(layout) = layout.as_ref().filter(|_| record.has_rows) {
            let stored_rows = StoredRows {
                masks: &layout.masks,
                column_ids: layout.columns.iter().map(|laid| laid.planned.id).collect(),
                has_kept_rows: record.origins.iter().any(|origin| origin.sweep.has_skipped_removals()),
            };
            check_masks_reach_kept_rows(planned, &stored_rows)?;
        }
        let had_origin_column = layout.as_ref().is_some_and(|layout| layout.has_origin_column());
        if needs_origin_column(planned) && !had_origin_column && (record.has_rows || record.pending.is_some()) {
            name_former_origin(&mut record)?;
        }
        follow_origins(&mut record, planned);
        if start.is_rewound {
            accept_rewind(&mut record, planned)?;
        }

        let wanted = Wanted::of(planned, had_origin_column, self.dialect, self.connection).await?;
        let unfilled = Mapping::new(&wanted, target, layout.as_ref(), &BTreeMap::new())?;
        for (id, value) in &planned.defaults {
            let Some(column) = unfilled.column(*id).filter(|_| value.is_valid(0)) else { continue };
            let unfit = |error: pipeline_api::RowError| {
                Error::new(Code::SchemaChange, format!("the default of {}: {}", column.planned.name, error.cause))
                    .with_fix(error.fix.unwrap_or_default())
            };
            record.fills.insert(*id, checked_text(column, value, 0).map_err(unfit)?);
        }
        let mapping = Mapping::new(&wanted, target, layout.as_ref(), &record.fills)?;
        if let Some(lost) =
            mapping.lost_columns.first().filter(|_| record.has_rows && !planned.is_renewed && planned.rebuild.is_none())
        {
            return Err(Error::new(
                Code::DestinationChanged,
                format!("someone has dropped or renamed its column {lost}"),
            )
            .with_fix(
                "give the column its name back; or `pipeline resnapshot FILE TABLE`, which adds and fills it again",
            ));
        }
        Ok((Table::new(planned.clone(), target.clone(), mapping, record, stored), wanted))
    }
}

/// The rows that the table has so far get their origin's id when a second origin comes.
fn name_former_origin(record: &mut TableRecord) -> Result<()> {
    if record.fills.contains_key(&ORIGIN_ID) {
        return Ok(());
    }
    let [former] = &record.origins[..] else {
        let message = "it holds the rows of several tables, which the columns that it is to have would not tell apart";
        return Err(Error::new(Code::SchemaChange, message)
            .with_fix("route its tables to another name, and run with `--on-edit copy`"));
    };
    record.fills.insert(ORIGIN_ID, former.id.to_string());
    Ok(())
}

fn follow_origins(record: &mut TableRecord, planned: &SinkTable) {
    for id in &planned.origins {
        if record.origins.iter().all(|origin| origin.id != *id) {
            record.origins.push(Origin { id: id.clone(), sweep: SweepState::default(), mark: None });
        }
    }
    for origin in &mut record.origins {
        origin.sweep.has_had_upserts |= planned.change_mode == ChangeMode::Upserts;
        // No re-snapshot of it will end, and one that it gets on its return begins anew.
        if !planned.origins.contains(&origin.id) {
            origin.mark = None;
        }
    }
}

/// The changes after the savepoint come again. Unless a re-snapshot covers them, each must replace the row with its key.
fn accept_rewind(record: &mut TableRecord, planned: &SinkTable) -> Result<()> {
    if planned.is_renewed || !(record.has_rows || record.pending.is_some()) {
        return Ok(());
    }
    if planned.schema.key.is_empty() {
        let message = "it has no key and holds later changes than the savepoint, so those would be doubled";
        return Err(
            Error::new(Code::StateMismatch, message).with_fix("`pipeline resnapshot FILE TABLE`, and run again")
        );
    }
    for origin in &mut record.origins {
        origin.sweep.has_had_upserts = true;
        origin.mark = None;
    }
    Ok(())
}
