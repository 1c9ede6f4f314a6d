//! Reads the indexes back, for `verify` and `peek`.

use std::collections::BTreeSet;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, Membership, PeekedRows, Result, RowEffect, RowSet, SinkPeek, SinkRow, SinkTable, SinkVerify, TableId,
    Visitor,
};
use serde_json::Value;

use crate::client::Client;
use crate::config::ElasticsearchConfig;
use crate::document::{SourceWriter, fields, scalar};
use crate::index::{self, Index, Scroll, name_of};
use crate::state::State;

/// Gives a value one text, whichever scale its column has had, and whichever fields its ROW has gained since.
fn cell(json: &str) -> String {
    fn drop_nulls(value: &mut Value) {
        match value {
            Value::Object(members) => {
                members.retain(|_, member| !member.is_null());
                members.values_mut().for_each(drop_nulls);
            }
            Value::Array(items) => items.iter_mut().for_each(drop_nulls),
            _ => {}
        }
    }
    match serde_json::from_str::<Value>(json) {
        Ok(Value::Number(_)) if json.contains('.') && !json.contains(['e', 'E']) => {
            json.trim_end_matches('0').trim_end_matches('.').to_owned()
        }
        Ok(Value::String(text)) if text != "null" => text,
        Ok(mut value @ (Value::Object(_) | Value::Array(_))) => {
            drop_nulls(&mut value);
            value.to_string()
        }
        _ => json.to_owned(),
    }
}

#[async_trait]
impl SinkVerify for ElasticsearchConfig {
    fn render(&self, batch: &ChangeBatch, visit: Visitor<'_, SinkRow>) -> Result<()> {
        let writer = SourceWriter::new(batch);
        for row in batch.iter().filter_map(|change| change.new) {
            let mut cells = Vec::new();
            for (_, values) in &writer.columns {
                let mut json = Vec::new();
                values.write(row as usize, &mut json);
                cells.push(Some(cell(&String::from_utf8_lossy(&json))));
            }
            visit(SinkRow { cells, effect: RowEffect::Add, version: 0, may_be_kept: false })?;
        }
        Ok(())
    }

    async fn read_back(&self, table: &SinkTable, saved: &Value, visit: Visitor<'_, SinkRow>) -> Result<()> {
        let schema = &table.schema;
        let name = name_of(&schema.id);
        let client = Client::connect(self).await?;
        if Index::find(&client, &name).await?.is_none() {
            return Ok(());
        }
        let mut kept = RowSet::default();
        let stored = State::read(saved)?.tables.into_iter().find(|state| state.schema.id == schema.id);
        for origin in stored.iter().flat_map(|state| &state.origins) {
            kept.add(&origin.sweep.kept.rows(table.retention));
        }
        // The kept rows are described by the ids that the columns have in a run.
        let stored_schema = stored.as_ref().map_or(schema, |state| &state.schema);

        let mut scroll = Scroll::new(&client, &name);
        while let Some(hits) = scroll.next_page().await? {
            for hit in hits {
                let source = hit.source(&name)?;
                let fields = fields(source.as_bytes());
                let cells = schema.names().map(|name| Some(cell(fields.get(name).map_or("null", |json| json.get()))));
                let may_be_kept = !kept.is_empty() && {
                    let source = serde_json::from_str(source).unwrap_or_default();
                    kept.membership(|column| scalar(stored_schema, &source, column)) != Membership::Outside
                };
                visit(SinkRow { cells: cells.collect(), effect: RowEffect::Add, version: hit.version, may_be_kept })?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl SinkPeek for ElasticsearchConfig {
    async fn peek(&self, table: &TableId, limit: usize) -> Result<Option<PeekedRows>> {
        let name = name_of(table);
        let client = Client::connect(self).await?;
        if index::check_name(&name).is_some() || Index::find(&client, &name).await?.is_none() {
            return Ok(None);
        }
        index::refresh(&client, &name).await?;
        let hits = index::sample(&client, &name, limit).await?;
        let documents = hits.iter().map(|hit| Ok(fields(hit.source(&name)?.as_bytes()))).collect::<Result<Vec<_>>>()?;
        let columns = Vec::from_iter(BTreeSet::from_iter(documents.iter().flat_map(|fields| fields.keys().cloned())));
        let text =
            |json: &str| (json != "null").then(|| serde_json::from_str(json).unwrap_or_else(|_| json.to_owned()));
        let rows =
            documents.iter().map(|fields| columns.iter().map(|name| text(fields.get(name)?.get())).collect()).collect();
        Ok(Some(PeekedRows { place: format!("index {name}"), columns, rows }))
    }
}
