//! How state and Iceberg tables reach S3, and what its errors mean.

use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use pipeline_api::{Error, Options, Problem, Result, Secret};

/// What is absent comes from the `AWS_*` variables, and keys then from the machine's role.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct S3Settings {
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key: Option<Secret>,
    pub secret_key: Option<Secret>,
    pub session_token: Option<Secret>,
    pub encryption: Option<Encryption>,
}

/// How the server is to encrypt what is uploaded.
#[derive(Debug, Clone, PartialEq)]
pub struct Encryption {
    /// In S3's words, or `sse-c` for a key that the client holds.
    kind: &'static str,
    key: Option<Secret>,
}

impl Encryption {
    /// From Iceberg's `s3.sse.type` and `s3.sse.key`.
    pub fn from_iceberg(kind: Option<&str>, key: Option<String>) -> Result<Option<Self>> {
        let kind = match kind.unwrap_or("none").to_lowercase().as_str() {
            "none" => return Ok(None),
            "s3" => "AES256",
            "kms" => "aws:kms",
            "dsse-kms" => "aws:kms:dsse",
            "custom" if key.is_some() => "sse-c",
            other => {
                return Err(Error::fatal(format!(
                    "the catalog asks for `s3.sse.type: {other:.40}`, which cannot be honoured. Set it to s3, kms, \
                     dsse-kms, or custom with an `s3.sse.key`"
                )));
            }
        };
        Ok(Some(Self { kind, key: key.filter(|_| kind != "AES256").map(Secret::from) }))
    }

    fn apply(&self, builder: AmazonS3Builder) -> object_store::Result<AmazonS3Builder> {
        let builder = builder.with_config("aws_server_side_encryption".parse()?, self.kind);
        let key_setting = if self.kind == "sse-c" { "aws_sse_customer_key_base64" } else { "aws_sse_kms_key_id" };
        Ok(match &self.key {
            Some(key) => builder.with_config(key_setting.parse()?, key.expose()),
            None => builder,
        })
    }
}

impl S3Settings {
    /// The arguments are the keys that the file has for each.
    pub fn read(options: &mut Options, [endpoint, region, access_key, secret_key]: [&'static str; 4]) -> Self {
        if options.has(access_key) != options.has(secret_key) {
            let given = if options.has(access_key) { access_key } else { secret_key };
            options.report(
                given,
                Problem::error(format!("`{access_key}` and `{secret_key}` go together")).fix("set both"),
            );
        }
        Self {
            endpoint: options.text_where(endpoint, is_web_address, "write http://HOST:PORT or https://HOST"),
            region: options.text(region),
            access_key: options.secret(access_key),
            secret_key: options.secret(secret_key),
            ..Self::default()
        }
    }

    pub fn client(&self, bucket: &str) -> Result<AmazonS3> {
        // Recovery tries again for as long as it takes, and says so.
        let retry = RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
        let mut builder = AmazonS3Builder::from_env();
        if self.access_key.is_some() {
            // A token in the environment belongs to other keys.
            let placed = [
                AmazonS3ConfigKey::Endpoint,
                AmazonS3ConfigKey::S3Endpoint,
                AmazonS3ConfigKey::Region,
                AmazonS3ConfigKey::DefaultRegion,
            ];
            let placed = placed.into_iter().filter_map(|key| Some((key, builder.get_config_value(&key)?)));
            builder = placed.fold(AmazonS3Builder::new(), |builder, (key, value)| builder.with_config(key, value));
        }
        let given = [
            (AmazonS3ConfigKey::Endpoint, self.endpoint.as_deref()),
            (AmazonS3ConfigKey::S3Endpoint, self.endpoint.as_deref()),
            (AmazonS3ConfigKey::Region, self.region.as_deref()),
            (AmazonS3ConfigKey::AccessKeyId, self.access_key.as_ref().map(Secret::expose)),
            (AmazonS3ConfigKey::SecretAccessKey, self.secret_key.as_ref().map(Secret::expose)),
            (AmazonS3ConfigKey::Token, self.session_token.as_ref().map(Secret::expose)),
            (AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp), Some("true")),
        ];
        let keys = given.each_ref().map(|(key, _)| *key);
        let builder = given
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)))
            .fold(builder, |builder, (key, value)| builder.with_config(key, value));
        // These go into headers, where the client would panic on such a character.
        let is_odd = |key: &&AmazonS3ConfigKey| {
            builder
                .get_config_value(key)
                .is_some_and(|value| !value.chars().all(|character| character.is_ascii_graphic()))
        };
        if let Some(key) = keys.iter().find(is_odd) {
            return Err(Error::fatal(format!(
                "the S3 setting {} has a space, a line break or an unusual character in it",
                key.as_ref()
            )));
        }
        let builder = builder.with_bucket_name(bucket).with_retry(retry);
        let client = match &self.encryption {
            Some(encryption) => encryption.apply(builder).and_then(AmazonS3Builder::build),
            None => builder.build(),
        };
        client.map_err(|cause| Error::fatal(format!("the settings for bucket {bucket} do not work: {cause}")))
    }
}

/// Its bucket and its key, if it is on S3.
pub fn split(path: &str) -> Option<(&str, &str)> {
    let rest = ["s3://", "s3a://", "s3n://"].iter().find_map(|scheme| path.strip_prefix(scheme))?;
    Some(rest.split_once('/').unwrap_or((rest, "")))
}

/// Returns `false` if the name is taken.
pub async fn create(client: &dyn ObjectStore, key: &Path, bytes: &[u8]) -> object_store::Result<bool> {
    match client.put_opts(key, bytes.to_vec().into(), PutMode::Create.into()).await {
        // A request whose reply was lost has been repeated, and may have found its own object.
        Err(object_store::Error::AlreadyExists { .. }) => match client.get(key).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => Ok(found?.bytes().await? == bytes),
        },
        created => created.map(|_| true),
    }
}

/// With no login in it, so that it can be shown.
pub fn is_web_address(text: &str) -> bool {
    url::Url::parse(text).is_ok_and(|url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && !text.contains(' ')
    })
}

/// Of a reply's body it keeps the code alone, since the rest may repeat keys and tokens.
pub fn failure(cause: &object_store::Error) -> Error {
    let text = cause.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>")).map(|(code, _)| code);
    match code {
        Some(
            code @ ("InternalError" | "ServiceUnavailable" | "SlowDown" | "RequestTimeout" | "ExpiredToken"
            | "OperationAborted"),
        ) => Error::transient(format!("S3 answered {code}")),
        Some("NoSuchBucket") => Error::fatal("there is no such bucket. Create it"),
        Some("NoSuchKey") => Error::fatal("there is no such object"),
        Some(code) => {
            Error::fatal(format!("S3 answered {code}. Check the endpoint, the region, the keys and their rights"))
        }
        None if matches!(cause, object_store::Error::Generic { .. }) => {
            Error::transient(format!("S3 did not answer: {}", pipeline_api::root_cause(cause)))
        }
        None => Error::fatal(text),
    }
}
