//! Sends requests to a REST catalog with the login, and tells what a failed one means.

use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, Result, Secret};
use pipeline_aws::RequestSigner;
use pipeline_s3::{S3Settings, is_web_address};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use url::Url;

use super::config::RestConfig;
use crate::catalog::http::{self, Reply};
use crate::error::OrCode;

const DELEGATION_HEADER: &str = "X-Iceberg-Access-Delegation";
/// How long a token lasts if its server does not say, and how long one is used at most.
const DEFAULT_TOKEN_SECONDS: u64 = 3600;
const MOST_TOKEN_SECONDS: u64 = 86_400;
/// A token is renewed after this part of its life.
const RENEWAL_POINT: f32 = 0.8;

pub struct RestClient {
    config: RestConfig,
    http: reqwest::Client,
    signer: Option<RequestSigner>,
    /// Where requests go. This is the file's address, unless the catalog's settings give another.
    base: String,
    /// The catalog's settings give this, and it then comes after `/v1/` in every path.
    pub prefix: String,
    /// The kinds of access to S3 that each request asks the catalog for.
    delegation: Option<&'static str>,
    /// The token that the credential has been exchanged for.
    token: Mutex<Option<Token>>,
}

struct Token {
    value: Secret,
    renew_at: Instant,
}

/// One request, which may be sent with more than one token.
struct Call<'a> {
    method: Method,
    url: Url,
    body: Option<&'a Value>,
    /// These replace any headers of the same names.
    headers: HeaderMap,
}

/// Iceberg's protocol uses 419 for a token that has expired.
fn refuses_login(reply: &Reply) -> bool {
    matches!(reply.status.as_u16(), 401 | 419)
}

/// The code for a reply that reports a failure.
fn failure_code(reply: &Reply) -> Code {
    match reply.status.as_u16() {
        501 => Code::ServerRefused,
        408 | 429 | 500..=599 => Code::Busy,
        _ if refuses_login(reply) => Code::LoginRefused,
        403 => Code::PermissionDenied,
        404 => Code::NotFound,
        _ => Code::ServerRefused,
    }
}

/// The catalog is asked for access only if the file gives none. A login that signs for the catalog serves for S3 too.
fn wanted_delegation(config: &RestConfig, s3: &S3Settings) -> Option<&'static str> {
    if config.headers.iter().any(|header| header.name.eq_ignore_ascii_case(DELEGATION_HEADER)) {
        return None;
    }
    match config.wants_remote_signing {
        Some(true) => Some("remote-signing"),
        _ if s3.access_key.is_some() || config.signing.is_some() => None,
        Some(false) => Some("vended-credentials"),
        None => Some("vended-credentials,remote-signing"),
    }
}

