//! The options that say how to reach S3 and the other stores, and the clients that are built from them.

use std::sync::Arc;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{ClientConfigKey, ObjectStore};
use pipeline_api::{Options, Problem, Result, Secret};
use pipeline_aws::AwsLogin;

use crate::address::{BucketAddress, Store, is_web_address};
use crate::azure::AzureSettings;
use crate::client::{Properties, check_characters, retries, unusable};
use crate::encryption::Encryption;
use crate::google::GoogleSettings;

/// The client's settings that say where the server is.
const ADDRESS_KEYS: [AmazonS3ConfigKey; 4] = [
    AmazonS3ConfigKey::Endpoint,
    AmazonS3ConfigKey::S3Endpoint,
    AmazonS3ConfigKey::Region,
    AmazonS3ConfigKey::DefaultRegion,
];

/// The client's settings that say how the server is to encrypt. object_store exports no type that names them.
const ENCRYPTION_KEYS: [&str; 4] =
    ["aws_server_side_encryption", "aws_sse_kms_key_id", "aws_sse_bucket_key_enabled", "aws_sse_customer_key_base64"];

/// A setting for S3 that is absent comes from the `AWS_*` variables. [`AwsLogin`] finds keys that are absent.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct S3Settings {
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key: Option<Secret>,
    pub secret_key: Option<Secret>,
    pub session_token: Option<Secret>,
    pub profile: Option<String>,
    pub role_arn: Option<String>,
    pub role_session_name: Option<String>,
    pub external_id: Option<String>,
    pub encryption: Option<Encryption>,
    pub azure: AzureSettings,
    pub google: GoogleSettings,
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

    /// Whether a property from a catalog can change these settings.
    pub fn is_storage_property(name: &str) -> bool {
        name == "client.region" || ["s3.", "adls.", "gcs."].iter().any(|prefix| name.starts_with(*prefix))
    }

    /// Adds what a catalog says about encryption, Azure and Google. Encryption that it asks for wins over the file's.
    pub fn add_catalog_properties(&mut self, properties: &Properties) -> Result<()> {
        // Keys from a catalog are for S3 itself, and not for assuming the file's role.
        if properties.contains_key("s3.access-key-id") {
            self.role_arn = None;
        }
        let sse_type = properties.get("s3.sse.type").map(String::as_str);
        if let Some(encryption) = Encryption::from_iceberg(sse_type, properties.get("s3.sse.key").cloned())? {
            self.encryption = Some(encryption);
        }
        self.azure.add_catalog_properties(properties);
        self.google.add_catalog_properties(properties);
        Ok(())
    }

    /// Whether the keys for a store were issued for a while only, so that a refusal may mean that they have expired.
    pub fn has_expiring_keys(&self, store: Store) -> bool {
        match store {
            Store::S3 => self.session_token.is_some(),
            Store::Azure => self.azure.has_vended_token,
            Store::Google => self.google.has_vended_token,
        }
    }

    /// Who these settings say to be on AWS.
    pub fn login(&self) -> AwsLogin {
        let text = |secret: &Option<Secret>| secret.as_ref().map(|secret| secret.expose().to_owned());
        AwsLogin {
            access_key_id: text(&self.access_key),
            secret_access_key: text(&self.secret_key),
            session_token: text(&self.session_token),
            profile: self.profile.clone(),
            role_arn: self.role_arn.clone(),
            role_session_name: self.role_session_name.clone(),
            external_id: self.external_id.clone(),
            region: self.region.clone(),
            sts_endpoint: None,
        }
    }

    /// Builds a client for one bucket, in any store. The client connects when it is first used.
    pub fn open(&self, bucket: &BucketAddress) -> Result<Arc<dyn ObjectStore>> {
        let client: Arc<dyn ObjectStore> = match bucket.store {
            Store::S3 => Arc::new(self.client(&bucket.name)?),
            Store::Azure => self.azure.client(&bucket.name)?,
            Store::Google => Arc::new(self.google.client(&bucket.name)?),
        };
        Ok(client)
    }

    /// Builds a client for one bucket on S3.
    pub fn client(&self, bucket: &str) -> Result<AmazonS3> {
        self.client_with(bucket, |builder| builder)
    }

    /// Does as [`Self::client`], and lets `adjust` have the last word.
    pub fn client_with(
        &self,
        bucket: &str,
        adjust: impl FnOnce(AmazonS3Builder) -> AmazonS3Builder,
    ) -> Result<AmazonS3> {
        let builder = self.apply(self.builder_from_environment())?.with_bucket_name(bucket).with_retry(retries());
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
        client.map_err(|cause| unusable(bucket, cause))
    }

    fn builder_from_environment(&self) -> AmazonS3Builder {
        let environment = AmazonS3Builder::from_env();
        if self.access_key.is_none() {
            return environment;
        }

        // A token in the environment belongs to other keys, so only the address and encryption are taken from there.
        let mut keys = ADDRESS_KEYS.to_vec();
        if self.encryption.is_none() {
            keys.extend(ENCRYPTION_KEYS.iter().filter_map(|name| name.parse::<AmazonS3ConfigKey>().ok()));
        }
        let mut builder = AmazonS3Builder::new();
        for key in keys {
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

        // Keys in the file have nothing to do with the default profile, so its region does not apply to them.
        if self.access_key.is_none() || self.profile.is_some() || self.role_arn.is_some() {
            let login = self.login();
            builder = builder.with_credentials(login.credentials()?);
            if let Some(region) = login.region() {
                builder = builder.with_region(region);
            }
        }

        for (key, _) in settings {
            let value = builder.get_config_value(&key).unwrap_or_default();
            check_characters(&format!("the S3 setting {}", key.as_ref()), &value)?;
        }
        Ok(builder)
    }
}
