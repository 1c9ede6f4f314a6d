//! The options of a REST catalog.

use pipeline_api::{Options, Problem, Secret};
use pipeline_aws::AwsLogin;
use pipeline_s3::is_web_address;

use crate::catalog::aws::SigningConfig;

const HEADER_PREFIX: &str = "catalog.properties.header.";
const ADDRESS_FIX: &str = "write an http or https address, with no login in it";

const SIGV4: &str = "catalog.properties.rest.sigv4-enabled";
const SIGNING_NAME: &str = "catalog.properties.rest.signing-name";
const SIGNING_REGION: &str = "catalog.properties.rest.signing-region";
const ACCESS_KEY: &str = "catalog.properties.rest.access-key-id";
const SECRET_KEY: &str = "catalog.properties.rest.secret-access-key";
const SESSION_TOKEN: &str = "catalog.properties.rest.session-token";
/// This is the name of Amazon's API Gateway, and the default of Iceberg's Java library.
const DEFAULT_SIGNING_NAME: &str = "execute-api";

#[derive(Debug, Clone, Default)]
pub struct RestConfig {
    /// The address has no login in it and no slash at its end.
    pub uri: String,
    /// The name under which the catalog knows the warehouse.
    pub warehouse: Option<String>,
    pub prefix: Option<String>,
    pub token: Option<Secret>,
    /// `ID:SECRET`, or a secret alone.
    pub credential: Option<Secret>,
    pub scope: Option<String>,
    pub token_server: Option<String>,
    pub headers: Vec<Header>,
    /// How requests are signed, for a catalog on AWS.
    pub signing: Option<SigningConfig>,
    /// Whether the catalog is to sign the requests to S3. Without it, the catalog decides.
    pub wants_remote_signing: Option<bool>,
}

#[derive(Debug, Clone)]
pub struct Header {
    pub name: String,
    pub value: Secret,
}

impl RestConfig {
    /// The keys that no other type of catalog may have.
    pub const KEYS: [&str; 7] = [
        "catalog.properties.prefix",
        "catalog.properties.token",
        "catalog.properties.credential",
        "catalog.properties.scope",
        "catalog.properties.oauth2-server-uri",
        "catalog.properties.s3.remote-signing-enabled",
        SIGV4,
    ];

    /// Reads everything but the address.
    pub fn read(options: &mut Options, login: &AwsLogin) -> Self {
        let mut headers = Vec::new();
        for key in options.keys_with_prefix(HEADER_PREFIX) {
            if let Some(value) = options.secret(key) {
                headers.push(Header { name: key[HEADER_PREFIX.len()..].to_owned(), value });
            }
        }

        let [prefix, token, credential, scope, token_server, remote_signing, _] = Self::KEYS;
        Self {
            headers,
            prefix: options.text(prefix),
            token: options.secret(token),
            credential: options.secret(credential),
            scope: options.text(scope),
            token_server: options.text_where(token_server, is_web_address, ADDRESS_FIX),
            signing: read_signing(options, login),
            wants_remote_signing: options.flag(remote_signing),
            ..Self::default()
        }
    }

    /// Reads the two keys that mean something else to the other types of catalog.
    pub fn with_address(self, options: &mut Options, uri_key: &'static str, warehouse_key: &'static str) -> Self {
        options.require(uri_key, "https://catalog.example");
        let uri = options.text_where(uri_key, is_web_address, ADDRESS_FIX).unwrap_or_default();
        Self { uri: uri.trim_end_matches('/').to_owned(), warehouse: options.text(warehouse_key), ..self }
    }

    pub fn describe(&self) -> String {
        match &self.warehouse {
            Some(name) => format!("the Iceberg catalog at {}, warehouse {name}", self.uri),
            None => format!("the Iceberg catalog at {}", self.uri),
        }
    }
}

fn read_signing(options: &mut Options, login: &AwsLogin) -> Option<SigningConfig> {
    let is_enabled = options.flag(SIGV4);
    let service = options.text(SIGNING_NAME).unwrap_or_else(|| DEFAULT_SIGNING_NAME.to_owned());
    let region = options.text(SIGNING_REGION);

    let mut secret = |key: &'static str| options.secret(key).map(|value| value.expose().to_owned());
    let own_keys = AwsLogin {
        access_key_id: secret(ACCESS_KEY),
        secret_access_key: secret(SECRET_KEY),
        session_token: secret(SESSION_TOKEN),
        region: login.region.clone(),
        ..AwsLogin::default()
    };
    if options.has(ACCESS_KEY) != options.has(SECRET_KEY) {
        let given = if options.has(ACCESS_KEY) { ACCESS_KEY } else { SECRET_KEY };
        let problem = Problem::error(format!("`{ACCESS_KEY}` and `{SECRET_KEY}` go together"));
        options.report(given, problem.fix("set both"));
    }

    if !options.has(SIGV4)
        && let Some(key) = [SIGNING_NAME, SIGNING_REGION, ACCESS_KEY].into_iter().find(|key| options.has(key))
    {
        let problem = Problem::error(format!("`{key}` is for a REST catalog whose requests are signed"));
        options.report(key, problem.fix(format!("add `{SIGV4}: true`")));
    }

    let login = if own_keys.access_key_id.is_some() { own_keys } else { login.clone() };
    if is_enabled == Some(true) { Some(SigningConfig { login, service, region }) } else { None }
}
