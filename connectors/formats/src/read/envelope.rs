//! Takes apart the change records of Debezium, Canal and Maxwell.

use std::borrow::Cow;

use pipeline_api::{Op, Selector, TableId};
use serde::Deserialize;
use serde_json::value::RawValue;
use smallvec::{SmallVec, smallvec};

use super::fields::RecordError;

/// The changes of one record. There are none if it is about something else than rows.
#[derive(Default)]
pub struct Envelope<'a> {
    pub changes: SmallVec<[RawChange<'a>; 1]>,
    pub origin: Origin<'a>,
    /// The record is a TRUNCATE of its origin.
    pub truncates: bool,
    pub old_rows: OldRows,
    /// Canal itself has written the record, and so has every value as text.
    pub is_from_canal: bool,
}

pub struct RawChange<'a> {
    pub op: Op,
    /// A delete that has none names its row by the record's key.
    pub old: Option<&'a RawValue>,
    pub new: Option<&'a RawValue>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum OldRows {
    #[default]
    Whole,
    /// An update's old row has only the columns that have changed.
    Differences,
    /// A delete's old row may have defaults or zeros in place of all but its key, and nothing tells whether it has.
    MayHaveFillers,
}

/// The table that a record is of. Debezium has this as its `source`.
#[derive(Default, Deserialize)]
pub struct Origin<'a> {
    #[serde(borrow)]
    db: Option<Cow<'a, str>>,
    #[serde(borrow)]
    schema: Option<Cow<'a, str>>,
    #[serde(borrow)]
    table: Option<Cow<'a, str>>,
    #[serde(borrow)]
    connector: Option<Cow<'a, str>>,
}

impl Origin<'_> {
    fn parts(&self) -> impl Iterator<Item = &str> {
        [&self.db, &self.schema, &self.table]
            .into_iter()
            .flatten()
            .map(AsRef::as_ref)
            .filter(|part: &&str| !part.is_empty())
    }

    /// Returns `None` if the record names no table.
    pub fn name(&self) -> Option<String> {
        self.table.as_ref().map(|_| Vec::from_iter(self.parts()).join("."))
    }

    /// A pattern may leave out the database, and the schema too.
    pub fn matches(&self, selector: &Selector) -> bool {
        let parts = Vec::from_iter(self.parts());
        let ending = |count: usize| TableId::new(parts[parts.len().saturating_sub(count)..].iter().copied());
        self.table.is_some() && selector.patterns().iter().any(|pattern| pattern.matches(&ending(pattern.parts.len())))
    }
}

#[derive(Deserialize)]
struct Debezium<'a> {
    #[serde(borrow)]
    payload: Option<Box<Self>>,
    op: Option<Cow<'a, str>>,
    before: Option<&'a RawValue>,
    after: Option<&'a RawValue>,
    source: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Canal<'a> {
    #[serde(rename = "type")]
    kind: Option<Cow<'a, str>>,
    #[serde(borrow)]
    data: Option<Vec<&'a RawValue>>,
    old: Option<Vec<&'a RawValue>>,
    database: Option<Cow<'a, str>>,
    table: Option<Cow<'a, str>>,
    #[serde(rename = "isDdl")]
    is_ddl: Option<bool>,
    #[serde(rename = "mysqlType")]
    mysql_types: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Maxwell<'a> {
    #[serde(rename = "type")]
    kind: Option<Cow<'a, str>>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
    old: Option<&'a RawValue>,
    database: Option<Cow<'a, str>>,
    table: Option<Cow<'a, str>>,
}

