//! Sends requests to a REST catalog with the login, and tells what a failed one means.

use std::time::{Duration, Instant};

use bytes::Bytes;
use pipeline_api::{Code, Error, Result, Secret, root_cause};
use reqwest::redirect::Policy;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use url::Url;

use super::config::RestConfig;
use crate::error::{OrCode, is_certificate_refused};

const TIMEOUT: Duration = Duration::from_secs(60);
const DELEGATION_HEADER: &str = "X-Iceberg-Access-Delegation";
/// How long a token lasts if its server does not say, and how long one is used at most.
const DEFAULT_TOKEN_SECONDS: u64 = 3600;
const MOST_TOKEN_SECONDS: u64 = 86_400;
/// A token is renewed after this part of its life.
const RENEWAL_POINT: f32 = 0.8;

pub struct RestClient {
    config: RestConfig,
    http: reqwest::Client,
    /// The catalog's settings give this, and it then comes after `/v1/` in every path.
    pub prefix: String,
    /// The file has no keys for S3, so each request asks the catalog for some.
    wants_s3_keys: bool,
    /// The token that the credential has been exchanged for.
    token: Mutex<Option<Token>>,
}

struct Token {
    value: Secret,
    renew_at: Instant,
}

pub struct Reply {
    pub status: StatusCode,
    body: Bytes,
}

impl Reply {
    /// Iceberg's protocol uses 419 for a token that has expired.
    fn refuses_login(&self) -> bool {
        matches!(self.status.as_u16(), 401 | 419)
    }

    /// The code for a reply that reports a failure.
    fn code(&self) -> Code {
        match self.status.as_u16() {
            501 => Code::ServerRefused,
            408 | 429 | 500..=599 => Code::Busy,
            _ if self.refuses_login() => Code::LoginRefused,
            403 => Code::PermissionDenied,
            404 => Code::NotFound,
            _ => Code::ServerRefused,
        }
    }

    /// A body that is not JSON reads as null.
    fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

impl RestClient {
    pub fn new(config: &RestConfig, s3: &pipeline_s3::S3Settings) -> Result<Self> {
        // A redirect could take the secrets in a header or a body to another host.
        let http = reqwest::Client::builder().timeout(TIMEOUT).redirect(Policy::none()).build().or_code(Code::Tls)?;
        let has_own_header = config.headers.iter().any(|header| header.name.eq_ignore_ascii_case(DELEGATION_HEADER));
        Ok(Self {
            config: config.clone(),
            http,
            prefix: String::new(),
            wants_s3_keys: s3.access_key.is_none() && !has_own_header,
            token: Mutex::default(),
        })
    }

    pub fn url(&self, segments: &[&str]) -> Result<Url> {
        let base = format!("{}/v1/{}", self.config.uri, self.prefix.trim_matches('/'));
        let mut url = Url::parse(&base).or_code(Code::InvalidFile)?;
        url.path_segments_mut()
            .map_err(|()| Error::new(Code::InvalidFile, "the catalog's `uri` has no path"))?
            .pop_if_empty()
            .extend(segments);
        Ok(url)
    }

    pub async fn get(&self, url: Url) -> Result<Reply> {
        self.call(Method::GET, url, None).await
    }

    pub async fn post(&self, url: Url, body: &Value) -> Result<Reply> {
        self.call(Method::POST, url, Some(body)).await
    }

    pub async fn delete(&self, url: Url) -> Result<Reply> {
        self.call(Method::DELETE, url, None).await
    }

    /// Reads a reply's body, or makes an error of a reply that reports a failure. `action` follows "cannot" in a
    /// message.
    pub fn parse<T: DeserializeOwned>(&self, action: &str, reply: &Reply) -> Result<T> {
        let failure = format!("the catalog at {} cannot {action}", self.config.uri);
        let status = reply.status;
        if status.is_success() {
            let body: &[u8] = if reply.body.is_empty() { b"null" } else { &reply.body };
            // The parser's own message could repeat a key from the reply.
            return serde_json::from_slice(body).map_err(|cause| {
                let message = format!("{failure}: its reply is not understood, at column {}", cause.column());
                Error::new(Code::BadReply, message)
            });
        }

        let message = if reply.refuses_login() {
            format!("{failure}: {status}. Check `catalog.properties.token` or `credential`")
        } else {
            format!("{failure}: {status} {:.300}", reply.json()["error"]["message"].as_str().unwrap_or_default())
        };
        Err(Error::new(reply.code(), message))
    }

