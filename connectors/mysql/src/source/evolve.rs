//! What a table becomes after DDL, and whether its old rows have changed too.
//!
//! A table map gives each row's columns, and they are matched by name. The statement before it tells which names are
//! renames, and what a new column holds. The catalog, once the log has reached the present, tells whether new types can
//! have changed old values. Where these leave a doubt, the table is marked for a re-snapshot.

use std::sync::Arc;

use pipeline_api::{Column, ExcludedColumn, Result, RowSet, TableSchema};
use pipeline_cdc::{Purpose, excluded_key_column};

use super::conversions::keeps_values;
use crate::binlog::table_map::LoggedTable;
use crate::catalog::{Attribute, Table, Unreviewed};
use crate::config::MysqlConfig;
use crate::ddl::{Alteration, Fill, constants};
use crate::types::{CollationFacts, declaration, logical, mapping};

const ADDED_DEFAULT: &str = "a column was added with a default";
const UNLOGGED_ALTER: &str = "it was altered by a statement that is not in the binlog";

/// The table after an ALTER. New columns and types come with the next table map or review.
///
/// While a new column is still to come, drops and renames are postponed until it does. The sinks' readers would otherwise
/// see columns that the table has never had together.
pub fn altered(old: &Table, alterations: &[Alteration]) -> Table {
    let next = apply(&with_postponed(old), alterations);
    let Unreviewed { lacks_columns, resnapshot, .. } = next.unreviewed.clone().unwrap_or_default();
    if !lacks_columns || next.schema == old.schema {
        return next;
    }
    let mut table = old.clone();
    let unreviewed = table.unreviewed.get_or_insert_default();
    unreviewed.postponed.push(alterations.to_vec());
    unreviewed.resnapshot = resnapshot;
    table
}

/// The table after the statements that [`altered`] has postponed.
pub fn with_postponed(old: &Table) -> Table {
    let mut table = old.clone();
    let statements = table.unreviewed.as_mut().map(|unreviewed| std::mem::take(&mut unreviewed.postponed));
    statements.iter().flatten().fold(table, |table, alterations| apply(&table, alterations))
}

/// All clauses of one statement speak of the columns as they were before it.
fn apply(old: &Table, alterations: &[Alteration]) -> Table {
    let mut table = old.clone();
    let adds_columns = alterations.iter().any(|alteration| matches!(alteration, Alteration::Add { .. }));
    table.unreviewed.get_or_insert_default().lacks_columns |= adds_columns;
    for alteration in alterations {
        if let Alteration::Drop(name) | Alteration::Rename { from: name, .. } = alteration {
            table.declared.remove(&name.to_lowercase());
            doubt_default(&mut table, name);
            if table.partitions.goes_by(name) {
                table.partitions.forget_all();
            }
        }
    }

    let mut dropped = Vec::new();
    for alteration in alterations {
        match alteration {
            Alteration::Drop(name) => dropped.extend(old.position(name)),
            Alteration::Rename { from, to } => rename_column(&mut table, old, from, to),
            Alteration::Add { fill: Fill::Default, name, constant: Some(text), .. } => {
                table.unreviewed.get_or_insert_default().defaults.insert(name.to_lowercase(), text.clone());
            }
            Alteration::Add { fill: Fill::Default, .. } => table.require_resnapshot(Purpose::Backfill, ADDED_DEFAULT),
            Alteration::Add { fill: Fill::Computed, .. } => {
                table.require_resnapshot(Purpose::Repair, "a column was added with computed values")
            }
            Alteration::Rewrite => table.require_resnapshot(Purpose::Repair, "ALTER TABLE changed its rows"),
            Alteration::EmptyPartitions(names) => table.require_read_of(names),
            Alteration::TakeInRows(names) => {
                let rows = if names.is_empty() { RowSet::all() } else { old.partitions.rows(names, &old.schema) };
                table.unreviewed.get_or_insert_default().new_rows.add(&rows);
            }
            Alteration::DropPartitions(names) => {
                table.require_read_of(names);
                table.partitions.forget(names);
            }
            Alteration::ReorganizePartitions(names) => {
                if table.partitions.is_by_list {
                    table.require_read_of(names);
                }
                table.partitions.forget(names);
            }
            Alteration::Repartition => table.partitions.forget_all(),
            Alteration::Add { fill: Fill::Null, .. }
            | Alteration::Retype { .. }
            | Alteration::AddUniqueKey
            | Alteration::AddCascade
            | Alteration::DropConstraint => {}
        }
    }
    drop_columns(&mut table, &dropped);
    table.excluded = old.excluded.iter().filter_map(|column| follow_excluded(column, alterations)).collect();

    for alteration in alterations {
        if let Alteration::Add { name, declared, .. } | Alteration::Retype { name, declared } = alteration {
            match declared {
                Some(declared) => table.declared.insert(name.to_lowercase(), *declared),
                None => table.declared.remove(&name.to_lowercase()),
            };
        }
        if let Alteration::Retype { name, .. } = alteration {
            note_new_type(&mut table, name);
            doubt_default(&mut table, name);
        }
    }
    table
}

