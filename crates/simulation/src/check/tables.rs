//! Checks the table store: after every commit each key is there once and has not gone back, and at the end every row
//! equals the database's.

use std::collections::{BTreeMap, BTreeSet};

use crate::servers::{Cells, Database, ID, StoredRow, Table, TableStore, VERSION};

pub fn tables(store: &TableStore, database: &Database) -> Result<(), String> {
    for (name, table) in database.tables() {
        check_table(store, table).map_err(|cause| format!("table {name} in the table store: {cause}"))?;
    }
    Ok(())
}

fn check_table(store: &TableStore, table: &Table) -> Result<(), String> {
    let mut rows = Vec::new();
    let mut latest_versions = BTreeMap::new();
    for &number in store.tables.get(&table.definition.name).into_iter().flatten() {
        let file = &store.files[number];
        for edit in &file.edits {
            edit.apply(&mut rows);
        }
        check_commit(&rows, &mut latest_versions)
            .map_err(|cause| format!("at checkpoint {}, {cause}", file.marker.checkpoint))?;
    }

    // The store keeps the values of dropped columns, which no reader would see.
    let schema = table.definition.schema();
    let mut found: Vec<Cells> = rows.into_iter().map(|row| row.cells).collect();
    for cells in &mut found {
        cells.retain(|id, _| schema.columns.iter().any(|column| column.id == *id));
    }
    found.sort();

    let mut expected = Vec::new();
    for &row in table.rows.values() {
        let mut cells = Cells::from([(ID, row.id), (VERSION, row.version)]);
        cells.extend(table.definition.extra_columns.iter().filter_map(|extra| Some((extra.id, extra.value(row)?))));
        expected.push(cells);
    }
    if found == expected { Ok(()) } else { Err(format!("it ends as {found:?}, and the database as {expected:?}")) }
}

fn check_commit(rows: &[StoredRow], latest_versions: &mut BTreeMap<i64, i64>) -> Result<(), String> {
    let mut ids = BTreeSet::new();
    for row in rows {
        let id = row.cells[&ID];
        let version = row.cells[&VERSION];
        if !ids.insert(id) {
            return Err(format!("row {id} is there twice"));
        }
        if let Some(earlier) = latest_versions.insert(id, version).filter(|earlier| *earlier > version) {
            return Err(format!("row {id} goes back from version {earlier} to {version}"));
        }
    }
    Ok(())
}
