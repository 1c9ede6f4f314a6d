//! Reads the targets back, for `verify` and `peek`.

use arrow_array::Array;
use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, PeekedRows, Result, RowEffect, RowSet, SinkPeek, SinkRow, SinkTable, SinkVerify, TableId, Visitor,
    text,
};
use serde_json::Value;

use crate::config::SqlSinkConfig;
use crate::dialect::{Connection, KeyShare, Row};
use crate::inspect::Survey;
use crate::mapping::Mapping;
use crate::statements::{Side, Statements, list};
use crate::target::{Alteration, TableName};

const NULL: &str = "NULL";

/// The text `NULL` must not pass for a NULL.
fn cell(text: Option<String>) -> Option<String> {
    Some(match text {
        None => NULL.to_owned(),
        Some(text) if text.trim_start_matches('\\') == NULL => format!("\\{text}"),
        Some(text) => text,
    })
}

#[async_trait]
impl SinkVerify for SqlSinkConfig {
    fn render(&self, batch: &ChangeBatch, visit: Visitor<'_, SinkRow>) -> Result<()> {
        let mapping = self.mapping(&batch.schema.id);
        let types = Vec::from_iter(batch.schema.columns.iter().map(|planned| {
            let mut columns = mapping.iter().flat_map(|mapping| &mapping.columns);
            columns
                .find(|known| known.planned.name == planned.name)
                .map_or_else(|| self.dialect.nearest_type(planned, KeyShare::None), |known| known.target.ty.clone())
                .values
        }));
        for row in batch.iter().filter_map(|change| change.new).map(|row| row as usize) {
            let mut cells = Vec::new();
            for ((planned, values), array) in batch.schema.columns.iter().zip(&types).zip(batch.rows.columns()) {
                // A value that does not fit differs from whatever the target has.
                let unfit = |_| text::value(&planned.ty, array, row) + " (does not fit)";
                let text =
                    || values.convert(planned, false, array, row).map_or_else(unfit, |text| values.normalize(&text));
                cells.push(cell(array.is_valid(row).then(text)));
            }
            visit(SinkRow { cells, effect: RowEffect::Add, version: 0, may_be_kept: false })?;
        }
        Ok(())
    }

    async fn read_back(&self, table: &SinkTable, _saved: &Value, visit: Visitor<'_, SinkRow>) -> Result<()> {
        let name = self.target_name(&table.schema.id)?;
        let mut connection = self.dialect.connect().await?;
        let outcome = self.read_target(&mut *connection, table, &name, visit).await;
        connection.close().await;
        outcome
    }
}

impl SqlSinkConfig {
    async fn read_target(
        &self,
        connection: &mut dyn Connection,
        table: &SinkTable,
        name: &TableName,
        visit: Visitor<'_, SinkRow>,
    ) -> Result<()> {
        let survey = Survey::take(self, connection, std::slice::from_ref(name)).await?;
        let Some(target) = survey.targets.get(name) else { return Ok(()) };
        let record = survey.records.get(name);
        let layout = record.and_then(|record| record.layout(target));
        let mapping = Mapping::outside_run(table, target, layout, &*self.dialect, connection).await?;
        let statements = Statements { dialect: &*self.dialect, name, target, mapping: &mapping, stage: "" };

        let mut kept = RowSet::default();
        for origin in record.iter().flat_map(|record| &record.origins) {
            kept.add(&origin.sweep.kept.rows(table.retention));
        }
        // The pipeline may have yet to add or rename a column. `verify` compares no such column.
        let is_due = |column: &str| {
            mapping.alterations.iter().any(|each| match each {
                Alteration::Add { name, .. } => name == column,
                Alteration::Change { name, new_name, .. } => new_name == column && name != column,
                _ => false,
            })
        };
        let columns = &mapping.columns[..table.schema.columns.len()];
        let values = columns.iter().map(|column| {
            if is_due(&column.target.name) { NULL.to_owned() } else { statements.value(Side::Target, column) }
        });
        let is_kept = statements.may_contain(&kept, Side::Target);
        let query = format!(
            "SELECT {}, {}, CASE WHEN {is_kept} THEN 1 END FROM {} t",
            list(values),
            self.dialect.row_version(),
            target.own_rows
        );

        let mut take = |mut row: Row| {
            let may_be_kept = row.pop().flatten().is_some();
            let version = row.pop().flatten().and_then(|version| version.parse().ok()).unwrap_or(0);
            let cells = row
                .into_iter()
                .zip(columns)
                .map(|(text, column)| cell(text.map(|text| column.target.ty.values.normalize(&text))));
            visit(SinkRow { cells: cells.collect(), effect: RowEffect::Add, version, may_be_kept })
        };
        connection.visit(&query, &mut take).await
    }

    async fn peek_target(
        &self,
        connection: &mut dyn Connection,
        name: &TableName,
        limit: usize,
    ) -> Result<Option<PeekedRows>> {
        let Some((_, target)) = connection.describe(std::slice::from_ref(name)).await?.pop_first() else {
            return Ok(None);
        };
        let columns = Vec::from_iter(target.columns.iter().map(|column| column.name.clone()));
        let values = list(columns.iter().map(|name| self.dialect.identifier(name)));
        // A database does not know which rows came last, but keys mostly rise.
        let key = target
            .primary_key()
            .iter()
            .flat_map(|key| &key.columns)
            .map(|name| format!("{} DESC", self.dialect.identifier(name)))
            .collect::<Vec<_>>();
        let order = if key.is_empty() { String::new() } else { format!("ORDER BY {}", list(key)) };
        let mut rows =
            connection.query(&format!("SELECT {values} FROM {} {order} LIMIT {limit}", target.own_rows)).await?;
        rows.reverse();
        Ok(Some(PeekedRows { place: format!("table {name} in {}", self.dialect.server()), columns, rows }))
    }
}

#[async_trait]
impl SinkPeek for SqlSinkConfig {
    async fn peek(&self, table: &TableId, limit: usize) -> Result<Option<PeekedRows>> {
        let Ok(name) = self.target_name(table) else { return Ok(None) };
        let mut connection = self.dialect.connect().await?;
        let outcome = self.peek_target(&mut *connection, &name, limit).await;
        connection.close().await;
        outcome
    }
}
