//! The calls about tables in a Hive metastore.
//!
//! **Invariant.** A table is changed only under its [lock](super::lock), and only as it was read under that lock.
//!
//! **Crashes.** One call moves the pointer. If its reply is lost, the table is read again. Unless that shows the
//! change, it may still be on its way, so the lock is left to count as abandoned.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
use pipeline_api::Result;

use super::client::{HiveClient, Reply, incomplete_reply};
use super::config::HiveConfig;
use super::lock::{TableLock, USER};
use super::record::TableRecord;
use super::thrift::{Struct, Value};
use crate::catalog::metastore::{Entry, Metastore, Name, Parameters, metadata_location};

const ALTER: &str = "alter_table_with_environment_context";
const ICEBERG_FILTER: &str = r#"hive_filter_field_params__table_type like "ICEBERG""#;

/// The numbers that the calls give to their exceptions.
const GET_TABLE_MISSING: i16 = 2;
const GET_DATABASE_MISSING: i16 = 1;
const LIST_DATABASE_MISSING: i16 = 3;
const CREATE_EXISTS: i16 = 1;
const DROP_MISSING: i16 = 1;
const ALTER_INVALID: i16 = 1;

/// Hive tells these two refusals of a change only in words.
const POINTER_MOVED: &str = "The table has been modified";
const COLUMNS_INCOMPATIBLE: &str = "types incompatible with the existing columns";

pub struct HiveMetastore {
    client: Arc<HiveClient>,
}

impl HiveMetastore {
    pub fn new(config: &HiveConfig) -> Self {
        Self { client: Arc::new(HiveClient::new(config)) }
    }

    async fn get(&self, name: &Name) -> Result<Option<TableRecord>> {
        let request = Struct::of([(1, Value::text(&name.database)), (2, Value::text(&name.table))]);
        let reply = self.client.call("get_table_req", Struct::of([(1, Value::Struct(request))])).await?;
        if reply.is_exception(GET_TABLE_MISSING) {
            return Ok(None);
        }
        let table = reply.returned()?.child(1).cloned().ok_or_else(|| incomplete_reply("get_table_req"))?;
        Ok(Some(TableRecord(table)))
    }

    /// Gives a table only if it points at this metadata file.
    async fn get_at(&self, name: &Name, location: &str) -> Result<Option<TableRecord>> {
        Ok(self.get(name).await?.filter(|table| metadata_location(&table.parameters()) == Some(location)))
    }

    async fn swap_locked(&self, lock: &mut TableLock, name: &Name, from: &str, entry: &Entry) -> Result<bool> {
        let Some(current) = self.get_at(name, from).await? else {
            return Ok(false);
        };

        let mut reply = lock.change(ALTER, alteration(name, from, current.with_entry(entry))).await?;
        // Hive compares columns by position, so it refuses most that are dropped or retyped. It takes any columns in
        // place of none. A crash between these two calls leaves the list empty until the next commit.
        if complains_of(&reply, COLUMNS_INCOMPATIBLE) {
            lock.change(ALTER, alteration(name, from, current.without_columns())).await?.checked()?;
            reply = lock.change(ALTER, alteration(name, from, current.with_entry(entry))).await?;
        }

        if complains_of(&reply, POINTER_MOVED) {
            // The metastore repeats a call whose database has failed, so it may have met this very change.
            return Ok(self.get_at(name, &entry.metadata_location).await?.is_some());
        }
        reply.checked().map(|_| true)
    }
}

fn complains_of(reply: &Reply, words: &str) -> bool {
    reply.complaint().is_some_and(|complaint| complaint.contains(words))
}

