//! The replies of a REST catalog that carry settings. They may hold keys, so none of them can be printed.

use std::collections::{BTreeMap, HashMap};

use iceberg::spec::TableMetadata;
use serde::Deserialize;

pub type Properties = HashMap<String, String>;
/// The values of each HTTP header.
pub type Headers = BTreeMap<String, Vec<String>>;

#[derive(Deserialize)]
pub struct ConfigReply {
    #[serde(default)]
    pub defaults: Properties,
    #[serde(default)]
    pub overrides: Properties,
    endpoints: Option<Vec<String>>,
}

impl ConfigReply {
    /// Whether the catalog lists a POST request whose path ends so.
    pub fn offers_post(&self, path_end: &str) -> bool {
        self.endpoints.iter().flatten().any(|endpoint| endpoint.starts_with("POST ") && endpoint.ends_with(path_end))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct LoadReply {
    pub metadata_location: Option<String>,
    pub metadata: TableMetadata,
    config: Option<Properties>,
    storage_credentials: Option<Vec<StorageCredential>>,
    pub remote_signing_config: Option<SigningReply>,
}

#[derive(Deserialize)]
struct StorageCredential {
    prefix: String,
    config: Properties,
}

/// What the catalog wants to be sent with each request for a signature.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SigningReply {
    pub properties: Properties,
    pub headers: Headers,
}

impl LoadReply {
    /// The table's own settings, with the credential whose prefix fits its folder most closely.
    pub fn properties(&self) -> Properties {
        let mut properties = self.config.clone().unwrap_or_default();
        let folder = format!("{}/", self.metadata.location());
        let fitting = self.storage_credentials.iter().flatten().filter(|given| folder.starts_with(&given.prefix));
        if let Some(credential) = fitting.max_by_key(|given| given.prefix.len()) {
            properties.extend(credential.config.clone());
        }
        properties
    }
}
