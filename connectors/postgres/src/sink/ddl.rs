//! The statements that create and alter tables.

use pipeline_sql::{Alteration, NewColumn, NewKey, NewTable, TableName, Target};

use super::dialect::{cast, typed_literal};
use crate::client::sql::{identifier, list};

pub fn table(name: &TableName) -> String {
    format!("{}.{}", identifier(&name.schema), identifier(&name.name))
}

pub fn columns(columns: &[NewColumn]) -> String {
    let define = |column: &NewColumn| {
        format!(
            "{} {}{}",
            identifier(&column.name),
            column.declaration,
            if column.is_nullable { "" } else { " NOT NULL" }
        )
    };
    list(columns.iter().map(define))
}

pub fn create(new: &NewTable) -> Vec<String> {
    let table = table(&new.name);
    [format!("CREATE TABLE {table} ({})", columns(&new.columns))].into_iter().chain(add_key(&table, &new.key)).collect()
}

fn add_key(table: &str, key: &NewKey) -> Option<String> {
    let names = |names: &[String]| list(names.iter().map(|name| identifier(name)));
    match key {
        NewKey::None => None,
        NewKey::Primary(columns) => Some(format!("ALTER TABLE {table} ADD PRIMARY KEY ({})", names(columns))),
        NewKey::Indexed(columns) => Some(format!("CREATE INDEX ON {table} ({})", names(columns))),
    }
}

pub fn rename(from: &TableName, to: &TableName) -> Vec<String> {
    if from.schema == to.schema {
        return vec![format!("ALTER TABLE {} RENAME TO {}", table(from), identifier(&to.name))];
    }
    // Either schema may have another table with the other name.
    let passing = TableName::new(&from.schema, &format!("pipeline_{:x}", crc32fast::hash(to.to_string().as_bytes())));
    let moved = TableName::new(&to.schema, &passing.name);
    [
        rename(from, &passing),
        vec![format!("ALTER TABLE {} SET SCHEMA {}", table(&passing), identifier(&to.schema))],
        rename(&moved, to),
    ]
    .concat()
}

pub fn alter(name: &TableName, target: &Target, alterations: &[Alteration]) -> Vec<String> {
    let table = table(name);
    let mut drops = Vec::new();
    // Two columns may exchange their names, so each gives up its name before any takes a new one.
    let mut releases = Vec::new();
    let mut renames = Vec::new();
    // These go in one statement, so that the table is rewritten once at most.
    let mut changes = Vec::new();
    let mut afterwards = Vec::new();
    let mut key_statement = None;
    for (index, alteration) in alterations.iter().enumerate() {
        match alteration {
            Alteration::Drop { name } => drops.push(format!("DROP COLUMN {}", identifier(name))),
            Alteration::Add { name, ty, fill } => {
                let name = identifier(name);
                let default =
                    fill.as_ref().map(|fill| format!(" DEFAULT {}", typed_literal(fill, ty))).unwrap_or_default();
                changes.push(format!("ADD COLUMN {name} {}{default}", ty.declaration));
                if fill.is_some() {
                    afterwards.push(format!("ALTER COLUMN {name} DROP DEFAULT"));
                }
            }
            Alteration::Change { name, new_name, new_type, drops_not_null } => {
                let quoted = identifier(new_name);
                if name != new_name {
                    let passing = identifier(&format!("pipeline is renaming {index}"));
                    releases.push(format!("RENAME COLUMN {} TO {passing}", identifier(name)));
                    renames.push(format!("RENAME COLUMN {passing} TO {quoted}"));
                }
                if let Some((ty, old)) = new_type.as_ref().zip(target.column(name)) {
                    let is_wider = ty.values.holds(&old.ty.values) && old.ty.base != "json" && ty.base != "json";
                    let using = if is_wider {
                        String::new()
                    } else {
                        format!(" USING {}", cast(&quoted, &old.ty.values, &ty.declaration))
                    };
                    changes.push(format!("ALTER COLUMN {quoted} TYPE {}{using}", ty.declaration));
                }
                if *drops_not_null {
                    changes.push(format!("ALTER COLUMN {quoted} DROP NOT NULL"));
                }
            }
            Alteration::Key(key) => {
                drops.splice(..0, target.primary_key().map(|key| format!("DROP CONSTRAINT {}", identifier(&key.name))));
                key_statement = add_key(&table, key);
            }
            // Every row has its place in its file.
            Alteration::AddRowId => {}
        }
    }

    let changes = if changes.is_empty() { Vec::new() } else { vec![list(changes)] };
    let clauses = [drops, releases, renames, changes, afterwards].concat();
    clauses.iter().map(|clause| format!("ALTER TABLE {table} {clause}")).chain(key_statement).collect()
}
