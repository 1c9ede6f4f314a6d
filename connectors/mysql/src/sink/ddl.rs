//! The statements that create and alter tables.

use pipeline_sql::{Alteration, NewColumn, NewKey, NewTable, ROW_ID_COLUMN, TableName, Target};

use super::dialect::typed_literal;
use super::types::{self, EXACT_COLLATION, MARIADB_EXACT_COLLATION};
use crate::client::Product;
use crate::client::sql::{identifier, list};
use crate::types::declaration::with_collation;

/// A table with no primary key gets this one, so that one of several equal rows can be deleted. `SELECT *` does not show it.
const ROW_ID_DEFINITION: &str = "_row_id bigint unsigned NOT NULL AUTO_INCREMENT INVISIBLE PRIMARY KEY";

pub fn table(name: &TableName) -> String {
    format!("{}.{}", identifier(&name.schema), identifier(&name.name))
}

fn define(product: Product, name: &str, declaration: &str, is_nullable: bool) -> String {
    let (ty, collation) = types::split(declaration);
    let collation = collation.map(|name| {
        if name == EXACT_COLLATION && product == Product::Mariadb { MARIADB_EXACT_COLLATION } else { name }
    });
    format!("{} {} {}", identifier(name), with_collation(ty, collation), if is_nullable { "NULL" } else { "NOT NULL" })
}

fn definitions(product: Product, columns: &[NewColumn]) -> Vec<String> {
    columns.iter().map(|column| define(product, &column.name, &column.declaration, column.is_nullable)).collect()
}

fn key_definition(key: &NewKey) -> Option<String> {
    let names = |names: &[String]| list(names.iter().map(|name| identifier(name)));
    match key {
        NewKey::None => None,
        NewKey::Primary(columns) => Some(format!("PRIMARY KEY ({})", names(columns))),
        NewKey::Indexed(columns) => Some(format!("KEY ({})", names(columns))),
    }
}

pub fn create(product: Product, new: &NewTable) -> String {
    let mut parts = definitions(product, &new.columns);
    if !matches!(new.key, NewKey::Primary(_)) {
        parts.push(ROW_ID_DEFINITION.to_owned());
    }
    parts.extend(key_definition(&new.key));
    format!("CREATE TABLE {} ({}) ENGINE = InnoDB ROW_FORMAT = DYNAMIC", table(&new.name), list(parts))
}

/// What follows `CREATE` or `CREATE TEMPORARY`.
pub fn stage(product: Product, name: &TableName, columns: &[NewColumn]) -> String {
    format!(
        "TABLE {} ({}, PRIMARY KEY (seq)) ENGINE = InnoDB ROW_FORMAT = DYNAMIC",
        table(name),
        list(definitions(product, columns))
    )
}

/// The first statement makes every change. A second one only takes away the defaults that have filled new columns.
/// `shown` is the text of `SHOW CREATE TABLE`.
pub fn alter(
    product: Product,
    name: &TableName,
    target: &Target,
    alterations: &[Alteration],
    shown: &str,
) -> Vec<String> {
    let mut clauses = Vec::new();
    let mut afterwards = Vec::new();
    let is_in_new_key = |name: &String| {
        alterations.iter().any(|each| matches!(each, Alteration::Key(NewKey::Primary(key)) if key.contains(name)))
    };
    for alteration in alterations {
        match alteration {
            Alteration::Drop { name } => clauses.push(format!("DROP COLUMN {}", identifier(name))),
            Alteration::Add { name, ty, fill } => {
                let mut clause = format!("ADD COLUMN {}", define(product, name, &ty.declaration, !is_in_new_key(name)));
                if let Some(fill) = fill.as_ref().filter(|_| !types::is_long(&ty.declaration)) {
                    clause += &format!(" DEFAULT {}", typed_literal(fill, ty));
                    let default = if is_in_new_key(name) { "DROP DEFAULT" } else { "SET DEFAULT NULL" };
                    afterwards.push(format!("ALTER COLUMN {} {default}", identifier(name)));
                }
                clauses.push(clause);
            }
            Alteration::Change { name, new_name, new_type: None, drops_not_null: false } => {
                clauses.push(format!("RENAME COLUMN {} TO {}", identifier(name), identifier(new_name)));
            }
            Alteration::Change { name, new_name, new_type, drops_not_null } => {
                let Some(old) = target.column(name) else { continue };
                let is_nullable = (old.is_nullable || *drops_not_null) && !is_in_new_key(new_name);
                let definition =
                    define(product, new_name, &new_type.as_ref().unwrap_or(&old.ty).declaration, is_nullable);
                clauses.push(format!(
                    "CHANGE COLUMN {} {definition}{}",
                    identifier(name),
                    other_attributes(shown, name)
                ));
            }
            Alteration::Key(key) => clauses.extend(replace_key(target, key)),
            Alteration::AddRowId => clauses.push(format!("ADD COLUMN {ROW_ID_DEFINITION}")),
        }
    }
    let statements = [clauses, afterwards].into_iter().filter(|clauses| !clauses.is_empty());
    statements.map(|clauses| format!("ALTER TABLE {} {}", table(name), list(clauses))).collect()
}

fn replace_key(target: &Target, key: &NewKey) -> Vec<String> {
    let old = target.primary_key();
    let has_row_id = old.is_some_and(|old| old.columns == [ROW_ID_COLUMN]);
    let needs_row_id = !matches!(key, NewKey::Primary(_));
    let mut clauses = Vec::new();
    if old.is_some() && !(has_row_id && needs_row_id) {
        clauses.push("DROP PRIMARY KEY".to_owned());
    }
    match (has_row_id, needs_row_id) {
        (true, false) => clauses.push(format!("DROP COLUMN {ROW_ID_COLUMN}")),
        (false, true) => clauses.push(format!("ADD COLUMN {ROW_ID_DEFINITION}")),
        _ => {}
    }
    clauses.extend(key_definition(key).map(|definition| format!("ADD {definition}")));
    clauses
}

/// What the server shows of a column after its type and its nullability, such as its default. A CHANGE would drop that.
fn other_attributes<'a>(shown: &'a str, column: &str) -> &'a str {
    let start = format!("  {} ", identifier(column));
    let line = shown.lines().find_map(|line| line.strip_prefix(&start)).unwrap_or_default();
    let line = line.strip_suffix(',').unwrap_or(line);

    // A label of an ENUM may hold any of the words.
    let mut is_quoted = false;
    for (at, character) in line.char_indices() {
        is_quoted ^= character == '\'';
        let rest = &line[at..];
        let starts_attribute =
            [" DEFAULT ", " AUTO_INCREMENT", " ON UPDATE ", " COMMENT ", " /*!", " INVISIBLE", " CHECK ("]
                .iter()
                .any(|word| rest.starts_with(word));
        if !is_quoted && starts_attribute {
            return rest.strip_prefix(" DEFAULT NULL").unwrap_or(rest);
        }
    }
    ""
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_column_keeps_its_default_and_its_comment() {
        let shown = "CREATE TABLE `t` (\n  `id` int NOT NULL AUTO_INCREMENT,\n  `kind` enum('a DEFAULT b','it''s') NOT NULL DEFAULT 'it''s' COMMENT 'x,',\n  `n` int DEFAULT NULL\n)";
        assert_eq!(other_attributes(shown, "id"), " AUTO_INCREMENT");
        assert_eq!(other_attributes(shown, "kind"), " DEFAULT 'it''s' COMMENT 'x,'");
        assert_eq!(other_attributes(shown, "n"), "");
    }
}
