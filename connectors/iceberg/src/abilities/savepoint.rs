//! The tables that a savepoint knows.

use pipeline_api::{Code, Error, Result};
use serde_json::Value;

use crate::catalog::Catalog;
use crate::commit::TableState;
use crate::table::Table;

/// The states as they are once the savepoint's commits are done. The tables that those commits drop are left out.
pub fn committed_states(saved: &Value) -> Result<Vec<TableState>> {
    let mut states = TableState::read_all(saved)?;
    states.retain_mut(TableState::advance);
    Ok(states)
}

/// Loads a table as its readers see it.
pub async fn load_table(catalog: &dyn Catalog, state: &TableState) -> Result<Table> {
    let id = &state.table;
    let table = match catalog.load_same(id, state.uuid).await? {
        Some(table) => Some(table),
        None => find_renamed(catalog, state).await?,
    };
    let message = format!("Iceberg table {id} has been dropped or replaced since the savepoint");
    table.map(Table::into_published).ok_or_else(|| Error::new(Code::DestinationChanged, message).of_table(id))
}

/// The table under its new name, if it has been renamed since the savepoint and its former name is free.
pub async fn find_renamed(catalog: &dyn Catalog, state: &TableState) -> Result<Option<Table>> {
    if catalog.load(&state.table).await?.is_some() {
        return Ok(None);
    }
    for id in catalog.list(std::slice::from_ref(&state.table)).await? {
        if let Some(table) = catalog.load_same(&id, state.uuid).await? {
            return Ok(Some(table));
        }
    }
    Ok(None)
}
