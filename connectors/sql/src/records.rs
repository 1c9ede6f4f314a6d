//! The sink's own two tables. They change in the same transactions as the targets, so they always tell how those stand.
//!
//! - `markers` has a row for each writer, with its fence and its last marker.
//! - `tables` has a row for each target, with its [`TableRecord`].
//!
//! Every later release must be able to read both.

use std::collections::BTreeMap;

use pipeline_api::{Code, Error, Marker, Result, Sweep, TableId};
use pipeline_tables::SweepState;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_128;

use crate::dialect::{Connection, Dialect, Row};
use crate::mapping::Layout;
use crate::target::{NewColumn, NewKey, NewTable, TableName, Target};

const VERSION: u32 = 1;

/// What the sink knows of one target.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableRecord {
    version: u32,
    pub id: TableId,
    pub name: TableName,
    pub writer: String,
    pub lineage: Uuid,
    /// It is absent until the target has been altered for the first time.
    layout: Option<Layout>,
    /// The change that is being made. On MySQL, a crash may leave it made while `layout` does not say so.
    pub intent: Option<Intent>,
    pub origins: Vec<Origin>,
    /// By column id, the text of the value that the target's rows are to get in a column which it still lacks.
    pub fills: BTreeMap<u32, String>,
    pub pending: Option<Pending>,
    /// The target was not empty at the last commit.
    pub has_rows: bool,
    /// The source has dropped the table, and the next start drops the target.
    pub is_dropped: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    /// The [`shape`] of the target before the change.
    pub shape: String,
    pub layout: Layout,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub id: TableId,
    pub sweep: SweepState,
    /// A re-snapshot is under way, and the changes up to this number came before it.
    pub mark: Option<i64>,
}

/// What has been committed of a table and is not published yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pending {
    /// The target has the source's log up to this time, in microseconds since 1970.
    pub since: i64,
    pub stage: Option<Stage>,
    /// The number of the last change.
    pub last_seq: i64,
    pub cuts: Vec<Cut>,
    /// The changes are not whole before the snapshots have ended.
    pub awaits_copy: bool,
    /// The changes are all from the log, so the source's constraints have held after each.
    pub is_history: bool,
    /// Some key may have several changes.
    pub has_repeats: bool,
    pub has_moves: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    /// The id and the type of each column.
    pub columns: Vec<(u32, String)>,
}

/// Removes the rows that the sweep takes, unless they have had a change with a number above `after`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub sweep: Sweep,
    pub after: i64,
}

/// A text that differs after every change of columns or keys that cannot safely be made twice.
pub fn shape(target: &Target) -> String {
    let columns = target.columns.iter().map(|column| (&column.name, &column.ty.declaration, column.is_nullable));
    let key = target.primary_key().map(|key| &key.columns);
    serde_json::json!([Vec::from_iter(columns), key]).to_string()
}

impl TableRecord {
    pub fn new(id: &TableId, name: &TableName, writer: &str, lineage: Uuid) -> Self {
        Self {
            version: VERSION,
            id: id.clone(),
            name: name.clone(),
            writer: writer.to_owned(),
            lineage,
            layout: None,
            intent: None,
            origins: Vec::new(),
            fills: BTreeMap::new(),
            pending: None,
            has_rows: false,
            is_dropped: false,
        }
    }

    /// The layout that the target has now.
    pub fn layout(&self, target: &Target) -> Option<&Layout> {
        match &self.intent {
            Some(intent) if intent.shape != shape(target) => Some(&intent.layout),
            _ => self.layout.as_ref(),
        }
    }

    pub fn set_layout(&mut self, layout: Option<Layout>) {
        self.layout = layout;
        self.intent = None;
    }

    pub fn stage(&self) -> Option<&Stage> {
        self.pending.as_ref()?.stage.as_ref()
    }
}

/// A row of `markers`.
#[derive(Debug, Clone)]
pub struct WriterRecord {
    pub writer: String,
    /// It is chosen when the row is made, and so tells this destination from any other.
    pub destination: String,
    /// Each connection of a run raises it, and only the last one can commit.
    pub fence: i64,
    /// The process that has raised it last.
    pub instance: String,
    pub marker: Option<Marker>,
}

#[derive(Clone, Copy)]
pub struct Records<'a> {
    pub dialect: &'a dyn Dialect,
    pub schema: &'a str,
}

/// A name of any length and letter case, as a key that each database compares exactly.
fn digest(name: &impl Serialize) -> String {
    format!("{:032x}", xxh3_128(serde_json::json!(name).to_string().as_bytes()))
}

