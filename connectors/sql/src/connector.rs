//! Implements the sink contract for [`SqlSinkConfig`], by handing each call to the module that does the work.

use std::time::Duration;

use arrow_array::{Array, ArrayRef};
use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, ColumnType, CommitMode, Contents, Problem, Result, RowError, Sink, SinkConfig, SinkContext,
    SinkIdentity, SinkInspection, SinkPeek, SinkProperties, SinkRewind, SinkSharding, SinkTable, SinkVerify,
};
use uuid::Uuid;

use crate::config::SqlSinkConfig;
use crate::mapping::{MappedColumn, key_share};
use crate::target::{Generation, TargetColumn};
use crate::writer::SqlSink;
use crate::{inspect, line};

/// Each commit costs several statements for every table that has changed.
const PREFERRED_INTERVAL: Duration = Duration::from_secs(1);

#[async_trait]
impl SinkConfig for SqlSinkConfig {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            commit_mode: CommitMode::Deciding { longest_wait: None },
            contents: Contents::CurrentRows,
            reads_hints: true,
            reads_old_records: false,
            can_rebuild: true,
            keys_by_name: false,
            can_reset_part: true,
            keeps_origins_apart: false,
            needs_every_change: false,
            writes_local_files: false,
            preferred_interval: Some(PREFERRED_INTERVAL),
        }
    }

    fn destination(&self) -> String {
        self.dialect.destination()
    }

    fn check(&self, tables: &[SinkTable]) -> Vec<Problem> {
        inspect::check(self, tables)
    }

    /// For these changes, every database gives an old value the text that the source now has for it.
    fn can_retype(&self, from: &ColumnType, to: &ColumnType) -> bool {
        let is_wider = from.widened(to).as_ref() == Some(to) && (to.digits().is_some() || to.is_nested());
        is_wider || (from.is_integer() && *to == ColumnType::Text)
    }

    fn can_fill(&self, ty: &ColumnType, _: &ArrayRef) -> bool {
        ty.digits().is_some()
            || matches!(
                ty,
                ColumnType::Boolean
                    | ColumnType::Text
                    | ColumnType::Date
                    | ColumnType::Timestamp
                    | ColumnType::TimestampTz
            )
    }

    fn can_rename(&self) -> bool {
        true
    }

    fn screen(&self, batch: &ChangeBatch) -> Vec<RowError> {
        let mut errors = Vec::new();
        for (column, array) in self.screened_columns(batch).iter().zip(batch.rows.columns()) {
            let Some(column) = column else { continue };
            if !column.target.is_nullable && array.null_count() > 0 {
                let new_rows = batch.iter().filter_map(|change| change.new).map(|row| row as usize);
                errors.extend(new_rows.filter(|row| array.is_null(*row)).map(|row| line::null_error(row, column)));
            }
            if !column.target.ty.values.takes_all(&column.planned.ty, array) {
                let rows = (0..array.len()).filter(|row| array.is_valid(*row));
                errors.extend(rows.filter_map(|row| line::checked_text(column, array, row).err()));
            }
        }
        errors
    }

    async fn inspect(&self, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
        inspect::inspect(self, tables, lineage).await
    }

    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(SqlSink::connect(self.clone(), context).await?))
    }

    fn marker_place(&self) -> Option<String> {
        Some(format!("{} of {}, as {}", self.records().names()[0], self.dialect.server_and_database(), self.writer()))
    }

    fn as_verifiable(&self) -> Option<&dyn SinkVerify> {
        Some(self)
    }

    fn as_peekable(&self) -> Option<&dyn SinkPeek> {
        Some(self)
    }

    fn as_rewindable(&self) -> Option<&dyn SinkRewind> {
        Some(self)
    }

    fn as_shardable(&self) -> Option<&dyn SinkSharding> {
        Some(self)
    }

    fn as_identifiable(&self) -> Option<&dyn SinkIdentity> {
        Some(self)
    }
}

impl SqlSinkConfig {
    /// What each column of a batch must fit, as far as that is known before the sink has caught up with its schema. The
    /// writer checks each value again. A column is `None` if it needs no check here.
    fn screened_columns(&self, batch: &ChangeBatch) -> Vec<Option<MappedColumn>> {
        let schema = &batch.schema;
        let mapping = self.mapping(&schema.id);
        let mut columns = Vec::new();
        for (index, planned) in schema.columns.iter().enumerate() {
            let is_key = schema.key.contains(&index);
            let known = mapping.as_ref().and_then(|mapping| mapping.column(planned.id));
            let ty = self.dialect.nearest_type(planned, key_share(is_key, schema.key_columns()));
            columns.push(
                match known.filter(|known| known.planned.ty == planned.ty && known.planned.nullable == planned.nullable)
                {
                    Some(known) if known.target.generation == Generation::Computed => None,
                    // The source's own type holds its values, and follows when that type grows.
                    Some(known)
                        if known.is_as_wanted && known.is_native && (known.target.is_nullable || !planned.nullable) =>
                    {
                        None
                    }
                    Some(known) => Some(known.clone()),
                    None => {
                        let target = TargetColumn::added(&planned.name, ty);
                        Some(MappedColumn {
                            planned: planned.clone(),
                            target,
                            is_key,
                            is_as_wanted: true,
                            is_native: false,
                        })
                    }
                },
            );
        }
        columns
    }
}
