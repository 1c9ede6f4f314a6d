//! A file `schema/schema-N`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::types::Field;

const BUCKETS: &str = "bucket";
/// These options are the sink's own. Paimon keeps them through the changes that others make.
const LINEAGE: &str = "pipeline.lineage";
const TABLE_ID: &str = "pipeline.table-id";
const COLUMNS: &str = "pipeline.columns";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Schema {
    #[serde(default)]
    pub version: u32,
    pub id: i64,
    pub fields: Vec<Field>,
    /// The fields within ROWs count too.
    pub highest_field_id: i32,
    pub partition_keys: Vec<String>,
    pub primary_keys: Vec<String>,
    pub options: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
    #[serde(default)]
    pub time_millis: i64,
}

impl Schema {
    /// Earlier versions have other defaults for their options.
    pub const VERSION: u32 = 3;

    /// What comes before a table's first schema.
    pub fn blank() -> Self {
        Self {
            version: Self::VERSION,
            id: -1,
            fields: Vec::new(),
            highest_field_id: -1,
            partition_keys: Vec::new(),
            primary_keys: Vec::new(),
            options: BTreeMap::new(),
            comment: None,
            time_millis: 0,
        }
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// The number of buckets in a partition. An append table has -1.
    pub fn buckets(&self) -> i32 {
        self.options.get(BUCKETS).and_then(|buckets| buckets.trim().parse().ok()).unwrap_or(-1)
    }

    pub fn set_buckets(&mut self, buckets: Option<u32>) {
        match buckets {
            Some(buckets) => self.options.insert(BUCKETS.to_owned(), buckets.to_string()),
            None => self.options.remove(BUCKETS),
        };
    }

    /// The lineage of the pipeline that writes the table.
    pub fn lineage(&self) -> Option<Uuid> {
        self.options.get(LINEAGE)?.parse().ok()
    }

    /// What tells the table from another of its name. Paimon itself has no such id.
    pub fn table_id(&self) -> Option<Uuid> {
        self.options.get(TABLE_ID)?.parse().ok()
    }

    /// Makes the table this pipeline's.
    pub fn take_over(&mut self, lineage: Uuid) {
        if self.lineage() != Some(lineage) {
            self.options.remove(COLUMNS);
            self.options.remove(TABLE_ID);
            self.options.insert(LINEAGE.to_owned(), lineage.to_string());
        }
        self.options.entry(TABLE_ID.to_owned()).or_insert_with(|| Uuid::new_v4().to_string());
    }

    /// The id of the field that each of the pipeline's columns has, by the column's id.
    pub fn field_ids(&self) -> BTreeMap<u32, i32> {
        self.options.get(COLUMNS).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn set_field_ids(&mut self, ids: &BTreeMap<u32, i32>) {
        self.options.insert(COLUMNS.to_owned(), serde_json::json!(ids).to_string());
    }
}
