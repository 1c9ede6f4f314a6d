//! Turns the records of one table into the rows that a consumer would have.

use pipeline_api::{Membership, RowEffect, RowSet, SinkRow, SinkTable, TableSchema};
use rdkafka::message::BorrowedMessage;

use super::parse::{self, Envelope, Object};
use crate::sink::encoder::Encoder;
use crate::sink::record_config::RecordConfig;
use crate::sink::repair::{Goal, Job, no_rows};

/// No source has this value, so a row that holds it is sure to differ.
const WRONG_VALUE: &str = "\0";

pub struct RowReader<'a> {
    config: &'a RecordConfig,
    schema: &'a TableSchema,
    /// A repair of the rows that the file keeps. It is never run, and only tells which those are.
    kept: Job,
    /// For each column, the earliest version that has it. A later record that lacks it is not older than the column.
    first_versions: Vec<u64>,
    /// How many records another program must have written.
    pub foreign_records: u64,
}

impl<'a> RowReader<'a> {
    pub fn new(config: &'a RecordConfig, table: &'a SinkTable, kept: RowSet) -> Self {
        let schema = &*table.schema;
        let batch = no_rows(&table.schema);
        let kept = Job::new(config, table, &Encoder::without_source(config, &batch), Goal::Differences, kept, 0);
        Self { config, schema, kept, first_versions: vec![u64::MAX; schema.columns.len()], foreign_records: 0 }
    }

    fn row(&self, object: &Object, effect: RowEffect, version: u64) -> SinkRow {
        let may_be_kept = self.kept.membership(&self.kept.rows, object) != Membership::Outside;
        SinkRow { cells: parse::cells(self.schema, object), effect, version, may_be_kept }
    }

    /// Whether the record is of another table, in a topic that several share.
    pub fn is_of_other_table(&self, record: &BorrowedMessage) -> bool {
        let id = &self.schema.id;
        self.config.shares_topic(id) && parse::table_in_key(self.config, record) != Some(id.to_string())
    }

    pub fn read(&mut self, record: &BorrowedMessage, version: u64) -> Vec<SinkRow> {
        let envelope = parse::envelope(self.config, record);
        let rows = if self.schema.key.is_empty() {
            self.keyless_rows(envelope, version)
        } else {
            Vec::from_iter(self.keyed_row(record, envelope, version))
        };
        if rows.is_empty() {
            self.foreign_records += 1;
        }
        rows
    }

    fn keyless_rows(&self, envelope: Option<Envelope>, version: u64) -> Vec<SinkRow> {
        let mut rows = Vec::new();
        let Some(envelope) = envelope else { return rows };
        if let Some(before) = &envelope.before {
            rows.push(self.row(before, RowEffect::Subtract, version));
        }
        if let Some(after) = &envelope.after {
            rows.push(self.row(after, RowEffect::Add, version));
        }
        // An object that has none of the columns is no row of this table.
        rows.retain(|row| row.cells.iter().any(Option::is_some));
        rows
    }

    /// A consumer goes by the record's key, whatever its value says.
    fn keyed_row(&mut self, record: &BorrowedMessage, envelope: Option<Envelope>, version: u64) -> Option<SinkRow> {
        let key = parse::cells(self.schema, &parse::key(self.config, record)?);
        let mut row = match &envelope {
            Some(Envelope { after: Some(after), .. }) => self.row(after, RowEffect::Replace, version),
            Some(Envelope { before: Some(before), .. }) => self.row(before, RowEffect::Remove, version),
            _ => SinkRow { cells: vec![None; key.len()], effect: RowEffect::Replace, version, may_be_kept: false },
        };

        let contradicts_key = |&column: &usize| key[column].is_some() && key[column] != row.cells[column];
        let is_wrong = row.cells.iter().all(Option::is_none) || self.schema.key.iter().any(contradicts_key);
        for (column, (cell, key_cell)) in row.cells.iter_mut().zip(key).enumerate() {
            let first_version = &mut self.first_versions[column];
            if self.schema.key.contains(&column) {
                *cell = key_cell.or(cell.take());
            } else if is_wrong {
                *cell = Some(WRONG_VALUE.to_owned());
            } else if cell.is_some() {
                *first_version = version.min(*first_version);
            } else if version > *first_version {
                *cell = Some("null".to_owned());
            }
        }
        Some(row)
    }
}
