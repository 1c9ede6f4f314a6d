//! What a table becomes after DDL, and whether its old rows changed too.
//!
//! A table map gives each row's layout, and columns are matched by name. The statement before it tells which names are
//! renames, and what a new column holds. The catalog, once the log has reached the present, tells whether new types can
//! have changed old values. Where these leave a doubt, the table is copied again.

use std::sync::Arc;

use pipeline_api::{Column, TableSchema};
use pipeline_cdc::Purpose;

use crate::binlog::table_map::Layout;
use crate::catalog::table::{Attribute, Table};
use crate::ddl::parser::{Alteration, Fill};
use crate::settings::MysqlConfig;

const UNLOGGED: &str = "it was altered by a statement that is not in the binlog";

/// The table after an ALTER. Drops and renames apply at once; new columns and types come with the next table map.
pub fn altered(old: &Table, alterations: &[Alteration]) -> Table {
    let mut table = old.clone();
    let mut schema = (*old.schema).clone();
    table.unreviewed.get_or_insert_default();
    // One statement's clauses all speak of the columns as they were before it.
    let mut dropped = Vec::new();
    for alteration in alterations {
        if let Alteration::Drop(name) | Alteration::Rename { from: name, .. } = alteration {
            table.declared.remove(&name.to_lowercase());
        }
    }
    for alteration in alterations {
        match alteration {
            Alteration::Drop(name) => dropped.extend(old.position(name)),
            Alteration::Rename { from, to } => {
                table
                    .declared
                    .extend(old.declared.get(&from.to_lowercase()).map(|declared| (to.to_lowercase(), *declared)));
                if let Some(index) = old.position(from) {
                    schema.columns[index].name.clone_from(to);
                }
            }
            Alteration::Add { fill: Fill::Default, .. } => {
                table.needs_copy(Purpose::Backfill, "a column was added with a default")
            }
            Alteration::Add { fill: Fill::Computed, .. } => {
                table.needs_copy(Purpose::Repair, "a column was added with computed values")
            }
            Alteration::Rewrite => table.needs_copy(Purpose::Repair, "ALTER TABLE changed its rows"),
            Alteration::Add { fill: Fill::Null, .. } | Alteration::Retype { .. } | Alteration::AddUniqueKey => {}
        }
    }
    let key = if schema.key.iter().any(|index| dropped.contains(index)) { Vec::new() } else { old.schema.key_ids() };
    // A table keeps a column until the log has shown those that replace it.
    if dropped.len() < schema.columns.len() {
        let kept =
            schema.columns.into_iter().zip(table.attributes).enumerate().filter(|(index, _)| !dropped.contains(index));
        (schema.columns, table.attributes) = kept.map(|(_, pair)| pair).unzip();
        schema.key = key.iter().filter_map(|id| schema.columns.iter().position(|column| column.id == *id)).collect();
    } else {
        table.needs_copy(Purpose::Repair, "all its columns were replaced");
    }
    table.schema = Arc::new(schema);
    for alteration in alterations {
        let (Alteration::Add { name, declared, .. } | Alteration::Retype { name, declared }) = alteration else {
            continue;
        };
        table.declared.remove(&name.to_lowercase());
        table.declared.extend(declared.map(|declared| (name.to_lowercase(), declared)));
        if matches!(alteration, Alteration::Retype { .. }) {
            let id = table.position(name).map(|index| table.schema.columns[index].id);
            // The type that a column was added with is not known, so neither is what this does to its values.
            let is_unreviewed = table.position(name).is_some_and(|index| table.attributes[index].sql_type.is_empty());
            let retyped = &mut table.unreviewed.get_or_insert_default().retyped;
            let is_again = id.is_some_and(|id| retyped.contains(&id));
            retyped.extend(id);
            if is_again || is_unreviewed {
                table.needs_copy(Purpose::Repair, "a column has had several types");
            }
        }
    }
    table
}

/// The table with the layout that a table map shows.
pub fn from_layout(old: &Table, layout: &Layout, config: &MysqlConfig) -> Table {
    let logged: Vec<_> = layout.columns.iter().filter(|column| !column.is_hidden()).collect();
    let mut columns = Vec::new();
    let mut attributes = Vec::new();
    for column in &logged {
        let decoded =
            config.decoded_type(column.storage.column_type(), old.declared.get(&column.name.to_lowercase()).copied());
        columns.push(Column::new(
            0,
            &column.name,
            config.capture.column_type(&old.schema.id, &column.name, &decoded),
            column.nullable,
        ));
        let known = old.position(&column.name).map(|index| old.attributes[index].clone());
        let (sql_type, collation) = known.map(|known| (known.sql_type, known.collation)).unwrap_or_default();
        let logged_flavor = crate::types::logical::news(&sql_type, &column.storage).map(|logged| [logged]);
        attributes.push(Attribute { decoded, sql_type, collation, logged_flavor });
    }
    let key = layout
        .key
        .iter()
        .filter_map(|&index| logged.iter().position(|column| column.name == layout.columns[index].name))
        .collect();
    let mut table = with_columns(old, TableSchema { id: old.schema.id.clone(), columns, key }, attributes);
    if table.schema != old.schema && old.unreviewed.is_none() {
        table.needs_copy(Purpose::Repair, UNLOGGED);
    }
    table
}

