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
    let Some(table) = catalog.load_same(id, state.uuid).await? else {
        let message = format!("Iceberg table {id} has been dropped or replaced since the savepoint");
        return Err(Error::new(Code::DestinationChanged, message).of_table(id));
    };
    Ok(table.into_published())
}