/// A column that is altered before the log has shown it is read, rather than traced.
fn doubt_default(table: &mut Table, name: &str) {
    if table.unreviewed.get_or_insert_default().defaults.remove(&name.to_lowercase()).is_some() {
        table.require_resnapshot(Purpose::Backfill, ADDED_DEFAULT);
    }
}

/// An excluded column after an ALTER, unless that has dropped it.
fn follow_excluded(column: &ExcludedColumn, alterations: &[Alteration]) -> Option<ExcludedColumn> {
    let is_named = |name: &str| name.to_lowercase() == column.name.to_lowercase();
    for alteration in alterations {
        match alteration {
            Alteration::Drop(name) if is_named(name) => return None,
            Alteration::Rename { from, to } if is_named(from) => {
                return Some(ExcludedColumn { name: to.clone(), ..column.clone() });
            }
            _ => {}
        }
    }
    Some(column.clone())
}

fn rename_column(table: &mut Table, old: &Table, from: &str, to: &str) {
    if let Some(declared) = old.declared.get(&from.to_lowercase()) {
        table.declared.insert(to.to_lowercase(), *declared);
    }
    if let Some(index) = old.position(from) {
        Arc::make_mut(&mut table.schema).columns[index].name = to.to_owned();
    }
}

/// Removes the columns with these indexes.
fn drop_columns(table: &mut Table, dropped: &[usize]) {
    if dropped.len() >= table.schema.columns.len() {
        // A table keeps its columns until the log has shown those that replace them.
        table.require_resnapshot(Purpose::Repair, "all its columns were replaced");
        return;
    }
    table.remove_columns(dropped);
}

/// A review sees only a column's last type. It cannot tell what an earlier one has done to the values.
fn note_new_type(table: &mut Table, name: &str) {
    let Some(index) = table.position(name) else { return };
    let id = table.schema.columns[index].id;
    let is_added_since_review = table.attributes[index].sql_type.is_empty();

    let retyped = &mut table.unreviewed.get_or_insert_default().retyped;
    let is_retyped_again = retyped.contains(&id);
    retyped.push(id);
    if is_retyped_again || is_added_since_review {
        table.require_resnapshot(Purpose::Repair, "a column has had several types");
    }
}

/// The table after an online migration has swapped in its working copy, on which it ran `statements`. The working copy
/// has the same rows, so the swap amounts to those statements.
pub fn migrated(old: &Table, statements: &[Vec<Alteration>]) -> Table {
    let mut table = Table { migration: None, ..old.clone() };
    // Those tools copy with INSERT IGNORE, which cuts values to fit and leaves duplicates out.
    let may_lose_data =
        |alteration: &Alteration| matches!(alteration, Alteration::Retype { .. } | Alteration::AddUniqueKey);
    if statements.iter().flatten().any(may_lose_data) {
        table.require_resnapshot(Purpose::Repair, "an online migration may have changed its rows");
    }
    for mut alterations in statements.iter().cloned() {
        // The rows get the default that the working copy has in the end.
        constants::forget(&mut alterations);
        table = altered(&table, &alterations);
    }
    table
}

/// The same table under a new name. It is not read until the catalog has confirmed that name.
pub fn renamed(old: &Table, schema: Arc<TableSchema>) -> Table {
    Table {
        schema,
        successor: old.identity(),
        migration: None,
        unreviewed: Some(old.unreviewed.clone().unwrap_or_default()),
        ..old.clone()
    }
}

/// The table after another, with this identity, has been renamed to its name.
pub fn replaced(old: &Table, identity: u64) -> Table {
    let mut table = Table { migration: None, successor: identity, ..with_postponed(old) };
    table.partitions.forget_all();
    table.require_resnapshot(Purpose::Repair, "another table has taken its name");
    table.unreviewed.get_or_insert_default().is_replaced = true;
    table
}

