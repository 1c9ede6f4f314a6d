//! Checks each key's history in the topic.
//!
//! A key starts with one read or insert. Each later change then starts from the version that the one before has left, a
//! re-snapshot only repeats the current version, and no change is missing or comes twice.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::Op;
use serde::Deserialize;

use crate::connectors::Position;
use crate::servers::{
    Cells, Database, ExtraColumn, ID, Message, Operation, Record, Row, Table, Topic, TopicRecord, VERSION,
};

pub fn topic(topic: &Topic, database: &Database) -> Result<(), String> {
    for (name, table) in database.tables() {
        check_table(topic, database, table).map_err(|cause| format!("table {name} in the topic: {cause}"))?;
    }
    Ok(())
}

fn check_table(topic: &Topic, database: &Database, table: &Table) -> Result<(), String> {
    let name = &table.definition.name;
    let log: Vec<(u64, &Record)> = database.all_records().filter(|(_, record)| record.table == *name).collect();
    let mut reader = TopicReader::new(log.iter().map(|(_, record)| *record));
    for transaction in &topic.transactions {
        for TopicRecord { message, .. } in transaction.records.iter().filter(|record| record.table == *name) {
            let checkpoint = transaction.marker.checkpoint;
            reader.read(message).map_err(|cause| format!("at checkpoint {checkpoint}, {message:?} {cause}"))?;
        }
    }

    let (created_in, _) = log[0];
    let first_whole = first_whole_transaction(topic, created_in).ok_or("its snapshot never ends")?;
    for (transaction, record) in &log {
        let is_delivered = matches!(record.operation, Operation::Change { .. } | Operation::Truncate);
        if is_delivered && *transaction >= first_whole && !reader.serials.contains(&record.serial) {
            return Err(format!("{record:?} is missing"));
        }
    }

    let expected: BTreeMap<i64, i64> = table.rows.values().map(|row| (row.id, row.version)).collect();
    let found = reader.current_rows();
    if found == expected { Ok(()) } else { Err(format!("it ends as {found:?}, and the database as {expected:?}")) }
}

/// The first transaction of which no change can have been folded into the table's first snapshot.
fn first_whole_transaction(topic: &Topic, created_in: u64) -> Option<u64> {
    // Only a marker that was written while no snapshot ran has a basis.
    let markers = topic.transactions.iter().map(|transaction| &transaction.marker);
    let positions =
        markers.filter(|marker| marker.basis.is_some()).map(|marker| Position::deserialize(&marker.position));
    let position = positions.flatten().find(|position| position.offset >= created_in)?;
    Some(position.offset + if position.partial.is_some() { 2 } else { 1 })
}

/// Follows one table's records, as a consumer of the topic would.
#[derive(Default)]
struct TopicReader {
    /// The version of each key that has had a record. It is `None` if the row has been deleted.
    versions: BTreeMap<i64, Option<i64>>,
    /// The serial numbers of the logged changes so far.
    serials: BTreeSet<i64>,
    /// Every column that the table has ever had, by its id.
    columns: BTreeMap<u32, ExtraColumn>,
    /// The rows that have left the database without a record. Nothing removes them from a topic.
    lost_ids: BTreeSet<i64>,
    /// The order of the keys has changed. That turns a first snapshot into a re-snapshot, in which a key's changes may
    /// come before its read.
    is_reordered: bool,
}

impl TopicReader {
    fn new<'a>(log: impl Iterator<Item = &'a Record>) -> Self {
        let mut reader = Self::default();
        let mut first_key_type = None;
        for record in log {
            match &record.operation {
                Operation::Create(definition) | Operation::Alter(definition) => {
                    reader.is_reordered |= *first_key_type.get_or_insert(definition.key_type) != definition.key_type;
                    reader.columns.extend(definition.extra_columns.iter().map(|column| (column.id, column.clone())));
                }
                Operation::Rewrite { removed } => reader.lost_ids.extend(removed),
                Operation::Change { .. } | Operation::Truncate => {}
            }
        }
        reader
    }

    fn read(&mut self, message: &Message) -> Result<(), String> {
        match message {
            Message::Reset => self.versions.clear(),
            Message::BeforeReset { serial } => self.note_serial(*serial)?,
            Message::Truncate { serial } => {
                self.note_serial(*serial)?;
                self.versions.values_mut().for_each(|version| *version = None);
            }
            Message::Change { op, serial, old, new } => {
                if *op != Op::Read {
                    self.note_serial(*serial)?;
                }
                let old = old.as_ref().map(|cells| self.to_row(cells)).transpose()?;
                let new = new.as_ref().map(|cells| self.to_row(cells)).transpose()?;
                self.read_change(*op, old, new)?;
            }
        }
        Ok(())
    }

    fn note_serial(&mut self, serial: i64) -> Result<(), String> {
        if self.serials.last().is_some_and(|last| *last >= serial) {
            return Err("comes twice, or out of order".to_owned());
        }
        self.serials.insert(serial);
        Ok(())
    }

    /// Fails if a value is not the one that this version of the row has.
    fn to_row(&self, cells: &Cells) -> Result<Row, String> {
        let row = Row { id: cells[&ID], version: cells[&VERSION] };
        let is_wrong =
            |column: &&ExtraColumn| cells.get(&column.id).is_some_and(|cell| Some(*cell) != column.value(row));
        match self.columns.values().find(is_wrong) {
            Some(column) => Err(format!("has a wrong value in column {}", column.name)),
            None => Ok(row),
        }
    }

    fn read_change(&mut self, op: Op, old: Option<Row>, new: Option<Row>) -> Result<(), String> {
        let id = new.or(old).ok_or("has no row")?.id;
        let before = if op == Op::Read { new } else { old };
        match self.versions.insert(id, new.map(|row| row.version)) {
            None if old.is_none() || self.is_reordered => Ok(()),
            None => Err("is the first record of its key".to_owned()),
            Some(current) if current == before.map(|row| row.version) => Ok(()),
            Some(current) => Err(format!("does not follow from version {current:?}")),
        }
    }

    fn current_rows(&self) -> BTreeMap<i64, i64> {
        let kept = self.versions.iter().filter(|(id, _)| !self.lost_ids.contains(id));
        kept.filter_map(|(id, version)| Some((*id, (*version)?))).collect()
    }
}
