//! The options that say how to reach Azure Storage, and the client that is built from them.
//!
//! Requests go to the Blob service, which serves accounts with a hierarchical namespace too.

use std::collections::BTreeMap;
use std::sync::Arc;

use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::{ClientConfigKey, ObjectStore};
use pipeline_api::{Options, Problem, Result, Secret};

use crate::address::is_web_address;
use crate::azure_sas::SignedContainer;
use crate::client::{Properties, check_characters, retries, unusable};

/// A location can come from a catalog, so a login is sent to another host only if a setting names that host.
const AZURE_DOMAINS: [&str; 3] = ["core.windows.net", "core.usgovcloudapi.net", "core.chinacloudapi.cn"];

/// The names that the file uses for the options.
pub struct AzureOptionNames {
    pub account_name: &'static str,
    pub account_key: &'static str,
    pub token: &'static str,
    /// An account's name or host follows each of the two prefixes.
    pub sas_token_prefix: &'static str,
    pub connection_string_prefix: &'static str,
}

/// An account with no login here gets it from the `AZURE_*` variables, or else from the machine's managed identity.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AzureSettings {
    account_name: Option<String>,
    account_key: Option<Secret>,
    token: Option<Secret>,
    sas_tokens: ByAccount,
    connection_strings: ByAccount,
    /// A catalog has handed out a token, which will expire.
    pub(crate) has_vended_token: bool,
}

/// The key is an account's host, or only its name.
type ByAccount = BTreeMap<String, Secret>;

/// What an `adls.connection-string` says. Iceberg's Java library takes a URL there, and pyiceberg Azure's own form.
#[derive(Default)]
struct Connection {
    endpoint: Option<String>,
    account_key: Option<String>,
    sas_token: Option<String>,
}

impl AzureSettings {
    pub fn read(options: &mut Options, names: &AzureOptionNames) -> Self {
        let AzureOptionNames { account_name, account_key, .. } = *names;
        if options.has(account_name) != options.has(account_key) {
            let given = if options.has(account_name) { account_name } else { account_key };
            let problem = Problem::error(format!("`{account_name}` and `{account_key}` go together"));
            options.report(given, problem.fix("set both"));
        }

        Self {
            account_name: options.text(account_name),
            account_key: options.secret(account_key),
            token: options.secret(names.token),
            sas_tokens: read_by_account(options, names.sas_token_prefix),
            connection_strings: read_by_account(options, names.connection_string_prefix),
            has_vended_token: false,
        }
    }

    /// A login from the catalog wins over the file's, and the file's connection string wins over the catalog's.
    pub(crate) fn add_catalog_properties(&mut self, properties: &Properties) {
        if let Some(name) = properties.get("adls.auth.shared-key.account.name")
            && let Some(key) = properties.get("adls.auth.shared-key.account.key")
        {
            self.account_name = Some(name.clone());
            self.account_key = Some(Secret::from(key.clone()));
            self.sas_tokens.clear();
        }
        if let Some(token) = properties.get("adls.token") {
            self.token = Some(Secret::from(token.clone()));
            self.account_key = None;
            self.sas_tokens.clear();
            self.has_vended_token = true;
        }

        let vended = by_account(properties, "adls.sas-token.");
        if !vended.is_empty() {
            self.sas_tokens = vended;
            self.has_vended_token = true;
        }
        if self.connection_strings.is_empty() {
            self.connection_strings = by_account(properties, "adls.connection-string.");
            // The pipeline's own login goes only to Azure, or where the file says.
            let has_login = self.has_vended_token || properties.contains_key("adls.auth.shared-key.account.key");
            self.connection_strings.retain(|_, text| has_login || !Connection::parse(text.expose()).diverts_login());
        }
    }

