//! Asks STS for the keys of a role.

use pipeline_core::Result;
use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, AssumeRoleWithWebIdentityCredentialProvider, Credential, RequestSigner,
    StaticCredentialProvider,
};
use reqsign_core::{ProvideCredential, Signer};

use crate::errors::keys_or_error;
use crate::system;

const DEFAULT_SESSION_NAME: &str = "pipeline";
const DEFAULT_REGION: &str = "us-east-1";
const DEFAULT_SECONDS: u32 = 3600;

pub struct Role {
    pub arn: String,
    pub session_name: Option<String>,
    pub external_id: Option<String>,
    /// How long its keys are to last.
    pub seconds: Option<u32>,
}

impl Role {
    fn session_name(&self) -> String {
        self.session_name.as_deref().unwrap_or(DEFAULT_SESSION_NAME).to_owned()
    }
}

pub struct Sts {
    pub region: Option<String>,
    pub endpoint: Option<String>,
}

impl Sts {
    pub async fn assume(&self, role: &Role, keys: &Credential) -> Result<Credential> {
        tracing::debug!("assuming the AWS role {}", role.arn);
        let context = system::context();
        let mut own_keys = StaticCredentialProvider::new(&keys.access_key_id, &keys.secret_access_key);
        if let Some(token) = &keys.session_token {
            own_keys = own_keys.with_session_token(token);
        }
        let signer = Signer::new(context.clone(), own_keys, RequestSigner::new("sts", self.region()));

        let mut provider = AssumeRoleCredentialProvider::new(role.arn.clone(), signer)
            .with_role_session_name(role.session_name())
            .with_duration_seconds(role.seconds.unwrap_or(DEFAULT_SECONDS))
            .with_region(self.region().to_owned())
            .with_regional_sts_endpoint();
        if let Some(id) = &role.external_id {
            provider = provider.with_external_id(id.clone());
        }
        if let Some(endpoint) = &self.endpoint {
            provider = provider.with_sts_endpoint(endpoint.clone());
        }

        let outcome = provider.provide_credential(&context).await;
        let advice = "Check the role's ARN, its trust policy, the external id, and the keys that assume it";
        keys_or_error(outcome, &format!("cannot assume the AWS role {}", role.arn), advice)
    }

    /// The file is read anew each time, since whoever issues the token replaces it.
    pub async fn assume_with_token(&self, role: &Role, token_file: &str) -> Result<Credential> {
        tracing::debug!("assuming the AWS role {} with a web identity", role.arn);
        let context = system::context();
        let mut provider =
            AssumeRoleWithWebIdentityCredentialProvider::with_config(role.arn.clone(), token_file.into())
                .with_role_session_name(role.session_name())
                .with_duration_seconds(role.seconds.unwrap_or(DEFAULT_SECONDS))
                .with_region(self.region().to_owned())
                .with_regional_sts_endpoint();
        if let Some(endpoint) = &self.endpoint {
            provider = provider.with_sts_endpoint(endpoint.clone());
        }

        let outcome = provider.provide_credential(&context).await;
        let advice = format!("Check the role's trust policy, and the token in {token_file}");
        keys_or_error(outcome, &format!("cannot assume the AWS role {}", role.arn), &advice)
    }

    fn region(&self) -> &str {
        self.region.as_deref().unwrap_or(DEFAULT_REGION)
    }
}
