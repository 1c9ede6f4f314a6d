//! Compares a table with the plan.

use std::collections::{BTreeSet, HashMap};

use iceberg::spec::{FormatVersion, NestedField, Schema, TableMetadataBuilder};
use pipeline_api::{Code, Column, Error, Problem, Result, SinkTable};

use super::fills::{self, Fills};
use super::loaded::Table;
use super::rebuild::StoredRebuild;
use super::schema::{self, FieldIds, MappedSchema, OldRows};
use super::settings::{Mode, Settings};
use super::types;
use super::{hourly_tags, partition_spec, properties, rebuild, soft_delete, unconverted};
use crate::error::OrCode;

/// What must change in a table for it to be as planned.
pub struct Alteration {
    pub edit: TableMetadataBuilder,
    /// Each change in words, such as `add note`.
    pub steps: Vec<String>,
}

/// Returns `None` if the table is as planned. Where the file names no partitions, the table keeps its own.
pub fn plan(table: &Table, planned: &SinkTable, settings: &Settings) -> Result<Option<Alteration>> {
    check_is_writable(table, settings)?;
    let metadata = table.metadata();
    let Evolution { current, wanted, fills } = evolve(table, planned)?;
    let spec = partition_spec::from_terms(&planned.partition_keys, &wanted.schema)?;
    check_kept_rows_have_key(table, planned, &wanted)?;
    check_partition_columns(table, &wanted.schema)?;

    let mut edit = table.edit();
    let mut steps = Vec::new();
    if table.rebuild().is_some() && hourly_tags::has_new_masks(table, planned) {
        edit = rebuild::hide_from_readers(table.stored_metadata(), &planned.schema, edit)?;
    }
    let rebuild = table.rebuild().map(|rebuild| StoredRebuild { fills: fills.clone(), ..rebuild.clone() });
    if let Some(rebuild) = &rebuild
        && table.fills().is_some_and(|stored| *stored != fills)
    {
        steps.push("change how its old rows are filled".to_owned());
        edit = rebuild.store(edit)?;
    }
    if !is_same_schema(&current, &wanted) {
        steps.extend(describe_columns(&current.schema, &wanted.schema));
        let fields = serde_json::to_string(&wanted.field_ids)?;
        let former_fields = serde_json::to_string(&current.field_ids)?;
        let mut values = HashMap::from([(properties::former_fields(metadata.current_schema_id()), former_fields)]);
        if let Some(rebuild) = &rebuild {
            edit = rebuild.change_schema(wanted.schema, fields, edit)?;
        } else {
            edit = edit.add_current_schema(wanted.schema).or_code(Code::SchemaChange)?;
            values.insert(properties::FIELDS.to_owned(), fields);
        }
        edit = edit.set_properties(values).or_code(Code::Internal)?;
    }

    // A spec must fit the current schema, so a new one waits for the end of a rebuild.
    let may_repartition = !planned.partition_keys.is_empty() && table.rebuild().is_none();
    if may_repartition && !partition_spec::is_same(&spec, metadata.default_partition_spec()) {
        steps.push(format!("partition new rows by {}", planned.partition_keys.join(", ")));
        edit = edit.add_default_partition_spec(spec).or_code(Code::UnsupportedTable)?;
    }

    if hourly_tags::has_new_masks(table, planned) {
        steps.push("let its hourly snapshots expire, since its transform has changed".to_owned());
        edit = hourly_tags::drop_tags(table, planned, edit)?;
    }

    if settings.format_version > metadata.format_version() {
        steps.push(format!("upgrade it to format {}", settings.format_version));
        edit = edit.upgrade_format_version(settings.format_version).or_code(Code::UnsupportedTable)?;
    }

    for (name, value) in &settings.properties {
        if table.property(name) != Some(value) {
            steps.push(format!("set {name}"));
            edit = edit.set_properties([(name.clone(), value.clone())].into()).or_code(Code::InvalidFile)?;
        }
    }
    Ok(if steps.is_empty() { None } else { Some(Alteration { edit, steps }) })
}

struct Evolution {
    current: MappedSchema,
    wanted: MappedSchema,
    fills: Fills,
}