    /// `bucket` is `CONTAINER@HOST`. The client connects when it is first used.
    pub(crate) fn client(&self, bucket: &str) -> Result<Arc<dyn ObjectStore>> {
        let Some((container, host)) = bucket.split_once('@') else {
            return Err(unusable(bucket, "write abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PREFIX"));
        };
        let account = account_of(host);
        let connection =
            for_host(&self.connection_strings, host).map(|text| Connection::parse(text.expose())).unwrap_or_default();

        let environment = MicrosoftAzureBuilder::from_env();
        // The environment's endpoint is that of one account, which it names in its host or its path.
        let names_account = |address: &String| address.split(['/', '.']).any(|part| part == account);
        let from_environment = environment.get_config_value(&AzureConfigKey::Endpoint).filter(names_account);
        let given_endpoint = connection.endpoint.clone().or(from_environment);
        let endpoint = match given_endpoint.as_deref() {
            Some(address) if is_web_address(address) => address.trim_end_matches('/').replacen(".dfs.", ".blob.", 1),
            Some(_) => return Err(unusable(bucket, "the endpoint must be an http or https address with no login")),
            None => blob_endpoint(host).ok_or_else(|| {
                unusable(bucket, format!("{host} is not an account on Azure. Give it an `adls.connection-string`"))
            })?,
        };

        // The environment's login would be preferred to some of those in the file, so it is left out altogether.
        let login = self.login(host, &connection);
        let origin = if login.is_some() { "file or the catalog" } else { "environment" };
        tracing::debug!("using Azure container {container} at {endpoint}, with a login from the {origin}");
        let builder = match login {
            Some((key, value)) => MicrosoftAzureBuilder::new().with_config(key, value),
            None => environment,
        };
        let token = builder.get_config_value(&AzureConfigKey::Token).unwrap_or_default();
        check_characters("the token for Azure", &token)?;
        check_characters("the name of the Azure account", account)?;

        let has_key = builder.get_config_value(&AzureConfigKey::AccessKey).is_some() || !token.is_empty();
        let signature = builder.get_config_value(&AzureConfigKey::SasKey).filter(|_| !has_key);
        // The client would prefer an identity in the environment, while deletes would go with the signature.
        let builder = match &signature {
            Some(signature) => MicrosoftAzureBuilder::new().with_config(AzureConfigKey::SasKey, signature),
            None => builder,
        };
        let allows_http = endpoint.starts_with("http://");
        let blobs = builder
            .with_account(account)
            .with_container_name(container)
            .with_endpoint(endpoint.clone())
            .with_config(AzureConfigKey::Client(ClientConfigKey::AllowHttp), allows_http.to_string())
            .with_retry(retries())
            .build()
            .map_err(|cause| unusable(bucket, cause))?;

        let client: Arc<dyn ObjectStore> = match signature {
            Some(signature) => Arc::new(SignedContainer::new(blobs, &format!("{endpoint}/{container}"), &signature)?),
            None => Arc::new(blobs),
        };
        Ok(client)
    }

    /// The client's setting that holds the login for an account, and its value.
    fn login(&self, host: &str, connection: &Connection) -> Option<(AzureConfigKey, String)> {
        if let Some(token) = for_host(&self.sas_tokens, host) {
            return Some((AzureConfigKey::SasKey, token.expose().to_owned()));
        }
        if let Some(key) = &self.account_key
            && self.account_name.as_deref() == Some(account_of(host))
        {
            return Some((AzureConfigKey::AccessKey, key.expose().to_owned()));
        }
        if let Some(token) = &self.token {
            return Some((AzureConfigKey::Token, token.expose().to_owned()));
        }
        if let Some(token) = &connection.sas_token {
            return Some((AzureConfigKey::SasKey, token.clone()));
        }
        connection.account_key.clone().map(|key| (AzureConfigKey::AccessKey, key))
    }
}

impl Connection {
    /// Whether it names a host outside Azure, and brings no login for it.
    fn diverts_login(&self) -> bool {
        let is_azures = |address: &str| {
            address.strip_prefix("https://").is_some_and(|host| blob_endpoint(host.trim_end_matches('/')).is_some())
        };
        self.account_key.is_none() && self.sas_token.is_none() && !self.endpoint.as_deref().is_none_or(is_azures)
    }

