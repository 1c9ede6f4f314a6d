//! Turns the records of one table into the rows that a consumer would have.

use pipeline_api::{RowEffect, SinkRow, TableSchema};
use rdkafka::message::BorrowedMessage;

use super::parse::{self, Envelope};
use crate::sink::record_config::RecordConfig;

/// No source has this value, so a row that holds it is sure to differ.
const WRONG_VALUE: &str = "\0";

pub struct RowReader<'a> {
    config: &'a RecordConfig,
    schema: &'a TableSchema,
    /// For each column, the earliest version that has it. A later record that lacks it is not older than the column.
    first_versions: Vec<u64>,
    /// How many records another program must have written.
    pub foreign_records: u64,
}

impl<'a> RowReader<'a> {
    pub fn new(config: &'a RecordConfig, schema: &'a TableSchema) -> Self {
        Self { config, schema, first_versions: vec![u64::MAX; schema.columns.len()], foreign_records: 0 }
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
            rows.push(SinkRow { cells: parse::cells(self.schema, before), effect: RowEffect::Subtract, version });
        }
        if let Some(after) = &envelope.after {
            rows.push(SinkRow { cells: parse::cells(self.schema, after), effect: RowEffect::Add, version });
        }
        // An object that has none of the columns is no row of this table.
        rows.retain(|row| row.cells.iter().any(Option::is_some));
        rows
    }

    /// A consumer goes by the record's key, whatever its value says.
    fn keyed_row(&mut self, record: &BorrowedMessage, envelope: Option<Envelope>, version: u64) -> Option<SinkRow> {
        let key = parse::cells(self.schema, &parse::key(self.config, record)?);
        let mut row = match &envelope {
            Some(Envelope { after: Some(after), .. }) => {
                SinkRow { cells: parse::cells(self.schema, after), effect: RowEffect::Replace, version }
            }
            Some(Envelope { before: Some(before), .. }) => {
                SinkRow { cells: parse::cells(self.schema, before), effect: RowEffect::Remove, version }
            }
            _ => SinkRow { cells: vec![None; key.len()], effect: RowEffect::Replace, version },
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
