//! Keeps keys until shortly before they expire.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use pipeline_core::{Code, Error, Result};
use reqsign_aws_v4::Credential;
use tokio::sync::Mutex;

use crate::chain::Chain;

/// Keys are renewed this long before they expire, so that a signed token or a long upload does not outlast them.
const MARGIN: Duration = Duration::from_secs(15 * 60);
/// Keys with no known end are looked up again after this long, since their file may have been rewritten.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);

pub struct RenewedKeys {
    chain: Chain,
    /// The lock is held during a renewal, so that concurrent requests cause only one.
    current: Mutex<Option<CurrentKeys>>,
}

/// Its times are the wall clock's, which goes on while a machine is suspended.
struct CurrentKeys {
    keys: Arc<AwsCredential>,
    renew_at: SystemTime,
    expires_at: Option<SystemTime>,
}

impl RenewedKeys {
    pub fn new(chain: Chain) -> Self {
        Self { chain, current: Mutex::new(None) }
    }

    async fn keys(&self) -> Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if let Some(kept) = current.as_ref()
            && SystemTime::now() < kept.renew_at
        {
            return Ok(kept.keys.clone());
        }

        let error = match self.chain.fetch().await.and_then(CurrentKeys::new) {
            Ok(new) => return Ok(current.insert(new).keys.clone()),
            Err(error) => error,
        };
        let now = SystemTime::now();
        match current.as_mut() {
            Some(kept) if kept.expires_at.is_some_and(|end| end > now + RECHECK_INTERVAL) => {
                tracing::warn!("the AWS keys cannot be renewed, and the old ones still serve: {error}");
                kept.renew_at = now + RECHECK_INTERVAL;
                Ok(kept.keys.clone())
            }
            _ => Err(error),
        }
    }
}

impl CurrentKeys {
    fn new(found: Credential) -> Result<Self> {
        // The keys go into HTTP headers, where another character would fail as if the server were down.
        let is_plain = |text: &str| text.chars().all(|character| character.is_ascii_graphic());
        if !is_plain(&found.access_key_id) || !found.session_token.as_deref().is_none_or(is_plain) {
            let message = "the AWS access key or its token has a space, a line break or an unusual character in it";
            return Err(Error::new(Code::LoginRefused, message));
        }

        let expires_at = found.expires_in.map(|end| end.as_system_time());
        let keys = AwsCredential {
            key_id: found.access_key_id,
            secret_key: found.secret_access_key,
            token: found.session_token,
        };
        Ok(Self { keys: Arc::new(keys), renew_at: renewal_time(SystemTime::now(), expires_at), expires_at })
    }
}

/// Keys with a short life are kept for half of it.
fn renewal_time(now: SystemTime, expires_at: Option<SystemTime>) -> SystemTime {
    let Some(end) = expires_at else { return now + RECHECK_INTERVAL };
    let life = end.duration_since(now).unwrap_or_default();
    now + (life - MARGIN.min(life / 2))
}

#[async_trait]
impl CredentialProvider for RenewedKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.keys().await.map_err(|error| object_store::Error::Generic { store: "AWS", source: Box::new(error) })
    }
}

impl fmt::Debug for RenewedKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RenewedKeys").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_renewed_before_they_expire() {
        let at = |seconds: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        assert_eq!(renewal_time(at(100), Some(at(3700))), at(2800));
        assert_eq!(renewal_time(at(100), Some(at(110))), at(105));
        assert_eq!(renewal_time(at(100), Some(at(50))), at(100));
        assert_eq!(renewal_time(at(100), None), at(160));
    }
}
