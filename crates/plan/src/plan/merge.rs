//! Makes one table of several that the routes send to the same id. It has their columns by name, and it only ever widens.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{Column, ColumnType, Place, Problem, TableId, TableSchema, Warning};

use super::table_plan::TablePlan;

/// The schema of the merged table `id`. `earlier` is the schema that it has had so far.
pub fn merge(id: &TableId, earlier: Option<&TableSchema>, origins: &[&TablePlan]) -> Result<TableSchema, Problem> {
    let key = common_key(id, origins)?;
    let mut schema = TableSchema { id: id.clone(), columns: merge_columns(earlier, origins), key: Vec::new() };
    schema.key = key.iter().filter_map(|name| schema.position(name)).collect();

    // The same key columns keep their order, whichever origin now comes first.
    if let Some(earlier) = earlier
        && has_same_items(&earlier.key, &schema.key)
    {
        schema.key.clone_from(&earlier.key);
    }
    Ok(schema)
}

/// The names of the key columns, which must be the same in all origins.
fn common_key(id: &TableId, origins: &[&TablePlan]) -> Result<Vec<String>, Problem> {
    let Some((first, others)) = origins.split_first() else { return Ok(Vec::new()) };
    let key = key_names(&first.output);
    for other in others {
        let other_key = key_names(&other.output);
        if !has_same_items(&key, &other_key) {
            let message = format!(
                "{} with key ({}) and {} with key ({}) cannot be merged into {id}",
                first.output.id,
                key.join(", "),
                other.output.id,
                other_key.join(", ")
            );
            let fix = "give them one key with `primary-keys` in a transform, or route them apart";
            return Err(Problem::error(message).fix(fix));
        }
    }
    Ok(key)
}

fn merge_columns(earlier: Option<&TableSchema>, origins: &[&TablePlan]) -> Vec<Column> {
    let mut columns = earlier.map(|schema| schema.columns.clone()).unwrap_or_default();
    for column in origins.iter().flat_map(|origin| &origin.output.columns) {
        match columns.iter_mut().find(|merged| merged.name == column.name) {
            Some(merged) => merged.ty = merged.ty.widened(&column.ty).unwrap_or(ColumnType::Text),
            None => {
                let id = Column::id_by_name(Column::FIRST_DERIVED_ID, &column.name, &columns);
                // The rows that the table holds already have no value for a new column.
                let nullable = column.nullable || earlier.is_some();
                columns.push(Column { id, nullable, ..column.clone() });
            }
        }
    }

    for merged in &mut columns {
        let is_required_everywhere = origins.iter().all(|origin| has_required_column(&origin.output, &merged.name));
        merged.nullable |= !is_required_everywhere;
    }
    columns
}

/// Returns a warning, unless the origins' keys tell their rows apart.
pub fn colliding_keys(id: &TableId, origins: &[&TablePlan], route: Place) -> Option<Problem> {
    let mut by_signature = BTreeMap::new();
    for origin in origins.iter().filter(|origin| !origin.output.key.is_empty()) {
        let signature = origin.last_transform().map(|transform| transform.key_signature()).unwrap_or_default();
        let second = &origin.output.id;
        if let Some(first) = by_signature.insert(signature, second) {
            let message = format!("{first} and {second} are merged into {id}, and rows of both may have the same key");
            let fix = "add `__schema_name__` or `__table_name__` to the projection and to `primary-keys`; \
                       or say `keys-disjoint: true` in the route";
            return Some(Problem::warning(Warning::MergedKeys, message).at(route).fix(fix));
        }
    }
    None
}

fn key_names(schema: &TableSchema) -> Vec<String> {
    schema.key_columns().map(|column| column.name.clone()).collect()
}

fn has_required_column(schema: &TableSchema, name: &str) -> bool {
    schema.columns.iter().any(|column| column.name == name && !column.nullable)
}

fn has_same_items<T: Ord>(left: &[T], right: &[T]) -> bool {
    BTreeSet::from_iter(left) == BTreeSet::from_iter(right)
}
