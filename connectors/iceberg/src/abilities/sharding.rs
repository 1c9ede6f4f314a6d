//! Hands a savepoint's tables to another shard.
//!
//! **Crashes.** Both steps can be repeated: a pending commit takes effect once, and the lineage is simply set again.

use std::collections::BTreeSet;
use std::path::Path;

use async_trait::async_trait;
use pipeline_api::{Code, Error, Marker, Result, Shard, SinkConfig, SinkSharding, TableId};
use serde_json::Value;
use uuid::Uuid;

use super::savepoint::load_table;
use crate::catalog::Catalog;
use crate::commit::{Committer, Outcome, PreparedIn, TableState};
use crate::config::IcebergConfig;
use crate::table::properties;

#[async_trait]
impl SinkSharding for IcebergConfig {
    /// Each table belongs to one shard, so a shard needs no names of its own.
    fn for_shard(&self, _: Shard) -> Box<dyn SinkConfig> {
        Box::new(self.clone())
    }

    async fn other_splits(&self) -> Result<Vec<(Option<Shard>, Marker)>> {
        Ok(Vec::new())
    }

    async fn inherit(
        &self,
        formers: &[&Value],
        tables: &BTreeSet<TableId>,
        lineage: Uuid,
        cache: &Path,
    ) -> Result<Value> {
        let catalog = self.catalog.open().await?;
        let mut states = Vec::new();
        for saved in formers {
            states.extend(TableState::read_all(saved)?);
        }
        states.retain(|state| tables.contains(&state.table));

        let mut inherited = Vec::new();
        for mut state in states {
            let mut committer = Committer::new(catalog.clone(), cache.to_owned());
            if let Outcome::Refused(mismatch) = committer.commit(&state, PreparedIn::EarlierSession).await? {
                let message = format!("Iceberg table {} is not at the savepoint: {}", state.table, mismatch.cause());
                return Err(Error::new(mismatch.code(), message).of_table(&state.table));
            }
            if state.advance() {
                set_lineage(&*catalog, &state, lineage).await?;
                inherited.push(state);
            }
        }
        Ok(serde_json::to_value(inherited)?)
    }
}

async fn set_lineage(catalog: &dyn Catalog, state: &TableState, lineage: Uuid) -> Result<()> {
    let table = load_table(catalog, state).await?;
    let marker = Marker { lineage, ..table.marker()? };
    tracing::debug!("handing Iceberg table {} over at checkpoint {}", table.id, marker.checkpoint);
    if !catalog.swap(&table, table.edit_property(properties::MARKER, marker.encode())?).await? {
        let message = format!("another writer changed Iceberg table {} while it was handed over", table.id);
        return Err(Error::new(Code::Conflict, message));
    }
    Ok(())
}
