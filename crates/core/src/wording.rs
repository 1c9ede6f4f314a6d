//! Small pieces of the text that users read.

use crate::{Code, TableSchema};

/// A count with its noun, such as `1 row` or `1,200 rows`. The noun's plural must end in a plain `s`.
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    let mut digits = count.to_string();
    for comma in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(comma, ',');
    }
    format!("{digits} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Puts an error's code at the end of the first line of its text, by which users find it in the manual.
pub fn with_code(text: &str, code: Code) -> String {
    match text.split_once('\n') {
        Some((first_line, rest)) => format!("{first_line} [{code}]\n{rest}"),
        None => format!("{text} [{code}]"),
    }
}

/// Says how a table's columns and key have changed. Columns are matched by their ids.
pub fn schema_changes(old: &TableSchema, new: &TableSchema) -> String {
    let mut changes = Vec::new();
    for column in &new.columns {
        let name = &column.name;
        let Some(former) = old.columns.iter().find(|former| former.id == column.id) else {
            changes.push(format!("column {name} {} is added", column.ty));
            continue;
        };
        if former.name != *name {
            changes.push(format!("column {} is renamed to {name}", former.name));
        }
        if former.ty != column.ty {
            changes.push(format!("column {name} changes from {} to {}", former.ty, column.ty));
        }
        if former.nullable != column.nullable {
            changes.push(format!("column {name} {}", if column.nullable { "may be NULL" } else { "is NOT NULL" }));
        }
    }
    for former in old.columns.iter().filter(|former| new.columns.iter().all(|column| column.id != former.id)) {
        changes.push(format!("column {} is dropped", former.name));
    }
    if old.key_ids() != new.key_ids() {
        let names: Vec<&str> = new.key_columns().map(|column| column.name.as_str()).collect();
        changes.push(if names.is_empty() {
            "it has no key".to_owned()
        } else {
            format!("its key is ({})", names.join(", "))
        });
    }

    if changes.is_empty() {
        "its columns are ordered or declared in another way".to_owned()
    } else {
        changes.join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Column, ColumnType, TableId};

    #[test]
    fn counts_have_commas_and_the_right_noun() {
        let texts = [0, 1, 999, 1000, 123_456, 1_234_567].map(|count: u64| counted(count, "row"));
        assert_eq!(texts, ["0 rows", "1 row", "999 rows", "1,000 rows", "123,456 rows", "1,234,567 rows"]);
    }

    #[test]
    fn every_kind_of_schema_change_is_named() {
        let table = |columns: [Column; 3], key| TableSchema { id: TableId::new(["t"]), columns: columns.into(), key };
        let int = |id, name, nullable| Column::new(id, name, ColumnType::Int32, nullable);
        let old = table([int(1, "id", false), int(2, "a", false), int(3, "b", true)], vec![0]);
        let new =
            table([Column::new(1, "id", ColumnType::Int64, false), int(2, "c", true), int(4, "d", false)], vec![0, 2]);
        assert_eq!(
            schema_changes(&old, &new),
            "column id changes from INT to BIGINT, column a is renamed to c, column c may be NULL, column d INT is added, \
             column b is dropped, its key is (id, d)"
        );
    }
}
