//! One event of a change stream.

use mongodb::bson::{RawBsonRef, RawDocument};
use pipeline_api::{Result, TableId};
use uuid::Uuid;

use crate::client::{ClusterTime, bad_reply};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    Insert,
    /// The document has been updated or replaced.
    Update,
    Delete,
    Create,
    /// The collection's options have changed.
    Modify,
    Rename,
    Drop,
    /// The stream ends, because its database has been dropped.
    Invalidate,
    /// Nothing that changes a document or a collection's name, such as a new index.
    Other,
}

impl Operation {
    fn parse(name: &str) -> Self {
        match name {
            "insert" => Self::Insert,
            "update" | "replace" => Self::Update,
            "delete" => Self::Delete,
            "create" => Self::Create,
            "modify" => Self::Modify,
            "rename" => Self::Rename,
            "drop" => Self::Drop,
            "invalidate" => Self::Invalidate,
            _ => Self::Other,
        }
    }

    pub fn is_write(self) -> bool {
        matches!(self, Self::Insert | Self::Update | Self::Delete)
    }
}

pub struct ChangeEvent<'a> {
    pub operation: Operation,
    pub time: ClusterTime,
    /// When it happened by the server's clock, in microseconds since 1970.
    pub wall_time: i64,
    pub collection: Option<TableId>,
    pub uuid: Option<Uuid>,
    pub before: Option<&'a RawDocument>,
    pub after: Option<&'a RawDocument>,
    /// The whole event, for the fields of rare operations.
    pub fields: &'a RawDocument,
}

impl<'a> ChangeEvent<'a> {
    pub fn parse(fields: &'a RawDocument) -> Result<Self> {
        let mut event = Self {
            operation: Operation::Other,
            time: ClusterTime::default(),
            wall_time: 0,
            collection: None,
            uuid: None,
            before: None,
            after: None,
            fields,
        };
        for field in fields {
            let (name, value) = field.map_err(bad_reply)?;
            match (name.as_str(), value) {
                ("operationType", RawBsonRef::String(name)) => event.operation = Operation::parse(name),
                ("clusterTime", RawBsonRef::Timestamp(time)) => event.time = time.into(),
                ("wallTime", RawBsonRef::DateTime(time)) => {
                    event.wall_time = time.timestamp_millis().saturating_mul(1000)
                }
                ("ns", RawBsonRef::Document(namespace)) => event.collection = table_id(namespace),
                ("collectionUUID", RawBsonRef::Binary(uuid)) => event.uuid = Uuid::from_slice(uuid.bytes).ok(),
                ("fullDocumentBeforeChange", RawBsonRef::Document(document)) => event.before = Some(document),
                ("fullDocument", RawBsonRef::Document(document)) => event.after = Some(document),
                _ => {}
            }
        }
        if event.time == ClusterTime::default() || (event.operation.is_write() && event.collection.is_none()) {
            return Err(bad_reply("a change event lacks its time or its collection"));
        }
        Ok(event)
    }

    /// The options of a new collection, or those that have changed.
    pub fn description(&self) -> Result<&'a RawDocument> {
        self.fields.get_document("operationDescription").map_err(bad_reply)
    }

    pub fn earlier_options(&self) -> Result<&'a RawDocument> {
        self.fields
            .get_document("stateBeforeChange")
            .and_then(|state| state.get_document("collectionOptions"))
            .map_err(bad_reply)
    }

    pub fn new_name(&self) -> Result<TableId> {
        self.fields.get_document("to").ok().and_then(table_id).ok_or_else(|| bad_reply("a rename has no new name"))
    }
}

fn table_id(namespace: &RawDocument) -> Option<TableId> {
    Some(TableId::new([namespace.get_str("db").ok()?, namespace.get_str("coll").ok()?]))
}