    /// Sends a request. If the catalog refuses a token that can be renewed, the request is sent once more with a new
    /// one.
    async fn call(&self, method: Method, url: Url, body: Option<&Value>) -> Result<Reply> {
        let Some(credential) = &self.config.credential else {
            return self.call_with(self.config.token.as_ref(), &method, &url, body).await;
        };

        let token = self.current_token(credential).await?;
        let reply = self.call_with(Some(&token), &method, &url, body).await?;
        if !reply.refuses_login() {
            return Ok(reply);
        }

        let token = self.renew_token(credential, &mut *self.token.lock().await).await?;
        self.call_with(Some(&token), &method, &url, body).await
    }

    async fn call_with(
        &self,
        token: Option<&Secret>,
        method: &Method,
        url: &Url,
        body: Option<&Value>,
    ) -> Result<Reply> {
        let mut request = self.http.request(method.clone(), url.clone());
        if self.wants_s3_keys {
            request = request.header(DELEGATION_HEADER, "vended-credentials");
        }
        for header in &self.config.headers {
            request = request.header(&header.name, header.value.expose());
        }
        if let Some(token) = token {
            request = request.bearer_auth(token.expose());
        }
        if let Some(body) = body {
            request = request.json(body);
        }

        let started = Instant::now();
        let reply = self.send(request).await?;
        tracing::debug!(
            "the catalog answered {method} {} with {} in {:?}",
            url.path(),
            reply.status,
            started.elapsed()
        );

        // A proxy that has lost the catalog says 404 too, and that must not be taken for a table that is gone.
        if reply.status == StatusCode::NOT_FOUND && !reply.json()["error"]["type"].is_string() {
            let message = format!("{} answered 404, and not as a catalog does", self.config.uri);
            return Err(
                Error::new(Code::Unreachable, message).with_fix("if this lasts, check `catalog.properties.uri`")
            );
        }
        Ok(reply)
    }

    async fn current_token(&self, credential: &Secret) -> Result<Secret> {
        let mut cached = self.token.lock().await;
        match &*cached {
            Some(token) if Instant::now() < token.renew_at => Ok(token.value.clone()),
            _ => self.renew_token(credential, &mut cached).await,
        }
    }

    /// Exchanges the credential for a token, by OAuth's flow for client credentials.
    async fn renew_token(&self, credential: &Secret, cached: &mut Option<Token>) -> Result<Secret> {
        let (id, secret) = credential.expose().split_once(':').unwrap_or(("", credential.expose()));
        let scope = self.config.scope.as_deref().unwrap_or("catalog");
        let mut form =
            vec![("grant_type", "client_credentials"), ("client_id", id), ("client_secret", secret), ("scope", scope)];
        form.retain(|(_, value)| !value.is_empty());

        let server = self.config.token_server.clone().unwrap_or_else(|| format!("{}/v1/oauth/tokens", self.config.uri));
        tracing::debug!("asking for a token for the catalog at {}", self.config.uri);
        let reply = self.send(self.http.post(&server).form(&form)).await?;

        let answer = reply.json();
        let Some(granted) = answer["access_token"].as_str().filter(|_| reply.status.is_success()) else {
            let code = if reply.code() == Code::Busy { Code::Busy } else { Code::LoginRefused };
            let status = reply.status;
            let message =
                format!("{server} gave no token: {status}. Check `catalog.properties.credential` and `scope`");
            return Err(Error::new(code, message));
        };

        let seconds = answer["expires_in"].as_u64().unwrap_or(DEFAULT_TOKEN_SECONDS).min(MOST_TOKEN_SECONDS);
        let renew_at = Instant::now() + Duration::from_secs(seconds).mul_f32(RENEWAL_POINT);
        let value = Secret::from(granted.to_owned());
        *cached = Some(Token { value: value.clone(), renew_at });
        Ok(value)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Reply> {
        let response = request.send().await.map_err(|cause| self.no_reply(&cause))?;
        let status = response.status();
        let body = response.bytes().await.map_err(|cause| self.no_reply(&cause))?;
        Ok(Reply { status, body })
    }

    fn no_reply(&self, cause: &reqwest::Error) -> Error {
        let code = if cause.is_builder() {
            Code::InvalidFile
        } else if is_certificate_refused(cause) {
            Code::Tls
        } else {
            Code::Unreachable
        };
        Error::new(code, format!("the catalog at {}: {}", self.config.uri, root_cause(cause)))
    }
}
