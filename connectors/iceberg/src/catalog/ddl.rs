//! Creates tables and changes their schemas. Both can be repeated.

use std::collections::{BTreeSet, HashMap};

use iceberg::TableCreation;
use iceberg::spec::{FormatVersion, Schema, TableMetadataBuilder};
use pipeline_api::{Error, Marker, Problem, Result, SinkTable, TableId, fault};
use uuid::Uuid;

use crate::catalog::{Catalog, MARKER_PROPERTY, Table};
use crate::schema::{self, Existing, FIELDS_PROPERTY, FieldIds};
use crate::settings::{DELETES_METADATA, Settings};
use crate::upkeep::hourly;
use crate::{OrFatal, changelog, partition};

/// Asks every writer to encrypt the table's files.
const ENCRYPTION_KEY: &str = "encryption.key-id";

/// What makes a table the pipeline's own.
fn own_properties(settings: &Settings, lineage: Uuid, field_ids: &FieldIds) -> Result<HashMap<String, String>> {
    let pipeline = settings.pipeline.clone();
    let position = serde_json::Value::Null;
    let marker = Marker { version: Marker::VERSION, pipeline, lineage, checkpoint: 0, position, basis: None };
    let properties = [(MARKER_PROPERTY, marker.encode()), (FIELDS_PROPERTY, serde_json::to_string(field_ids)?)];
    let properties =
        properties.into_iter().chain(settings.is_changelog.then(|| (changelog::PROPERTY, "true".to_owned())));
    Ok(properties.map(|(name, value)| (name.to_owned(), value)).collect())
}

/// The table, created if it is missing, and taken over if it was made for the pipeline.
pub async fn provide(catalog: &dyn Catalog, planned: &SinkTable, settings: &Settings, lineage: Uuid) -> Result<Table> {
    let id = &planned.schema.id;
    match catalog.load(id).await? {
        Some(table) if table.property(MARKER_PROPERTY).is_some() => return Ok(table),
        Some(table) => {
            let properties = own_properties(settings, lineage, &match_fields(&table, planned)?)?;
            catalog.swap(&table, table.edit().set_properties(properties).or_fatal()?).await?;
        }
        None => {
            let (schema, field_ids) = schema::derive(&planned.schema, None)?;
            let mut properties = own_properties(settings, lineage, &field_ids)?;
            properties.extend(hourly::first_properties(planned));
            properties.extend(
                [(DELETES_METADATA.to_owned(), "true".to_owned())].into_iter().chain(settings.properties.clone()),
            );
            let creation = TableCreation::builder()
                .name(id.name().to_owned())
                .partition_spec(partition::spec(&planned.partition_keys, &schema)?);
            catalog
                .create(
                    id,
                    creation.schema(schema).properties(properties).format_version(settings.format_version).build(),
                )
                .await?;
            tracing::info!("created Iceberg table {id}");
        }
    }
    catalog.load(id).await?.filter(|table| table.property(MARKER_PROPERTY).is_some()).ok_or_else(raced)
}

/// The fields of a table that someone else has made, if it is empty and has just the planned columns.
pub fn match_fields(table: &Table, planned: &SinkTable) -> Result<FieldIds, Problem> {
    let metadata = table.metadata();
    let mut faults = Vec::new();
    let mut field_ids = FieldIds::new();
    let rows =
        metadata.current_snapshot().map(|snapshot| snapshot.summary().additional_properties.get("total-records"));
    faults.extend(rows.is_some_and(|rows| rows.is_none_or(|rows| rows != "0")).then(|| "it has rows".to_owned()));
    faults.extend((metadata.format_version() == FormatVersion::V1).then(|| "it has format version 1".to_owned()));
    let fields = metadata.current_schema().as_struct().fields();
    for column in &planned.schema.columns {
        let name = &column.name;
        match fields.iter().find(|field| field.name == *name) {
            None => faults.push(format!("it lacks column {name}")),
            Some(field) if !schema::holds(&field.field_type, &column.ty) => {
                faults.push(format!("column {name} is {}, which cannot hold {}", field.field_type, column.ty))
            }
            Some(field) if field.required && column.nullable => {
                faults.push(format!("column {name} is required, and may be NULL"))
            }
            Some(field) => drop(field_ids.insert(column.id, field.id)),
        }
    }
    faults.extend(
        fields
            .iter()
            .filter(|field| planned.schema.position(&field.name).is_none())
            .map(|field| format!("nothing fills column {}", field.name)),
    );
    let problem =
        || Problem::error(format!("Iceberg table {} exists, and no pipeline made it: {}", table.id, faults.join("; ")));
    if faults.is_empty() { Ok(field_ids) } else { Err(problem().fix("drop or correct it, or route to another name")) }
}

pub fn raced() -> Error {
    Error::transient("another writer changed it while it was being created or altered")
}

/// How a table differs from the plan.
pub struct Alteration {
    edit: TableMetadataBuilder,
    /// In words.
    pub parts: Vec<String>,
}

/// `None` if it does not. Where the file names no partitions, the table's own are kept.
pub fn alteration(table: &Table, planned: &SinkTable, settings: &Settings) -> Result<Option<Alteration>> {
    if table.property(changelog::PROPERTY).is_some() != settings.is_changelog {
        return Err(Error::fatal("it was written with another `sink.mode`. Put that back, or route to another name"));
    }
    if table.property(ENCRYPTION_KEY).is_some() {
        return Err(Error::fatal(format!(
            "it has `{ENCRYPTION_KEY}`, and the pipeline cannot encrypt files itself. Route to another name"
        )));
    }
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
    let mut edit = table.edit();
    let mut parts = Vec::new();
    let identifiers = |schema: &Schema| schema.identifier_field_ids().collect::<BTreeSet<_>>();
    let is_same_schema =
        schema.as_struct() == existing.schema.as_struct() && identifiers(&schema) == identifiers(existing.schema);
    if !is_same_schema || field_ids != existing.field_ids {
        let names = |schema: &Schema| {
            schema.as_struct().fields().iter().map(|field| field.name.clone()).collect::<BTreeSet<_>>()
        };
        let old = names(existing.schema);
        let new = names(&schema);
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
    if hourly::has_new_masks(table, planned) {
        parts.push("let its hourly snapshots expire, since its transform has changed".to_owned());
        edit = hourly::drop_tags(table, planned, edit)?;
    }
    if settings.format_version > metadata.format_version() {
        parts.push(format!("upgrade it to format {}", settings.format_version));
        edit = edit.upgrade_format_version(settings.format_version).or_fatal()?;
    }
    for (name, value) in settings.properties.iter().filter(|(name, value)| table.property(name) != Some(value)) {
        parts.push(format!("set {name}"));
        edit = edit.set_properties(HashMap::from([(name.clone(), value.clone())])).or_fatal()?;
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
pub async fn evolve(catalog: &dyn Catalog, table: Table, planned: &SinkTable, settings: &Settings) -> Result<Table> {
    let Some(Alteration { edit, .. }) = alteration(&table, planned, settings)? else { return Ok(table) };
    if !catalog.swap(&table, edit).await? {
        return Err(raced());
    }
    fault::point("schema-changed");
    catalog.load(&table.id).await?.ok_or_else(raced)
}
