//! Works out the schema that a table needs next. Nothing here does I/O.

use std::collections::BTreeMap;

use pipeline_api::{Column, SinkTable};

use crate::config::PaimonConfig;
use crate::format::Schema;
use crate::format::types::{Field, FieldIds};

const DEFAULT_BUCKETS: u32 = 4;

/// The schema of a table that has no rows, and so can take any. It keeps the options of `current`.
pub fn afresh(config: &PaimonConfig, current: &Schema, planned: &SinkTable) -> Schema {
    let mut ids = FieldIds { highest: current.highest_field_id };
    let fields = planned.schema.columns.iter().map(|column| Field::new(&column.name, &column.ty, &mut ids)).collect();
    let mut schema = with_fields(config, current, planned, fields, ids);
    schema.primary_keys = planned.schema.key_columns().map(|column| column.name.clone()).collect();
    schema.partition_keys = config.partition_keys(planned).to_vec();

    let buckets = config.buckets.or(u32::try_from(current.buckets()).ok()).unwrap_or(DEFAULT_BUCKETS);
    schema.set_buckets((!schema.primary_keys.is_empty()).then_some(buckets));
    schema
}

/// The schema under which the table's rows can stay. An error says why there is none.
pub fn in_place(config: &PaimonConfig, current: &Schema, planned: &SinkTable) -> Result<Schema, String> {
    let field_ids = current.field_ids();
    let is_foreign = |field: &&Field| !field_ids.values().any(|id| *id == field.id);
    let field_of = |column: &Column| match field_ids.get(&column.id) {
        Some(id) => current.fields.iter().find(|field| field.id == *id),
        None => current.field(&column.name).filter(is_foreign),
    };

    let mut ids = FieldIds { highest: current.highest_field_id };
    let mut fields = Vec::new();
    for column in &planned.schema.columns {
        fields.push(match field_of(column) {
            Some(old) => evolved_field(current, old, column, &mut ids)?,
            None => Field::new(&column.name, &column.ty, &mut ids),
        });
    }

    // The key keeps its order, which the files are sorted by.
    let new_name =
        |name: &String| fields.iter().find(|field| current.field(name).is_some_and(|old| old.id == field.id));
    let renamed =
        |names: &[String]| names.iter().map(|name| Some(new_name(name)?.name.clone())).collect::<Option<Vec<_>>>();
    let is_planned_key = |names: &Vec<String>| {
        names.len() == planned.schema.key.len()
            && planned.schema.key_columns().all(|column| names.contains(&column.name))
    };
    let primary_keys = renamed(&current.primary_keys).filter(is_planned_key).ok_or("its key has changed")?;
    let wanted_partitions = config.partition_keys(planned);
    if renamed(&current.partition_keys).as_ref() != Some(&current.partition_keys)
        || !(wanted_partitions.is_empty() || wanted_partitions == current.partition_keys)
    {
        return Err("its partition columns have changed".to_owned());
    }
    if let Some(buckets) =
        config.buckets.filter(|buckets| !primary_keys.is_empty() && *buckets as i32 != current.buckets())
    {
        return Err(format!("it has {} buckets, and the file asks for {buckets}", current.buckets()));
    }

    // The columns that someone else has added stay, and are NULL in every row that the sink writes.
    let mut foreign = Vec::new();
    for old in current.fields.iter().filter(is_foreign).filter(|old| fields.iter().all(|field| field.id != old.id)) {
        if fields.iter().any(|field| field.name == old.name) {
            return Err(format!("someone else has added a column {} to it", old.name));
        }
        foreign.push(Field { ty: old.ty.clone().with_nulls(true), ..old.clone() });
    }
    let mut schema = with_fields(config, current, planned, fields, ids);
    schema.fields.extend(foreign);
    Ok(Schema { primary_keys, ..schema })
}

fn evolved_field(current: &Schema, old: &Field, column: &Column, ids: &mut FieldIds) -> Result<Field, String> {
    // The bytes of a key or a partition depend on its type.
    let is_fixed = current.primary_keys.contains(&old.name) || current.partition_keys.contains(&old.name);
    match old.ty.evolved(&column.ty, ids).filter(|ty| !is_fixed || ty.name() == old.ty.name()) {
        Some(ty) => Ok(Field { name: column.name.clone(), ty, ..old.clone() }),
        None => Err(format!("its column {} is {}, and cannot become {}", old.name, old.ty.name(), column.ty)),
    }
}

/// `fields` has one for each planned column. Only the key's are NOT NULL, because a delete has no other values.
fn with_fields(
    config: &PaimonConfig,
    current: &Schema,
    planned: &SinkTable,
    fields: Vec<Field>,
    ids: FieldIds,
) -> Schema {
    let mut schema = Schema { fields: Vec::new(), highest_field_id: ids.highest, ..current.clone() };
    let mut field_ids = BTreeMap::new();
    for (index, (column, field)) in planned.schema.columns.iter().zip(fields).enumerate() {
        field_ids.insert(column.id, field.id);
        schema.fields.push(Field {
            ty: field.ty.with_nulls(!planned.schema.key.contains(&index)),
            description: planned.comments.get(&column.id).cloned().or(field.description),
            ..field
        });
    }
    schema.set_field_ids(&field_ids);
    schema.options.extend(config.table_options.clone());
    schema
}
