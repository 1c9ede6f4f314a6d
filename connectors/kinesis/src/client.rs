//! Sends requests to Kinesis, and tells what a failed one means. Every request only reads, so any may be sent again.

use std::time::Duration;

use pipeline_api::{Code, Error, Result, root_cause};
use pipeline_aws::RequestSigner;
use reqwest::StatusCode;
use reqwest::header::CONTENT_TYPE;
use reqwest::redirect::Policy;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::KinesisConfig;

const TIMEOUT: Duration = Duration::from_secs(30);
const THROTTLING: &[&str] = &[
    "ProvisionedThroughputExceededException",
    "LimitExceededException",
    "KMSThrottlingException",
    "ThrottlingException",
];
/// The seconds before each further try. AWS throttles a shard for a second, and for five after a reply of 10 MiB.
const RETRY_PAUSES: [u64; 8] = [1, 1, 2, 3, 5, 5, 5, 5];

/// How long to wait after this many failures in a row. `None` once the run should hear of them.
pub fn retry_pause(earlier_failures: usize) -> Option<Duration> {
    // Readers that were throttled together must not come back together.
    RETRY_PAUSES.get(earlier_failures).map(|seconds| Duration::from_secs(*seconds).mul_f32(1.0 + fastrand::f32() / 4.0))
}

pub struct Client {
    http: reqwest::Client,
    endpoint: String,
    signer: RequestSigner,
}

/// A request that Kinesis has turned down.
pub struct Refusal {
    action: &'static str,
    status: StatusCode,
    pub exception: String,
    message: String,
}

impl Client {
    pub fn new(config: &KinesisConfig) -> Result<Self> {
        let Some(region) = config.login.region() else {
            let error = Error::new(Code::InvalidFile, "the streams' region is not known");
            return Err(error.with_fix("set `aws.region`, or the variable AWS_REGION"));
        };
        let signer = RequestSigner::new(&config.login, "kinesis", region)?;
        // A redirect could take the session token to another host.
        let http = reqwest::Client::builder().timeout(TIMEOUT).redirect(Policy::none()).build();
        Ok(Self {
            http: http.map_err(|cause| Error::new(Code::Tls, root_cause(&cause)))?,
            endpoint: config.endpoint.as_ref().map_or_else(|| signer.endpoint(), ToString::to_string),
            signer,
        })
    }

    /// Waits while Kinesis throttles the request.
    pub async fn call<T: DeserializeOwned>(&self, action: &'static str, input: &Value) -> Result<T> {
        let mut failures = 0;
        loop {
            match (self.call_once(action, input).await?, retry_pause(failures)) {
                (Err(refusal), Some(pause)) if THROTTLING.contains(&refusal.exception.as_str()) => {
                    tokio::time::sleep(pause).await
                }
                (answer, _) => return Ok(answer?),
            }
            failures += 1;
        }
    }

    /// The outer error is for a request that got no answer.
    pub async fn call_once<T: DeserializeOwned>(
        &self,
        action: &'static str,
        input: &Value,
    ) -> Result<Result<T, Refusal>> {
        let mut request = (self.http.post(self.endpoint.as_str()))
            .header(CONTENT_TYPE, "application/x-amz-json-1.1")
            .header("x-amz-target", format!("Kinesis_20131202.{action}"))
            .body(input.to_string())
            .build()
            .map_err(|cause| self.no_reply(&cause))?;
        self.signer.sign(&mut request).await?;

        let response = self.http.execute(request).await.map_err(|cause| self.no_reply(&cause))?;
        let status = response.status();
        let body = response.bytes().await.map_err(|cause| self.no_reply(&cause))?;
        if status.is_success() {
            // The parser's message could quote a record.
            return serde_json::from_slice(&body).map(Ok).map_err(|_| {
                let message = format!("{} does not answer {action} as Kinesis does", self.endpoint);
                Error::new(Code::BadReply, message).with_fix("check `aws.endpoint`")
            });
        }

        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        // The name may have a namespace and `#` before it.
        let exception = body["__type"].as_str().unwrap_or_default().rsplit('#').next().unwrap_or_default();
        let message = body["message"].as_str().or(body["Message"].as_str()).unwrap_or_default();
        Ok(Err(Refusal { action, status, exception: exception.to_owned(), message: message.to_owned() }))
    }

    fn no_reply(&self, error: &reqwest::Error) -> Error {
        let cause = root_cause(error);
        let code = if cause.contains("certificate verify failed") { Code::Tls } else { Code::Unreachable };
        Error::new(code, format!("Kinesis at {}: {cause}", self.endpoint))
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { action, status, exception, message }: Refusal) -> Self {
        let failure = format!("Kinesis has refused {action}: {status} {exception:.80}");
        let error = |code| Self::new(code, format!("{failure} {message:.400}"));
        match exception.as_str() {
            name if THROTTLING.contains(&name) => error(Code::Busy),
            // The next try gets new keys, finds the stream ready, or starts the listing again.
            "ExpiredTokenException" | "ResourceInUseException" | "ExpiredNextTokenException" => error(Code::Busy),
            "ExpiredIteratorException" => error(Code::Busy),
            // The time to start at has not come yet by the service's clock.
            "InvalidArgumentException"
                if ["currentTimestampInMillis", "in the future"].iter().any(|text| message.contains(text)) =>
            {
                error(Code::Busy)
            }
            "ResourceNotFoundException" => error(Code::NotFound).with_fix("check `stream` and `aws.region`"),
            "AccessDeniedException" => error(Code::PermissionDenied).with_fix(
                "allow kinesis:DescribeStreamSummary, ListShards, GetShardIterator and GetRecords on the stream",
            ),
            name if name.starts_with("KMS") => {
                error(Code::PermissionDenied).with_fix("enable the stream's KMS key, and allow kms:Decrypt with it")
            }
            // The message about a signature repeats the request, with its session token.
            name if name.contains("Signature")
                || name == "UnrecognizedClientException"
                || status == StatusCode::FORBIDDEN =>
            {
                Self::new(Code::LoginRefused, failure)
                    .with_fix("check the AWS keys, the region and this machine's clock")
            }
            _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => error(Code::Busy),
            _ => error(Code::ServerRefused),
        }
    }
}
