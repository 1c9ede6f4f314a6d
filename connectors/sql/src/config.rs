//! The options that every `sink` block of a SQL database has.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use pipeline_api::{
    Code, Error, KeyHelp, Options, Place, Problem, Result, Shard, TableId, WriterName, lock, read_name_part,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::dialect::Dialect;
use crate::mapping::Mapping;
use crate::records::Records;
use crate::target::TableName;

const HELP: KeyHelp = &[
    (
        "marker.schema",
        "The schema, or on MySQL the database, in which the sink keeps its markers and its staging tables. The default is \
         `pipeline`.",
    ),
    ("marker.id", "Tells this sink's markers from those of another sink of the file that writes to the same database."),
];

/// A `sink` block that has been read from the file.
#[derive(Clone)]
pub struct SqlSinkConfig {
    pub(crate) dialect: Arc<dyn Dialect>,
    pub(crate) place: Place,
    pub(crate) writer_name: WriterName,
    schema: String,
    /// Each table as it was last inspected or started. Rows are screened and rendered for these types.
    pub(crate) mappings: Arc<Mutex<BTreeMap<TableId, Arc<Mapping>>>>,
    /// The targets of the last start.
    names: Arc<Mutex<BTreeSet<TableName>>>,
    /// Tells this process's connections from those of any other.
    pub(crate) instance: Uuid,
    /// The last fence that this process has raised.
    pub(crate) fence: Arc<Mutex<Option<i64>>>,
}

/// The sink's part of a checkpoint. The rest of its state is in the database. Every later release must be able to read this.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub version: u32,
    /// See [`crate::records::WriterRecord::destination`].
    pub destination: String,
    /// The tables that the sink has been given.
    pub tables: Vec<TableId>,
    /// The targets hold later changes than the checkpoint.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_rewound: bool,
}

impl State {
    pub const VERSION: u32 = 1;

    pub fn read(saved: &Value) -> Result<Self> {
        match Option::<Self>::deserialize(saved)? {
            Some(state) if state.version > Self::VERSION => {
                Err(Error::new(Code::StateTooNew, "a newer release has written the sink's state"))
            }
            state => Ok(state.unwrap_or_default()),
        }
    }
}

impl SqlSinkConfig {
    /// Reads the keys that the dialect has not, and reports their problems to `options`.
    pub fn read(options: &mut Options, pipeline: &str, dialect: Arc<dyn Dialect>) -> Self {
        options.explain(HELP);
        let writer_name = WriterName::read(options, pipeline, ' ');
        let schema = read_name_part(options, "marker.schema");
        Self {
            dialect,
            place: options.place("type"),
            writer_name,
            schema: schema.unwrap_or_else(|| "pipeline".to_owned()),
            mappings: Arc::default(),
            names: Arc::default(),
            instance: Uuid::new_v4(),
            fence: Arc::default(),
        }
    }

    pub(crate) fn of_shard(&self, shard: Shard) -> Self {
        let writer_name = self.writer_name.for_shard(shard);
        Self { writer_name, mappings: Arc::default(), names: Arc::default(), fence: Arc::default(), ..self.clone() }
    }

    /// The name under which this sink has its marker and owns its targets.
    pub(crate) fn writer(&self) -> String {
        self.writer_name.to_string()
    }

    pub(crate) fn records(&self) -> Records<'_> {
        Records { dialect: &*self.dialect, schema: &self.schema }
    }

    pub(crate) fn stage_name(&self, name: &str) -> TableName {
        TableName::new(&self.schema, name)
    }

    /// The last two parts of a table's id are its target's schema and name.
    pub(crate) fn target_name(&self, id: &TableId) -> Result<TableName, Problem> {
        match id.namespace().last().map(String::as_str).or(self.dialect.default_schema()) {
            Some(schema) => Ok(TableName::new(schema, id.name())),
            None => {
                Err(Problem::error(format!("the id {id} names no database for its table in {}", self.dialect.server()))
                    .with_code(Code::UnsupportedTable)
                    .of_table(id)
                    .fix(format!("give the table an id such as `reports.{id}`, in its own block or with a `route`")))
            }
        }
    }

    /// Says where an error of a target has happened.
    pub(crate) fn within(&self, error: Error, id: &TableId, name: &TableName) -> Error {
        let is_placed = error.table().is_some() && error.code() == Code::BadValue;
        if is_placed || error.is_transient() {
            error
        } else {
            error.within(format!("the sink's table {name}")).of_table(id)
        }
    }

    pub(crate) fn mapping(&self, id: &TableId) -> Option<Arc<Mapping>> {
        lock(&self.mappings).get(id).cloned()
    }

    pub(crate) fn remember(&self, id: &TableId, mapping: Arc<Mapping>) {
        lock(&self.mappings).insert(id.clone(), mapping);
    }

    pub(crate) fn remember_names(&self, names: &[TableName]) {
        *lock(&self.names) = names.iter().cloned().collect();
    }

    pub(crate) fn writes(&self, name: &TableName) -> bool {
        lock(&self.names).contains(name)
    }
}
