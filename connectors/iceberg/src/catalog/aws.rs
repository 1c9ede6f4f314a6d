//! Signs the requests to a catalog on AWS, by Signature Version 4.

use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{HttpRequest, HttpRequestBody};
use pipeline_api::{Code, Error, Result};
use pipeline_aws::AwsLogin;

use crate::error::OrCode;

#[derive(Debug, Clone)]
pub struct SigningConfig {
    pub login: AwsLogin,
    /// The service's name in signatures, such as `glue`.
    pub service: String,
    /// Without it, the login's region applies.
    pub region: Option<String>,
}

pub struct AwsSigner {
    keys: AwsCredentialProvider,
    service: String,
    pub region: String,
}

impl AwsSigner {
    pub fn new(config: &SigningConfig) -> Result<Self> {
        let Some(region) = config.region.clone().or_else(|| config.login.region()) else {
            let error = Error::new(Code::InvalidFile, "the catalog is on AWS, and no region is set");
            return Err(error.with_fix("set `catalog.properties.client.region`, or the variable AWS_REGION"));
        };
        // The region may become part of a host's name.
        if region.is_empty() || !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            let error = Error::new(Code::InvalidFile, "the catalog's region is not the name of one");
            return Err(error.with_fix("write it as in `eu-west-1`"));
        }
        Ok(Self { keys: config.login.credentials()?, service: config.service.clone(), region })
    }

    /// Signs a request with its body and all the headers that it has.
    pub async fn sign(&self, request: &mut reqwest::Request) -> Result<()> {
        let keys = self.keys.get_credential().await.map_err(|cause| pipeline_aws::failure(&cause))?;

        let body = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default();
        let mut copy = HttpRequest::new(HttpRequestBody::from(body.to_vec()));
        *copy.method_mut() = request.method().clone();
        *copy.headers_mut() = request.headers().clone();
        let Ok(uri) = request.url().as_str().parse() else {
            return Err(Error::new(Code::InvalidFile, "the catalog's address cannot be signed"));
        };
        *copy.uri_mut() = uri;

        let authorizer = AwsAuthorizer::new(&keys, &self.service, &self.region);
        authorizer.try_authorize(&mut copy, None).or_code(Code::InvalidFile)?;
        *request.headers_mut() = std::mem::take(copy.headers_mut());
        Ok(())
    }
}
