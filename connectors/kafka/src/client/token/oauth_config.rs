//! Reads the options of OAuth's client credentials grant, by Java's names or librdkafka's.

use std::path::PathBuf;

use pipeline_api::{KeyKind, Options, Problem, Secret};
use reqwest::Url;

use super::cache::{Extension, Issuer, Tokens};
use super::oauth::OauthClient;
use crate::client::jaas::{EXTENSION_PREFIX, JAAS, Jaas};

pub const ENDPOINT: &str = "properties.sasl.oauthbearer.token.endpoint.url";
pub const CA: &str = "properties.https.ca.location";
const CLIENT_ID: &str = "properties.sasl.oauthbearer.client.id";
const CLIENT_ID_ALIAS: &str = "properties.sasl.oauthbearer.client.credentials.client.id";
const SECRET: &str = "properties.sasl.oauthbearer.client.secret";
const SECRET_ALIAS: &str = "properties.sasl.oauthbearer.client.credentials.client.secret";
const SCOPE: &str = "properties.sasl.oauthbearer.scope";
const EXTENSIONS: &str = "properties.sasl.oauthbearer.extensions";
const URL_ENCODE: &str = "properties.sasl.oauthbearer.header.urlencode";

/// The keys that are of no use to any other login.
pub const KEYS: &[&str] =
    &[ENDPOINT, CLIENT_ID, CLIENT_ID_ALIAS, SECRET, SECRET_ALIAS, SCOPE, EXTENSIONS, URL_ENCODE, CA];

const EXTENSION_FIX: &str = "give each extension a name of letters other than `auth`, and a value of printable ASCII";

/// What the file says, before it is known whether the login is OAuth's.
pub struct OauthKeys {
    endpoint: Option<Url>,
    client_id: Option<String>,
    secret: Option<Secret>,
    scope: Option<String>,
    extensions: Vec<Extension>,
    encodes_login: bool,
    ca: Option<PathBuf>,
}

/// A key takes precedence over the login line, as it does in Java.
pub fn read(options: &mut Options, jaas: Option<&Jaas>) -> OauthKeys {
    options.choice("properties.sasl.oauthbearer.method", &[("oidc", ()), ("default", ())]);
    options.choice("properties.sasl.oauthbearer.grant.type", &[("client_credentials", ())]);
    let from_line = |name: &str| jaas.and_then(|jaas| jaas.get(name));

    let mut extensions = options.parsed(EXTENSIONS, KeyKind::Text, parse_extensions).unwrap_or_default();
    for (name, value) in jaas.iter().flat_map(|jaas| &jaas.options) {
        let Some(name) = name.strip_prefix(EXTENSION_PREFIX) else { continue };
        match Extension::new(name, value) {
            Some(extension) => extensions.push(extension),
            None => options.report(JAAS, Problem::error(format!("`{JAAS}` cannot be translated")).fix(EXTENSION_FIX)),
        }
    }

    let ca = options.path(CA);
    OauthKeys {
        endpoint: options.parsed(ENDPOINT, KeyKind::Text, parse_endpoint),
        client_id: options.text(CLIENT_ID).or(options.text(CLIENT_ID_ALIAS)).or(from_line("clientId")),
        secret: options.secret(SECRET).or(options.secret(SECRET_ALIAS)).or(from_line("clientSecret").map(Secret::from)),
        scope: options.text(SCOPE).or(from_line("scope")),
        extensions,
        encodes_login: options.flag(URL_ENCODE).unwrap_or(false),
        // `probe` is librdkafka's word for the system's own authorities.
        ca: ca.filter(|path| !path.ends_with("probe")),
    }
}

impl OauthKeys {
    /// Reports the keys that are missing.
    pub fn into_tokens(self, options: &mut Options) -> Option<Tokens> {
        options.require(ENDPOINT, "https://login.example.com/oauth2/token");
        if self.client_id.is_none() && !options.has(CLIENT_ID_ALIAS) {
            options.require(CLIENT_ID, "cdc");
        }
        if self.secret.is_none() && !options.has(SECRET_ALIAS) {
            options.require(SECRET, "${OAUTH_SECRET}");
        }

        let client = OauthClient {
            endpoint: self.endpoint?,
            id: self.client_id?,
            secret: self.secret?,
            scope: self.scope,
            encodes_login: self.encodes_login,
            ca: self.ca,
        };
        Some(Tokens::new(Issuer::Oauth(client), self.extensions))
    }
}

/// Messages show the address, so it must not hold a login.
fn parse_endpoint(text: &str) -> Result<Url, String> {
    match Url::parse(text) {
        Ok(url)
            if matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none() =>
        {
            Ok(url)
        }
        _ => Err(format!("write an https or http address, and put its login in `{CLIENT_ID}` and `{SECRET}`")),
    }
}

/// Parses `NAME=VALUE,NAME=VALUE`.
fn parse_extensions(text: &str) -> Result<Vec<Extension>, String> {
    let mut extensions = Vec::new();
    for pair in text.split(',') {
        let (name, value) = pair.split_once('=').ok_or("write NAME=VALUE, with commas between them")?;
        extensions.push(Extension::new(name.trim(), value.trim()).ok_or(EXTENSION_FIX)?);
    }
    Ok(extensions)
}
