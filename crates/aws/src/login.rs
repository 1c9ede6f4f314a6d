//! What a pipeline file says about who to be on AWS.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AwsCredentialProvider;
use pipeline_core::{Code, Error, Result};
use reqsign_core::time::Timestamp;
use url::Url;

use crate::chain::Chain;
use crate::errors::failure;
use crate::presign::sign_url;
use crate::renewal::RenewedKeys;
use crate::roles::{Role, Sts};
use crate::system::variable;
use crate::{profiles, system};

/// With no keys and no profile, the keys are looked for where AWS's own tools look. A role is assumed with the keys
/// that were found.
#[derive(Clone, Default)]
pub struct AwsLogin {
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
    pub session_token: Option<String>,
    pub profile: Option<String>,
    pub role_arn: Option<String>,
    pub role_session_name: Option<String>,
    pub external_id: Option<String>,
    pub region: Option<String>,
    /// Without it, `AWS_ENDPOINT_URL_STS` applies, and then the region's own endpoint.
    pub sts_endpoint: Option<String>,
}

impl AwsLogin {
    /// The login's own region, or else the environment's, or else the profile's.
    pub fn region(&self) -> Option<String> {
        let given = self.region.clone().or(variable("AWS_REGION")).or(variable("AWS_DEFAULT_REGION"));
        given.or_else(|| {
            let profile = profiles::load(self.profile.as_deref()).ok()?;
            profile.get("region").map(str::to_owned)
        })
    }

    /// Nothing is asked of a server until the provider is first used. It then keeps its keys, and renews them in time.
    /// [`failure`] tells what its errors mean.
    pub fn credentials(&self) -> Result<AwsCredentialProvider> {
        let keys = match (&self.access_key_id, &self.secret_access_key) {
            (Some(id), Some(secret)) => Some(system::keys(id, secret, self.session_token.as_deref())),
            (None, None) => None,
            _ => return Err(Error::new(Code::InvalidFile, "an AWS access key and its secret go together. Set both")),
        };
        let role = self.role_arn.clone().map(|arn| Role {
            arn,
            session_name: self.role_session_name.clone(),
            external_id: self.external_id.clone(),
            seconds: None,
        });
        let sts = Sts { region: self.region(), endpoint: self.sts_endpoint.clone() };
        Ok(Arc::new(RenewedKeys::new(Chain::new(keys, self.profile.clone(), role, sts))))
    }

    /// Signs a GET request with no body in the URL's query, as the tokens of RDS and MSK are. The result is a secret.
    pub async fn presign(
        provider: &AwsCredentialProvider,
        url: Url,
        service: &str,
        region: &str,
        valid_for: Duration,
    ) -> Result<Url> {
        let keys = provider.get_credential().await.map_err(|cause| failure(&cause))?;
        Ok(sign_url(&keys, url, service, region, valid_for, Timestamp::now()))
    }
}

impl fmt::Debug for AwsLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AwsLogin")
            .field("has_keys", &self.access_key_id.is_some())
            .field("profile", &self.profile)
            .field("role_arn", &self.role_arn)
            .field("region", &self.region)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login() -> AwsLogin {
        AwsLogin {
            access_key_id: Some("marked-id".to_owned()),
            secret_access_key: Some("marked-secret".to_owned()),
            session_token: Some("marked-token".to_owned()),
            region: Some("eu-west-1".to_owned()),
            ..AwsLogin::default()
        }
    }

    #[tokio::test]
    async fn given_keys_are_used_and_never_shown() {
        let provider = login().credentials().unwrap();
        let keys = provider.get_credential().await.unwrap();
        assert_eq!(keys.secret_key, "marked-secret");
        assert_eq!(keys.token.as_deref(), Some("marked-token"));
        assert!(!format!("{:?} {provider:?}", login()).contains("marked"));
    }

    #[test]
    fn a_key_without_its_secret_is_refused() {
        assert!(AwsLogin { secret_access_key: None, ..login() }.credentials().is_err());
    }
}
