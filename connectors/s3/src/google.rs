//! The options that say how to reach Google Cloud Storage, and the client that is built from them.

use object_store::ClientConfigKey;
use object_store::gcp::{GoogleCloudStorage, GoogleCloudStorageBuilder, GoogleConfigKey};
use pipeline_api::{Options, Result, Secret};

use crate::address::is_web_address;
use crate::client::{Properties, check_characters, retries, unusable};

/// With no token, the `GOOGLE_*` variables apply, then `gcloud`'s default login, and then the machine's service account.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GoogleSettings {
    endpoint: Option<String>,
    token: Option<Secret>,
    /// A catalog has handed out the token, which will expire.
    pub(crate) has_vended_token: bool,
    /// The catalog asks for encryption with a key of its own, which the client cannot send.
    needs_own_key: bool,
}

impl GoogleSettings {
    /// `endpoint` and `token` are the names that the file uses for those options.
    pub fn read(options: &mut Options, endpoint: &'static str, token: &'static str) -> Self {
        Self {
            endpoint: options.text_where(endpoint, is_web_address, "write http://HOST:PORT or https://HOST"),
            token: options.secret(token),
            ..Self::default()
        }
    }

    /// A token from the catalog wins over the file's, and the file's address wins over the catalog's.
    pub(crate) fn add_catalog_properties(&mut self, properties: &Properties) {
        // The pipeline's own token goes only where the file says.
        if self.endpoint.is_none() && properties.contains_key("gcs.oauth2.token") {
            self.endpoint = properties.get("gcs.service.host").filter(|address| is_web_address(address)).cloned();
        }
        if let Some(token) = properties.get("gcs.oauth2.token") {
            self.token = Some(Secret::from(token.clone()));
            self.has_vended_token = true;
        }
        self.needs_own_key = properties.contains_key("gcs.encryption-key");
    }

    /// The client connects when it is first used.
    pub(crate) fn client(&self, bucket: &str) -> Result<GoogleCloudStorage> {
        if self.needs_own_key {
            let why = "the catalog sets `gcs.encryption-key`, which cannot be honoured. Give the bucket a default key";
            return Err(unusable(bucket, why));
        }
        tracing::debug!(
            "using Google bucket {bucket} at {}, with a login from the {}",
            self.endpoint.as_deref().unwrap_or("the default endpoint"),
            if self.token.is_some() { "file or the catalog" } else { "environment" },
        );

        let mut builder = match &self.token {
            Some(token) => {
                check_characters("the token for Google Cloud Storage", token.expose())?;
                GoogleCloudStorageBuilder::new().with_bearer_token(token.expose())
            }
            None => GoogleCloudStorageBuilder::from_env(),
        };
        if let Some(endpoint) = &self.endpoint {
            let allows_http = endpoint.starts_with("http://");
            builder = builder
                .with_base_url(endpoint.trim_end_matches('/'))
                .with_config(GoogleConfigKey::Client(ClientConfigKey::AllowHttp), allows_http.to_string());
        }
        // Objects are deleted one at a time, so a batch would only wrap each request in another.
        let builder = builder.with_bucket_name(bucket).with_disable_bulk_delete(true).with_retry(retries());
        builder.build().map_err(|cause| {
            // The client's words repeat the variable, which may hold a key in place of its path.
            if !cause.to_string().contains("service account file") {
                return unusable(bucket, cause);
            }
            let why = "Google's key file cannot be read or understood. GOOGLE_APPLICATION_CREDENTIALS must be the path \
                       of a service account's key, and not its text";
            unusable(bucket, why)
        })
    }
}
