//! Server-side encryption of the objects that are uploaded.

use object_store::aws::AmazonS3Builder;
use pipeline_api::{Code, Error, Options, Problem, Result, Secret};

/// The server manages the key.
const SERVER_KEY: &str = "AES256";
/// The client sends its own key with each request.
const CUSTOMER_KEY: &str = "sse-c";

/// How the server is to encrypt what is uploaded.
#[derive(Debug, Clone, PartialEq)]
pub struct Encryption {
    /// The value of the client's `aws_server_side_encryption` setting.
    method: &'static str,
    key: Option<Secret>,
}

impl Encryption {
    /// `type_name` and `key_name` are the names that the file uses for `s3.sse.type` and `s3.sse.key`.
    pub fn read(options: &mut Options, type_name: &'static str, key_name: &'static str) -> Option<Self> {
        let types = ["none", "s3", "kms", "dsse-kms", "custom"].map(|name| (name, name));
        let sse_type = options.choice(type_name, &types);
        let key = options.secret(key_name).map(|key| key.expose().to_owned());
        if key.is_some() && !options.has(type_name) {
            let problem = Problem::error(format!("`{key_name}` encrypts nothing without `{type_name}`"));
            options.report(key_name, problem.fix("set that to kms, dsse-kms or custom"));
        }

        Self::from_iceberg(sse_type, key).unwrap_or_else(|_| {
            let problem = Problem::error("custom encryption needs a key");
            options.report(type_name, problem.fix(format!("set `{key_name}` to an AES-256 key in Base64")));
            None
        })
    }

    /// Reads the values of Iceberg's `s3.sse.type` and `s3.sse.key`. Returns `None` if they ask for no encryption.
    pub fn from_iceberg(sse_type: Option<&str>, key: Option<String>) -> Result<Option<Self>> {
        let method = match sse_type.unwrap_or("none").to_lowercase().as_str() {
            "none" => return Ok(None),
            "s3" => SERVER_KEY,
            "kms" => "aws:kms",
            "dsse-kms" => "aws:kms:dsse",
            "custom" if key.is_some() => CUSTOMER_KEY,
            other => {
                let message = format!(
                    "the catalog asks for `s3.sse.type: {other:.40}`, which cannot be honoured. Set it to s3, kms, \
                     dsse-kms, or custom with an `s3.sse.key`"
                );
                return Err(Error::new(Code::ServerSetting, message));
            }
        };

        let key = if method == SERVER_KEY { None } else { key.map(Secret::from) };
        Ok(Some(Self { method, key }))
    }

    pub(crate) fn apply(&self, builder: AmazonS3Builder) -> object_store::Result<AmazonS3Builder> {
        let builder = builder.with_config("aws_server_side_encryption".parse()?, self.method);
        let Some(key) = &self.key else { return Ok(builder) };

        let setting = if self.method == CUSTOMER_KEY { "aws_sse_customer_key_base64" } else { "aws_sse_kms_key_id" };
        Ok(builder.with_config(setting.parse()?, key.expose()))
    }
}
