//! Tells whether a stored state is about this catalog.

use async_trait::async_trait;
use pipeline_api::{Loss, Result, SinkIdentity};
use serde_json::Value;

use crate::commit::TableState;
use crate::config::IcebergConfig;

/// At most this many of a state's tables are looked up.
const MOST_LOOKUPS: usize = 10;

#[async_trait]
impl SinkIdentity for IcebergConfig {
    async fn recognizes(&self, saved: &Value) -> Result<bool> {
        let Some(catalog) = self.catalog.find().await? else {
            return Ok(false);
        };
        for state in TableState::read_all(saved)?.into_iter().take(MOST_LOOKUPS) {
            if catalog.load_same(&state.table, state.uuid).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Recovery itself finds a table that has been dropped or replaced, and refuses it.
    async fn losses(&self, _: &Value) -> Result<Vec<Loss>> {
        Ok(Vec::new())
    }
}
