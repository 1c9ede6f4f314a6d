//! Compares the columns that a destination holds with the planned ones.
//!
//! Columns are matched by their [id](Column::id) and never by name. So a renamed column keeps its values, and a column
//! that was dropped and added again under its old name does not. The sink must therefore store each column's id in the
//! destination, together with the change of schema.

use std::collections::BTreeSet;

use pipeline_api::{Column, TableSchema};

/// A table as the destination holds it. `Type` is the destination's own description of a column's type.
#[derive(Debug)]
pub struct StoredSchema<Type> {
    /// The columns that the pipeline has made. The sink leaves out those that someone else has added.
    pub columns: Vec<StoredColumn<Type>>,
    /// The ids of the key's columns.
    pub key: BTreeSet<u32>,
}

#[derive(Debug, PartialEq)]
pub struct StoredColumn<Type> {
    /// The [`Column::id`] of the column that this one was made for.
    pub id: u32,
    pub name: String,
    pub ty: Type,
    pub nullable: bool,
}

/// One way in which the planned table differs from the stored one.
#[derive(Debug, PartialEq)]
pub enum SchemaChange<'a, Type> {
    Dropped(&'a StoredColumn<Type>),
    /// The rows that are stored have no value for the column, even if it is not nullable.
    Added(&'a Column),
    /// The new name may be one that another column gives up later in the list, as when two columns swap their names.
    Renamed {
        from: &'a StoredColumn<Type>,
        to: &'a Column,
    },
    /// The stored type cannot hold the planned one.
    Retyped {
        from: &'a StoredColumn<Type>,
        to: &'a Column,
    },
    MadeNullable(&'a Column),
    /// The rows that are stored may still have NULL in the column.
    MadeRequired(&'a Column),
    /// The key has other columns. Their order within the key does not count.
    KeyChanged,
}

/// Lists what must change for `stored` to become `planned`. The list is empty once that has been done, so a sink can
/// repeat the step after a crash. `holds` tells whether a stored type can take a planned column's values as it is.
///
/// The dropped columns come first, so that their names are free. The changes of each planned column follow, in the order
/// of those columns and of the variants. A change of the key comes last. The order of the columns is not compared.
pub fn schema_changes<'a, Type>(
    stored: &'a StoredSchema<Type>,
    planned: &'a TableSchema,
    holds: impl Fn(&Type, &Column) -> bool,
) -> Vec<SchemaChange<'a, Type>> {
    let mut changes = Vec::new();
    for old in &stored.columns {
        if planned.columns.iter().all(|new| new.id != old.id) {
            changes.push(SchemaChange::Dropped(old));
        }
    }

    for new in &planned.columns {
        let Some(old) = stored.columns.iter().find(|old| old.id == new.id) else {
            changes.push(SchemaChange::Added(new));
            continue;
        };
        if old.name != new.name {
            changes.push(SchemaChange::Renamed { from: old, to: new });
        }
        if !holds(&old.ty, new) {
            changes.push(SchemaChange::Retyped { from: old, to: new });
        }
        if new.nullable && !old.nullable {
            changes.push(SchemaChange::MadeNullable(new));
        }
        if old.nullable && !new.nullable {
            changes.push(SchemaChange::MadeRequired(new));
        }
    }

    if stored.key != BTreeSet::from_iter(planned.key_ids()) {
        changes.push(SchemaChange::KeyChanged);
    }
    changes
}

#[cfg(test)]
mod tests {
    use pipeline_api::ColumnType::{Int32, Int64, Text};
    use pipeline_api::{ColumnType, TableId};

    use super::*;

    fn stored() -> StoredSchema<ColumnType> {
        let id = StoredColumn { id: 1, name: "id".to_owned(), ty: Int32, nullable: false };
        let note = StoredColumn { id: 2, name: "note".to_owned(), ty: Text, nullable: true };
        StoredSchema { columns: vec![id, note], key: BTreeSet::from([1]) }
    }

    #[test]
    fn a_table_that_is_as_planned_has_no_changes() {
        let columns = vec![Column::new(2, "note", Text, true), Column::new(1, "id", Int32, false)];
        let planned = TableSchema { id: TableId::new(["t"]), columns, key: vec![1] };
        assert!(schema_changes(&stored(), &planned, |ty, column| *ty == column.ty).is_empty());
    }

    #[test]
    fn columns_are_matched_by_id_and_not_by_name() {
        let stored = stored();
        let columns = vec![Column::new(1, "number", Int64, true), Column::new(3, "note", Text, false)];
        let planned = TableSchema { id: TableId::new(["t"]), columns, key: vec![1] };

        let expected = [
            SchemaChange::Dropped(&stored.columns[1]),
            SchemaChange::Renamed { from: &stored.columns[0], to: &planned.columns[0] },
            SchemaChange::Retyped { from: &stored.columns[0], to: &planned.columns[0] },
            SchemaChange::MadeNullable(&planned.columns[0]),
            SchemaChange::Added(&planned.columns[1]),
            SchemaChange::KeyChanged,
        ];
        assert_eq!(schema_changes(&stored, &planned, |ty, column| *ty == column.ty), expected);
    }
}
