//! The checks that come before a run: those that need no server, and those that look at the database.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Code, Error, Problem, Result, SinkInspection, SinkTable, TableId, Warning, WrittenTables};
use uuid::Uuid;

use crate::config::SqlSinkConfig;
use crate::dialect::{Connection, Right};
use crate::mapping::{Mapping, ORIGIN_COLUMN, needs_origin_column};
use crate::records::TableRecord;
use crate::target::{Alteration, ForeignKey, TableName, Target};

pub fn check(config: &SqlSinkConfig, tables: &[SinkTable]) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut owners = BTreeMap::<[String; 2], &TableId>::new();
    let fold = |name: &str| if config.dialect.ignores_case() { name.to_lowercase() } else { name.to_owned() };
    for table in tables {
        let id = &table.schema.id;
        let name = match config.target_name(id) {
            Ok(name) => name,
            Err(problem) => {
                problems.push(problem);
                continue;
            }
        };
        let mut refuse = |cause: String, fix: &str| {
            let message = format!("{id} cannot be written to {}: {cause}", config.dialect.server());
            problems.push(Problem::error(message).with_code(Code::UnsupportedTable).of_table(id).fix(fix));
        };

        let route = "give the table another id with a `route`";
        if let Some(cause) = [&name.schema, &name.name].into_iter().find_map(|part| config.dialect.check_name(part)) {
            refuse(format!("its name {cause}"), route);
        }
        if let Some(other) = owners.insert([fold(&name.schema), fold(&name.name)], id) {
            refuse(format!("{other} would go to the same table, {name}"), route);
        }
        if config.records().names().contains(&name) {
            refuse("the sink keeps its own records under that name".to_owned(), route);
        }

        let rename = "give the column another name with a `projection`";
        let mut names = BTreeSet::new();
        for column in table.schema.names().chain(needs_origin_column(table).then_some(ORIGIN_COLUMN)) {
            if let Some(cause) = config.dialect.check_name(column) {
                refuse(format!("the name of its column {column} {cause}"), rename);
            }
            if !names.insert(fold(column)) {
                refuse(format!("two of its columns would have the name {column}"), rename);
            }
        }
    }
    problems.into_iter().map(|problem| problem.at(config.place)).collect()
}

/// The targets of some tables, and the sink's records, as they were at one look.
pub struct Survey {
    pub targets: BTreeMap<TableName, Target>,
    pub records: BTreeMap<TableName, TableRecord>,
    pub has_records: bool,
}

impl Survey {
    pub async fn take(config: &SqlSinkConfig, connection: &mut dyn Connection, names: &[TableName]) -> Result<Self> {
        let has_records = config.records().exist(connection).await?;
        let records = if has_records { config.records().tables_by_name(connection).await? } else { BTreeMap::new() };
        Ok(Self { targets: connection.describe(names).await?, records, has_records })
    }

    /// The record of a target that exists, and that this state has written.
    pub fn own_record(&self, config: &SqlSinkConfig, name: &TableName, lineage: Option<Uuid>) -> Option<&TableRecord> {
        let is_own = |record: &&TableRecord| record.writer == config.writer() && Some(record.lineage) == lineage;
        self.records.get(name).filter(is_own).filter(|_| self.targets.contains_key(name))
    }

    /// Fails unless a target that this state has not written may be taken over.
    pub async fn check_takeover(
        &self,
        config: &SqlSinkConfig,
        connection: &mut dyn Connection,
        name: &TableName,
    ) -> Result<()> {
        let Some(target) = self.targets.get(name).filter(|target| target.obstacle.is_none()) else { return Ok(()) };
        let other = self.records.get(name).filter(|record| record.writer != config.writer());
        let is_in_use = match other {
            Some(record) => config.records().writer(connection, &record.writer).await?.is_some(),
            None => false,
        };
        if let Some(TableRecord { writer, .. }) = other.filter(|_| is_in_use) {
            let fix = format!(
                "`route` this pipeline's table to another name. If that pipeline is gone for good, empty the table and run: {}",
                config.records().forget_writer(writer)
            );
            return Err(Error::new(Code::DestinationTaken, format!("pipeline {writer} writes it")).with_fix(fix));
        }
        if has_rows(connection, target).await? {
            let message =
                "it has rows that this pipeline's state has not written, and only an empty table is taken over";
            let fix = "empty the table, or `route` this pipeline's table to another name";
            return Err(Error::new(Code::DestinationTaken, message).with_fix(fix));
        }
        Ok(())
    }
}

