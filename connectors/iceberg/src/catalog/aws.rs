//! How the requests to a catalog on AWS are signed.

use pipeline_api::{Code, Error, Result};
use pipeline_aws::{AwsLogin, RequestSigner};

#[derive(Debug, Clone)]
pub struct SigningConfig {
    pub login: AwsLogin,
    /// The service's name in signatures, such as `glue`.
    pub service: String,
    /// Without it, the login's region applies.
    pub region: Option<String>,
}

impl SigningConfig {
    pub fn signer(&self) -> Result<RequestSigner> {
        let Some(region) = self.region.clone().or_else(|| self.login.region()) else {
            let error = Error::new(Code::InvalidFile, "the catalog is on AWS, and no region is set");
            return Err(error.with_fix("set `catalog.properties.client.region`, or the variable AWS_REGION"));
        };
        RequestSigner::new(&self.login, &self.service, region)
    }
}