fn evolve(table: &Table, planned: &SinkTable) -> Result<Evolution> {
    let metadata = table.metadata();
    let current = current_schema(table)?;
    let partition_sources = table.partition_sources();
    let is_emptied = table.is_emptied();
    let old_rows =
        if is_emptied { OldRows::Absent { partition_sources: &partition_sources } } else { OldRows::Present };

    let kept = without_unmasked_fields(table, planned, current.clone());
    let wanted = schema::evolve(&kept, &planned.schema, old_rows, metadata.last_column_id())?;
    let wanted = wanted.with_fields(&planned.schema, |column, field| {
        // Someone may have described a column in the catalog, so a doc is never removed.
        field.doc = planned.comments.get(&column.id).cloned().or(field.doc.take());
        if current.field_of(column.id).is_none() && fills::has_initial_defaults(table) {
            field.initial_default = fills::planned_default(planned, column);
        }
    })?;
    let wanted = unconverted::carry_over(table, planned, &kept, wanted)?;

    let has_rows = !is_emptied && metadata.current_snapshot().is_some();
    let fills = if has_rows { fills::plan(table, planned, &kept, &wanted)? } else { Fills::new() };
    Ok(Evolution { current, wanted, fills })
}

/// No re-snapshot reaches a marked row, so under a new mask each computed column starts afresh with a new field.
fn without_unmasked_fields(table: &Table, planned: &SinkTable, mut schema: MappedSchema) -> MappedSchema {
    if Mode::of(table) == Mode::SoftDelete && planned.is_renewed && hourly_tags::has_new_masks(table, planned) {
        let is_mark = |column: &Column| soft_delete::COLUMNS.iter().any(|(name, _)| *name == column.name);
        for column in
            planned.schema.columns.iter().filter(|column| column.id >= Column::FIRST_DERIVED_ID && !is_mark(column))
        {
            schema.field_ids.remove(&column.id);
        }
    }
    schema
}

/// Whether the planned schema has a field that the table's files must be written again for. That takes a rebuild.
pub fn needs_fills(table: &Table, planned: &SinkTable) -> Result<bool> {
    Ok(!evolve(table, planned)?.fills.is_empty())
}

pub fn has_impossible_type_change(table: &Table, planned: &SinkTable) -> Result<bool> {
    Ok(current_schema(table)?.has_impossible_type_change(&planned.schema))
}

/// The fields that partition the table and cannot take their column's new type, each as it is and as it is to be. A
/// partition spec names a field by its id, so that stays.
pub fn retyped_partition_fields(table: &Table, planned: &SinkTable) -> Result<Vec<(NestedField, NestedField)>> {
    let current = without_unmasked_fields(table, planned, current_schema(table)?);
    let sources = table.partition_sources();
    // `check_kept_rows_have_key` refuses such a key.
    let keeps_rows = planned.keeps_deleted_rows && table.metadata().current_snapshot().is_some();
    let is_convertible = |column: &&Column| {
        let is_refused = keeps_rows && planned.schema.key_columns().any(|key| key.id == column.id);
        !is_refused && fills::keeps_old_values(table, planned, column)
    };
    let mut retyped = Vec::new();
    for column in planned.schema.columns.iter().filter(is_convertible) {
        if let Some(old) = current.field_of(column.id).filter(|field| sources.contains(&field.id))
            && !types::can_retype(&fills::column_type(old)?, &column.ty)
        {
            let field_type = Box::new(types::field_type(&column.ty, &mut table.metadata().last_column_id()));
            let new = NestedField { field_type, initial_default: None, write_default: None, ..old.clone() };
            retyped.push((old.clone(), new));
        }
    }
    Ok(retyped)
}

fn current_schema(table: &Table) -> Result<MappedSchema> {
    Ok(MappedSchema { schema: (**table.metadata().current_schema()).clone(), field_ids: table.field_ids()? })
}

fn check_is_writable(table: &Table, settings: &Settings) -> Result<()> {
    if Mode::of(table) != settings.mode {
        let message = "it was written with another `sink.mode`. Put that back, or route to another name";
        return Err(Error::new(Code::FileEdited, message).of_table(&table.id));
    }
    if table.has_property(properties::ENCRYPTION_KEY) {
        let message = format!(
            "it has `{}`, and the pipeline cannot encrypt files itself. Route to another name",
            properties::ENCRYPTION_KEY
        );
        return Err(Error::new(Code::UnsupportedTable, message).of_table(&table.id));
    }
    Ok(())
}