    fn parse(text: &str) -> Self {
        if text.starts_with("http://") || text.starts_with("https://") {
            let (address, query) = text.split_once('?').unwrap_or((text, ""));
            let sas_token = (!query.is_empty()).then(|| query.to_owned());
            return Self { endpoint: Some(address.to_owned()), account_key: None, sas_token };
        }

        let value = |name: &str| {
            let mut pairs = text.split(';').filter_map(|part| part.trim().split_once('='));
            pairs.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_owned())
        };
        Self {
            endpoint: value("BlobEndpoint"),
            account_key: value("AccountKey"),
            sas_token: value("SharedAccessSignature"),
        }
    }
}

fn read_by_account(options: &mut Options, prefix: &str) -> ByAccount {
    let mut found = ByAccount::new();
    for key in options.keys_with_prefix(prefix) {
        if let Some(value) = options.secret(key) {
            found.insert(key[prefix.len()..].to_owned(), value);
        }
    }
    found
}

fn by_account(properties: &Properties, prefix: &str) -> ByAccount {
    let mut found = ByAccount::new();
    for (name, value) in properties {
        if let Some(account) = name.strip_prefix(prefix) {
            found.insert(account.to_owned(), Secret::from(value.clone()));
        }
    }
    found
}

fn for_host<'a>(settings: &'a ByAccount, host: &str) -> Option<&'a Secret> {
    settings.get(host).or(settings.get(account_of(host)))
}

fn account_of(host: &str) -> &str {
    host.split_once('.').map_or(host, |(account, _)| account)
}

/// Returns `None` unless the host is `ACCOUNT.dfs.DOMAIN` or `ACCOUNT.blob.DOMAIN`, in one of Azure's domains.
fn blob_endpoint(host: &str) -> Option<String> {
    let (account, rest) = host.split_once('.')?;
    let domain = rest.strip_prefix("dfs.").or(rest.strip_prefix("blob."))?;
    let is_account = account.chars().all(|character| character.is_ascii_alphanumeric() || character == '-');
    (is_account && AZURE_DOMAINS.contains(&domain)).then(|| format!("https://{account}.blob.{domain}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "shop.dfs.core.windows.net";

    #[test]
    fn only_a_host_of_azures_has_an_endpoint_by_default() {
        assert_eq!(blob_endpoint(HOST).as_deref(), Some("https://shop.blob.core.windows.net"));
        for other in ["shop", "shop.dfs.example.com", "shop.dfs.core.windows.net.example.com"] {
            assert_eq!(blob_endpoint(other), None, "{other}");
        }
    }

    #[test]
    fn a_vended_token_wins_over_the_files_key_for_its_own_account_only() {
        let mut settings = AzureSettings {
            account_name: Some("shop".to_owned()),
            account_key: Some(Secret::from("key".to_owned())),
            ..AzureSettings::default()
        };
        settings.add_catalog_properties(&Properties::from([(format!("adls.sas-token.{HOST}"), "sig=1".to_owned())]));
        let none = Connection::default();
        assert_eq!(settings.login(HOST, &none), Some((AzureConfigKey::SasKey, "sig=1".to_owned())));
        assert_eq!(settings.login("other.dfs.core.windows.net", &none), None);
    }

    #[test]
    fn a_catalog_names_a_host_outside_azure_only_with_a_login() {
        for (address, is_taken) in [
            ("http://127.0.0.1:1", false),
            ("http://127.0.0.1:1?sig=1", true),
            ("https://shop.blob.core.windows.net/", true),
        ] {
            let mut settings = AzureSettings::default();
            let property = ("adls.connection-string.shop".to_owned(), address.to_owned());
            settings.add_catalog_properties(&Properties::from([property]));
            assert_eq!(settings.connection_strings.contains_key("shop"), is_taken, "{address}");
        }
    }

    #[test]
    fn a_connection_string_is_a_url_or_azures_own_form() {
        let own = Connection::parse("AccountName=shop;AccountKey=a2V5==;BlobEndpoint=http://127.0.0.1:1/shop;");
        assert_eq!(own.account_key.as_deref(), Some("a2V5=="));
        assert_eq!(own.endpoint.as_deref(), Some("http://127.0.0.1:1/shop"));
        let url = Connection::parse("https://shop.example.com?sig=1");
        assert_eq!(url.endpoint.as_deref(), Some("https://shop.example.com"));
        assert_eq!(url.sas_token.as_deref(), Some("sig=1"));
    }
}
