//! Creates tables and changes their schemas. Both can be repeated.

use std::collections::{BTreeSet, HashMap};

use iceberg::spec::{Schema, TableMetadataBuilder};
use pipeline_api::{Error, Marker, Result, SinkTable, TableId, fault};
use uuid::Uuid;

use crate::catalog::{Catalog, MARKER_PROPERTY, Table};
use crate::schema::{self, Existing, FIELDS_PROPERTY};
use crate::{OrFatal, partition};

pub async fn create(catalog: &Catalog, planned: &SinkTable, pipeline: &str, lineage: Uuid) -> Result<Table> {
    let (schema, field_ids) = schema::derive(&planned.schema, None)?;
    let position = serde_json::Value::Null;
    let marker = Marker {
        version: Marker::VERSION,
        pipeline: pipeline.to_owned(),
        lineage,
        checkpoint: 0,
        position,
        basis: None,
    };
    let properties = [(MARKER_PROPERTY, marker.encode()), (FIELDS_PROPERTY, serde_json::to_string(&field_ids)?)];
    let spec = partition::spec(&planned.partition_keys, &schema)?;
    catalog
        .create(&planned.schema.id, schema, spec, properties.map(|(name, value)| (name.to_owned(), value)).into())
        .await
}

/// How a table differs from the plan.
pub struct Alteration {
    edit: TableMetadataBuilder,
    /// In words.
    pub parts: Vec<String>,
}

/// `None` if it does not. Where the file names no partitions, the table's own are kept.
pub fn alteration(table: &Table, planned: &SinkTable) -> Result<Option<Alteration>> {
    let metadata = table.metadata();
    let existing = Existing {
        schema: metadata.current_schema(),
        field_ids: serde_json::from_str(table.property(FIELDS_PROPERTY).unwrap_or_default())?,
        last_id: metadata.last_column_id(),
        may_replace: planned.is_renewed,
    };
    let (schema, field_ids) = schema::derive(&planned.schema, Some(&existing))?;
    let spec = partition::spec(&planned.partition_keys, &schema)?;
    let sources = metadata.partition_specs_iter().flat_map(|spec| spec.fields());
    if let Some(lost) = sources.into_iter().find(|field| schema.field_by_id(field.source_id).is_none()) {
        return Err(partition_lost(&table.id, &lost.name));
    }
    let (mut edit, mut parts) = (table.edit(), Vec::new());
    let identifiers = |schema: &Schema| schema.identifier_field_ids().collect::<BTreeSet<_>>();
    let is_same_schema =
        schema.as_struct() == existing.schema.as_struct() && identifiers(&schema) == identifiers(existing.schema);
    if !is_same_schema || field_ids != existing.field_ids {
        let names = |schema: &Schema| {
            schema.as_struct().fields().iter().map(|field| field.name.clone()).collect::<BTreeSet<_>>()
        };
        let (old, new) = (names(existing.schema), names(&schema));
        parts.extend(
            new.difference(&old)
                .map(|name| format!("add {name}"))
                .chain(old.difference(&new).map(|name| format!("drop {name}"))),
        );
        parts.extend((old == new).then(|| "change its columns".to_owned()));
        let former =
            (schema::former_fields_property(metadata.current_schema_id()), serde_json::to_string(&existing.field_ids)?);
        let properties = HashMap::from([(FIELDS_PROPERTY.to_owned(), serde_json::to_string(&field_ids)?), former]);
        edit = edit.add_current_schema(schema).and_then(|edit| edit.set_properties(properties)).or_fatal()?;
    }
    if !planned.partition_keys.is_empty() && !partition::is_same(&spec, metadata.default_partition_spec()) {
        parts.push(format!("partition new rows by {}", planned.partition_keys.join(", ")));
        edit = edit.add_default_partition_spec(spec).or_fatal()?;
    }
    Ok((!parts.is_empty()).then_some(Alteration { edit, parts }))
}

fn partition_lost(id: &TableId, field: &str) -> Error {
    Error::fatal(format!(
        "the column behind its partition field {field} would be dropped or replaced. Drop the table, then use \
         `pipeline resnapshot FILE {id}`"
    ))
}

/// Returns the table with the planned schema and partitions.
pub async fn evolve(catalog: &Catalog, table: Table, planned: &SinkTable) -> Result<Table> {
    let Some(Alteration { edit, .. }) = alteration(&table, planned)? else { return Ok(table) };
    let raced = || Error::transient("another writer changed it while its schema was being changed");
    if !catalog.swap(&table, edit).await? {
        return Err(raced());
    }
    fault::point("schema-changed");
    catalog.load(&table.id).await?.ok_or_else(raced)
}