/// The table with the columns that a table map shows. There is one collation for each of those.
pub fn from_table_map(
    old: &Table,
    logged_table: &LoggedTable,
    collations: &[CollationFacts],
    config: &MysqlConfig,
) -> Result<Table> {
    let old = &with_postponed(old);
    let id = &old.schema.id;
    let mut excluded = Vec::new();
    let mut columns = Vec::new();
    let mut attributes = Vec::new();
    for (logged, logged_collation) in
        logged_table.columns.iter().zip(collations).filter(|(column, _)| !column.is_hidden())
    {
        let matched = || config.capture.excluded_column(id, &logged.name);
        if let Some(column) = old.excluded_column(&logged.name).cloned().or_else(matched) {
            excluded.push(column);
            continue;
        }
        let declared = old.declared.get(&logged.name.to_lowercase()).copied();
        let decoded = config.decoded_type(mapping::of_storage(&logged.storage), declared);
        let delivered = config.capture.column_type(id, &logged.name, &decoded);
        columns.push(Column::new(0, &logged.name, delivered, logged.nullable));

        let known = old.position(&logged.name).map(|index| &old.attributes[index]);
        let sql_type = known.map(|known| known.sql_type.clone()).unwrap_or_default();
        let collation = known.and_then(|known| known.collation.clone());
        let has_changed = logical::has_changed(&sql_type, &logged.storage);
        let changed_logical_type = has_changed.then(|| [logical::of_storage(&logged.storage)]);
        let changed_type = mapping::changed_sql_type(&sql_type, &logged.storage);
        // The log shows a declared type as a plainer one.
        let logged_declaration =
            declaration::of_storage(&logged.storage, logged_collation, &sql_type).filter(|_| declared.is_none());
        let mut attribute =
            Attribute { decoded, sql_type, changed_type, changed_declaration: None, collation, changed_logical_type };
        attribute.changed_declaration = logged_declaration.filter(|logged| *logged != attribute.declaration());
        attributes.push(attribute);
    }
    let key_names = logged_table.key.iter().map(|&index| &logged_table.columns[index].name);
    if let Some(name) = key_names.clone().find(|name| excluded.iter().any(|column| column.name == **name)) {
        return Err(excluded_key_column(id, name).into());
    }
    let key = key_names.filter_map(|name| columns.iter().position(|column| column.name == *name)).collect();

    let mut table = with_columns(old, TableSchema { id: id.clone(), columns, key }, attributes, &excluded);
    table.exclude(excluded);
    if table.schema != old.schema && old.unreviewed.is_none() {
        table.require_resnapshot(Purpose::Repair, UNLOGGED_ALTER);
    }
    Ok(table)
}

/// The table as the catalog has it. It stays unreviewed, so that the caller sees whether it needs a re-snapshot.
pub fn from_catalog(old: &Table, now: &Table) -> Table {
    let old = &with_postponed(old);
    let renamed = old.excluded.iter().filter(|column| now.position(&column.name).is_some());
    let excluded: Vec<ExcludedColumn> = now.excluded.iter().chain(renamed).cloned().collect();
    let mut now = now.clone();
    now.adopt_exclusions(old);

    let mut table = with_columns(old, (*now.schema).clone(), now.attributes.clone(), &excluded);
    table.adopt_exclusions(&now);
    let ids = now.schema.columns.iter().zip(&table.schema.columns).map(|(found, own)| (found.id, own.id));
    table.comments = ids.filter_map(|(found, own)| Some((own, now.comments.get(&found)?.clone()))).collect();
    table.declared.clone_from(&now.declared);
    table.partitions.clone_from(&now.partitions);

    let may_have_changed = |(column, attribute): (&Column, &Attribute)| {
        old.position(&column.name)
            .is_some_and(|index| !keeps_values(&old.attributes[index].sql_type, &attribute.sql_type))
    };
    if now.schema.columns.iter().zip(&now.attributes).any(may_have_changed) {
        table.require_resnapshot(Purpose::Repair, "a column's new type may have changed its values");
    }
    if old.unreviewed.is_none() && table.schema != old.schema {
        table.require_resnapshot(Purpose::Repair, UNLOGGED_ALTER);
    }
    table
}

/// A table of the catalog that has a retired table's name, and that is captured from `position` on.
pub fn from_retired(retired: &Table, now: &Table, position: u64) -> Table {
    let mut table = from_catalog(retired, now);
    table.unreviewed = None;
    if retired.renamed_to.is_some() {
        table.schema = table.schema.with_untraced_additions(&retired.schema);
    }
    if !retired.schema.names().eq(table.schema.names()) {
        table.successor = Table::new_identity(&now.schema.id, position);
    }
    table
}

/// Gives each column the id of the old one with its name, or a new id. `excluded` has the excluded columns that were found.
fn with_columns(
    old: &Table,
    mut schema: TableSchema,
    attributes: Vec<Attribute>,
    excluded: &[ExcludedColumn],
) -> Table {
    let has_lost_excluded = old.excluded.iter().any(|known| excluded.iter().all(|found| found.name != known.name));
    // With no logged statement to explain it, a new name may be that of an old column.
    let only_adds = old.schema.names().eq(schema.names().take(old.schema.columns.len()));
    let has_lost_name = old.schema.names().any(|name| schema.position(name).is_none());
    let is_unexplained = match &old.unreviewed {
        None => !only_adds || has_lost_excluded,
        Some(unreviewed) => unreviewed.is_replaced && (has_lost_name || has_lost_excluded),
    };

    let mut table = Table { attributes, ..old.clone() };
    if let Some(unreviewed) = &mut table.unreviewed {
        unreviewed.lacks_columns = false;
    }
    for column in &mut schema.columns {
        if let Some(index) = old.position(&column.name) {
            column.id = old.schema.columns[index].id;
            column.is_untraced = old.schema.columns[index].is_untraced;
        } else {
            table.last_column_id += 1;
            column.id = table.last_column_id;
            column.is_untraced = is_unexplained;
            let default = table.unreviewed.as_mut().and_then(|due| due.defaults.remove(&column.name.to_lowercase()));
            table.defaults.extend(default.map(|text| (column.id, text)));
        }
    }
    table.schema = Arc::new(schema);
    table.apply_integers();
    table
}