impl<'a> Envelope<'a> {
    /// With `may_be_other`, a record that is no change of a table is passed over.
    pub fn debezium(text: &'a str, may_be_other: bool) -> Result<Self, RecordError> {
        let mut record: Debezium = serde_json::from_str(text)?;
        if let Some(payload) = record.payload.take() {
            record = *payload;
        }
        let origin: Origin =
            record.source.and_then(|source| serde_json::from_str(source.get()).ok()).unwrap_or_default();
        let is_postgres = origin.connector.as_deref() == Some("postgresql");
        let mut envelope = Self { origin, ..Self::default() };
        if is_postgres {
            envelope.old_rows = OldRows::MayHaveFillers;
        }

        let (op, old, new) = match (record.op.as_deref(), record.before, record.after) {
            (Some("r"), _, new @ Some(_)) => (Op::Read, None, new),
            (Some("c"), _, new @ Some(_)) => (Op::Insert, None, new),
            (Some("u"), old, new @ Some(_)) => (Op::Update, old, new),
            (Some("d"), old, _) => (Op::Delete, old, None),
            (Some("t"), ..) => return Ok(Self { truncates: true, ..envelope }),
            // A routed topic may also have Debezium's heartbeats, schema changes and transaction markers.
            (None | Some("m"), None, None) if may_be_other => return Ok(Self::default()),
            _ => {
                let cause = "the record is not debezium-json, with `op` and the rows that it needs. One that has been \
                             flattened is `format: json`";
                return Err(RecordError::new(cause));
            }
        };
        Ok(Self { changes: smallvec![RawChange { op, old, new }], ..envelope })
    }

    pub fn canal(text: &'a str) -> Result<Self, RecordError> {
        let record: Canal = serde_json::from_str(text)?;
        let mut envelope = Self::of_mysql(record.database, record.table);
        envelope.is_from_canal = record.mysql_types.is_some();
        let not_canal = || RecordError::new("the record is not canal-json, with `type` and the rows that it needs");
        let op = match record.kind.as_deref() {
            Some("TRUNCATE") => return Ok(Self { truncates: true, ..envelope }),
            _ if record.is_ddl == Some(true) => return Ok(Self::default()),
            Some("QUERY") => return Ok(Self::default()),
            Some("INIT") => Op::Read,
            Some("INSERT") => Op::Insert,
            Some("UPDATE") => Op::Update,
            Some("DELETE") => Op::Delete,
            _ => return Err(not_canal()),
        };

        let rows = record.data.ok_or_else(not_canal)?;
        let old_rows = record.old.filter(|_| op == Op::Update);
        if old_rows.as_ref().is_some_and(|old_rows| old_rows.len() != rows.len()) {
            return Err(RecordError::new("the record's `old` has another number of rows than its `data`"));
        }
        for (index, row) in rows.into_iter().enumerate() {
            envelope.push(op, row, old_rows.as_ref().map(|old_rows| old_rows[index]));
        }
        Ok(envelope)
    }

    pub fn maxwell(text: &'a str) -> Result<Self, RecordError> {
        let record: Maxwell = serde_json::from_str(text)?;
        let not_maxwell = || RecordError::new("the record is not maxwell-json, with `type` and `data`");
        let op = match record.kind.as_deref().ok_or_else(not_maxwell)? {
            "bootstrap-insert" => Op::Read,
            "insert" => Op::Insert,
            "update" => Op::Update,
            "delete" => Op::Delete,
            kind if ["bootstrap-", "table-", "database-"].iter().any(|start| kind.starts_with(start)) => {
                return Ok(Self::default());
            }
            _ => return Err(not_maxwell()),
        };
        let mut envelope = Self::of_mysql(record.database, record.table);
        envelope.push(op, record.data.ok_or_else(not_maxwell)?, record.old.filter(|_| op == Op::Update));
        Ok(envelope)
    }

    fn of_mysql(db: Option<Cow<'a, str>>, table: Option<Cow<'a, str>>) -> Self {
        Self { origin: Origin { db, table, ..Origin::default() }, old_rows: OldRows::Differences, ..Self::default() }
    }

    /// Canal and Maxwell have a deleted row where they have any other.
    fn push(&mut self, op: Op, row: &'a RawValue, old: Option<&'a RawValue>) {
        self.changes.push(match op {
            Op::Delete => RawChange { op, old: Some(row), new: None },
            _ => RawChange { op, old, new: Some(row) },
        });
    }
}
