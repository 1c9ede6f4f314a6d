//! Decides where the keys come from.
//!
//! The first of these that is set up is used: the keys in the file, the profile in the file, keys or a web identity in
//! the environment, the profile in `AWS_PROFILE` or the default one, and the role of the container or the machine. One
//! that fails is an error, since going on to the next would act as somebody else.

use std::time::Duration;

use object_store::RetryConfig;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredentialProvider};
use pipeline_core::{Code, Error, Result};
use reqsign_aws_v4::{Credential, ProcessCredentialProvider, SSOCredentialProvider};
use reqsign_core::ProvideCredential;
use tokio::sync::OnceCell;

use crate::errors::{failure, keys_or_error};
use crate::profiles::{self, KeySource, ProfileLogin};
use crate::roles::{Role, Sts};
use crate::system::{self, variable};

/// The client gives up soon, because recovery tries again and tells the user that it does.
const MOST_RETRIES: usize = 3;
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Chain {
    keys: Option<Credential>,
    profile: Option<String>,
    role: Option<Role>,
    sts: Sts,
    /// object_store's own search, of the environment, the container and the machine.
    surroundings: OnceCell<AwsCredentialProvider>,
}

impl Chain {
    pub fn new(keys: Option<Credential>, profile: Option<String>, role: Option<Role>, sts: Sts) -> Self {
        Self { keys, profile, role, sts, surroundings: OnceCell::new() }
    }

    pub async fn fetch(&self) -> Result<Credential> {
        let keys = if let Some(keys) = &self.keys {
            keys.clone()
        } else if self.profile.is_none() && has_login_in_environment() {
            self.keys_of_surroundings().await?
        } else {
            self.keys_of_profile().await?
        };
        match &self.role {
            Some(role) => self.sts.assume(role, &keys).await,
            None => Ok(keys),
        }
    }

    async fn keys_of_profile(&self) -> Result<Credential> {
        let ProfileLogin { source, roles } = profiles::resolve(self.profile.as_deref())?;
        let mut keys = match source {
            KeySource::Keys(keys) => keys,
            KeySource::Process { profile, command } => run_process(&profile, command).await?,
            KeySource::SingleSignOn { profile } => sign_on(&profile).await?,
            KeySource::WebIdentity { role, token_file } => self.sts.assume_with_token(&role, &token_file).await?,
            KeySource::Surroundings => self.keys_of_surroundings().await?,
        };
        for role in &roles {
            keys = self.sts.assume(role, &keys).await?;
        }
        Ok(keys)
    }

    async fn keys_of_surroundings(&self) -> Result<Credential> {
        let names_container = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI").is_some();
        if names_container && !has_container_role() && !has_login_in_environment() {
            let message = "AWS_CONTAINER_CREDENTIALS_FULL_URI works only with AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE. \
                           Put the token in a file, and name it there";
            return Err(Error::new(Code::LoginRefused, message));
        }
        let may_ask_machine =
            !variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        if !may_ask_machine && !has_login_in_environment() && !has_container_role() {
            let message = "there are no AWS keys in the file, the environment or the profile, and \
                           AWS_EC2_METADATA_DISABLED rules out the machine's role. Set keys or a profile";
            return Err(Error::new(Code::LoginRefused, message));
        }

        let provider = self.surroundings.get_or_try_init(|| std::future::ready(self.search_surroundings())).await?;
        let found = provider.get_credential().await.map_err(|cause| failure(&cause))?;
        Ok(system::keys(&found.key_id, &found.secret_key, found.token.as_deref()))
    }

    /// object_store gives its search only as a part of a bucket's client. The bucket is never used.
    fn search_surroundings(&self) -> Result<AwsCredentialProvider> {
        let retry = RetryConfig { max_retries: MOST_RETRIES, retry_timeout: RETRY_TIMEOUT, ..RetryConfig::default() };
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name("unused")
            .with_config(AmazonS3ConfigKey::S3Express, "false")
            .with_retry(retry);
        if let Some(region) = &self.sts.region {
            builder = builder.with_region(region);
        }
        if let Some(endpoint) = &self.sts.endpoint {
            builder = builder.with_config(AmazonS3ConfigKey::StsEndpoint, endpoint);
        }
        match builder.build() {
            Ok(client) => Ok(client.credentials().clone()),
            Err(cause) => Err(Error::new(Code::InvalidFile, format!("the AWS_* variables do not work: {cause}"))),
        }
    }
}

fn has_login_in_environment() -> bool {
    let has_web_identity = variable("AWS_WEB_IDENTITY_TOKEN_FILE").is_some() && variable("AWS_ROLE_ARN").is_some();
    variable("AWS_ACCESS_KEY_ID").is_some() || has_web_identity
}

fn has_container_role() -> bool {
    let has_pod_identity = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI").is_some()
        && variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE").is_some();
    variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI").is_some() || has_pod_identity
}

/// The error leaves out what the program has printed, since that may hold keys.
async fn run_process(profile: &str, command: String) -> Result<Credential> {
    let provider = ProcessCredentialProvider::new().with_command(command);
    let context = system::context();
    match provider.provide_credential(&context).await {
        Ok(Some(keys)) => Ok(keys),
        Ok(None) | Err(_) => {
            let message =
                format!("the `credential_process` of AWS profile {profile} gave no keys. Run it yourself to see why");
            Err(Error::new(Code::LoginRefused, message))
        }
    }
}

async fn sign_on(profile: &str) -> Result<Credential> {
    let provider = SSOCredentialProvider::new().with_profile(profile);
    let context = system::context();
    let outcome = provider.provide_credential(&context).await;
    let advice = format!("Run `aws sso login --profile {profile}`");
    keys_or_error(outcome, &format!("cannot sign on with AWS profile {profile}"), &advice)
}
