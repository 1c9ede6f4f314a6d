//! Takes a savepoint's tables as they are now.

use async_trait::async_trait;
use pipeline_api::{Marker, Result, TableMarkers};
use serde_json::Value;

use super::savepoint::{committed_states, load_table};
use crate::config::IcebergConfig;
use crate::table::Mode;

#[async_trait]
impl TableMarkers for IcebergConfig {
    async fn adopt(&self, saved: &Value, may_keep_rows: bool) -> Result<(Vec<Marker>, Value)> {
        let catalog = self.catalog.open().await?;
        let mut states = committed_states(saved)?;
        let mut markers = Vec::new();
        for state in &mut states {
            let marker = load_table(&*catalog, state).await?.marker()?;
            if marker.checkpoint > state.checkpoint {
                state.checkpoint = marker.checkpoint;
                state.unchanged_since = None;
            }
            for origin in state.origins_mut() {
                origin.sweep.kept.truncated |= may_keep_rows;
                origin.sweep.has_had_upserts |= self.settings.mode == Mode::SoftDelete;
            }
            markers.push(marker);
        }
        Ok((markers, serde_json::to_value(states)?))
    }
}
