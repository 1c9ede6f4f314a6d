//! The options that say how to reach S3, and the client that is built from them.

use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{ClientConfigKey, RetryConfig};
use pipeline_api::{Code, Error, Options, Problem, Result, Secret};

use crate::address::is_web_address;
use crate::encryption::Encryption;

/// The client gives up soon, because recovery tries again for as long as it takes and tells the user that it does.
const MOST_RETRIES: usize = 3;
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);

/// The client's settings that say where the server is.
const ADDRESS_KEYS: [AmazonS3ConfigKey; 4] = [
    AmazonS3ConfigKey::Endpoint,
    AmazonS3ConfigKey::S3Endpoint,
    AmazonS3ConfigKey::Region,
    AmazonS3ConfigKey::DefaultRegion,
];

/// A setting that is absent comes from the `AWS_*` variables. Keys that are absent there too come from the machine's role.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct S3Settings {
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key: Option<Secret>,
    pub secret_key: Option<Secret>,
    pub session_token: Option<Secret>,
    pub encryption: Option<Encryption>,
}

impl S3Settings {
    /// `option_names` has the names that the file uses for the endpoint, the region, the access key and the secret key.
    pub fn read(options: &mut Options, option_names: [&'static str; 4]) -> Self {
        let [endpoint, region, access_key, secret_key] = option_names;
        if options.has(access_key) != options.has(secret_key) {
            let given = if options.has(access_key) { access_key } else { secret_key };
            let problem = Problem::error(format!("`{access_key}` and `{secret_key}` go together"));
            options.report(given, problem.fix("set both"));
        }

        Self {
            endpoint: options.text_where(endpoint, is_web_address, "write http://HOST:PORT or https://HOST"),
            region: options.text(region),
            access_key: options.secret(access_key),
            secret_key: options.secret(secret_key),
            ..Self::default()
        }
    }

    /// Builds a client for one bucket. The client connects when it is first used.
    pub fn client(&self, bucket: &str) -> Result<AmazonS3> {
        self.client_with(bucket, |builder| builder)
    }

    /// Does as [`Self::client`], and lets `adjust` have the last word.
    pub fn client_with(
        &self,
        bucket: &str,
        adjust: impl FnOnce(AmazonS3Builder) -> AmazonS3Builder,
    ) -> Result<AmazonS3> {
        let retry = RetryConfig { max_retries: MOST_RETRIES, retry_timeout: RETRY_TIMEOUT, ..RetryConfig::default() };
        let builder = self.apply(self.builder_from_environment())?.with_bucket_name(bucket).with_retry(retry);
        let builder = adjust(builder);
        tracing::debug!(
            "using S3 bucket {bucket} at {}, with keys from the {}",
            self.endpoint.as_deref().unwrap_or("the default endpoint"),
            if self.access_key.is_some() { "file or the catalog" } else { "environment" },
        );

        let client = match &self.encryption {
            Some(encryption) => encryption.apply(builder).and_then(AmazonS3Builder::build),
            None => builder.build(),
        };
        client.map_err(|cause| {
            Error::new(Code::InvalidFile, format!("the settings for bucket {bucket} do not work: {cause}"))
        })
    }

    fn builder_from_environment(&self) -> AmazonS3Builder {
        let environment = AmazonS3Builder::from_env();
        if self.access_key.is_none() {
            return environment;
        }

        // A token in the environment belongs to other keys, so only the address is taken from there.
        let mut builder = AmazonS3Builder::new();
        for key in ADDRESS_KEYS {
            if let Some(value) = environment.get_config_value(&key) {
                builder = builder.with_config(key, value);
            }
        }
        builder
    }

    /// Puts these settings in place of the environment's.
    fn apply(&self, mut builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
        let settings = [
            (AmazonS3ConfigKey::Endpoint, self.endpoint.as_deref()),
            (AmazonS3ConfigKey::S3Endpoint, self.endpoint.as_deref()),
            (AmazonS3ConfigKey::Region, self.region.as_deref()),
            (AmazonS3ConfigKey::AccessKeyId, self.access_key.as_ref().map(Secret::expose)),
            (AmazonS3ConfigKey::SecretAccessKey, self.secret_key.as_ref().map(Secret::expose)),
            (AmazonS3ConfigKey::Token, self.session_token.as_ref().map(Secret::expose)),
            (AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp), Some("true")),
        ];
        for (key, value) in settings {
            if let Some(value) = value {
                builder = builder.with_config(key, value);
            }
        }

        for (key, _) in settings {
            check_characters(&builder, key)?;
        }
        Ok(builder)
    }
}

/// The settings go into HTTP headers, where the client would panic on a character that is not printable ASCII.
fn check_characters(builder: &AmazonS3Builder, key: AmazonS3ConfigKey) -> Result<()> {
    let value = builder.get_config_value(&key).unwrap_or_default();
    if value.chars().all(|character| character.is_ascii_graphic()) {
        return Ok(());
    }
    let message = format!("the S3 setting {} has a space, a line break or an unusual character in it", key.as_ref());
    Err(Error::new(Code::InvalidFile, message))
}