impl RestClient {
    pub fn new(config: &RestConfig, s3: &S3Settings) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            http: http::new_client()?,
            signer: config.signing.as_ref().map(|signing| signing.signer()).transpose()?,
            base: config.uri.clone(),
            prefix: String::new(),
            delegation: wanted_delegation(config, s3),
            token: Mutex::default(),
        })
    }

    pub fn base(&self) -> &str {
        &self.base
    }

    /// The catalog has the login already, so it may name any address, except one that would take the login out of TLS.
    pub fn may_send_login_to(&self, address: &str) -> bool {
        let has_tls = |address: &str| Url::parse(address).is_ok_and(|url| url.scheme() == "https");
        is_web_address(address) && (has_tls(address) || !has_tls(self.config.uri.as_str()))
    }

    /// Sends later requests to the address that the catalog's settings give.
    pub fn move_to(&mut self, address: &str) {
        if self.may_send_login_to(address) {
            self.base = address.trim_end_matches('/').to_owned();
        } else {
            let uri = &self.config.uri;
            tracing::warn!("the catalog at {uri} gives another `uri`, which is ignored: it is not valid, or lacks TLS");
        }
    }

    pub fn url(&self, segments: &[&str]) -> Result<Url> {
        let base = format!("{}/v1/{}", self.base, self.prefix.trim_matches('/'));
        let mut url = Url::parse(&base).or_code(Code::InvalidFile)?;
        url.path_segments_mut()
            .map_err(|()| Error::new(Code::InvalidFile, "the catalog's `uri` has no path"))?
            .pop_if_empty()
            .extend(segments);
        Ok(url)
    }

    pub async fn get(&self, url: Url) -> Result<Reply> {
        self.call(Call { method: Method::GET, url, body: None, headers: HeaderMap::new() }).await
    }

    pub async fn post(&self, url: Url, body: &Value) -> Result<Reply> {
        self.post_with(url, body, HeaderMap::new()).await
    }

    pub async fn post_with(&self, url: Url, body: &Value, headers: HeaderMap) -> Result<Reply> {
        self.call(Call { method: Method::POST, url, body: Some(body), headers }).await
    }

    pub async fn delete(&self, url: Url) -> Result<Reply> {
        self.call(Call { method: Method::DELETE, url, body: None, headers: HeaderMap::new() }).await
    }

    /// Reads a reply's body, or makes an error of a reply that reports a failure. `action` follows "cannot" in a
    /// message.
    pub fn parse<T: DeserializeOwned>(&self, action: &str, reply: &Reply) -> Result<T> {
        let failure = format!("the catalog at {} cannot {action}", self.base);
        let status = reply.status;
        if status.is_success() {
            let body: &[u8] = if reply.body.is_empty() { b"null" } else { &reply.body };
            // The parser's own message could repeat a key from the reply.
            return serde_json::from_slice(body).map_err(|cause| {
                let message = format!("{failure}: its reply is not understood, at column {}", cause.column());
                Error::new(Code::BadReply, message)
            });
        }

        let answer = reply.json();
        let reason = answer["error"]["message"].as_str();
        if self.signer.is_some() && matches!(status.as_u16(), 401 | 403) {
            return Err(signature_refusal(&failure, reply, reason.or(answer["message"].as_str())));
        }
        let message = if refuses_login(reply) {
            format!("{failure}: {status}. Check `catalog.properties.token` or `credential`")
        } else {
            format!("{failure}: {status} {:.300}", reason.unwrap_or_default())
        };
        Err(Error::new(failure_code(reply), message))
    }

    /// Sends a request. If the catalog refuses a token that can be renewed, the request is sent once more with a new
    /// one.
    async fn call(&self, call: Call<'_>) -> Result<Reply> {
        let Some(credential) = &self.config.credential else {
            return self.call_with(self.config.token.as_ref(), &call).await;
        };

        let token = self.current_token(credential, None).await?;
        let reply = self.call_with(Some(&token), &call).await?;
        if !refuses_login(&reply) {
            return Ok(reply);
        }

        let renewed = self.current_token(credential, Some(&token)).await?;
        self.call_with(Some(&renewed), &call).await
    }

    async fn call_with(&self, token: Option<&Secret>, call: &Call<'_>) -> Result<Reply> {
        let mut builder = self.http.request(call.method.clone(), call.url.clone());
        if let Some(delegation) = self.delegation {
            builder = builder.header(DELEGATION_HEADER, delegation);
        }
        for header in &self.config.headers {
            builder = builder.header(&header.name, header.value.expose());
        }
        if let Some(token) = token {
            builder = builder.bearer_auth(token.expose());
        }
        if let Some(body) = call.body {
            builder = builder.json(body);
        }

        let mut request = self.build(builder.headers(call.headers.clone()))?;
        if let Some(signer) = &self.signer {
            // The signature takes the token's header. Iceberg's Java library then sends the token in this one.
            if let Some(bearer) = request.headers_mut().remove(AUTHORIZATION) {
                request.headers_mut().insert("original-authorization", bearer);
            }
            signer.sign(&mut request).await?;
        }

        let started = Instant::now();
        let reply = http::send(&self.http, request, &self.base).await?;
        tracing::debug!(
            "the catalog answered {} {} with {} in {:?}",
            call.method,
            call.url.path(),
            reply.status,
            started.elapsed()
        );

        // A proxy that has lost the catalog says 404 too, and that must not be taken for a table that is gone.
        if reply.status == StatusCode::NOT_FOUND && !reply.json()["error"]["type"].is_string() {
            let message = format!("{} answered 404, and not as a catalog does", self.base);
            return Err(
                Error::new(Code::Unreachable, message).with_fix("if this lasts, check `catalog.properties.uri`")
            );
        }
        Ok(reply)
    }

    /// Of several requests whose token has been `refused` at once, only the first gets a new one.
    async fn current_token(&self, credential: &Secret, refused: Option<&Secret>) -> Result<Secret> {
        let mut cached = self.token.lock().await;
        match &*cached {
            Some(token) if Instant::now() < token.renew_at && refused != Some(&token.value) => Ok(token.value.clone()),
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
        let mut builder = self.http.post(&server).form(&form);
        let origin = |address: &str| Url::parse(address).ok().map(|url| url.origin());
        if origin(&server) == origin(&self.config.uri) {
            for header in self.config.headers.iter().filter(|header| !header.name.eq_ignore_ascii_case("content-type"))
            {
                builder = builder.header(&header.name, header.value.expose());
            }
        }
        let request = self.build(builder)?;
        let reply = http::send(&self.http, request, &self.config.uri).await?;

        let answer = reply.json();
        let Some(granted) = answer["access_token"].as_str().filter(|_| reply.status.is_success()) else {
            let code = match failure_code(&reply) {
                Code::Busy => Code::Busy,
                // A proxy that has lost the server says 404 too.
                Code::NotFound if answer["error"].is_null() => Code::Unreachable,
                _ => Code::LoginRefused,
            };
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

    fn build(&self, builder: RequestBuilder) -> Result<reqwest::Request> {
        builder.build().map_err(|cause| http::no_reply(&self.base, &cause))
    }
}

/// AWS answers 403 to a wrong signature, to keys that have expired, and to a lack of rights. Its message about a wrong
/// signature repeats the request with its session token, so only the first line is shown.
fn signature_refusal(failure: &str, reply: &Reply, reason: Option<&str>) -> Error {
    let reason = reason.unwrap_or_default().lines().next().unwrap_or_default();
    let message = format!("{failure}: {} {reason:.300}", reply.status);
    if reason.contains("token") && reason.contains("expired") {
        return Error::new(Code::Busy, message);
    }
    let fix = "check the AWS keys and their rights, `catalog.properties.rest.signing-name` and `rest.signing-region`";
    Error::new(failure_code(reply), message).with_fix(fix)
}
