//! One table from several that routes send to the same id. Its columns are theirs by name, and it only ever widens.

use std::collections::BTreeSet;

use pipeline_api::{Column, ColumnType, Place, Problem, TableId, TableSchema, Warning};

use super::table_plans::TablePlan;

pub fn merge(id: &TableId, so_far: Option<&TableSchema>, table_plans: &[&TablePlan]) -> Result<TableSchema, Problem> {
    let key_names = |schema: &TableSchema| schema.key_columns().map(|column| column.name.clone()).collect::<Vec<_>>();
    let keys = table_plans.first().map(|lane| key_names(&lane.output)).unwrap_or_default();
    if let Some(other) =
        table_plans.iter().find(|lane| BTreeSet::from_iter(key_names(&lane.output)) != BTreeSet::from_iter(keys.clone()))
    {
        let first = &table_plans[0].output;
        let other = &other.output;
        let message = format!(
            "{} with key ({}) and {} with key ({}) cannot be merged into {id}",
            first.id,
            keys.join(", "),
            other.id,
            key_names(other).join(", ")
        );
        return Err(
            Problem::error(message).fix("give them one key with `primary-keys` in a transform, or route them apart")
        );
    }
    let mut columns = so_far.map(|schema| schema.columns.clone()).unwrap_or_default();
    for column in table_plans.iter().flat_map(|lane| &lane.output.columns) {
        match columns.iter_mut().find(|merged| merged.name == column.name) {
            Some(merged) => merged.ty = merged.ty.widened(&column.ty).unwrap_or(ColumnType::Text),
            None => {
                let id = Column::id_by_name(Column::FIRST_DERIVED_ID, &column.name, &columns);
                columns.push(Column { id, nullable: column.nullable || so_far.is_some(), ..column.clone() });
            }
        }
    }
    for merged in &mut columns {
        let is_required =
            |lane: &&TablePlan| lane.output.columns.iter().any(|column| column.name == merged.name && !column.nullable);
        merged.nullable |= !table_plans.iter().all(is_required);
    }
    let mut schema = TableSchema { id: id.clone(), columns, key: Vec::new() };
    schema.key = keys.iter().filter_map(|name| schema.position(name)).collect();
    if let Some(so_far) = so_far.filter(|so_far| BTreeSet::from_iter(&so_far.key) == BTreeSet::from_iter(&schema.key)) {
        schema.key.clone_from(&so_far.key);
    }
    Ok(schema)
}

/// A warning, unless their keys tell the tables apart.
pub fn colliding_keys(id: &TableId, table_plans: &[&TablePlan], route: Place) -> Option<Problem> {
    let mut seen = std::collections::BTreeMap::new();
    let signature = |lane: &TablePlan| lane.last_transform().map(|transform| transform.key_signature()).unwrap_or_default();
    let mut keyed = table_plans.iter().filter(|lane| !lane.output.key.is_empty());
    let (a, b) = keyed.find_map(|lane| Some((seen.insert(signature(lane), &lane.output.id)?, &lane.output.id)))?;
    let problem = Problem::warning(
        Warning::MergedKeys,
        format!("{a} and {b} are merged into {id}, and rows of both may have the same key"),
    );
    Some(problem.at(route).fix("add `__schema_name__` or `__table_name__` to the projection and to `primary-keys`; or say `keys-disjoint: true` in the route"))
}