impl Records<'_> {
    pub fn names(&self) -> [TableName; 2] {
        ["markers", "tables"].map(|name| TableName::new(self.schema, name))
    }

    fn markers(&self) -> String {
        self.dialect.table(&self.names()[0])
    }

    fn tables(&self) -> String {
        self.dialect.table(&self.names()[1])
    }

    pub async fn exist(&self, connection: &mut dyn Connection) -> Result<bool> {
        Ok(connection.describe(&self.names()).await?.len() == 2)
    }

    pub async fn create(&self, connection: &mut dyn Connection) -> Result<()> {
        let text = self.dialect.long_text();
        let columns: [&[(&str, &str)]; 2] = [
            &[
                ("id", "char(32)"),
                ("writer", text),
                ("destination", "char(36)"),
                ("fence", "bigint"),
                ("instance", "char(36)"),
                ("marker", text),
            ],
            &[("id", "char(32)"), ("record", text)],
        ];
        let existing = connection.describe(&self.names()).await?;
        for (name, columns) in self.names().into_iter().zip(columns).filter(|(name, _)| !existing.contains_key(name)) {
            let column = |(name, ty): &(&str, &str)| NewColumn {
                name: (*name).to_owned(),
                declaration: (*ty).to_owned(),
                is_nullable: *name == "marker",
            };
            let table = NewTable {
                name,
                columns: columns.iter().map(column).collect(),
                key: NewKey::Primary(vec!["id".to_owned()]),
            };
            connection.create_table(&table).await?;
        }
        Ok(())
    }

    pub async fn writers(&self, connection: &mut dyn Connection) -> Result<Vec<WriterRecord>> {
        let rows = connection
            .query(&format!("SELECT writer, destination, fence, instance, marker FROM {}", self.markers()))
            .await?;
        let read = |row: Row| {
            let Ok([Some(writer), Some(destination), Some(fence), Some(instance), marker]) = <[_; 5]>::try_from(row)
            else {
                return Err(self.damaged(0));
            };
            let marker = marker.map(|marker| Marker::decode(marker.as_bytes())).transpose()?;
            Ok(WriterRecord {
                writer,
                destination,
                fence: fence.parse().map_err(|_| self.damaged(0))?,
                instance,
                marker,
            })
        };
        rows.into_iter().map(read).collect()
    }

    pub async fn writer(&self, connection: &mut dyn Connection, writer: &str) -> Result<Option<WriterRecord>> {
        Ok(self.writers(connection).await?.into_iter().find(|record| record.writer == writer))
    }

    /// Returns the writer's row as it then is.
    pub async fn raise_fence(
        &self,
        connection: &mut dyn Connection,
        writer: &str,
        instance: Uuid,
    ) -> Result<WriterRecord> {
        let markers = self.markers();
        let id = digest(&writer);
        let raise = format!("UPDATE {markers} SET fence = fence + 1, instance = '{instance}' WHERE id = '{id}'");
        if connection.execute(&raise).await? == 0 {
            let values = format!("'{id}', {}, '{}', 1, '{instance}'", self.dialect.literal(writer), Uuid::new_v4());
            connection
                .execute(&format!("INSERT INTO {markers} (id, writer, destination, fence, instance) VALUES ({values})"))
                .await?;
        }
        self.writer(connection, writer).await?.ok_or_else(|| self.damaged(0))
    }

    /// This is the last statement of each transaction. It fails if another connection has raised the fence.
    pub async fn pass_fence(
        &self,
        connection: &mut dyn Connection,
        own: &WriterRecord,
        marker: Option<&Marker>,
    ) -> Result<()> {
        let markers = self.markers();
        let is_own = format!("id = '{}' AND fence = {}", digest(&own.writer), own.fence);
        if let Some(marker) = marker {
            let set =
                format!("UPDATE {markers} SET marker = {} WHERE {is_own}", self.dialect.literal(&marker.encode()));
            if connection.execute(&set).await? > 0 {
                return Ok(());
            }
        }
        if connection.query(&format!("SELECT 1 FROM {markers} WHERE {is_own} FOR UPDATE")).await?.is_empty() {
            return Err(self.fenced());
        }
        Ok(())
    }

    pub fn fenced(&self) -> Error {
        Error::new(
            Code::Fenced,
            format!("another instance of this pipeline has taken over {}, so this one stops", self.dialect.server()),
        )
    }

    /// The records of all writers.
    pub async fn tables_by_name(&self, connection: &mut dyn Connection) -> Result<BTreeMap<TableName, TableRecord>> {
        self.tables_where(connection, "1 = 1").await
    }

    pub async fn table(&self, connection: &mut dyn Connection, name: &TableName) -> Result<Option<TableRecord>> {
        Ok(self.tables_where(connection, &format!("id = '{}'", digest(name))).await?.remove(name))
    }

    async fn tables_where(
        &self,
        connection: &mut dyn Connection,
        condition: &str,
    ) -> Result<BTreeMap<TableName, TableRecord>> {
        let mut records = BTreeMap::new();
        for row in connection.query(&format!("SELECT record FROM {} WHERE {condition}", self.tables())).await? {
            let json = row.into_iter().flatten().next().unwrap_or_default();
            match serde_json::from_str::<TableRecord>(&json) {
                Ok(record) if record.version == VERSION => records.insert(record.name.clone(), record),
                _ => return Err(self.damaged(1)),
            };
        }
        Ok(records)
    }

    pub async fn store(&self, connection: &mut dyn Connection, record: &TableRecord) -> Result<()> {
        self.forget(connection, &record.name).await?;
        let json = self.dialect.literal(&serde_json::to_string(record)?);
        connection
            .execute(&format!("INSERT INTO {} (id, record) VALUES ('{}', {json})", self.tables(), digest(&record.name)))
            .await?;
        Ok(())
    }

    pub async fn forget(&self, connection: &mut dyn Connection, name: &TableName) -> Result<()> {
        connection.execute(&format!("DELETE FROM {} WHERE id = '{}'", self.tables(), digest(name))).await?;
        Ok(())
    }

    /// The statement with which a user lets a pipeline start afresh.
    pub fn forget_writer(&self, writer: &str) -> String {
        format!("DELETE FROM {} WHERE id = '{}'", self.markers(), digest(&writer))
    }

    /// What the names of a writer's stages start with.
    pub fn stage_prefix(writer: &str) -> String {
        format!("stage_{:.16}_", digest(&writer))
    }

    fn damaged(&self, table: usize) -> Error {
        let message = format!(
            "{} in {} was written by a newer release or by another program",
            self.names()[table],
            self.dialect.server()
        );
        Error::new(Code::StateTooNew, message).with_fix("run that release, or give the sink another `marker.schema`")
    }
}
