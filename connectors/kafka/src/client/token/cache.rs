//! Keeps the token that all clients of one block share, and gets a new one when half of its life has passed.
//!
//! **Invariant.** A token that is handed out has not expired. While one lasts, a failure to renew it fails nothing.

use std::ffi::CString;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use pipeline_api::{Error, Result, Secret, lock};
use pipeline_iam::msk::MskTokens;

use super::oauth::{Grant, OauthClient};

/// The pause after a renewal that has failed.
pub const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// A token of MSK ends early if the temporary keys that signed it do. Signing is cheap, so it is done often.
const MSK_RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
/// For this long, a failed renewal is taken to be the reason why a broker refuses the login.
const FAILURE_MEMORY: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub enum Issuer {
    Oauth(OauthClient),
    Msk(MskTokens),
}

/// A name and a value that go to the broker with the token, such as Confluent Cloud's `logicalCluster`.
#[derive(Debug)]
pub struct Extension {
    pub name: CString,
    pub value: CString,
}

impl Extension {
    /// Returns `None` if SASL does not allow the name or the value.
    pub fn new(name: &str, value: &str) -> Option<Self> {
        let is_name = !name.is_empty() && name != "auth" && name.bytes().all(|byte| byte.is_ascii_alphabetic());
        let is_value = value.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
        if !is_name || !is_value {
            return None;
        }
        Some(Self { name: CString::new(name).ok()?, value: CString::new(value).ok()? })
    }
}

#[derive(Debug, Clone)]
pub struct Token {
    pub value: Secret,
    pub expires_at: SystemTime,
    pub renew_at: SystemTime,
    /// An attempt to replace it has failed.
    is_overdue: bool,
}

#[derive(Debug)]
struct Failure {
    error: Error,
    at: Instant,
}

#[derive(Debug)]
pub struct Tokens {
    issuer: Issuer,
    pub extensions: Vec<Extension>,
    /// It stays locked during a request, so that many clients make only one.
    current: tokio::sync::Mutex<Option<Token>>,
    last_failure: Mutex<Option<Failure>>,
}

impl Tokens {
    pub fn new(issuer: Issuer, extensions: Vec<Extension>) -> Self {
        Self { issuer, extensions, current: tokio::sync::Mutex::new(None), last_failure: Mutex::new(None) }
    }

    pub async fn get(&self) -> Result<Token> {
        let mut current = self.current.lock().await;
        if let Some(token) = current.as_ref()
            && SystemTime::now() < token.renew_at
        {
            return Ok(token.clone());
        }

        let error = match self.issue().await {
            Ok(token) => return Ok(current.insert(token).clone()),
            Err(error) => error,
        };
        if current.as_mut().is_some_and(|token| !std::mem::replace(&mut token.is_overdue, true)) {
            tracing::warn!("the token for Kafka could not be renewed: {}", error.message());
        }
        *lock(&self.last_failure) = Some(Failure { error: error.clone(), at: Instant::now() });

        let retry_at = SystemTime::now() + RETRY_PAUSE;
        match current.as_mut() {
            Some(token) if retry_at < token.expires_at => {
                token.renew_at = retry_at;
                Ok(token.clone())
            }
            _ => Err(error),
        }
    }

    async fn issue(&self) -> Result<Token> {
        let asked_at = SystemTime::now();
        let (grant, renew_after) = match &self.issuer {
            Issuer::Oauth(client) => {
                let grant = client.request_token().await?;
                let half_life = grant.lifetime / 2;
                (grant, half_life)
            }
            Issuer::Msk(msk) => {
                (Grant { token: msk.token().await?, lifetime: MskTokens::LIFETIME }, MSK_RENEWAL_INTERVAL)
            }
        };
        tracing::debug!("got a token for Kafka that lasts for {:?}", grant.lifetime);
        Ok(Token {
            value: grant.token,
            expires_at: asked_at + grant.lifetime,
            renew_at: asked_at + renew_after,
            is_overdue: false,
        })
    }

    /// Why no token could be had, if that has happened lately.
    pub fn recent_failure(&self) -> Option<Error> {
        let last = lock(&self.last_failure);
        last.as_ref().filter(|failure| failure.at.elapsed() < FAILURE_MEMORY).map(|failure| failure.error.clone())
    }

    /// What to do if a broker refuses a token.
    pub fn advice(&self) -> &'static str {
        match self.issuer {
            Issuer::Oauth(_) => {
                "check that the brokers trust this token endpoint, and which audience, scope and extensions they expect"
            }
            Issuer::Msk(_) => "allow the AWS identity `kafka-cluster:Connect` on the cluster, and check `aws.region`",
        }
    }
}
