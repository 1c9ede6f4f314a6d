//! Requests that take more than one call of the client.

use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, Result};

use crate::errors::status;

/// Creates an object, whole or not at all. Returns `false` if an object with other bytes has its key.
pub async fn create(client: &dyn ObjectStore, key: &Path, bytes: &[u8]) -> Result<bool> {
    match client.put_opts(key, bytes.to_vec().into(), PutMode::Create.into()).await {
        Ok(_) => Ok(true),
        // The client repeats a request whose reply was lost, and the second request may have found the first one's object.
        Err(Error::AlreadyExists { .. }) => has_bytes(client, key, bytes).await,
        Err(cause) => Err(cause),
    }
}

/// Looks an object up. The reply to that has no body, so a refusal is provoked again by a read, whose reply says why.
pub async fn head(client: &dyn ObjectStore, key: &Path) -> Result<ObjectMeta> {
    match client.head(key).await {
        Err(cause) if matches!(status(&cause), Some(400 | 401 | 403)) => Ok(client.get(key).await?.meta),
        outcome => outcome,
    }
}

async fn has_bytes(client: &dyn ObjectStore, key: &Path, bytes: &[u8]) -> Result<bool> {
    match client.get(key).await {
        Ok(object) => Ok(object.bytes().await? == bytes),
        Err(Error::NotFound { .. }) => Ok(false),
        Err(cause) => Err(cause),
    }
}
