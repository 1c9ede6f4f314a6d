//! Sends requests to Glue, and tells what a failed one means.
//!
//! **Invariant.** A request is sent again only after Glue has throttled it. So any other refusal of a change means that
//! the change has not been made.

use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, Result};
use pipeline_aws::RequestSigner;
use reqwest::StatusCode;
use reqwest::header::CONTENT_TYPE;
use serde_json::Value;
use uuid::Uuid;

use super::config::GlueConfig;
use crate::catalog::http;

const THROTTLED: &str = "ThrottlingException";
/// Many tables that commit at once may pass Glue's limit on requests, and a recovery would only repeat them all.
const MOST_THROTTLED_TRIES: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(200);

pub struct GlueClient {
    http: reqwest::Client,
    endpoint: String,
    signer: RequestSigner,
    catalog_id: Option<String>,
}

pub struct Answer {
    action: &'static str,
    status: StatusCode,
    body: Value,
}

impl Answer {
    /// Whether Glue has refused the request with this exception.
    pub fn is(&self, exception: &str) -> bool {
        !self.status.is_success() && self.exception() == exception
    }

    /// The name may have a namespace and `#` before it.
    fn exception(&self) -> &str {
        self.body["__type"].as_str().unwrap_or_default().rsplit('#').next().unwrap_or_default()
    }

    /// Gives the body, or makes an error of a refusal.
    pub fn checked(self) -> Result<Value> {
        if self.status.is_success() {
            return Ok(self.body);
        }

        let code = self.code();
        let failure = format!("Glue has refused {}: {} {:.80}", self.action, self.status, self.exception());
        // The message about a signature repeats the request, with its session token.
        if code == Code::LoginRefused || self.exception().contains("Signature") {
            let fix = "check the AWS keys, the region and this machine's clock";
            return Err(Error::new(code, failure).with_fix(fix));
        }
        let message = self.body["Message"].as_str().or(self.body["message"].as_str()).unwrap_or_default();
        Err(Error::new(code, format!("{failure} {message:.400}")))
    }

    fn code(&self) -> Code {
        match self.exception() {
            THROTTLED | "OperationTimeoutException" | "InternalServiceException" => Code::Busy,
            // The next try gets new keys.
            "ExpiredTokenException" => Code::Busy,
            "ConcurrentModificationException" => Code::Conflict,
            "AccessDeniedException" => Code::PermissionDenied,
            "EntityNotFoundException" => Code::NotFound,
            "UnrecognizedClientException" | "InvalidSignatureException" | "IncompleteSignatureException" => {
                Code::LoginRefused
            }
            _ => match self.status.as_u16() {
                408 | 429 | 500..=599 => Code::Busy,
                401 | 403 => Code::LoginRefused,
                _ => Code::ServerRefused,
            },
        }
    }
}

impl GlueClient {
    pub fn new(config: &GlueConfig) -> Result<Self> {
        let signer = config.signing.signer()?;
        let endpoint = config.endpoint.clone().unwrap_or_else(|| signer.endpoint());
        Ok(Self { http: http::new_client()?, endpoint, signer, catalog_id: config.catalog_id.clone() })
    }

    /// `input` is a JSON object.
    pub async fn call(&self, action: &'static str, mut input: Value) -> Result<Answer> {
        if let Some(id) = &self.catalog_id {
            input["CatalogId"] = Value::from(id.as_str());
        }

        let mut pause = FIRST_PAUSE;
        for _ in 1..MOST_THROTTLED_TRIES {
            let answer = self.call_once(action, &input).await?;
            if !answer.is(THROTTLED) {
                return Ok(answer);
            }
            // Requests that were throttled together must not come back together.
            let chance = f32::from(Uuid::new_v4().as_bytes()[0]) / 255.0;
            tokio::time::sleep(pause.mul_f32(0.5 + chance)).await;
            pause *= 2;
        }
        self.call_once(action, &input).await
    }

    async fn call_once(&self, action: &'static str, input: &Value) -> Result<Answer> {
        let mut request = self
            .http
            .post(self.endpoint.as_str())
            .header(CONTENT_TYPE, "application/x-amz-json-1.1")
            .header("x-amz-target", format!("AWSGlue.{action}"))
            .body(input.to_string())
            .build()
            .map_err(|cause| http::no_reply(&self.endpoint, &cause))?;
        self.signer.sign(&mut request).await?;

        let started = Instant::now();
        let reply = http::send(&self.http, request, &self.endpoint).await?;
        tracing::debug!("Glue answered {action} with {} in {:?}", reply.status, started.elapsed());

        let body = reply.json();
        // Some other server's page must not be taken for a commit.
        if reply.status.is_success() && !body.is_object() && !reply.body.is_empty() {
            let error = Error::new(Code::BadReply, format!("{} does not answer as Glue does", self.endpoint));
            return Err(error.with_fix("check `catalog.properties.glue.endpoint`"));
        }
        Ok(Answer { action, status: reply.status, body })
    }
}