/// Fails if `schema` lacks a column by which the table is or has been partitioned.
fn check_partition_columns(table: &Table, schema: &Schema) -> Result<()> {
    let mut fields = table.metadata().partition_specs_iter().flat_map(|spec| spec.fields());
    let Some(lost) = fields.find(|field| schema.field_by_id(field.source_id).is_none()) else {
        return Ok(());
    };
    let message = format!(
        "the column behind its partition field {} would be dropped or replaced. Drop the table, then use \
         `pipeline resnapshot FILE {}`",
        lost.name, table.id
    );
    Err(Error::new(Code::SchemaChange, message).of_table(&table.id))
}

/// Fails if the key would get a new field in a table whose old rows stay and get changes. A new row might then not replace
/// its old one, since a `USING` clause can give a retyped key any value.
fn check_kept_rows_have_key(table: &Table, planned: &SinkTable, wanted: &MappedSchema) -> Result<()> {
    let metadata = table.metadata();
    let is_new = |column: &&Column| wanted.field_ids.get(&column.id).is_some_and(|id| *id > metadata.last_column_id());
    let Some(column) = planned.schema.key_columns().find(is_new) else { return Ok(()) };
    let keeps_partitions = table.partition_sources().iter().all(|id| wanted.schema.field_by_id(*id).is_some());
    let only_gets_inserts = planned.is_append_only && keeps_partitions;
    if !planned.keeps_deleted_rows || only_gets_inserts || metadata.current_snapshot().is_none() {
        return Ok(());
    }
    let message = format!("it keeps deleted rows, and those have no value for its new key column {}", column.name);
    let fix = "route it to another name, and run with `--on-edit copy`. The old table keeps its rows";
    Err(Error::new(Code::SchemaChange, message).with_fix(fix).of_table(&table.id))
}

/// Compares whole schemas, since the order of the fields counts too, and so do fields that someone else has added.
fn is_same_schema(current: &MappedSchema, wanted: &MappedSchema) -> bool {
    let identifiers = |schema: &Schema| schema.identifier_field_ids().collect::<BTreeSet<_>>();
    current.schema.as_struct() == wanted.schema.as_struct()
        && identifiers(&current.schema) == identifiers(&wanted.schema)
        && current.field_ids == wanted.field_ids
}

fn describe_columns(current: &Schema, wanted: &Schema) -> Vec<String> {
    let old = field_names(current);
    let new = field_names(wanted);
    if old == new {
        return vec!["change its columns".to_owned()];
    }

    let added = new.difference(&old).map(|name| format!("add {name}"));
    let dropped = old.difference(&new).map(|name| format!("drop {name}"));
    added.chain(dropped).collect()
}

fn field_names(schema: &Schema) -> BTreeSet<&str> {
    schema.as_struct().fields().iter().map(|field| field.name.as_str()).collect()
}

/// Maps the planned columns to the fields of a table that someone else has made. The table must be empty, and must have
/// exactly those columns.
pub fn match_fields(table: &Table, planned: &SinkTable) -> Result<FieldIds, Problem> {
    let metadata = table.metadata();
    let mut obstacles = Vec::new();
    if let Some(snapshot) = metadata.current_snapshot()
        && snapshot.summary().additional_properties.get("total-records").is_none_or(|rows| rows != "0")
    {
        obstacles.push("it has rows".to_owned());
    }
    if metadata.format_version() == FormatVersion::V1 {
        obstacles.push("it has format version 1".to_owned());
    }

    let fields = metadata.current_schema().as_struct().fields();
    let mut field_ids = FieldIds::new();
    for column in &planned.schema.columns {
        let name = &column.name;
        let Some(field) = fields.iter().find(|field| field.name == *name) else {
            obstacles.push(format!("it lacks column {name}"));
            continue;
        };
        if !types::holds(&field.field_type, &column.ty) {
            obstacles.push(format!("column {name} is {}, which cannot hold {}", field.field_type, column.ty));
        } else if field.required && column.nullable {
            obstacles.push(format!("column {name} is required, and may be NULL"));
        }
        field_ids.insert(column.id, field.id);
    }
    for field in fields {
        if planned.schema.position(&field.name).is_none() {
            obstacles.push(format!("nothing fills column {}", field.name));
        }
    }

    if obstacles.is_empty() {
        return Ok(field_ids);
    }
    let message = format!("Iceberg table {} exists, and no pipeline made it: {}", table.id, obstacles.join("; "));
    Err(Problem::error(message).with_code(Code::DestinationTaken).fix("drop or correct it, or route to another name"))
}
