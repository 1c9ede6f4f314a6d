//! A captured collection, as of the stream's position.

use std::collections::BTreeMap;
use std::sync::Arc;

use mongodb::bson::Document;
use pipeline_api::{LogicalType, TableId, TableSchema};
use pipeline_cdc::CapturedTable;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::catalog::Collection;
use crate::client::ClusterTime;
use crate::config::MongodbConfig;
use crate::declaration::Declaration;
use crate::document::{ID, RowDecoder, RowForm};

/// For each collection that has been renamed, the last name under which the file declares its columns. It keeps those,
/// since a rename must not show the fields that they leave out. One from another database has the name of its copy here.
pub type EarlierNames = BTreeMap<Uuid, TableId>;

/// Checkpoints store this.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Table {
    pub schema: Arc<TableSchema>,
    pub form: RowForm,
    pub uuid: Uuid,
    /// The table is described as of this time, so no event up to it concerns it.
    pub since: ClusterTime,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collation: Option<Document>,
    pub is_append_only: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<TableId>,
    /// The engine has yet to hear that it goes on under that name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_continued: bool,
}

impl Table {
    pub fn new(
        config: &MongodbConfig,
        collection: &Collection,
        since: ClusterTime,
        earlier_names: &EarlierNames,
    ) -> Self {
        let id = &collection.id;
        let earlier_name = collection.uuid.and_then(|uuid| earlier_names.get(&uuid));
        let declared = config.declaration(id).or_else(|| config.declaration(earlier_name?));

        let default = Declaration::default();
        let Declaration { columns, document_column, id_type, .. } = declared.unwrap_or(&default);
        let key = Vec::from_iter(columns.iter().position(|column| column.name == ID));
        Self {
            schema: Arc::new(TableSchema { id: id.clone(), columns: columns.clone(), key }),
            form: RowForm {
                id_type: *id_type,
                document_column: document_column.map(|index| columns[index].id),
                json_mode: config.json_mode,
            },
            uuid: collection.uuid.unwrap_or_default(),
            since,
            collation: collection.collation.clone(),
            is_append_only: config.capture.is_append_only(id),
            renamed_to: None,
            is_continued: false,
        }
    }

    pub fn id(&self) -> &TableId {
        &self.schema.id
    }

    /// The collection that it is, under this name.
    pub fn collection(&self, id: &TableId) -> Collection {
        Collection {
            id: id.clone(),
            uuid: Some(self.uuid),
            is_time_series: false,
            has_images: !self.is_append_only,
            collation: self.collation.clone(),
        }
    }

    pub fn decoder(&self) -> RowDecoder {
        RowDecoder::new(&self.schema, self.form)
    }
}

impl CapturedTable for Table {
    fn schema(&self) -> &Arc<TableSchema> {
        &self.schema
    }

    fn logical_types(&self) -> Vec<Option<LogicalType>> {
        vec![None; self.schema.columns.len()]
    }

    fn identities(&self) -> Vec<u64> {
        let (high, low) = self.uuid.as_u64_pair();
        vec![high ^ low]
    }

    fn awaits_resnapshot(&self) -> bool {
        false
    }

    fn renamed_to(&self) -> Option<&TableId> {
        self.renamed_to.as_ref()
    }

    fn take_is_continued(&mut self) -> bool {
        std::mem::take(&mut self.is_continued)
    }
}
