//! Iceberg's REST catalog.
//!
//! A commit can assert the table's snapshot and schema, but no property. One that only sets the marker may therefore land
//! after a later one of its kind, which `TableState::has_rows_of` allows for.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use iceberg::spec::{MAIN_BRANCH, TableMetadata, TableMetadataBuildResult};
use iceberg::{TableCreation, TableIdent, TableRequirement, TableUpdate};
use pipeline_api::{Error, Options, Result, Secret, TableId, lock};
use pipeline_s3::{Encryption, S3Settings, is_web_address};
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use url::Url;

use crate::OrFatal;
use crate::catalog::{Catalog, Table, identifier};
use crate::commit::Mismatch;
use crate::storage::Files;

const TIMEOUT: Duration = Duration::from_secs(60);
const HEADER_PREFIX: &str = "catalog.properties.header.";
const DELEGATION: &str = "X-Iceberg-Access-Delegation";

#[derive(Debug, Clone, Default)]
pub struct RestConfig {
    pub uri: String,
    pub warehouse: Option<String>,
    pub prefix: Option<String>,
    pub token: Option<Secret>,
    /// `ID:SECRET`, or a secret alone.
    pub credential: Option<Secret>,
    pub scope: Option<String>,
    pub token_server: Option<String>,
    pub headers: Vec<(String, Secret)>,
}

impl RestConfig {
    pub const KEYS: [&str; 5] = [
        "catalog.properties.prefix",
        "catalog.properties.token",
        "catalog.properties.credential",
        "catalog.properties.scope",
        "catalog.properties.oauth2-server-uri",
    ];

    pub fn read(options: &mut Options) -> Self {
        let [prefix, token, credential, scope, token_server] = Self::KEYS;
        let headers = options.keys_with_prefix(HEADER_PREFIX).into_iter();
        Self {
            headers: headers
                .filter_map(|key| Some((key[HEADER_PREFIX.len()..].to_owned(), options.secret(key)?)))
                .collect(),
            prefix: options.text(prefix),
            token: options.secret(token),
            credential: options.secret(credential),
            scope: options.text(scope),
            token_server: options.text_where(
                token_server,
                is_web_address,
                "write an http or https address, with no login in it",
            ),
            ..Self::default()
        }
    }
}

pub struct Rest {
    config: RestConfig,
    client: Client,
    /// With when to renew it.
    token: tokio::sync::Mutex<Option<(Secret, Instant)>>,
    s3: S3Settings,
    /// What the catalog says of S3, for all its tables.
    properties: HashMap<String, String>,
    shared_files: Files,
    /// Of the tables that come with keys of their own.
    vended: Mutex<HashMap<TableId, Files>>,
}

#[derive(Deserialize)]
struct Settings {
    #[serde(default)]
    defaults: HashMap<String, String>,
    #[serde(default)]
    overrides: HashMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Loaded {
    metadata_location: Option<String>,
    metadata: TableMetadata,
    config: Option<HashMap<String, String>>,
    storage_credentials: Option<Vec<Credential>>,
}

#[derive(Deserialize)]
struct Credential {
    prefix: String,
    config: HashMap<String, String>,
}

struct Reply {
    status: StatusCode,
    body: bytes::Bytes,
}

/// Keys from the catalog win over the file's, and the file's address wins over the catalog's.
fn with_properties(own: &S3Settings, properties: &HashMap<String, String>) -> Result<S3Settings> {
    let text = |name: &str| properties.get(name).cloned();
    let mut settings = own.clone();
    settings.endpoint = settings.endpoint.or(text("s3.endpoint").filter(|address| is_web_address(address)));
    settings.region = settings.region.or(text("client.region")).or(text("s3.region"));
    if properties.contains_key("s3.access-key-id") {
        [settings.access_key, settings.secret_key, settings.session_token] =
            ["s3.access-key-id", "s3.secret-access-key", "s3.session-token"].map(|name| text(name).map(Secret::from));
    }
    settings.encryption = Encryption::from_iceberg(text("s3.sse.type").as_deref(), text("s3.sse.key"))?;
    Ok(settings)
}

impl Rest {
    pub async fn connect(config: &RestConfig, s3: &S3Settings) -> Result<Self> {
        // A redirect could take the secrets in a header or a body to another host.
        let client =
            Client::builder().timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none()).build().or_fatal()?;
        let mut catalog = Self {
            config: RestConfig { prefix: None, ..config.clone() },
            client,
            token: tokio::sync::Mutex::default(),
            s3: s3.clone(),
            properties: HashMap::new(),
            shared_files: Files::default(),
            vended: Mutex::default(),
        };
        let mut url = catalog.url(&["config"])?;
        if let Some(name) = &config.warehouse {
            url.query_pairs_mut().append_pair("warehouse", name);
        }
        let Settings { mut defaults, overrides } =
            catalog.parse("give its settings", catalog.call(Method::GET, url, None).await?)?;
        defaults.extend(config.prefix.clone().map(|prefix| ("prefix".to_owned(), prefix)).into_iter().chain(overrides));
        catalog.shared_files.use_settings(&with_properties(s3, &defaults)?);
        (catalog.config.prefix, catalog.properties) = (defaults.remove("prefix"), defaults);
        Ok(catalog)
    }

