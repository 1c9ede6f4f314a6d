//! Hive's `Table` struct, filled in as Iceberg's Java library does for a table that Hive's own engine is not to read.

use pipeline_api::now_micros;

use super::lock::USER;
use super::thrift::{Struct, Value};
use crate::catalog::metastore::{Column, Entry, Name, Parameters};

/// The fields of `Table`.
const TABLE_NAME: i16 = 1;
const DATABASE: i16 = 2;
const OWNER: i16 = 3;
const CREATED_AT: i16 = 4;
const STORAGE: i16 = 7;
const PARTITION_KEYS: i16 = 8;
const PARAMETERS: i16 = 9;
const TABLE_TYPE: i16 = 12;

/// The fields of `StorageDescriptor`.
const COLUMNS: i16 = 1;
const LOCATION: i16 = 2;
const INPUT_FORMAT: i16 = 3;
const OUTPUT_FORMAT: i16 = 4;
const SERDE: i16 = 7;

/// The fields of `SerDeInfo`.
const SERDE_CLASS: i16 = 2;
const SERDE_PARAMETERS: i16 = 3;

/// The fields of `FieldSchema`.
const COLUMN_NAME: i16 = 1;
const COLUMN_TYPE: i16 = 2;

#[derive(Clone)]
pub struct TableRecord(pub Struct);

impl TableRecord {
    pub fn new(name: &Name, entry: &Entry) -> Self {
        let serde = Struct::of([
            (SERDE_CLASS, Value::text("org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe")),
            (SERDE_PARAMETERS, Value::text_map(&Parameters::new())),
        ]);
        let storage = Struct::of([
            (INPUT_FORMAT, Value::text("org.apache.hadoop.mapred.FileInputFormat")),
            (OUTPUT_FORMAT, Value::text("org.apache.hadoop.mapred.FileOutputFormat")),
            (SERDE, Value::Struct(serde)),
        ]);
        // The metastore neither moves nor deletes the files of an external table. It goes by both of these marks.
        let parameters = Parameters::from([("EXTERNAL".to_owned(), "TRUE".to_owned())]);
        let table = Struct::of([
            (OWNER, Value::text(USER)),
            (CREATED_AT, Value::int((now_micros() / 1_000_000) as i32)),
            (STORAGE, Value::Struct(storage)),
            (PARTITION_KEYS, Value::structs(Vec::new())),
            (PARAMETERS, Value::text_map(&parameters)),
            (TABLE_TYPE, Value::text("EXTERNAL_TABLE")),
        ]);
        Self(table).renamed(name).with_entry(entry)
    }

    pub fn parameters(&self) -> Parameters {
        self.0.text_map(PARAMETERS)
    }

    pub fn renamed(self, name: &Name) -> Self {
        Self(self.0.with(DATABASE, Value::text(&name.database)).with(TABLE_NAME, Value::text(&name.table)))
    }

    pub fn with_entry(&self, entry: &Entry) -> Self {
        let old = self.storage();
        let columns = entry.columns.iter().map(|column| column_record(column, old.items(COLUMNS))).collect();
        let storage = old.with(COLUMNS, Value::structs(columns)).with(LOCATION, Value::text(&entry.folder));
        let parameters = Value::text_map(&entry.parameters(self.parameters()));
        Self(self.0.clone().with(STORAGE, Value::Struct(storage)).with(PARAMETERS, parameters))
    }

    pub fn without_columns(&self) -> Self {
        let storage = self.storage().with(COLUMNS, Value::structs(Vec::new()));
        Self(self.0.clone().with(STORAGE, Value::Struct(storage)))
    }

    fn storage(&self) -> Struct {
        self.0.child(STORAGE).cloned().unwrap_or_default()
    }
}

/// A column that the table has already keeps its comment.
fn column_record(column: &Column, old: &[Value]) -> Struct {
    let same = old.iter().filter_map(Value::as_struct).find(|old| old.text(COLUMN_NAME) == Some(column.name.as_str()));
    let fields = same.cloned().unwrap_or_default();
    fields.with(COLUMN_NAME, Value::text(&column.name)).with(COLUMN_TYPE, Value::text(&column.hive_type))
}
