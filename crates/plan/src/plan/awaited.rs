//! Lets a step read a column that the source's catalog has, and that its log has yet to bring.
//!
//! A run goes on from its checkpoint, with the columns of that time. A file that has been edited for a migration since then
//! names later ones. Those read as NULL until they come. Only a step that starts afresh may begin to wait for a column: its
//! inputs are copied again, so no such NULL stays in its results.

use std::sync::Arc;

use pipeline_api::{Column, TableId, TableSchema};

/// The columns that a step waits for, each with the input that is to get it.
pub type Awaited = Vec<(TableId, Column)>;

/// The columns of `coming` that the table lacks.
pub fn missing_from(table: &TableSchema, coming: &TableSchema) -> Awaited {
    let missing = coming.columns.iter().filter(|column| table.position(&column.name).is_none());
    missing.map(|column| (table.id.clone(), column.clone())).collect()
}

/// The table with those of its awaited columns after its own that have not come yet.
pub fn extended(table: &Arc<TableSchema>, awaited: &[(TableId, Column)]) -> Arc<TableSchema> {
    let mut extended = table.clone();
    for (_, column) in awaited.iter().filter(|(id, _)| *id == table.id) {
        if extended.position(&column.name).is_none() {
            let id = Column::id_by_name(Column::FIRST_DERIVED_ID, &column.name, &extended.columns);
            Arc::make_mut(&mut extended).columns.push(Column { id, nullable: true, ..column.clone() });
        }
    }
    extended
}