    fn url(&self, segments: &[&str]) -> Result<Url> {
        let prefix = self.config.prefix.as_deref().unwrap_or_default().trim_matches('/');
        let mut url = Url::parse(&format!("{}/v1/{prefix}", self.config.uri)).or_fatal()?;
        url.path_segments_mut()
            .map_err(|()| Error::fatal("the catalog's `uri` has no path"))?
            .pop_if_empty()
            .extend(segments);
        Ok(url)
    }

    fn table_url(&self, id: &TableId) -> Result<Url> {
        let TableIdent { namespace, name } = identifier(id);
        self.url(&["namespaces", &namespace.to_url_string(), "tables", &name])
    }

    async fn send(&self, request: RequestBuilder) -> Result<Reply> {
        let reply = async {
            let response = request.send().await?;
            Ok(Reply { status: response.status(), body: response.bytes().await? })
        };
        reply.await.map_err(|cause: reqwest::Error| {
            let message = format!("the catalog at {}: {}", self.config.uri, pipeline_api::root_cause(&cause));
            if cause.is_builder() || message.contains("certificate") {
                Error::fatal(message)
            } else {
                Error::transient(message)
            }
        })
    }

    async fn bearer(&self, renews: bool) -> Result<Option<Secret>> {
        let Some(credential) = self.config.credential.as_ref().map(Secret::expose) else {
            return Ok(self.config.token.clone());
        };
        let mut token = self.token.lock().await;
        if renews || token.as_ref().is_none_or(|(_, due)| Instant::now() >= *due) {
            let (id, secret) = credential.split_once(':').unwrap_or(("", credential));
            let scope = self.config.scope.as_deref().unwrap_or("catalog");
            let form =
                [("grant_type", "client_credentials"), ("client_id", id), ("client_secret", secret), ("scope", scope)];
            let server =
                self.config.token_server.clone().unwrap_or_else(|| format!("{}/v1/oauth/tokens", self.config.uri));
            let form: Vec<_> = form.into_iter().filter(|(_, value)| !value.is_empty()).collect();
            let Reply { status, body } = self.send(self.client.post(&server).form(&form)).await?;
            let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
            let Some(granted) = answer["access_token"].as_str().filter(|_| status.is_success()) else {
                let message =
                    format!("{server} gave no token: {status}. Check `catalog.properties.credential` and `scope`");
                return Err(if may_pass(status) { Error::transient(message) } else { Error::fatal(message) });
            };
            let life = Duration::from_secs(answer["expires_in"].as_u64().unwrap_or(3600).min(86_400));
            *token = Some((granted.to_owned().into(), Instant::now() + life.mul_f32(0.8)));
        }
        Ok(token.as_ref().map(|(token, _)| token.clone()))
    }

    async fn call(&self, method: Method, url: Url, body: Option<&Value>) -> Result<Reply> {
        let mut renews = false;
        loop {
            let mut request = self.client.request(method.clone(), url.clone());
            if self.s3.access_key.is_none()
                && !self.config.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case(DELEGATION))
            {
                request = request.header(DELEGATION, "vended-credentials");
            }
            request =
                self.config.headers.iter().fold(request, |request, (name, value)| request.header(name, value.expose()));
            request =
                self.bearer(renews).await?.iter().fold(request, |request, token| request.bearer_auth(token.expose()));
            let reply = self.send(body.into_iter().fold(request, RequestBuilder::json)).await?;
            if !matches!(reply.status.as_u16(), 401 | 419)
                || self.config.credential.is_none()
                || std::mem::replace(&mut renews, true)
            {
                return Ok(reply);
            }
        }
    }

    fn parse<T: DeserializeOwned>(&self, action: &str, Reply { status, body }: Reply) -> Result<T> {
        let start = format!("the catalog at {} cannot {action}", self.config.uri);
        if status.is_success() {
            // The parser's own message could repeat a key from the reply.
            let foreign = |cause: serde_json::Error| {
                Error::fatal(format!("{start}: its reply is not understood, at column {}", cause.column()))
            };
            return serde_json::from_slice(if body.is_empty() { b"null" } else { &body }).map_err(foreign);
        }
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = match status.as_u16() {
            401 | 419 => format!("{start}: {status}. Check `catalog.properties.token` or `credential`"),
            _ => format!("{start}: {status} {:.300}", answer["error"]["message"].as_str().unwrap_or_default()),
        };
        Err(if may_pass(status) { Error::transient(message) } else { Error::fatal(message) })
    }
}

fn may_pass(status: StatusCode) -> bool {
    (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED) || matches!(status.as_u16(), 408 | 429)
}