pub async fn has_rows(connection: &mut dyn Connection, target: &Target) -> Result<bool> {
    connection.finds(&format!("SELECT 1 FROM {} t", target.own_rows)).await
}

/// Fails if the target's foreign keys rule out the way in which the table is written.
pub fn check_foreign_keys(
    config: &SqlSinkConfig,
    planned: &SinkTable,
    name: &TableName,
    target: &Target,
    all: &[TableName],
) -> Result<()> {
    let finds_rows_by_value = planned.schema.key.is_empty() && !planned.is_append_only;
    let moves_rows = |key: &&ForeignKey| finds_rows_by_value && key.child == *name && key.follows_updates;
    if let Some(key) = target.foreign_keys.iter().find(moves_rows) {
        let message = format!(
            "an update of {} changes its rows, and without a key the source's own change of them would double them",
            key.parent
        );
        return Err(Error::new(Code::UnsupportedTable, message).with_fix(
            "give the table a key, with `primary-keys` in a transform; or drop that foreign key until the pipeline has ended",
        ));
    }
    if let Some(key) = target.references(name).next().filter(|_| finds_rows_by_value) {
        let message = format!(
            "{} refers to it, and without a key each update would delete the row that is referred to",
            key.child
        );
        return Err(Error::new(Code::UnsupportedTable, message)
            .with_fix("give the table a key, with `primary-keys` in a transform"));
    }
    let is_apart = |other: &&TableName| config.writer_name.shard.is_some() && !all.contains(other);
    if let Some(other) = target.foreign_keys.iter().map(|key| &key.parent).find(is_apart) {
        let message =
            format!("it refers to {other}, which this shard does not write, and shards do not wait for each other");
        return Err(
            Error::new(Code::UnsupportedTable, message).with_fix("run without `--shard`, or drop that foreign key")
        );
    }
    Ok(())
}

pub async fn inspect(config: &SqlSinkConfig, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
    let mut found = SinkInspection::default();
    let outcome = async {
        let mut connection = config.dialect.connect().await?;
        let mut inspector = Inspector { config, connection: &mut *connection, lineage, found: &mut found };
        let outcome = inspector.inspect(tables).await;
        connection.close().await;
        outcome
    };
    if let Err(error) = outcome.await {
        found.problems.push(Problem::from(error));
    }
    found.problems = found.problems.into_iter().map(|problem| problem.at(config.place)).collect();
    found
}

struct Inspector<'a> {
    config: &'a SqlSinkConfig,
    connection: &'a mut dyn Connection,
    lineage: Option<Uuid>,
    found: &'a mut SinkInspection,
}