/// The arguments of a change to a table that points at the file `from`. Hive 2.3.10 and 4 check that too.
fn alteration(name: &Name, from: &str, changed: TableRecord) -> Struct {
    let context = Parameters::from([
        // Otherwise the metastore lists the table's files with each change.
        ("DO_NOT_UPDATE_STATS".to_owned(), "true".to_owned()),
        ("expected_parameter_key".to_owned(), "metadata_location".to_owned()),
        ("expected_parameter_value".to_owned(), from.to_owned()),
    ]);
    Struct::of([
        (1, Value::text(&name.database)),
        (2, Value::text(&name.table)),
        (3, Value::Struct(changed.0)),
        (4, Value::Struct(Struct::of([(1, Value::text_map(&context))]))),
    ])
}

#[async_trait]
impl Metastore for HiveMetastore {
    async fn has_database(&self, database: &str) -> Result<bool> {
        let reply = self.client.call("get_database", Struct::of([(1, Value::text(database))])).await?;
        if reply.is_exception(GET_DATABASE_MISSING) { Ok(false) } else { reply.checked().map(|_| true) }
    }

    async fn create_database(&self, database: &str, folder: &str) -> Result<()> {
        // These are the name, the location and the owner in Hive's `Database`.
        let record = Struct::of([(1, Value::text(database)), (3, Value::text(folder)), (6, Value::text(USER))]);
        let reply = self.client.call("create_database", Struct::of([(1, Value::Struct(record))])).await?;
        if reply.is_exception(CREATE_EXISTS) { Ok(()) } else { reply.checked().map(drop) }
    }

    async fn list(&self, database: &str) -> Result<Vec<String>> {
        let no_limit = Value::short(-1);
        let arguments = Struct::of([(1, Value::text(database)), (2, Value::text(ICEBERG_FILTER)), (3, no_limit)]);
        let reply = self.client.call("get_table_names_by_filter", arguments).await?;
        if reply.is_exception(LIST_DATABASE_MISSING) {
            return Ok(Vec::new());
        }
        let result = reply.checked()?;
        Ok(result.items(0).iter().filter_map(Value::as_text).map(str::to_owned).collect())
    }

    async fn parameters(&self, name: &Name) -> Result<Option<Parameters>> {
        Ok(self.get(name).await?.map(|table| table.parameters()))
    }

    async fn create(&self, name: &Name, entry: &Entry) -> Result<bool> {
        let table = Value::Struct(TableRecord::new(name, entry).0);
        let reply = self.client.call("create_table", Struct::of([(1, table)])).await?;
        if reply.is_exception(CREATE_EXISTS) { Ok(false) } else { reply.checked().map(|_| true) }
    }

    async fn swap(&self, name: &Name, from: &str, entry: &Entry, writing: BoxFuture<'_, Result<()>>) -> Result<bool> {
        writing.await?;
        let mut lock = TableLock::acquire(&self.client, name).await?;
        let is_swapped = match self.swap_locked(&mut lock, name, from, entry).await {
            Ok(is_swapped) => is_swapped,
            Err(error) => match self.get_at(name, &entry.metadata_location).await {
                Ok(Some(_)) => true,
                _ => return Err(error),
            },
        };
        lock.release().await;
        Ok(is_swapped)
    }

    async fn rename(&self, name: &Name, current: &str, to: &Name) -> Result<bool> {
        let mut lock = TableLock::acquire(&self.client, name).await?;
        let Some(table) = self.get_at(name, current).await? else {
            lock.release().await;
            return Ok(false);
        };

        let reply = lock.change(ALTER, alteration(name, current, table.renamed(to))).await?;
        lock.release().await;
        if reply.is_exception(ALTER_INVALID) { Ok(false) } else { reply.checked().map(|_| true) }
    }

    async fn remove(&self, name: &Name) -> Result<()> {
        let deletes_files = Value::flag(false);
        let arguments =
            Struct::of([(1, Value::text(&name.database)), (2, Value::text(&name.table)), (3, deletes_files)]);
        let reply = self.client.call("drop_table", arguments).await?;
        if reply.is_exception(DROP_MISSING) { Ok(()) } else { reply.checked().map(drop) }
    }
}
