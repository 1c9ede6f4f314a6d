//! How catalogs are reached over HTTP.

use std::time::Duration;

use bytes::Bytes;
use pipeline_api::{Code, Error, Result, root_cause};
use reqwest::redirect::Policy;
use reqwest::{Client, Request, StatusCode};
use serde_json::Value;

use crate::error::{OrCode, is_certificate_refused};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Reply {
    pub status: StatusCode,
    pub body: Bytes,
}

impl Reply {
    /// A body that is not JSON reads as null.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

/// The client follows no redirect, since that could take the secrets in a header or a body to another host.
pub fn new_client() -> Result<Client> {
    Client::builder().timeout(TIMEOUT).redirect(Policy::none()).build().or_code(Code::Tls)
}

/// `catalog` is the address by which an error names the catalog.
pub async fn send(client: &Client, request: Request, catalog: &str) -> Result<Reply> {
    let response = client.execute(request).await.map_err(|cause| no_reply(catalog, &cause))?;
    let status = response.status();
    let body = response.bytes().await.map_err(|cause| no_reply(catalog, &cause))?;
    Ok(Reply { status, body })
}

pub fn no_reply(catalog: &str, cause: &reqwest::Error) -> Error {
    let code = if cause.is_builder() {
        Code::InvalidFile
    } else if is_certificate_refused(cause) {
        Code::Tls
    } else {
        Code::Unreachable
    };
    Error::new(code, format!("the catalog at {catalog}: {}", root_cause(cause)))
}
