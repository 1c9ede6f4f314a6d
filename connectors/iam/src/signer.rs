//! Signs a service's URLs as one AWS identity.

use std::fmt;
use std::sync::OnceLock;
use std::time::Duration;

use object_store::aws::AwsCredentialProvider;
use pipeline_api::{Code, Error, Result};
use pipeline_aws::AwsLogin;
use url::Url;

/// RDS and MSK both take a token for this long.
pub const LIFETIME: Duration = Duration::from_secs(900);

/// Nothing is looked up before the first signature, so a file can be checked where there are no credentials.
pub struct Signer {
    login: AwsLogin,
    /// The service's region, which may differ from the one in which `login` assumes a role.
    region: Option<String>,
    /// The provider is kept because it caches temporary credentials.
    provider: OnceLock<AwsCredentialProvider>,
}

impl Signer {
    pub fn new(mut login: AwsLogin, region: Option<String>) -> Self {
        login.region = login.region.or_else(|| region.clone());
        Self { login, region, provider: OnceLock::new() }
    }

    pub fn region(&self) -> Result<String> {
        self.region.clone().or_else(|| self.login.region()).ok_or_else(|| {
            let message = "an IAM token is signed for a region, and the server's host name shows none";
            Error::new(Code::InvalidFile, message).with_fix("set `aws.region`")
        })
    }

    pub async fn sign(&self, url: &str, service: &str) -> Result<Url> {
        let region = self.region()?;
        let url = Url::parse(url).map_err(|cause| {
            Error::new(Code::InvalidFile, format!("cannot make an IAM token for this host: {cause}"))
        })?;
        let provider = self.provider()?;
        AwsLogin::presign(&provider, url, service, &region, LIFETIME).await
    }

    fn provider(&self) -> Result<AwsCredentialProvider> {
        if let Some(provider) = self.provider.get() {
            return Ok(provider.clone());
        }
        let provider = self.login.credentials()?;
        Ok(self.provider.get_or_init(|| provider).clone())
    }
}

impl fmt::Debug for Signer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signer").field("region", &self.region).finish_non_exhaustive()
    }
}

/// The region in a host name that AWS has given out. It stands before or after the service's name.
pub fn region_of_host(host: &str) -> Option<String> {
    let host = host.to_lowercase();
    let (own_part, _) = host.rsplit_once(".amazonaws.com")?;
    let is_region =
        |label: &&str| label.matches('-').count() >= 2 && label.ends_with(|last: char| last.is_ascii_digit());
    own_part.rsplit('.').take(2).find(is_region).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_of_aws_shows_its_region() {
        for (host, region) in [
            ("shop-db-1.c9akciq32.eu-west-1.rds.amazonaws.com", Some("eu-west-1")),
            ("shop.cluster-c9akciq32.us-gov-west-1.rds.amazonaws.com", Some("us-gov-west-1")),
            ("shop.c9akciq32.rds.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("b-1.shop.a1b2c3.c2.kafka.us-east-1.amazonaws.com:9098", Some("us-east-1")),
            ("boot-a1b2.c1.kafka-serverless.ap-south-1.amazonaws.com:9098", Some("ap-south-1")),
            ("db.eu-west-1.example.com", None),
        ] {
            assert_eq!(region_of_host(host).as_deref(), region, "{host}");
        }
    }
}
