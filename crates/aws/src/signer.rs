//! Signs the requests to one of AWS's services, by Signature Version 4.

use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{HttpRequest, HttpRequestBody};
use pipeline_core::{Code, Error, Result};

use crate::{AwsLogin, failure};

pub struct RequestSigner {
    keys: AwsCredentialProvider,
    /// The service's name in signatures, such as `glue`.
    service: String,
    region: String,
}

impl RequestSigner {
    pub fn new(login: &AwsLogin, service: &str, region: String) -> Result<Self> {
        // The region may become part of a host's name.
        if region.is_empty() || !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            let error = Error::new(Code::InvalidFile, "the AWS region is not the name of one");
            return Err(error.with_fix("write it as in `eu-west-1`"));
        }
        Ok(Self { keys: login.credentials()?, service: service.to_owned(), region })
    }

    /// Where AWS itself has the service in this region.
    pub fn endpoint(&self) -> String {
        let domain = if self.region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        format!("https://{}.{}.{domain}", self.service, self.region)
    }

    /// Signs a request with its body and all the headers that it has.
    pub async fn sign(&self, request: &mut reqwest::Request) -> Result<()> {
        let keys = self.keys.get_credential().await.map_err(|cause| failure(&cause))?;

        let body = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default();
        let mut copy = HttpRequest::new(HttpRequestBody::from(body.to_vec()));
        *copy.method_mut() = request.method().clone();
        *copy.headers_mut() = request.headers().clone();
        let Ok(uri) = request.url().as_str().parse() else {
            return Err(Error::new(Code::InvalidFile, format!("the address of {} cannot be signed", self.service)));
        };
        *copy.uri_mut() = uri;

        let authorizer = AwsAuthorizer::new(&keys, &self.service, &self.region);
        authorizer.try_authorize(&mut copy, None).map_err(|cause| Error::new(Code::InvalidFile, cause.to_string()))?;
        *request.headers_mut() = std::mem::take(copy.headers_mut());
        Ok(())
    }
}
