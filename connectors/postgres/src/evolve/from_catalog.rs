//! Brings a table in line with the catalog, and keeps the ids that the sinks know its columns by.

use std::sync::Arc;

use pipeline_api::{Column, RowSet, TableSchema};
use pipeline_cdc::Purpose;

use super::evolved::{Evolved, ResnapshotCause};
use super::reasons::{ColumnPair, Comparison};
use crate::catalog::{Attribute, CatalogTable, Table, TableColumn};

/// The table as the catalog has it. The log must have passed the moment at which the catalog was read.
///
/// `unlogged` is what [`super::RowProbe::find_changes`] has found.
pub fn from_catalog(old: &Table, found: &CatalogTable, unlogged: Option<&'static str>) -> Evolved {
    let now = &found.table;
    let columns: Vec<ColumnPair> = (0..now.attributes.len())
        .map(|index| now.column_at(index))
        .map(|column| ColumnPair { now: column, before: find_predecessor(old, now, column) })
        .collect();

    let mut table =
        Table { last_column_id: old.last_column_id, truncated_by: old.truncated_by, since: old.since, ..now.clone() };
    let mut schema = (*now.schema).clone();
    schema.columns = assign_ids(old, &mut table, &columns);
    keep_key_order(&old.schema, &mut schema);
    let new_id = |id: u32| Some(schema.columns[now.schema.columns.iter().position(|column| column.id == id)?].id);
    let with_new_ids = |rows: &RowSet| rows.with_columns(|condition| new_id(condition.column));
    table.bounds = now.bounds.iter().filter_map(|(oid, rows)| Some((*oid, with_new_ids(rows)?))).collect();
    table.comments = now.comments.iter().filter_map(|(id, comment)| Some((new_id(*id)?, comment.clone()))).collect();
    table.schema = Arc::new(schema);

    let comparison = Comparison { old, found, columns: &columns, unlogged };
    table.defaults.clone_from(&old.defaults);
    for (pair, column) in columns.iter().zip(&table.schema.columns) {
        table.defaults.extend(comparison.constant_default(pair).map(|text| (column.id, text.clone())));
    }
    let repair = comparison.repair_reason(&table.schema).map(|reason| (Purpose::Repair, reason));
    let backfill = comparison.needs_backfill().then_some((Purpose::Backfill, "a column was added with a default"));
    let mut evolved = Evolved::new(old, table, comparison.gap_reason());
    if evolved.resnapshot.is_none()
        && let Some((purpose, reason)) = repair.or(backfill)
    {
        evolved.resnapshot = Some(ResnapshotCause { purpose, reason, only_changes_values: true });
    }
    evolved
}

/// The column of `old` that this column of `now` continues, if there is one.
fn find_predecessor<'a>(old: &'a Table, now: &Table, column: TableColumn) -> Option<TableColumn<'a>> {
    let by_name = old.column_named(&column.column.name);
    if now.oid != old.oid {
        // Another table has taken the name, and its `attnum`s have nothing to do with the old ones.
        return by_name;
    }
    if let Some(by_number) = column.attribute.number.and_then(|number| old.column_numbered(number)) {
        return Some(by_number);
    }
    by_name.filter(|namesake| namesake.attribute.number.is_none() && find_unmatched(old, column.attribute).is_none())
}

/// The column with this attribute's `attnum` that a Relation message could not be matched with, if there is one.
fn find_unmatched<'a>(old: &'a Table, attribute: &Attribute) -> Option<&'a Column> {
    old.unmatched_columns.get(&attribute.number?)
}

/// The catalog's columns, each with the id that it has had, or else with a new one from `table`.
fn assign_ids(old: &Table, table: &mut Table, pairs: &[ColumnPair]) -> Vec<Column> {
    let is_same_table = table.oid == old.oid;
    let unmatched = |pair: &ColumnPair| if is_same_table { find_unmatched(old, pair.now.attribute) } else { None };
    // A column that is new by its `attnum` may be one that the log has shown under another name.
    let may_hide_rename = is_same_table && old.has_unnumbered_column();

    // A column that is found again by its `attnum` has the first claim to its id.
    let mut taken_ids: Vec<u32> = pairs.iter().filter_map(unmatched).map(|column| column.id).collect();
    let mut columns = Vec::new();
    for pair in pairs {
        let predecessor = pair.before.map(|before| before.column).filter(|before| !taken_ids.contains(&before.id));
        let mut column = pair.now.column.clone();
        match unmatched(pair).or(predecessor) {
            Some(earlier) => {
                column.id = earlier.id;
                column.is_untraced = earlier.is_untraced;
            }
            None => {
                column.id = table.next_column_id();
                column.is_untraced = may_hide_rename;
            }
        }
        taken_ids.push(column.id);
        columns.push(column);
    }
    columns
}

/// A key that came from the log may have its columns in another order than the catalog's. It keeps that order, because
/// records have gone out with it.
fn keep_key_order(old: &TableSchema, schema: &mut TableSchema) {
    let old_ids = old.key_ids();
    let has_same_columns =
        schema.key.len() == old_ids.len() && schema.key_columns().all(|column| old_ids.contains(&column.id));
    if has_same_columns {
        let index_of = |id: &u32| schema.columns.iter().position(|column| column.id == *id);
        schema.key = old_ids.iter().filter_map(index_of).collect();
    }
}
