//! The temporary keys for S3 that a catalog hands out with a table.
//!
//! **Invariant.** Keys that are due are renewed before they sign a request. Each load of the table renews them too, so
//! only a table that has been idle costs a further request.
//!
//! **Failures.** If the catalog gives no new keys, the old ones are used. Once S3 refuses those, the run recovers.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AwsCredential};
use pipeline_api::{Code, Error, Result, lock, now_micros};
use url::Url;

use super::client::RestClient;
use super::replies::{LoadReply, Properties};
use super::shared_connections::SharedConnections;
use crate::storage::Delegation;

/// AWS gives no keys for less than 15 minutes, so this is soon enough where a catalog does not tell their end.
const MOST_AGE: Duration = Duration::from_secs(300);
/// On a clock that is ahead, all keys seem to have ended.
const LEAST_AGE: Duration = Duration::from_secs(1);
/// Keys are renewed after this part of the time that they had left.
const RENEWAL_POINT: f32 = 0.5;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct TemporaryKeys {
    credential: Arc<AwsCredential>,
    renew_at: Instant,
}

impl TemporaryKeys {
    /// Returns `None` unless the properties have keys with a session token. Others do not expire.
    pub fn read(properties: &Properties) -> Option<Self> {
        let credential = AwsCredential {
            key_id: properties.get("s3.access-key-id")?.clone(),
            secret_key: properties.get("s3.secret-access-key")?.clone(),
            token: Some(properties.get("s3.session-token")?.clone()),
        };

        let end_ms = properties.get("s3.session-token-expires-at-ms").and_then(|text| text.parse::<u64>().ok());
        let age = end_ms.map_or(MOST_AGE, |end_ms| {
            let left = Duration::from_millis(end_ms.saturating_sub((now_micros() / 1000) as u64));
            left.mul_f32(RENEWAL_POINT).clamp(LEAST_AGE, MOST_AGE)
        });
        Some(Self { credential: Arc::new(credential), renew_at: Instant::now() + age })
    }
}

/// Clones share their keys.
#[derive(Clone)]
pub struct VendedKeys {
    client: Arc<RestClient>,
    table_url: Url,
    connections: SharedConnections,
    keys: Arc<Mutex<TemporaryKeys>>,
    /// One request renews the keys, and the others wait for it.
    renewing: Arc<tokio::sync::Mutex<()>>,
}

impl VendedKeys {
    pub fn new(client: Arc<RestClient>, table_url: Url, connections: SharedConnections, keys: TemporaryKeys) -> Self {
        Self { client, table_url, connections, keys: Arc::new(Mutex::new(keys)), renewing: Arc::default() }
    }

    pub fn replace(&self, keys: TemporaryKeys) {
        *lock(&self.keys) = keys;
    }

    fn current(&self) -> TemporaryKeys {
        lock(&self.keys).clone()
    }

    /// Loads the table for its keys. Not every catalog has the request for the keys alone.
    async fn fetch(&self) -> Result<TemporaryKeys> {
        let reply = self.client.get(self.table_url.clone()).await?;
        let loaded: LoadReply = self.client.parse("renew the keys for S3", &reply)?;
        TemporaryKeys::read(&loaded.properties())
            .ok_or_else(|| Error::new(Code::BadReply, "the catalog no longer gives keys for S3"))
    }

    async fn renew_if_due(&self) {
        let _renewing = self.renewing.lock().await;
        if Instant::now() < self.current().renew_at {
            return;
        }
        match self.fetch().await {
            Ok(keys) => self.replace(keys),
            Err(error) => {
                tracing::debug!("going on with a table's old keys for S3: {}", error.message());
                self.replace(TemporaryKeys { renew_at: Instant::now() + PAUSE_AFTER_FAILURE, ..self.current() });
            }
        }
    }
}

impl fmt::Debug for VendedKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("keys from the catalog")
    }
}

#[async_trait]
impl CredentialProvider for VendedKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.renew_if_due().await;
        Ok(self.current().credential)
    }
}

impl Delegation for VendedKeys {
    fn apply(&self, builder: AmazonS3Builder) -> AmazonS3Builder {
        builder.with_credentials(Arc::new(self.clone())).with_http_connector(self.connections.clone())
    }

    fn has_expiring_keys(&self) -> bool {
        true
    }
}
