//! Decides how each table's files are reached: with the file's keys, with the catalog's, or by remote signing.
//!
//! **Invariant.** A table with settings of its own keeps one storage, so that its open files get its new keys too.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pipeline_api::{Code, Error, Result, Secret, TableId, lock};
use pipeline_s3::{S3Settings, is_web_address};
use url::Url;

use super::client::RestClient;
use super::remote_signer::{RemoteSigner, SigningService};
use super::replies::{LoadReply, Properties};
use super::shared_connections::SharedConnections;
use super::vended_keys::{TemporaryKeys, VendedKeys};
use crate::storage::TableStorage;

/// Catalogs that are older than the protocol's own request for a signature have this one.
const FORMER_SIGNING_PATH: &str = "v1/aws/s3/sign";

pub struct Storages {
    client: Arc<RestClient>,
    /// What the pipeline file says about S3.
    from_file: S3Settings,
    /// The file's `s3.remote-signing-enabled`.
    wants_remote_signing: Option<bool>,
    /// What the catalog says for all its tables.
    properties: Properties,
    shared: TableStorage,
    own: Mutex<HashMap<TableId, OwnStorage>>,
    connections: SharedConnections,
}

#[derive(Default)]
struct OwnStorage {
    storage: TableStorage,
    access: Access,
}

/// What the storage has been given to get at S3.
#[derive(Default)]
enum Access {
    #[default]
    FixedKeys,
    TemporaryKeys(VendedKeys),
    RemoteSigning(SigningService),
}

impl Storages {
    pub fn new(
        client: Arc<RestClient>,
        from_file: &S3Settings,
        wants_remote_signing: Option<bool>,
        properties: Properties,
    ) -> Result<Self> {
        Ok(Self {
            client,
            from_file: from_file.clone(),
            wants_remote_signing,
            shared: TableStorage::new(&merge_s3_settings(from_file, &properties)?),
            properties,
            own: Mutex::default(),
            connections: SharedConnections::default(),
        })
    }

    /// The storage of a table that has just been loaded from `table_url`.
    pub fn for_table(&self, id: &TableId, table_url: Url, loaded: &LoadReply) -> Result<TableStorage> {
        let given = loaded.properties();
        let has_own_settings = given.keys().any(|name| S3Settings::is_storage_property(name));
        let temporary_keys = TemporaryKeys::read(&given);
        let mut properties = self.properties.clone();
        properties.extend(given);

        let signing = self.signing_service(&table_url, loaded, &properties)?;
        if !has_own_settings && signing.is_none() {
            return Ok(self.shared.clone());
        }
        // Keys in the settings would make each new one build a new client.
        if temporary_keys.is_some() {
            properties.remove("s3.access-key-id");
        }
        let settings = merge_s3_settings(&self.from_file, &properties)?;

        let mut tables = lock(&self.own);
        let own = tables.entry(id.clone()).or_default();
        match (signing, temporary_keys) {
            (Some(service), _) => self.use_signing(own, service),
            (None, Some(keys)) => self.use_temporary_keys(own, table_url, keys),
            (None, None) if matches!(own.access, Access::FixedKeys) => {}
            (None, None) => {
                own.storage.delegate(None);
                own.access = Access::FixedKeys;
            }
        }
        own.storage.use_settings(&settings);
        Ok(own.storage.clone())
    }

    fn use_signing(&self, own: &mut OwnStorage, service: SigningService) {
        if matches!(&own.access, Access::RemoteSigning(current) if *current == service) {
            return;
        }
        let signer = RemoteSigner::new(self.client.clone(), service.clone(), self.connections.clone());
        own.storage.delegate(Some(Arc::new(signer)));
        own.access = Access::RemoteSigning(service);
    }

    fn use_temporary_keys(&self, own: &mut OwnStorage, table_url: Url, keys: TemporaryKeys) {
        if let Access::TemporaryKeys(vended) = &own.access {
            vended.replace(keys);
            return;
        }
        let vended = VendedKeys::new(self.client.clone(), table_url, self.connections.clone(), keys);
        own.storage.delegate(Some(Arc::new(vended.clone())));
        own.access = Access::TemporaryKeys(vended);
    }

    /// Returns `None` unless the table's requests are to be signed remotely. That costs a request to the catalog for
    /// each one to S3, so keys come first unless the file says otherwise.
    fn signing_service(
        &self,
        table_url: &Url,
        loaded: &LoadReply,
        properties: &Properties,
    ) -> Result<Option<SigningService>> {
        let is_offered = loaded.remote_signing_config.is_some()
            || properties.get("s3.remote-signing-enabled").is_some_and(|text| text.eq_ignore_ascii_case("true"));
        let file = &self.from_file;
        let has_keys = file.access_key.is_some()
            || file.profile.is_some()
            || file.role_arn.is_some()
            || properties.contains_key("s3.access-key-id");
        if !self.wants_remote_signing.unwrap_or(is_offered && !has_keys) {
            return Ok(None);
        }

        let address = self.signing_address(table_url, loaded, properties);
        let Some(url) = Url::parse(&address).ok().filter(|_| self.client.may_send_login_to(&address)) else {
            let message = "the catalog's address for remote signing is not valid, or lacks the TLS that its own has";
            return Err(Error::new(Code::BadReply, message).with_fix("correct the catalog's `signer.uri`"));
        };
        Ok(Some(SigningService { url, extras: loaded.remote_signing_config.clone().unwrap_or_default() }))
    }

    fn signing_address(&self, table_url: &Url, loaded: &LoadReply, properties: &Properties) -> String {
        if loaded.remote_signing_config.is_some() {
            return format!("{table_url}/sign");
        }

        let text = |name: &str| properties.get(name).cloned();
        let path = text("signer.endpoint").or(text("s3.signer.endpoint"));
        let path = path.as_deref().unwrap_or(FORMER_SIGNING_PATH);
        if is_web_address(path) {
            return path.to_owned();
        }
        let base = text("signer.uri").or(text("s3.signer.uri")).unwrap_or_else(|| self.client.base().to_owned());
        format!("{}/{}", base.trim_end_matches('/'), path.trim_start_matches('/'))
    }
}

/// Keys from the catalog win over the file's, and the file's address wins over the catalog's.
fn merge_s3_settings(from_file: &S3Settings, properties: &Properties) -> Result<S3Settings> {
    let text = |name: &str| properties.get(name).cloned();
    let mut settings = from_file.clone();
    settings.endpoint = settings.endpoint.or(text("s3.endpoint").filter(|address| is_web_address(address)));
    settings.region = settings.region.or(text("client.region")).or(text("s3.region"));
    if let Some(access_key) = text("s3.access-key-id") {
        settings.access_key = Some(access_key.into());
        settings.secret_key = text("s3.secret-access-key").map(Secret::from);
        settings.session_token = text("s3.session-token").map(Secret::from);
    }
    settings.add_catalog_properties(properties)?;
    Ok(settings)
}
