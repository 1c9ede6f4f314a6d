//! The requests about tables in a REST catalog.
//!
//! A commit can assert the table's snapshot and schema, but no property. A commit that only sets the marker may
//! therefore land after a later one of its kind, which `TableState::has_rows_of` allows for.

use std::collections::HashMap;
use std::sync::Mutex;

use async_trait::async_trait;
use iceberg::spec::{MAIN_BRANCH, TableMetadata, TableMetadataBuildResult};
use iceberg::{TableCreation, TableIdent, TableRequirement, TableUpdate};
use pipeline_api::{Code, Result, Secret, TableId, lock};
use pipeline_s3::{Encryption, S3Settings, is_web_address};
use reqwest::StatusCode;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use url::Url;

use super::client::RestClient;
use super::config::RestConfig;
use crate::catalog::contract::{Catalog, DropOutcome, namespaces};
use crate::error::OrCode;
use crate::storage::TableStorage;
use crate::table::{Table, identifier, rebuild};

/// This stands between the parts of a namespace in a URL.
const NAMESPACE_SEPARATOR: &str = "\u{1f}";

type Properties = HashMap<String, String>;

pub struct RestCatalog {
    client: RestClient,
    /// What the pipeline file says about S3.
    s3: S3Settings,
    /// What the catalog says for all its tables.
    properties: Properties,
    shared_storage: TableStorage,
    /// The storage of each table that comes with S3 settings of its own.
    own_storage: Mutex<HashMap<TableId, TableStorage>>,
}

#[derive(Deserialize)]
struct ConfigReply {
    #[serde(default)]
    defaults: Properties,
    #[serde(default)]
    overrides: Properties,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct LoadReply {
    metadata_location: Option<String>,
    metadata: TableMetadata,
    config: Option<Properties>,
    storage_credentials: Option<Vec<StorageCredential>>,
}

#[derive(Deserialize)]
struct StorageCredential {
    prefix: String,
    config: Properties,
}

impl LoadReply {
    /// The table's own settings, with the credential whose prefix fits its folder most closely.
    fn properties(&self) -> Properties {
        let mut properties = self.config.clone().unwrap_or_default();
        let folder = format!("{}/", self.metadata.location());
        let fitting = self.storage_credentials.iter().flatten().filter(|given| folder.starts_with(&given.prefix));
        if let Some(credential) = fitting.max_by_key(|given| given.prefix.len()) {
            properties.extend(credential.config.clone());
        }
        properties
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
    settings.encryption = Encryption::from_iceberg(text("s3.sse.type").as_deref(), text("s3.sse.key"))?;
    Ok(settings)
}

impl RestCatalog {
    pub async fn connect(config: &RestConfig, s3: &S3Settings) -> Result<Self> {
        let mut client = RestClient::new(config, s3)?;
        let mut url = client.url(&["config"])?;
        if let Some(name) = &config.warehouse {
            url.query_pairs_mut().append_pair("warehouse", name);
        }
        let reply: ConfigReply = client.parse("give its settings", &client.get(url).await?)?;

        // The file's prefix wins over the catalog's default, and loses to its override.
        let mut properties = reply.defaults;
        if let Some(prefix) = &config.prefix {
            properties.insert("prefix".to_owned(), prefix.clone());
        }
        properties.extend(reply.overrides);
        client.prefix = properties.remove("prefix").unwrap_or_default();

        let shared_storage = TableStorage::new(&merge_s3_settings(s3, &properties)?);
        Ok(Self { client, s3: s3.clone(), properties, shared_storage, own_storage: Mutex::default() })
    }

    fn table_url(&self, id: &TableId) -> Result<Url> {
        let TableIdent { namespace, name } = identifier(id);
        self.client.url(&["namespaces", &namespace.to_url_string(), "tables", &name])
    }

    /// A table with settings of its own keeps one storage, so that files which are open get its new keys too.
    fn storage_for(&self, id: &TableId, own: Properties) -> Result<TableStorage> {
        if !own.keys().any(|name| name.starts_with("s3.") || name == "client.region") {
            return Ok(self.shared_storage.clone());
        }

        let mut properties = self.properties.clone();
        properties.extend(own);
        let storage = lock(&self.own_storage).entry(id.clone()).or_default().clone();
        storage.use_settings(&merge_s3_settings(&self.s3, &properties)?);
        Ok(storage)
    }

    /// The levels of a namespace that do not exist, the outermost first.
    async fn missing_namespaces<'a>(&self, namespace: &'a [String]) -> Result<Vec<&'a [String]>> {
        let mut missing = Vec::new();
        for depth in 1..=namespace.len() {
            let level = &namespace[..depth];
            let url = self.client.url(&["namespaces", &level.join(NAMESPACE_SEPARATOR)])?;
            if self.client.get(url).await?.status == StatusCode::NOT_FOUND {
                missing.push(level);
            }
        }
        Ok(missing)
    }

    async fn create_namespaces(&self, table: &TableId) -> Result<()> {
        for level in self.missing_namespaces(&identifier(table).namespace).await? {
            self.post_creation(table, &["namespaces"], &json!({"namespace": level, "properties": {}})).await?;
        }
        Ok(())
    }

