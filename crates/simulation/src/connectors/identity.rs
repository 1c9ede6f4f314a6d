//! Lets the engine find out whether a fake sink's server answers. No schedule replaces a sink's destination.

use async_trait::async_trait;
use pipeline_api::{Loss, Result, SinkIdentity};
use serde_json::Value;

use crate::link::Link;

#[async_trait]
impl SinkIdentity for Link {
    async fn recognizes(&self, _: &Value) -> Result<bool> {
        self.request("look for the sink", |_| Ok(true)).await
    }

    async fn losses(&self, _: &Value) -> Result<Vec<Loss>> {
        Ok(Vec::new())
    }
}
