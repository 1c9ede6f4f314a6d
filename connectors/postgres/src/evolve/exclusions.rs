//! Keeps the columns that the file excludes out of a table, as the log or an edit changes them.

use std::sync::Arc;

use pipeline_api::Result;
use pipeline_cdc::excluded_key_column;

use super::attnums::AttnumMatch;
use crate::catalog::{Excluded, Table};
use crate::config::PostgresConfig;
use crate::log::pgoutput::Relation;

/// The table's excluded columns as of a Relation message. `matches` has an entry for each of the message's columns.
pub fn find_in_relation(
    old: &Table,
    relation: &Relation,
    matches: &[AttnumMatch],
    config: &PostgresConfig,
) -> Result<Vec<Excluded>> {
    let id = &old.schema.id;
    let mut found = Vec::new();
    for (field, (logged, matched)) in relation.columns.iter().zip(matches).enumerate() {
        let is_namesake = |known: &&Excluded| {
            known.column.name == logged.name && (known.number.is_none() || matched.number.is_none())
        };
        let namesake = || Some(old.excluded.iter().find(is_namesake)?.column.clone());
        let Some(column) = config.excluded_column(old.oid, id, matched.number, &logged.name).or_else(namesake) else {
            continue;
        };
        if logged.in_identity && !relation.has_full_identity {
            return Err(excluded_key_column(id, &logged.name).into());
        }
        found.push(Excluded { column, number: matched.number, field: Some(field) });
    }

    let is_unlogged = |known: &&Excluded| known.field.is_none() && found.iter().all(|new| new.number != known.number);
    let unlogged: Vec<Excluded> = old.excluded.iter().filter(is_unlogged).cloned().collect();
    Ok([found, unlogged].concat())
}

/// Applies an edit of `columns.exclude` to a checkpoint's table. The next Relation message tells where its fields lie.
pub fn apply_exclusions(table: &mut Table, config: &PostgresConfig) {
    let is_released = |excluded: &mut Excluded| !config.capture.still_excludes(&excluded.column.matched_as);
    let released: Vec<Excluded> = table.excluded.extract_if(.., is_released).collect();
    // This makes the next comparison with the catalog fill those columns in the old rows.
    table.unpublished.extend(released.iter().filter_map(|excluded| excluded.number));

    let key_ids = table.schema.key_ids();
    for index in (0..table.attributes.len()).rev() {
        let number = table.attributes[index].number;
        let name = &table.schema.columns[index].name;
        if let Some(column) = config.excluded_column(table.oid, &table.schema.id, number, name) {
            table.excluded.push(Excluded { column, number, field: None });
            table.attributes.remove(index);

            let schema = Arc::make_mut(&mut table.schema);
            schema.columns.remove(index);
            let position = |id: &u32| schema.columns.iter().position(|column| column.id == *id);
            schema.key = key_ids.iter().map(position).collect::<Option<_>>().unwrap_or_default();
        }
    }
}
