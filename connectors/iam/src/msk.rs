//! The tokens that Amazon MSK takes through OAUTHBEARER.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use pipeline_api::{Result, Secret};
use pipeline_aws::AwsLogin;

use crate::signer::{self, Signer, region_of_host};

const USER_AGENT: &str = concat!("pipeline%2F", env!("CARGO_PKG_VERSION"));

#[derive(Debug)]
pub struct MskTokens {
    signer: Signer,
}

impl MskTokens {
    pub const LIFETIME: Duration = signer::LIFETIME;

    /// `brokers` has commas between its addresses. `sts_region` is where a role is assumed, if not in the cluster's.
    pub fn new(mut login: AwsLogin, brokers: &str, sts_region: Option<String>) -> Self {
        let region = login.region.clone().or_else(|| brokers.split(',').find_map(region_of_host));
        login.region = sts_region;
        Self { signer: Signer::new(login, region) }
    }

    /// A token is the signed URL in Base64. The client's name is added afterwards, since MSK does not expect it signed.
    pub async fn token(&self) -> Result<Secret> {
        let url = format!("https://kafka.{}.amazonaws.com/?Action=kafka-cluster%3AConnect", self.signer.region()?);
        let signed = self.signer.sign(&url, "kafka-cluster").await?;
        Ok(Secret::from(URL_SAFE_NO_PAD.encode(format!("{signed}&User-Agent={USER_AGENT}"))))
    }
}
