//! Creates tables and changes their schemas. Both can be repeated.

use std::collections::{BTreeSet, HashMap};

use iceberg::spec::Schema;
use pipeline_api::{Error, Marker, Result, SinkTable, fault};
use uuid::Uuid;

use crate::OrFatal;
use crate::catalog::{Catalog, MARKER_PROPERTY, Table};
use crate::schema::{self, Existing, FIELDS_PROPERTY};

pub async fn create(catalog: &Catalog, planned: &SinkTable, pipeline: &str, lineage: Uuid) -> Result<Table> {
    let (schema, field_ids) = schema::derive(&planned.schema, None)?;
    let position = serde_json::Value::Null;
    let marker = Marker { version: Marker::VERSION, pipeline: pipeline.to_owned(), lineage, checkpoint: 0, position };
    let properties = [(MARKER_PROPERTY, marker.encode()), (FIELDS_PROPERTY, serde_json::to_string(&field_ids)?)];
    catalog.create(&planned.schema.id, schema, properties.map(|(name, value)| (name.to_owned(), value)).into()).await
}

/// Returns the table with the planned schema.
pub async fn evolve(catalog: &Catalog, table: Table, planned: &SinkTable) -> Result<Table> {
    let metadata = table.metadata();
    let existing = Existing {
        schema: metadata.current_schema(),
        field_ids: serde_json::from_str(table.property(FIELDS_PROPERTY).unwrap_or_default())?,
        last_id: metadata.last_column_id(),
        may_replace: planned.is_renewed,
    };
    let (schema, field_ids) = schema::derive(&planned.schema, Some(&existing))?;
    let identifiers = |schema: &Schema| schema.identifier_field_ids().collect::<BTreeSet<_>>();
    if schema.as_struct() == existing.schema.as_struct() && identifiers(&schema) == identifiers(existing.schema) {
        return Ok(table);
    }
    let properties = HashMap::from([(FIELDS_PROPERTY.to_owned(), serde_json::to_string(&field_ids)?)]);
    let edit = table.edit().add_current_schema(schema).and_then(|edit| edit.set_properties(properties)).or_fatal()?;
    let raced = || Error::transient("another writer changed it while its schema was being changed");
    if !catalog.swap(&table, edit).await? {
        return Err(raced());
    }
    fault::point("schema-changed");
    catalog.load(&table.id).await?.ok_or_else(raced)
}
