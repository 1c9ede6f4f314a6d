//! Remote signing. The pipeline has no keys for S3, and asks the catalog for the signature of each request.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientOptions, StaticCredentialProvider};
use pipeline_api::{Code, Error, Result};
use reqwest::Method;
use reqwest::header::{CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::client::RestClient;
use super::replies::{Headers, SigningReply};
use super::shared_connections::SharedConnections;
use crate::storage::Delegation;

/// The S3 client addresses this region if it is given none.
const DEFAULT_REGION: &str = "us-east-1";

/// Where signatures come from, and what the catalog wants to be sent with each request for one.
#[derive(Clone, PartialEq)]
pub struct SigningService {
    pub url: Url,
    pub extras: SigningReply,
}

#[derive(Clone)]
pub struct RemoteSigner {
    client: Arc<RestClient>,
    service: SigningService,
    connections: SharedConnections,
    region: String,
}

#[derive(Deserialize)]
struct Signed {
    uri: String,
    headers: Headers,
}

impl RemoteSigner {
    pub fn new(client: Arc<RestClient>, service: SigningService, connections: SharedConnections) -> Self {
        Self { client, service, connections, region: DEFAULT_REGION.to_owned() }
    }

    async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        // The catalog never sees an object's content.
        request.headers_mut().insert("x-amz-content-sha256", HeaderValue::from_static("UNSIGNED-PAYLOAD"));

        let mut question = json!({
            "region": self.region,
            "method": request.method().as_str(),
            "uri": request.uri().to_string(),
            "headers": to_lists(request.headers()),
        });
        if !self.service.extras.properties.is_empty() {
            question["properties"] = json!(self.service.extras.properties);
        }
        // A deletion of several objects names them in its body, and the catalog checks the names.
        let is_deletion =
            *request.method() == Method::POST && matches!(request.uri().query(), Some("delete" | "delete="));
        if is_deletion && let Some(body) = request.body().as_bytes() {
            question["body"] = json!(String::from_utf8_lossy(body));
        }

        let extra_headers = from_lists(&self.service.extras.headers)?;
        let reply = self.client.post_with(self.service.url.clone(), &question, extra_headers).await?;
        let signed: Signed = self.client.parse("sign a request to S3", &reply)?;

        let Ok(uri) = signed.uri.parse() else { return Err(unusable()) };
        *request.uri_mut() = uri;
        let mut headers = from_lists(&signed.headers)?;
        // These two follow from the request itself.
        headers.remove(HOST);
        headers.remove(CONTENT_LENGTH);
        request.headers_mut().extend(headers);
        Ok(())
    }
}

fn to_lists(headers: &HeaderMap) -> Headers {
    let mut lists: Headers = BTreeMap::new();
    for (name, value) in headers {
        let text = String::from_utf8_lossy(value.as_bytes()).into_owned();
        lists.entry(name.as_str().to_owned()).or_default().push(text);
    }
    lists
}

/// A catalog may give one header under two spellings, and then the later one counts.
fn from_lists(lists: &Headers) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, values) in lists {
        let name = HeaderName::from_bytes(name.as_bytes()).map_err(|_| unusable())?;
        headers.remove(&name);
        for value in values {
            headers.append(name.clone(), HeaderValue::from_str(value).map_err(|_| unusable())?);
        }
    }
    Ok(headers)
}

fn unusable() -> Error {
    Error::new(Code::BadReply, "the catalog has given an address or a header for remote signing that HTTP cannot carry")
}

impl fmt::Debug for RemoteSigner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("signatures from the catalog")
    }
}

impl Delegation for RemoteSigner {
    fn apply(&self, builder: AmazonS3Builder) -> AmazonS3Builder {
        let region = builder.get_config_value(&AmazonS3ConfigKey::Region).unwrap_or_else(|| self.region.clone());
        // With empty keys, the client does not look for the machine's.
        let no_keys = AwsCredential { key_id: String::new(), secret_key: String::new(), token: None };
        builder
            .with_credentials(Arc::new(StaticCredentialProvider::new(no_keys)))
            .with_skip_signature(true)
            .with_http_connector(Self { region, ..self.clone() })
    }

    fn has_expiring_keys(&self) -> bool {
        false
    }
}

impl HttpConnector for RemoteSigner {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(SignedRequests { signer: self.clone(), s3: self.connections.connect(options)? }))
    }
}

/// Has each request signed on its way to S3.
#[derive(Debug)]
struct SignedRequests {
    signer: RemoteSigner,
    s3: HttpClient,
}

#[async_trait]
impl HttpService for SignedRequests {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if let Err(error) = self.signer.sign(&mut request).await {
            // The S3 client repeats a request that could not connect, and gives up at once on one that is invalid.
            let kind = if error.is_transient() { HttpErrorKind::Connect } else { HttpErrorKind::InvalidRequest };
            return Err(HttpError::new(kind, error));
        }
        self.s3.execute(request).await
    }
}