    /// Creates a table, or a namespace for it, unless someone else has done so meanwhile.
    async fn post_creation(&self, id: &TableId, segments: &[&str], body: &Value) -> Result<()> {
        let reply = self.client.post(self.client.url(segments)?, body).await?;
        if reply.status != StatusCode::CONFLICT {
            self.client.parse::<Value>(&format!("create {id}"), &reply)?;
        }
        Ok(())
    }
}

#[async_trait]
impl Catalog for RestCatalog {
    async fn load(&self, id: &TableId) -> Result<Option<Table>> {
        let reply = self.client.get(self.table_url(id)?).await?;
        if reply.status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let loaded: LoadReply = self.client.parse(&format!("load {id}"), &reply)?;
        let storage = self.storage_for(id, loaded.properties())?;
        Table::new(id, loaded.metadata, loaded.metadata_location, &storage).map(Some)
    }

    async fn list(&self, beside: &[TableId]) -> Result<Vec<TableId>> {
        let mut ids = Vec::new();
        for namespace in namespaces(beside) {
            let url = self.client.url(&["namespaces", &namespace.join(NAMESPACE_SEPARATOR), "tables"])?;
            let listed: Value = self.client.parse("list tables", &self.client.get(url).await?)?;
            for table in listed["identifiers"].as_array().into_iter().flatten() {
                if let Some(name) = table["name"].as_str() {
                    ids.push(TableId::new(namespace.iter().map(String::as_str).chain([name])));
                }
            }
        }
        Ok(ids)
    }

    async fn create(&self, id: &TableId, creation: TableCreation) -> Result<()> {
        let TableCreation { name, schema, partition_spec, mut properties, format_version, .. } = creation;
        properties.insert("format-version".to_owned(), (format_version as u8).to_string());
        let spec = partition_spec.map(|spec| spec.bind(schema.clone())).transpose().or_code(Code::UnsupportedTable)?;
        let table = json!({
            "name": name,
            "schema": schema,
            "partition-spec": spec,
            "properties": properties,
            "stage-create": false,
        });

        self.create_namespaces(id).await?;
        self.post_creation(id, &["namespaces", &identifier(id).namespace.to_url_string(), "tables"], &table).await
    }

    async fn rename(&self, table: &Table, to: &TableId) -> Result<bool> {
        self.create_namespaces(to).await?;
        let body = json!({"source": identifier(&table.id), "destination": identifier(to)});
        let reply = self.client.post(self.client.url(&["tables", "rename"])?, &body).await?;
        if matches!(reply.status.as_u16(), 400 | 403 | 404 | 405 | 406 | 409 | 501) {
            tracing::debug!("the catalog has not renamed {}: {}", table.id, reply.status);
            return Ok(false);
        }
        self.client.parse::<IgnoredAny>(&format!("rename {}", table.id), &reply).map(|_| true)
    }

    async fn drop_table(&self, table: &Table) -> Result<DropOutcome> {
        let mut url = self.table_url(&table.id)?;
        // This is the protocol's default, which some catalogs do not follow.
        url.query_pairs_mut().append_pair("purgeRequested", "false");
        let reply = self.client.delete(url).await?;

        let is_refused = matches!(reply.status.as_u16(), 400 | 403 | 405 | 406 | 501);
        match self.client.parse::<Value>(&format!("drop {} without a purge", table.id), &reply) {
            Ok(_) => Ok(DropOutcome::Dropped),
            Err(error) if is_refused => Ok(DropOutcome::Refused(error.to_string())),
            Err(error) => Err(error),
        }
    }

    async fn commit(&self, table: &Table, edited: TableMetadataBuildResult) -> Result<bool> {
        let body = json!({
            "identifier": identifier(&table.id),
            "requirements": requirements(table.stored_metadata()),
            "updates": updates(&edited),
        });
        let reply = self.client.post(self.table_url(&table.id)?, &body).await?;
        if reply.status == StatusCode::CONFLICT {
            return Ok(false);
        }
        self.client.parse::<IgnoredAny>(&format!("commit to {}", table.id), &reply)?;
        Ok(true)
    }
}

/// Asserts that the table is still as it was loaded.
fn requirements(base: &TableMetadata) -> Vec<TableRequirement> {
    let rebuild_head = base.snapshot_for_ref(rebuild::BRANCH).map(|snapshot| snapshot.snapshot_id());
    vec![
        TableRequirement::UuidMatch { uuid: base.uuid() },
        TableRequirement::RefSnapshotIdMatch { r#ref: MAIN_BRANCH.to_owned(), snapshot_id: base.current_snapshot_id() },
        TableRequirement::RefSnapshotIdMatch { r#ref: rebuild::BRANCH.to_owned(), snapshot_id: rebuild_head },
        TableRequirement::CurrentSchemaIdMatch { current_schema_id: base.current_schema_id() },
        TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: base.last_column_id() },
        TableRequirement::DefaultSpecIdMatch { default_spec_id: base.default_partition_spec_id() },
    ]
}

fn updates(edited: &TableMetadataBuildResult) -> Vec<Value> {
    let to_json = |update: &TableUpdate| match update {
        // The spec is sent with the ids that its fields have been given.
        TableUpdate::AddSpec { .. } => {
            json!({"action": "add-spec", "spec": edited.metadata.default_partition_spec()})
        }
        other => json!(other),
    };
    edited.changes.iter().map(to_json).collect()
}
