//! The options of a REST catalog.

use pipeline_api::{Options, Secret};
use pipeline_s3::is_web_address;

const HEADER_PREFIX: &str = "catalog.properties.header.";
const ADDRESS_FIX: &str = "write an http or https address, with no login in it";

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
}

#[derive(Debug, Clone)]
pub struct Header {
    pub name: String,
    pub value: Secret,
}

impl RestConfig {
    /// The keys that no other type of catalog may have.
    pub const KEYS: [&str; 5] = [
        "catalog.properties.prefix",
        "catalog.properties.token",
        "catalog.properties.credential",
        "catalog.properties.scope",
        "catalog.properties.oauth2-server-uri",
    ];

    /// Reads everything but the address.
    pub fn read(options: &mut Options) -> Self {
        let mut headers = Vec::new();
        for key in options.keys_with_prefix(HEADER_PREFIX) {
            if let Some(value) = options.secret(key) {
                headers.push(Header { name: key[HEADER_PREFIX.len()..].to_owned(), value });
            }
        }

        let [prefix, token, credential, scope, token_server] = Self::KEYS;
        Self {
            headers,
            prefix: options.text(prefix),
            token: options.secret(token),
            credential: options.secret(credential),
            scope: options.text(scope),
            token_server: options.text_where(token_server, is_web_address, ADDRESS_FIX),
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