#[async_trait]
impl Catalog for Rest {
    async fn load(&self, id: &TableId) -> Result<Option<Table>> {
        let reply = self.call(Method::GET, self.table_url(id)?, None).await?;
        if reply.status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let Loaded { metadata_location, metadata, config, storage_credentials } =
            self.parse(&format!("load {id}"), reply)?;
        let fitting = storage_credentials
            .into_iter()
            .flatten()
            .filter(|given| format!("{}/", metadata.location()).starts_with(&given.prefix));
        let mut own = config.unwrap_or_default();
        own.extend(fitting.max_by_key(|given| given.prefix.len()).into_iter().flat_map(|given| given.config));
        let mut files = self.shared_files.clone();
        if own.keys().any(|name| name.starts_with("s3.") || name == "client.region") {
            files = lock(&self.vended).entry(id.clone()).or_default().clone();
            files.use_settings(&with_properties(&self.s3, &self.properties.clone().into_iter().chain(own).collect())?);
        }
        Table::new(id, metadata, metadata_location, &files).map(Some)
    }

    async fn list(&self, beside: &[TableId]) -> Result<Vec<TableId>> {
        let mut ids = Vec::new();
        for namespace in crate::catalog::namespaces(beside) {
            let url = self.url(&["namespaces", &namespace.join("\u{1f}"), "tables"])?;
            let listed: Value = self.parse("list tables", self.call(Method::GET, url, None).await?)?;
            let names =
                listed["identifiers"].as_array().into_iter().flatten().filter_map(|table| table["name"].as_str());
            ids.extend(names.map(|name| TableId::new(namespace.iter().map(String::as_str).chain([name]))));
        }
        Ok(ids)
    }

    async fn create(&self, id: &TableId, creation: TableCreation) -> Result<()> {
        let (namespace, TableCreation { name, schema, partition_spec, mut properties, format_version, .. }) =
            (identifier(id).namespace, creation);
        properties.insert("format-version".to_owned(), (format_version as u8).to_string());
        let spec = partition_spec.map(|spec| spec.bind(schema.clone())).transpose().or_fatal()?;
        let table = json!({"name": name, "schema": schema, "partition-spec": spec, "properties": properties, "stage-create": false});
        let mut requests = Vec::new();
        for depth in 1..=namespace.len() {
            let found =
                self.call(Method::GET, self.url(&["namespaces", &namespace[..depth].join("\u{1f}")])?, None).await?;
            if found.status == StatusCode::NOT_FOUND {
                requests.push((self.url(&["namespaces"])?, json!({"namespace": namespace[..depth], "properties": {}})));
            }
        }
        requests.push((self.url(&["namespaces", &namespace.to_url_string(), "tables"])?, table));
        for (url, body) in requests {
            let reply = self.call(Method::POST, url, Some(&body)).await?;
            if reply.status != StatusCode::CONFLICT {
                self.parse::<Value>(&format!("create {id}"), reply)?;
            }
        }
        Ok(())
    }

    async fn drop_table(&self, table: &Table) -> Result<Result<(), Mismatch>> {
        // The protocol's default, which some catalogs do not follow.
        let mut url = self.table_url(&table.id)?;
        url.query_pairs_mut().append_pair("purgeRequested", "false");
        let reply = self.call(Method::DELETE, url, None).await?;
        let is_refused = matches!(reply.status.as_u16(), 400 | 403 | 405 | 406 | 501);
        match self.parse::<Value>(&format!("drop {} without a purge", table.id), reply) {
            Err(refusal) if is_refused => Ok(Err(Mismatch::Undroppable(refusal.to_string()))),
            dropped => dropped.map(|_| Ok(())),
        }
    }

    async fn commit(&self, table: &Table, edited: TableMetadataBuildResult) -> Result<bool> {
        let base = table.metadata();
        let requirements = [
            TableRequirement::UuidMatch { uuid: base.uuid() },
            TableRequirement::RefSnapshotIdMatch {
                r#ref: MAIN_BRANCH.to_owned(),
                snapshot_id: base.current_snapshot_id(),
            },
            TableRequirement::CurrentSchemaIdMatch { current_schema_id: base.current_schema_id() },
            TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: base.last_column_id() },
            TableRequirement::DefaultSpecIdMatch { default_spec_id: base.default_partition_spec_id() },
        ];
        let update = |update: &TableUpdate| match update {
            // With the ids that its fields have been given.
            TableUpdate::AddSpec { .. } => {
                json!({"action": "add-spec", "spec": edited.metadata.default_partition_spec()})
            }
            other => json!(other),
        };
        let body = json!({"identifier": identifier(&table.id), "requirements": requirements, "updates": edited.changes.iter().map(update).collect::<Vec<_>>()});
        let reply = self.call(Method::POST, self.table_url(&table.id)?, Some(&body)).await?;
        if reply.status == StatusCode::CONFLICT {
            return Ok(false);
        }
        self.parse::<serde::de::IgnoredAny>(&format!("commit to {}", table.id), reply).map(|_| true)
    }
}
