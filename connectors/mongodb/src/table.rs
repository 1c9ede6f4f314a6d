//! A captured collection, as of the stream's position.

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
    /// An earlier name under which the file declares its columns. A rename must not show the fields that those leave out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declared_as: Option<TableId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<TableId>,
    /// The engine has yet to hear that it goes on under that name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_continued: bool,
}

impl Table {
    /// `former` is the same collection as it was captured before, perhaps under another name.
    pub fn new(config: &MongodbConfig, collection: &Collection, since: ClusterTime, former: Option<&Self>) -> Self {
        let id = &collection.id;
        let former_names = former.into_iter().flat_map(|former| [Some(&former.schema.id), former.declared_as.as_ref()]);
        let mut names = [Some(id)].into_iter().chain(former_names).flatten();
        let declared = names.find_map(|name| Some((name, config.declaration(name)?)));

        let default = Declaration::default();
        let Declaration { columns, document_column, id_type, .. } = declared.map_or(&default, |(_, found)| found);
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
            declared_as: declared.map(|(name, _)| name.clone()).filter(|name| name != id),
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

    /// The same table with the columns that the file gives it now.
    pub fn as_declared(&self, config: &MongodbConfig) -> Self {
        Self::new(config, &self.collection(self.id()), self.since, Some(self))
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