impl Inspector<'_> {
    async fn inspect(&mut self, tables: &[SinkTable]) -> Result<()> {
        let config = self.config;
        let named =
            Vec::from_iter(tables.iter().filter_map(|table| Some((table, config.target_name(&table.schema.id).ok()?))));
        let names = Vec::from_iter(named.iter().map(|(_, name)| name.clone()));
        let own_names = config.records().names();
        let written = names.iter().chain(&own_names).map(|name| TableId::new([&name.schema, &name.name])).collect();
        self.found.written = Some(WrittenTables { database: self.connection.identity().await?, tables: written });

        let existing = self.connection.describe(&[&names[..], &own_names].concat()).await?;
        let right = |name: &TableName| {
            if existing.contains_key(name) { Right::Write(name.clone()) } else { Right::Create(name.clone()) }
        };
        let mut rights = Vec::from_iter(own_names.iter().chain(&names).map(right));
        rights.push(Right::Create(config.stage_name("stage")));
        rights.push(Right::Temporary(own_names[0].schema.clone()));
        let mut missing = self.connection.check_rights(&rights).await?;
        let mut fixes = BTreeSet::new();
        missing.retain(|problem| fixes.insert(problem.fix.clone()));
        let may_read = missing.is_empty();
        self.found
            .problems
            .extend(missing.into_iter().map(|problem| problem.with_code(Code::PermissionDenied).about_writing()));

        match self.inspect_tables(&named, &names).await {
            Err(error) if error.code() == Code::PermissionDenied && !may_read => Ok(()),
            outcome => outcome,
        }
    }

    async fn inspect_tables(&mut self, named: &[(&SinkTable, TableName)], names: &[TableName]) -> Result<()> {
        let survey = Survey::take(self.config, self.connection, names).await?;
        self.inspect_marker(survey.has_records).await?;
        for (table, name) in named {
            match self.inspect_table(table, name, &survey, names).await {
                Err(error) if error.is_transient() || error.code() == Code::PermissionDenied => return Err(error),
                Err(error) => self.found.problems.push(self.config.within(error, &table.schema.id, name).into()),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    async fn inspect_marker(&mut self, has_records: bool) -> Result<()> {
        let records = self.config.records();
        let writer = self.config.writer();
        let holder = format!("table {} in {}", records.names()[0], self.config.dialect.server());
        let own = if has_records { records.writer(self.connection, &writer).await? } else { None };
        match own.and_then(|own| own.marker) {
            Some(marker) if Some(marker.lineage) != self.lineage => {
                let fix = format!(
                    "restore the state that belongs to it. To start afresh, empty the pipeline's tables there and run: {}",
                    records.forget_writer(&writer)
                );
                self.found.problems.push(marker.foreign(&holder, self.lineage).fix(fix));
            }
            Some(_) => {}
            None => self.found.unmarked = Some(holder),
        }
        if !has_records {
            self.found.actions.extend(records.names().map(|name| self.action("create", &name)));
        }
        Ok(())
    }

    async fn inspect_table(
        &mut self,
        table: &SinkTable,
        name: &TableName,
        survey: &Survey,
        all: &[TableName],
    ) -> Result<()> {
        let Some(target) = survey.targets.get(name) else {
            self.found.actions.push(self.action("create", name));
            return Ok(());
        };
        let record = survey.own_record(self.config, name, self.lineage);
        if record.is_none() {
            survey.check_takeover(self.config, self.connection, name).await?;
            self.found.actions.push(self.action("take over the empty", name));
        }
        check_foreign_keys(self.config, table, name, target, all)?;
        if let Some((message, fix)) = trigger_risk(name, target, record.is_none()) {
            let problem = Problem::warning(Warning::SinkTriggers, message).of_table(&table.schema.id).fix(fix);
            self.found.problems.push(Problem { must_be_acknowledged: true, ..problem.about_writing() });
        }

        let layout = record.and_then(|record| record.layout(target));
        let mapping = Mapping::outside_run(table, target, layout, &*self.config.dialect, self.connection).await?;
        if !mapping.alterations.is_empty() {
            let changes = Vec::from_iter(mapping.alterations.iter().map(describe)).join(", ");
            self.found.actions.push(format!("{}: {changes}", self.action("alter", name)));
        }
        // A running sink knows better how its tables are as of the log's position.
        if self.config.mapping(&table.schema.id).is_none() {
            self.config.remember(&table.schema.id, Arc::new(mapping));
        }
        Ok(())
    }

    fn action(&self, verb: &str, name: &TableName) -> String {
        format!("{verb} table {name} in {}", self.config.dialect.server())
    }
}

pub fn describe(alteration: &Alteration) -> String {
    match alteration {
        Alteration::Drop { name } => format!("drop {name}"),
        Alteration::Add { name, ty, .. } => format!("add {name} {}", ty.declaration),
        Alteration::Change { name, new_type: Some(ty), .. } => format!("make {name} {}", ty.declaration),
        Alteration::Change { name, new_name, .. } if name != new_name => format!("rename {name} to {new_name}"),
        Alteration::Change { name, .. } => format!("let {name} be NULL"),
        Alteration::Key(_) => "change the key".to_owned(),
        Alteration::AddRowId => "add an invisible key".to_owned(),
    }
}

/// Why triggers may alter the rows of a target, and what to do about it.
fn trigger_risk(name: &TableName, target: &Target, is_taken_over: bool) -> Option<(String, &'static str)> {
    if !target.triggers.is_empty() {
        let triggers = target.triggers.join(", ");
        let fix = "disable or drop any that the source has too, for as long as the pipeline writes the table; \
                   if the others are meant to fire, acknowledge `sink-triggers`";
        return Some((
            format!("the sink's table {name} has triggers, which may change or double its rows: {triggers}"),
            fix,
        ));
    }
    (is_taken_over && target.may_hide_triggers).then(|| {
        let fix =
            "grant the user the right TRIGGER on it; or make sure that it has none, and acknowledge `sink-triggers`";
        (format!("the sink's table {name} may have triggers, which the server does not show to this user"), fix)
    })
}
