//! The requests about tables in a REST catalog.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use iceberg::spec::{TableMetadataBuildResult, TableMetadataBuilder};
use iceberg::{TableCreation, TableIdent};
use pipeline_api::{Code, Error, Result, TableId};
use pipeline_s3::S3Settings;
use reqwest::StatusCode;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use url::Url;
use uuid::Uuid;

use super::client::RestClient;
use super::commit_request::commit_request;
use super::config::RestConfig;
use super::replies::{ConfigReply, LoadReply};
use super::storages::Storages;
use crate::catalog::contract::{Catalog, DropOutcome, finish_edit, name_taken, namespaces, no_swap_of_several};
use crate::catalog::http::Reply;
use crate::catalog::metadata_files::folder_name;
use crate::catalog::pages::Pages;
use crate::error::{OrCode, in_table};
use crate::table::{Table, identifier};

/// This stands between the parts of a namespace in a URL.
const NAMESPACE_SEPARATOR: &str = "\u{1f}";
/// A catalog may write the metadata files of a transaction one after another, and must be done before the timeout.
const MOST_TABLES_PER_TRANSACTION: usize = 25;

pub struct RestCatalog {
    client: Arc<RestClient>,
    storages: Storages,
    /// The catalog lists the commit of several tables among its requests, and has not refused one.
    has_transactions: AtomicBool,
    /// The namespaces that have been seen to exist. Its lock keeps two tables from creating one at once.
    known_namespaces: Mutex<HashSet<Vec<String>>>,
}

impl RestCatalog {
    pub async fn connect(config: &RestConfig, s3: &S3Settings) -> Result<Self> {
        let mut client = RestClient::new(config, s3)?;
        let mut url = client.url(&["config"])?;
        if let Some(name) = &config.warehouse {
            url.query_pairs_mut().append_pair("warehouse", name);
        }
        let reply: ConfigReply = client.parse("give its settings", &client.get(url).await?)?;
        let has_transactions = AtomicBool::new(reply.offers_post("/transactions/commit"));
        if let Some(address) = reply.overrides.get("uri") {
            client.move_to(address);
        }

        // The file's prefix wins over the catalog's default, and loses to its override.
        let mut properties = reply.defaults;
        if let Some(prefix) = &config.prefix {
            properties.insert("prefix".to_owned(), prefix.clone());
        }
        properties.extend(reply.overrides);
        client.prefix = properties.remove("prefix").unwrap_or_default();

        let client = Arc::new(client);
        let storages = Storages::new(client.clone(), s3, config.wants_remote_signing, properties)?;
        Ok(Self { client, storages, has_transactions, known_namespaces: Mutex::default() })
    }

    fn table_url(&self, id: &TableId) -> Result<Url> {
        let TableIdent { namespace, name } = identifier(id);
        self.client.url(&["namespaces", &namespace.to_url_string(), "tables", &name])
    }

    /// The levels of a namespace that do not exist, the outermost first.
    async fn missing_namespaces<'a>(&self, namespace: &'a [String]) -> Result<Vec<&'a [String]>> {
        let mut missing = Vec::new();
        for depth in 1..=namespace.len() {
            let level = &namespace[..depth];
            let url = self.client.url(&["namespaces", &level.join(NAMESPACE_SEPARATOR)])?;
            let reply = self.client.get(url).await?;
            if reply.status == StatusCode::NOT_FOUND {
                missing.push(level);
            } else if let Err(error) = self.client.parse::<IgnoredAny>("look for a namespace", &reply)
                && error.is_transient()
            {
                return Err(error);
            }
        }
        Ok(missing)
    }

    async fn create_namespaces(&self, table: &TableId) -> Result<()> {
        let namespace = identifier(table).namespace.inner();
        let mut known = self.known_namespaces.lock().await;
        if known.contains(&namespace) {
            return Ok(());
        }

        for level in self.missing_namespaces(&namespace).await? {
            let body = json!({"namespace": level, "properties": {}});
            let reply = self.client.post(self.client.url(&["namespaces"])?, &body).await?;
            // Someone else may have created it meanwhile.
            if reply.status != StatusCode::CONFLICT {
                self.client.parse::<IgnoredAny>(&format!("create {table}"), &reply)?;
            }
        }
        known.insert(namespace);
        Ok(())
    }

    /// A new folder for a table, unless its namespace has no location.
    async fn folder_in_namespace(&self, id: &TableId) -> Result<Option<String>> {
        let url = self.client.url(&["namespaces", &identifier(id).namespace.to_url_string()])?;
        let namespace: Value = self.client.parse(&format!("create {id}"), &self.client.get(url).await?)?;
        let name = format!("{}-{}", folder_name(id.name()), Uuid::new_v4().simple());
        Ok(namespace["properties"]["location"]
            .as_str()
            .map(|folder| format!("{}/{name}", folder.trim_end_matches('/'))))
    }

    async fn post_table(&self, id: &TableId, table: &Value) -> Result<Reply> {
        self.create_namespaces(id).await?;
        let url = self.client.url(&["namespaces", &identifier(id).namespace.to_url_string(), "tables"])?;
        self.client.post(url, table).await
    }

    /// Tells what a 409 to the creation of a table means. It is no error if someone else has created the table.
    async fn explain_conflict(&self, id: &TableId, conflict: &Reply) -> Result<()> {
        if self.client.get(self.table_url(id)?).await?.status != StatusCode::NOT_FOUND {
            return Ok(());
        }
        let answer = conflict.json();
        if answer["error"]["type"].as_str().is_some_and(|kind| kind.contains("AlreadyExists")) {
            return Err(name_taken(id));
        }
        let reason = answer["error"]["message"].as_str().unwrap_or_default();
        Err(Error::new(Code::Conflict, format!("the catalog has not created {id}: {reason:.300}")))
    }

    async fn list_namespace(&self, namespace: &[String]) -> Result<Vec<TableId>> {
        let mut ids = Vec::new();
        let mut pages = Pages::default();
        loop {
            let mut url = self.client.url(&["namespaces", &namespace.join(NAMESPACE_SEPARATOR), "tables"])?;
            if let Some(token) = pages.token() {
                url.query_pairs_mut().append_pair("pageToken", token);
            }
            let page: Value = self.client.parse("list tables", &self.client.get(url).await?)?;
            for table in page["identifiers"].as_array().into_iter().flatten() {
                if let Some(name) = table["name"].as_str() {
                    ids.push(TableId::new(namespace.iter().map(String::as_str).chain([name])));
                }
            }
            if !pages.advance(page["next-page-token"].as_str())? {
                return Ok(ids);
            }
        }
    }
}

