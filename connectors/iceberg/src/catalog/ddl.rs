//! Creates and alters tables. A crash may repeat either step.

use std::collections::HashMap;

use iceberg::TableCreation;
use iceberg::spec::TableMetadataBuilder;
use pipeline_api::{Code, Error, Marker, Result, SinkTable, fault};
use uuid::Uuid;

use super::contract::Catalog;
use crate::error::OrCode;
use crate::table::alteration::{self, Alteration};
use crate::table::rebuild::StoredRebuild;
use crate::table::schema::{self, FieldIds, MappedSchema};
use crate::table::{Settings, Table, history, partition_spec, properties};

/// Loads a table that has a marker. A missing table is created, and one that was made for the pipeline is taken over.
pub async fn load_or_create(
    catalog: &dyn Catalog,
    planned: &SinkTable,
    settings: &Settings,
    lineage: Uuid,
) -> Result<Table> {
    let id = &planned.schema.id;
    match catalog.load(id).await? {
        Some(table) if table.has_property(properties::MARKER) => return Ok(table),
        Some(table) => {
            let field_ids = alteration::match_fields(&table, planned)?;
            tracing::debug!("taking over the empty Iceberg table {id}");
            let edit = table.edit().set_properties(own_properties(settings, lineage, &field_ids)?);
            catalog.swap(&table, edit.or_code(Code::Internal)?).await?;
        }
        None => {
            catalog.create(id, creation(planned, settings, lineage)?).await?;
            tracing::info!("created Iceberg table {id}");
        }
    }
    catalog.load(id).await?.filter(|table| table.has_property(properties::MARKER)).ok_or_else(conflict)
}

/// Gives a table the planned schema, partitions and properties, and returns it as it then is.
pub async fn alter(catalog: &dyn Catalog, table: Table, planned: &SinkTable, settings: &Settings) -> Result<Table> {
    let Some(Alteration { edit, steps }) = alteration::plan(&table, planned, settings)? else {
        return Ok(table);
    };
    tracing::debug!("altering Iceberg table {}: {}", table.id, steps.join(", "));
    apply(catalog, &table, edit).await
}

/// Commits an edit, and returns the table as it then is.
pub async fn apply(catalog: &dyn Catalog, table: &Table, edit: TableMetadataBuilder) -> Result<Table> {
    if !catalog.swap(table, edit).await? {
        return Err(conflict());
    }
    fault::point("schema-changed");
    catalog.load(&table.id).await?.ok_or_else(conflict)
}

/// Shows readers the table that has been built aside, and returns it.
pub async fn end_rebuild(catalog: &dyn Catalog, table: &Table, rebuild: &StoredRebuild) -> Result<Table> {
    let table = apply(catalog, table, rebuild.publish(table.stored_metadata(), table.edit())?).await?;
    tracing::info!("Iceberg table {} has been rebuilt, and its readers now see the new one", table.id);
    Ok(table)
}

/// Takes a rolled-back table as it is, since a re-snapshot is about to fill it again.
pub async fn accept_rollback(catalog: &dyn Catalog, table: &Table) -> Result<Table> {
    tracing::debug!("accepting the rollback of Iceberg table {}, since it is to be filled again", table.id);
    let is_swapped = catalog.swap(table, history::accept_rollback(table)?).await?;
    match catalog.load(&table.id).await? {
        Some(table) if is_swapped => Ok(table),
        _ => Err(conflict()),
    }
}

fn creation(planned: &SinkTable, settings: &Settings, lineage: Uuid) -> Result<TableCreation> {
    let MappedSchema { schema, field_ids } = schema::create(&planned.schema)?;

    let mut values = own_properties(settings, lineage, &field_ids)?;
    if !planned.masks.is_empty() {
        values.insert(properties::MASKS.to_owned(), planned.masks.clone());
    }
    values.insert(properties::DELETES_OLD_METADATA.to_owned(), "true".to_owned());
    values.extend(settings.properties.clone());

    Ok(TableCreation::builder()
        .name(planned.schema.id.name().to_owned())
        .partition_spec(partition_spec::from_terms(&planned.partition_keys, &schema)?)
        .schema(schema)
        .properties(values)
        .format_version(settings.format_version)
        .build())
}

/// The properties that make a table the pipeline's own.
fn own_properties(settings: &Settings, lineage: Uuid, field_ids: &FieldIds) -> Result<HashMap<String, String>> {
    let marker = Marker {
        version: Marker::VERSION,
        pipeline: settings.pipeline.clone(),
        lineage,
        checkpoint: 0,
        position: serde_json::Value::Null,
        basis: None,
    };

    let mut values = HashMap::new();
    values.insert(properties::MARKER.to_owned(), marker.encode());
    values.insert(properties::FIELDS.to_owned(), serde_json::to_string(field_ids)?);
    values.extend(settings.mode.property().map(|name| (name.to_owned(), "true".to_owned())));
    Ok(values)
}

fn conflict() -> Error {
    Error::new(Code::Conflict, "another writer changed it while it was being created or altered")
}
