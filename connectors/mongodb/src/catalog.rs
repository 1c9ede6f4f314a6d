//! The server's collections.

use std::collections::BTreeMap;

use mongodb::bson::{Document, RawDocument, doc};
use pipeline_api::{Code, Error, Problem, Result, TableId};
use uuid::Uuid;

use crate::client::{ClusterTime, Connection, Cursor, bad_reply};
use crate::config::MongodbConfig;
use crate::table::EarlierNames;

/// A change stream shows nothing of these.
const INTERNAL_DATABASES: &[&str] = &["admin", "config", "local"];
const LISTING_ATTEMPTS: usize = 10;

#[derive(Debug, Clone, PartialEq)]
pub struct Collection {
    pub id: TableId,
    /// This stays through a rename within a database. Views and time series have none.
    pub uuid: Option<Uuid>,
    pub is_time_series: bool,
    pub has_images: bool,
    /// How its `_id`s are compared, if not byte by byte.
    pub collation: Option<Document>,
}

impl Collection {
    /// `options` are those of the command `create`.
    pub fn new(id: TableId, uuid: Option<Uuid>, options: &RawDocument) -> Self {
        Self {
            id,
            uuid,
            is_time_series: options.get_document("timeseries").is_ok(),
            has_images: images_setting(options) == Some(true),
            collation: options.get_document("collation").ok().and_then(|collation| collation.try_into().ok()),
        }
    }

    /// What keeps it from being captured.
    pub fn obstacle(&self, config: &MongodbConfig, earlier_names: &EarlierNames) -> Option<Problem> {
        let id = &self.id;
        let earlier_name = self.uuid.and_then(|uuid| earlier_names.get(&uuid));
        if earlier_name.is_some_and(is_being_moved) && config.lacks_declaration(id) {
            let message = format!("{id} has come from another database, where its `columns` may have left fields out");
            return Some(Problem::error(message).fix(format!("give it a block in `tables`, with `name: {id}`")));
        }
        if self.is_time_series {
            let problem = Problem::error(format!("{id} is a time series, whose changes MongoDB does not stream"));
            return Some(problem.with_code(Code::UnsupportedTable).fix("add it to `tables.exclude`"));
        }
        (!self.has_images && !config.capture.is_append_only(id)).then(|| {
            Problem::error(format!("{id} keeps no pre- and post-images, so its updates cannot be captured exactly"))
                .with_code(Code::ServerSetting)
                .fix(images_command(id))
        })
    }
}

/// MongoDB renames into another database by a copy under such a name. The stream does not tell what it is a copy of.
pub fn is_being_moved(id: &TableId) -> bool {
    id.name().starts_with("tmp") && id.name().ends_with(".renameCollection")
}

/// Whether these options turn images on or off, if they do either.
pub fn images_setting(options: &RawDocument) -> Option<bool> {
    options.get_document("changeStreamPreAndPostImages").ok()?.get_bool("enabled").ok()
}

/// The line for mongosh that turns a collection's images on.
pub fn images_command(id: &TableId) -> String {
    let database = serde_json::Value::from(database_of(id));
    let name = serde_json::Value::from(id.name());
    format!(
        "db.getSiblingDB({database}).runCommand({{collMod: {name}, changeStreamPreAndPostImages: {{enabled: true}}}})"
    )
}

pub fn database_of(id: &TableId) -> &str {
    id.namespace().last().map_or("", String::as_str)
}

/// Whether the server keeps this collection for itself, or builds it only to give it another name.
pub fn is_internal(id: &TableId) -> bool {
    let name = id.name();
    let is_working_copy = name.starts_with("tmp.agg_out.")
        || (name.starts_with("tmp") && (name.ends_with(".renameCollection") || name.contains(".convertToCapped.")));
    name.starts_with("system.") || is_working_copy || INTERNAL_DATABASES.contains(&database_of(id))
}

/// The selected collections as they were at one time.
pub struct Catalog {
    pub time: ClusterTime,
    pub collections: BTreeMap<TableId, Collection>,
}

impl Catalog {
    /// A listing has no time of its own, so this takes one between two listings that agree.
    pub async fn read(connection: &Connection, config: &MongodbConfig) -> Result<Self> {
        let selected = async || -> Result<BTreeMap<TableId, Collection>> {
            let all = list(connection, config).await?.into_iter();
            Ok(all.filter(|found| config.capture.takes(&found.id)).map(|found| (found.id.clone(), found)).collect())
        };
        let mut earlier = selected().await?;
        for _ in 0..LISTING_ATTEMPTS {
            let time = connection.head().await?;
            let collections = selected().await?;
            if collections == earlier {
                return Ok(Self { time, collections });
            }
            earlier = collections;
        }
        Err(Error::new(Code::Busy, format!("{}: its collections keep changing", connection.name())))
    }
}

/// The one database that the file names, in the server's letter case, if it names only one.
pub async fn only_database(connection: &Connection, config: &MongodbConfig) -> Result<Option<String>> {
    let Some(named) = config.only_database() else { return Ok(None) };
    let found = databases(connection).await?.into_iter().find(|name| name.eq_ignore_ascii_case(named));
    Ok(Some(found.unwrap_or_else(|| named.to_owned())))
}

async fn databases(connection: &Connection) -> Result<Vec<String>> {
    let reply = connection.run("admin", doc! { "listDatabases": 1, "nameOnly": true }).await?;
    let entries = reply.get_array("databases").map_err(bad_reply)?.into_iter().flatten();
    let names = entries.filter_map(|entry| entry.as_document()?.get_str("name").ok());
    Ok(names.filter(|name| !INTERNAL_DATABASES.contains(name)).map(str::to_owned).collect())
}

/// Every collection of the databases that the file may select from. Views are left out.
pub async fn list(connection: &Connection, config: &MongodbConfig) -> Result<Vec<Collection>> {
    let databases = match only_database(connection, config).await? {
        Some(database) => vec![database],
        None => databases(connection).await?,
    };
    let mut collections = Vec::new();
    for database in databases {
        let command = doc! { "listCollections": 1, "filter": { "type": { "$ne": "view" } } };
        for entry in Cursor::read_all(connection, &database, command).await? {
            let id = TableId::new([database.as_str(), entry.get_str("name").map_err(bad_reply)?]);
            let uuid = entry.get_document("info").and_then(|info| info.get_binary("uuid")).ok();
            let uuid = uuid.and_then(|uuid| Uuid::from_slice(uuid.bytes).ok());
            if !is_internal(&id) {
                collections.push(Collection::new(id, uuid, entry.get_document("options").map_err(bad_reply)?));
            }
        }
    }
    // The server lists them in no fixed order.
    collections.sort_by(|left, right| left.id.cmp(&right.id));
    Ok(collections)
}

/// The count comes from the collection's metadata, so it costs nothing.
pub async fn estimated_rows(connection: &Connection, id: &TableId) -> Result<u64> {
    let reply =
        connection.run(database_of(id), doc! { "count": id.name() }).await.map_err(|error| error.of_table(id))?;
    let count = reply.get_i64("n").or_else(|_| reply.get_i32("n").map(i64::from)).map_err(bad_reply)?;
    Ok(count.try_into().unwrap_or(0))
}
