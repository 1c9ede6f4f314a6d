//! Sends requests to one node, and gives a code to each failure.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use pipeline_api::{Code, Error, Result, root_cause};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Certificate, Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use crate::config::{Credentials, ElasticsearchConfig};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(120);

/// Clones share their connections. It displays as `the search cluster at HOST:PORT`.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    host: Url,
    credentials: Credentials,
}

/// A request. Each part of its path is escaped by itself.
pub struct Request<'a> {
    pub method: Method,
    pub path: &'a [&'a str],
    pub query: &'a [(&'a str, &'a str)],
    pub body: Bytes,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, path: &'a [&'a str]) -> Self {
        Self { method, path, query: &[], body: Bytes::new() }
    }

    pub fn get(path: &'a [&'a str]) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn query(self, query: &'a [(&'a str, &'a str)]) -> Self {
        Self { query, ..self }
    }

    pub fn json(self, body: &Value) -> Self {
        Self { body: body.to_string().into(), ..self }
    }
}

pub struct Reply {
    pub status: StatusCode,
    body: Bytes,
}

/// What the server says of a failed request, or of a failed item of a bulk.
#[derive(Debug, Default, Deserialize)]
pub struct Reason {
    #[serde(rename = "type", default)]
    pub kind: String,
    #[serde(default)]
    reason: Option<String>,
    caused_by: Option<Box<Reason>>,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.500}", self.reason.as_deref().unwrap_or(&self.kind))?;
        match self.caused_by.as_ref().and_then(|cause| cause.reason.as_ref()) {
            Some(cause) => write!(f, ": {cause:.300}"),
            None => Ok(()),
        }
    }
}

impl Reply {
    /// It is empty if the reply is not the server's own, but a proxy's.
    pub fn reason(&self) -> Reason {
        #[derive(Deserialize)]
        struct Failed {
            error: Reason,
        }
        serde_json::from_slice::<Failed>(&self.body).map(|failed| failed.error).unwrap_or_default()
    }
}

impl Client {
    /// Connects to the first of the hosts that answers.
    pub async fn connect(config: &ElasticsearchConfig) -> Result<Self> {
        let mut builder = reqwest::Client::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        if let Some(ca) = &config.ca {
            let pem = std::fs::read(ca).map_err(|cause| Error::io("read `ssl.ca`", ca, cause))?;
            let certificates = Certificate::from_pem_bundle(&pem).ok().filter(|certificates| !certificates.is_empty());
            builder = builder.tls_certs_only(
                certificates.ok_or_else(|| Error::io("read `ssl.ca`", ca, "it has no PEM certificate"))?,
            );
        }
        let http = builder.build().map_err(|cause| Error::new(Code::Tls, root_cause(&cause)))?;

        let mut outcome = Err(Error::new(Code::InvalidFile, "`hosts` is empty"));
        for host in &config.hosts {
            let client = Self { http: http.clone(), host: host.clone(), credentials: config.credentials.clone() };
            outcome = client.find::<Value>(Request::get(&[&config.marker_index, "_alias"])).await.map(|_| client);
            if !outcome.as_ref().is_err_and(Error::is_transient) {
                break;
            }
        }
        outcome
    }

    /// Returns the reply, whatever its status. After an error, nothing is known of the request's outcome.
    pub async fn send(&self, request: Request<'_>) -> Result<Reply> {
        let mut url = self.host.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(request.path);
        }
        tracing::trace!("sending {} {} with {} bytes", request.method, url.path(), request.body.len());
        let mut builder = self.http.request(request.method, url).query(request.query);
        if !request.body.is_empty() {
            let is_bulk = request.path.last() == Some(&"_bulk");
            builder = builder
                .header(CONTENT_TYPE, if is_bulk { "application/x-ndjson" } else { "application/json" })
                .body(request.body);
        }
        builder = match &self.credentials {
            Credentials::None => builder,
            Credentials::Basic { user, password } => builder.basic_auth(user, Some(password.expose())),
            Credentials::ApiKey(key) => {
                let unusable = |_| Error::new(Code::LoginRefused, "`api-key` has a character that no key has");
                let mut value = HeaderValue::try_from(format!("ApiKey {}", key.expose().trim())).map_err(unusable)?;
                value.set_sensitive(true);
                builder.header(AUTHORIZATION, value)
            }
        };

        let response = builder.send().await.map_err(|cause| self.lost(&cause))?;
        Ok(Reply { status: response.status(), body: response.bytes().await.map_err(|cause| self.lost(&cause))? })
    }

    /// Sends a request that must succeed.
    pub async fn call<T: DeserializeOwned>(&self, request: Request<'_>) -> Result<T> {
        let reply = self.send(request).await?;
        self.parse(&reply)
    }

    /// The same, but `None` if what it names is not there.
    pub async fn find<T: DeserializeOwned>(&self, request: Request<'_>) -> Result<Option<T>> {
        let reply = self.send(request).await?;
        if reply.status == StatusCode::NOT_FOUND && reply.body.starts_with(b"{") {
            Ok(None)
        } else {
            self.parse(&reply).map(Some)
        }
    }

    pub fn parse<T: DeserializeOwned>(&self, reply: &Reply) -> Result<T> {
        if !reply.status.is_success() {
            return Err(self.refusal(reply.status, &reply.reason()));
        }
        serde_json::from_slice(&reply.body).map_err(|_| {
            Error::new(Code::BadReply, format!("{self} gave an answer that is not a search server's"))
                .with_fix("check `hosts`")
        })
    }

    pub fn refusal(&self, status: StatusCode, reason: &Reason) -> Error {
        let error = |code| {
            Error::new(
                code,
                if reason.kind.is_empty() { format!("{self}: {status}") } else { format!("{self}: {reason}") },
            )
        };
        match (status.as_u16(), reason.kind.as_str()) {
            // The server's words may quote the login.
            (401, _) => Error::new(Code::LoginRefused, format!("{self} has refused the login"))
                .with_fix("check `username` and `password`, or `api-key`"),
            (_, "cluster_block_exception" | "index_closed_exception") | (408 | 429 | 500.., _) => error(Code::Busy),
            (403, _) => error(Code::PermissionDenied).with_fix(
                "give the user all rights on the indexes that start with the tables' names, and on `marker.index`",
            ),
            (409, _)
            | (
                _,
                "index_not_found_exception"
                | "aliases_not_found_exception"
                | "resource_already_exists_exception"
                | "search_context_missing_exception",
            ) => error(Code::Conflict),
            (413, _) => error(Code::TooLarge)
                .with_fix("lower `batch.size.max.bytes` and `record.size.max.bytes` to what the server takes"),
            (_, "") => error(Code::ServerRefused).with_fix("check `hosts`"),
            _ => error(Code::ServerRefused),
        }
    }

    /// The driver passes OpenSSL's reason on as text alone.
    fn lost(&self, cause: &reqwest::Error) -> Error {
        let cause = root_cause(cause);
        let message = format!("{self}: {cause}");
        if cause.contains("certificate verify failed") {
            Error::new(Code::Tls, message)
                .with_fix("check `ssl.ca`, and that the server's certificate is for that host")
        } else if cause.contains("wrong version number") || cause.contains("packet length too long") {
            Error::new(Code::Tls, message)
                .with_fix("the server does not offer TLS there. Switch that on, or write `http://` in `hosts`")
        } else {
            Error::new(Code::Unreachable, message)
        }
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = self.host.port_or_known_default().unwrap_or_default();
        write!(f, "the search cluster at {}:{port}", self.host.host_str().unwrap_or_default())
    }
}