/// Gives each column the id of the old one with its name, or a new id.
fn with_columns(old: &Table, mut schema: TableSchema, attributes: Vec<Attribute>) -> Table {
    let mut last_column_id = old.last_column_id;
    // With no logged statement to explain it, a new name may be that of an old column.
    let only_adds = old.schema.names().eq(schema.names().take(old.schema.columns.len()));
    let is_unexplained = old.unreviewed.is_none() && !only_adds;
    for column in &mut schema.columns {
        column.is_untraced =
            old.position(&column.name).map_or(is_unexplained, |index| old.schema.columns[index].is_untraced);
        column.id = old.position(&column.name).map(|index| old.schema.columns[index].id).unwrap_or_else(|| {
            last_column_id += 1;
            last_column_id
        });
    }
    Table { schema: Arc::new(schema), attributes, last_column_id, ..old.clone() }
}

/// The table as the catalog has it, and why it must be copied again, if it must.
pub fn from_catalog(old: &Table, now: &Table) -> (Table, Option<(Purpose, String)>) {
    let mut table = with_columns(old, (*now.schema).clone(), now.attributes.clone());
    table.declared.clone_from(&now.declared);
    let may_have_changed = |(column, attribute): (&Column, &Attribute)| {
        old.position(&column.name)
            .is_some_and(|index| !keeps_values(&old.attributes[index].sql_type, &attribute.sql_type))
    };
    if now.schema.columns.iter().zip(&now.attributes).any(may_have_changed) {
        table.needs_copy(Purpose::Repair, "a column's new type may have changed its values");
    }
    if old.unreviewed.is_none() && table.schema != old.schema {
        table.needs_copy(Purpose::Repair, UNLOGGED);
    }
    let copy = table.unreviewed.take().and_then(|unreviewed| unreviewed.copy);
    (table, copy)
}

/// Whether, in strict mode, every value is the same after a column has gone from one type to the other.
fn keeps_values(old: &str, new: &str) -> bool {
    let split = |sql_type: &str| {
        let (name, rest) = sql_type.split_at(sql_type.find(['(', ' ']).unwrap_or(sql_type.len()));
        let arguments =
            rest.strip_prefix('(').and_then(|rest| rest.rsplit_once(')')).map_or("", |(arguments, _)| arguments);
        (name.to_owned(), arguments.to_owned())
    };
    let last_number =
        |arguments: &str| arguments.rsplit(',').next().and_then(|digits| digits.parse::<u32>().ok()).unwrap_or(0);
    let ((was, old_arguments), (is, new_arguments)) = (split(old), split(new));
    // A value that is too large for its new type is an error, so only rounding and padding count.
    match (was.as_str(), is.as_str()) {
        _ if old == new || old.is_empty() => true,
        (was, is) if was.ends_with("int") && is.ends_with("int") && !was.ends_with("point") => true,
        ("char" | "varchar" | "tinytext" | "text" | "mediumtext", "tinytext" | "text" | "mediumtext" | "longtext") => {
            true
        }
        ("varbinary" | "tinyblob" | "blob" | "mediumblob", "varbinary" | "blob" | "mediumblob" | "longblob") => true,
        ("float", "double") => new_arguments.is_empty(),
        ("decimal", "decimal") => last_number(&old_arguments) == last_number(&new_arguments),
        // A shorter VARCHAR loses trailing spaces without an error.
        ("char", "char" | "varchar")
        | ("varchar", "varchar")
        | ("time", "time")
        | ("datetime", "datetime")
        | ("timestamp", "timestamp") => last_number(&old_arguments) <= last_number(&new_arguments),
        ("enum", "enum") => crate::snapshot::literal::labels(old)
            .iter()
            .all(|label| crate::snapshot::literal::labels(new).contains(label)),
        ("set", "set") => new_arguments.starts_with(&old_arguments),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::keeps_values;

    #[test]
    fn only_a_type_that_neither_rounds_nor_pads_keeps_its_values() {
        for (old, new) in [
            ("int", "bigint unsigned"),
            ("decimal(5,2)", "decimal(9,2)"),
            ("datetime", "datetime(3)"),
            ("enum('a','b')", "enum('c','b','a')"),
        ] {
            assert!(keeps_values(old, new), "{old} to {new}");
        }
        for (old, new) in [
            ("decimal(5,2)", "decimal(9,1)"),
            ("double", "float"),
            ("binary(2)", "binary(4)"),
            ("enum('a')", "enum('A')"),
            ("varchar(5)", "int"),
        ] {
            assert!(!keeps_values(old, new), "{old} to {new}");
        }
    }
}