#[async_trait]
impl Catalog for RestCatalog {
    async fn load(&self, id: &TableId) -> Result<Option<Table>> {
        let url = self.table_url(id)?;
        let reply = self.client.get(url.clone()).await?;
        if reply.status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let loaded: LoadReply = self.client.parse(&format!("load {id}"), &reply)?;
        let storage = self.storages.for_table(id, url, &loaded)?;
        Table::new(id, loaded.metadata, loaded.metadata_location, &storage).map(Some)
    }

    async fn list(&self, beside: &[TableId]) -> Result<Vec<TableId>> {
        let mut ids = Vec::new();
        for namespace in namespaces(beside) {
            ids.extend(self.list_namespace(&namespace).await?);
        }
        Ok(ids)
    }

    async fn create(&self, id: &TableId, creation: TableCreation) -> Result<()> {
        let TableCreation { name, schema, partition_spec, mut properties, format_version, .. } = creation;
        properties.insert("format-version".to_owned(), (format_version as u8).to_string());
        let spec = partition_spec.map(|spec| spec.bind(schema.clone())).transpose().or_code(Code::UnsupportedTable)?;
        let mut table = json!({
            "name": name,
            "schema": schema,
            "partition-spec": spec,
            "properties": properties,
            "stage-create": false,
        });

        let mut reply = self.post_table(id, &table).await?;
        if reply.status == StatusCode::NOT_FOUND {
            // The namespace has been dropped since it was seen.
            self.known_namespaces.lock().await.clear();
            reply = self.post_table(id, &table).await?;
        }
        // Glue chooses no folder itself.
        if is_refused_for(&reply, "location")
            && let Some(folder) = self.folder_in_namespace(id).await?
        {
            table["location"] = folder.into();
            reply = self.post_table(id, &table).await?;
        }
        if reply.status == StatusCode::CONFLICT {
            return self.explain_conflict(id, &reply).await;
        }
        self.client.parse::<IgnoredAny>(&format!("create {id}"), &reply).map(|_| ())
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
        let body = commit_request(table, &edited);
        let reply = self.client.post(self.table_url(&table.id)?, &body).await?;
        // Older catalogs answer so if a commit to another branch has taken the sequence number.
        if reply.status == StatusCode::CONFLICT || is_refused_for(&reply, "older than last sequence number") {
            return Ok(false);
        }
        self.client.parse::<IgnoredAny>(&format!("commit to {}", table.id), &reply)?;
        Ok(true)
    }

    fn most_tables_per_swap(&self) -> usize {
        if self.has_transactions.load(Ordering::Relaxed) { MOST_TABLES_PER_TRANSACTION } else { 1 }
    }

    async fn swap_all(&self, edits: Vec<(&Table, TableMetadataBuilder)>) -> Result<bool> {
        if !self.has_transactions.load(Ordering::Relaxed) {
            return Err(no_swap_of_several());
        }
        let mut changes = Vec::new();
        for (table, edit) in edits {
            let edited = finish_edit(table, edit).map_err(|error| in_table(error, &table.id))?;
            changes.push(commit_request(table, &edited));
        }

        let action = format!("commit to {} tables at once", changes.len());
        let body = json!({"table-changes": changes});
        let reply = self.client.post(self.client.url(&["transactions", "commit"])?, &body).await?;
        match reply.status.as_u16() {
            409 => Ok(false),
            // A table has been dropped or renamed since it was loaded.
            404 if reply.json()["error"]["type"].as_str().is_some_and(|kind| kind.contains("NoSuch")) => Ok(false),
            404 | 405 | 406 | 501 => {
                self.has_transactions.store(false, Ordering::Relaxed);
                Err(no_swap_of_several())
            }
            _ => self.client.parse::<IgnoredAny>(&action, &reply).map(|_| true),
        }
    }
}

/// Whether the catalog has called the request bad, in a message with these words in lower case.
fn is_refused_for(reply: &Reply, words: &str) -> bool {
    let has_words = |message: &str| message.to_lowercase().contains(words);
    reply.status == StatusCode::BAD_REQUEST && reply.json()["error"]["message"].as_str().is_some_and(has_words)
}
