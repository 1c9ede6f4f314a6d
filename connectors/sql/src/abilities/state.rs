//! Compares a stored state with the database, and hands it on to a rewind or to other shards.

use std::collections::BTreeSet;
use std::path::Path;

use async_trait::async_trait;
use pipeline_api::{
    Code, Error, Loss, Marker, Result, Shard, SinkConfig, SinkIdentity, SinkRewind, SinkSharding, TableId,
};
use serde_json::Value;
use uuid::Uuid;

use crate::config::{SqlSinkConfig, State};
use crate::dialect::Connection;
use crate::inspect::{Survey, has_rows};
use crate::records::{Records, TableRecord, WriterRecord};
use crate::target::TableName;

impl SqlSinkConfig {
    async fn writers(&self) -> Result<Vec<WriterRecord>> {
        let mut connection = self.dialect.connect().await?;
        let writers = async {
            if self.records().exist(&mut *connection).await? {
                self.records().writers(&mut *connection).await
            } else {
                Ok(Vec::new())
            }
        };
        let writers = writers.await;
        connection.close().await;
        writers
    }

    async fn find_losses(&self, connection: &mut dyn Connection, tables: &[TableId]) -> Result<Vec<Loss>> {
        let named = Vec::from_iter(tables.iter().filter_map(|id| Some((id, self.target_name(id).ok()?))));
        let survey =
            Survey::take(self, connection, &Vec::from_iter(named.iter().map(|(_, name)| name.clone()))).await?;
        let stages = connection.list_tables(self.records().schema, &Records::stage_prefix(&self.writer())).await?;

        let mut losses = Vec::new();
        for (id, name) in named {
            let record = survey.records.get(&name).filter(|record| record.writer == self.writer());
            let cause = match (record, survey.targets.get(&name)) {
                // The sink itself may have dropped or renamed the table after this state.
                (None, _)
                    if survey.records.values().any(|record| record.writer == self.writer())
                        && !survey.targets.contains_key(&name) =>
                {
                    continue;
                }
                (None, _) => "has not been written by this pipeline",
                (Some(_), None) => "has been dropped",
                (Some(record), Some(target)) if record.has_rows && !has_rows(connection, target).await? => {
                    "has been emptied"
                }
                (Some(record), _) if record.stage().is_some_and(|stage| !stages.contains(&stage.name)) => {
                    "has lost the table in which its changes were waiting"
                }
                _ => continue,
            };
            if self.is_unchanged(connection, &name, record).await? {
                let cause = format!("the table {name} in {} {cause}", self.dialect.server());
                losses.push(Loss { table: id.clone(), cause, is_edit: record.is_none() });
            }
        }
        Ok(losses)
    }

    /// A running pipeline may have committed since the record was read.
    async fn is_unchanged(
        &self,
        connection: &mut dyn Connection,
        name: &TableName,
        record: Option<&TableRecord>,
    ) -> Result<bool> {
        match record {
            Some(record) => Ok(self.records().table(connection, name).await?.as_ref() == Some(record)),
            None => Ok(true),
        }
    }

    async fn take_over(
        &self,
        connection: &mut dyn Connection,
        tables: &BTreeSet<TableId>,
        lineage: Uuid,
    ) -> Result<()> {
        let records = self.records();
        connection.begin().await?;
        for mut record in records.tables_by_name(connection).await?.into_values() {
            if !tables.contains(&record.id) || !self.writer_name.is_same_sink(&record.writer) {
                continue;
            }
            if record.pending.is_some() {
                return Err(Error::new(
                    Code::InvalidRequest,
                    format!("changes of {} were still waiting at the savepoint", record.id),
                )
                .with_fix("let every shard catch up, and take the savepoints again"));
            }
            record.writer = self.writer();
            record.lineage = lineage;
            records.store(connection, &record).await?;
        }
        connection.execute("COMMIT").await?;
        Ok(())
    }
}

#[async_trait]
impl SinkIdentity for SqlSinkConfig {
    async fn recognizes(&self, saved: &Value) -> Result<bool> {
        let state = State::read(saved)?;
        Ok(self
            .writers()
            .await?
            .iter()
            .any(|record| record.writer == self.writer() && record.destination == state.destination))
    }

    async fn losses(&self, saved: &Value) -> Result<Vec<Loss>> {
        let state = State::read(saved)?;
        if state.tables.is_empty() {
            return Ok(Vec::new());
        }
        let mut connection = self.dialect.connect().await?;
        let losses = self.find_losses(&mut *connection, &state.tables).await;
        connection.close().await;
        losses
    }
}

/// A target cannot go back, so the sink asks for a re-snapshot of each table once it has recovered.
#[async_trait]
impl SinkRewind for SqlSinkConfig {
    async fn pin(&self, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn check_rewind(&self, saved: &Value, _: &[Value], _: Uuid) -> Result<()> {
        State::read(saved).map(drop)
    }

    async fn rewind(&self, saved: &Value, _: &[Value], _: Uuid) -> Result<Value> {
        Ok(serde_json::to_value(State { is_rewound: true, ..State::read(saved)? })?)
    }
}

#[async_trait]
impl SinkSharding for SqlSinkConfig {
    fn for_shard(&self, shard: Shard) -> Box<dyn SinkConfig> {
        Box::new(self.of_shard(shard))
    }

    async fn other_splits(&self) -> Result<Vec<(Option<Shard>, Marker)>> {
        let writers = self.writers().await?.into_iter().map(|record| (record.writer, record.marker));
        Ok(self.writer_name.other_splits(writers))
    }

    async fn inherit(&self, formers: &[&Value], tables: &BTreeSet<TableId>, lineage: Uuid, _: &Path) -> Result<Value> {
        let mut own = State { version: State::VERSION, ..State::default() };
        for former in formers {
            own.tables.extend(State::read(former)?.tables.into_iter().filter(|id| tables.contains(id)));
        }
        let mut connection = self.dialect.connect().await?;
        let outcome = self.take_over(&mut *connection, tables, lineage).await;
        connection.close().await;
        outcome?;
        Ok(serde_json::to_value(own)?)
    }
}
