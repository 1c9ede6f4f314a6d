//! The requests about tables in Glue.
//!
//! **Invariant.** An update names the version of the entry that was seen to point at the loaded file, and Glue refuses
//! it if the entry has changed since.
//!
//! **Crashes.** One request moves the pointer. Glue has none that renames a table, so no table is renamed.

use async_trait::async_trait;
use futures::future::BoxFuture;
use pipeline_api::{Code, Error, Result};
use serde_json::{Value, json};

use super::client::GlueClient;
use super::config::GlueConfig;
use crate::catalog::metastore::{Column, Entry, Metastore, Name, Parameters, is_iceberg, metadata_location};
use crate::catalog::pages::Pages;

const MISSING: &str = "EntityNotFoundException";
const EXISTS: &str = "AlreadyExistsException";
const CHANGED: &str = "ConcurrentModificationException";
/// An update replaces the whole entry, so it repeats these parts, which other programs may have set.
const KEPT_PARTS: [&str; 3] = ["Description", "Owner", "Retention"];

pub struct GlueMetastore {
    client: GlueClient,
    skips_archive: bool,
    takes_any_name: bool,
}

impl GlueMetastore {
    pub fn new(config: &GlueConfig) -> Result<Self> {
        let client = GlueClient::new(config)?;
        Ok(Self { client, skips_archive: config.skips_archive, takes_any_name: config.takes_any_name })
    }

    async fn get(&self, name: &Name) -> Result<Option<Value>> {
        let answer = self.client.call("GetTable", json!({"DatabaseName": name.database, "Name": name.table})).await?;
        if answer.is(MISSING) {
            return Ok(None);
        }
        let table = answer.checked()?.get("Table").cloned();
        table.map(Some).ok_or_else(|| Error::new(Code::BadReply, format!("Glue's reply about {name} has no table")))
    }
}

fn parameters_of(table: &Value) -> Parameters {
    let mut parameters = Parameters::new();
    for (name, value) in table["Parameters"].as_object().into_iter().flatten() {
        if let Some(value) = value.as_str() {
            parameters.insert(name.clone(), value.to_owned());
        }
    }
    parameters
}

/// Makes Glue's `TableInput`. `current` is the table as Glue has it, or null for a new one.
fn table_input(name: &Name, entry: &Entry, current: &Value) -> Value {
    let mut storage = current["StorageDescriptor"].as_object().cloned().unwrap_or_default();
    let old_columns = &current["StorageDescriptor"]["Columns"];
    let columns: Vec<Value> = entry.columns.iter().map(|column| column_input(column, old_columns)).collect();
    storage.insert("Columns".to_owned(), Value::Array(columns));
    storage.insert("Location".to_owned(), Value::from(entry.folder.as_str()));

    let parameters = entry.parameters(parameters_of(current));
    let mut input = json!({
        "Name": name.table,
        "TableType": "EXTERNAL_TABLE",
        "Parameters": parameters,
        "StorageDescriptor": storage,
    });
    for part in KEPT_PARTS {
        if let Some(value) = current.get(part) {
            input[part] = value.clone();
        }
    }
    input
}

/// A column that the table has already keeps its comment.
fn column_input(column: &Column, old_columns: &Value) -> Value {
    let is_optional = !column.is_required;
    let mut input = json!({
        "Name": column.name,
        "Type": column.hive_type,
        "Parameters": {
            "iceberg.field.id": column.field_id.to_string(),
            "iceberg.field.optional": is_optional.to_string(),
            "iceberg.field.current": "true",
        },
    });

    let is_same = |old: &&Value| old["Name"].as_str() == Some(column.name.as_str());
    if let Some(old) = old_columns.as_array().into_iter().flatten().find(is_same)
        && let Some(comment) = old.get("Comment")
    {
        input["Comment"] = comment.clone();
    }
    input
}

#[async_trait]
impl Metastore for GlueMetastore {
    fn takes_any_name(&self) -> bool {
        self.takes_any_name
    }

    async fn has_database(&self, database: &str) -> Result<bool> {
        let answer = self.client.call("GetDatabase", json!({"Name": database})).await?;
        if answer.is(MISSING) { Ok(false) } else { answer.checked().map(|_| true) }
    }

    async fn create_database(&self, database: &str, folder: &str) -> Result<()> {
        let input = json!({"DatabaseInput": {"Name": database, "LocationUri": folder}});
        let answer = self.client.call("CreateDatabase", input).await?;
        if answer.is(EXISTS) { Ok(()) } else { answer.checked().map(drop) }
    }

    async fn list(&self, database: &str) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let mut pages = Pages::default();
        loop {
            let mut input = json!({"DatabaseName": database});
            if let Some(token) = pages.token() {
                input["NextToken"] = Value::from(token);
            }
            let answer = self.client.call("GetTables", input).await?;
            if answer.is(MISSING) {
                return Ok(names);
            }

            let page = answer.checked()?;
            for table in page["TableList"].as_array().into_iter().flatten() {
                if let Some(name) = table["Name"].as_str()
                    && is_iceberg(&parameters_of(table))
                {
                    names.push(name.to_owned());
                }
            }
            if !pages.advance(page["NextToken"].as_str())? {
                return Ok(names);
            }
        }
    }

    async fn parameters(&self, name: &Name) -> Result<Option<Parameters>> {
        Ok(self.get(name).await?.map(|table| parameters_of(&table)))
    }

    async fn create(&self, name: &Name, entry: &Entry) -> Result<bool> {
        let table = table_input(name, entry, &Value::Null);
        let input = json!({"DatabaseName": name.database, "TableInput": table});
        let answer = self.client.call("CreateTable", input).await?;
        if answer.is(EXISTS) { Ok(false) } else { answer.checked().map(|_| true) }
    }

    async fn swap(&self, name: &Name, from: &str, entry: &Entry, writing: BoxFuture<'_, Result<()>>) -> Result<bool> {
        let (found, ()) = tokio::try_join!(self.get(name), writing)?;
        let Some(current) = found.filter(|table| metadata_location(&parameters_of(table)) == Some(from)) else {
            return Ok(false);
        };
        let Some(version) = current["VersionId"].as_str() else {
            let message = format!("Glue gives no `VersionId` for {name}, so a commit could overwrite another");
            return Err(Error::new(Code::BadReply, message));
        };

        let table = table_input(name, entry, &current);
        let input = json!({
            "DatabaseName": name.database,
            "TableInput": table,
            "VersionId": version,
            "SkipArchive": self.skips_archive,
        });
        let answer = self.client.call("UpdateTable", input).await?;
        if answer.is(CHANGED) || answer.is(MISSING) { Ok(false) } else { answer.checked().map(|_| true) }
    }

    async fn remove(&self, name: &Name) -> Result<()> {
        let answer =
            self.client.call("DeleteTable", json!({"DatabaseName": name.database, "Name": name.table})).await?;
        if answer.is(MISSING) { Ok(()) } else { answer.checked().map(drop) }
    }
}
