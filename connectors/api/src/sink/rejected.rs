//! Rows that only a sink's server can tell to be wrong, such as those that break a CHECK constraint.

use serde::{Deserialize, Serialize};

use crate::{ChangeBatch, Code, DEAD_LETTER_FIX, Error, Op, Result, TableId, TableSchema, text};

/// The rows that one commit leaves out are stored in its checkpoint, so their size is limited.
const MOST_BYTES: usize = 16 << 20;

/// A change that the destination has refused. Checkpoints store it until it is a dead letter.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RejectedRow {
    /// The table's id after the routes.
    pub table: TableId,
    pub op: Op,
    /// The table and the key, as people read them.
    pub description: String,
    /// The key and the row, each as a JSON object.
    pub key: Option<String>,
    pub row: Option<String>,
    /// What has refused it, such as `PostgreSQL at reports:5432`.
    pub destination: String,
    pub cause: String,
}

impl RejectedRow {
    /// `key` has the text of each column of the key.
    pub fn new(schema: &TableSchema, key: Vec<String>, op: Op, destination: String, cause: String) -> Self {
        Self {
            table: schema.id.clone(),
            op,
            key: text::key_as_json(schema, key.clone()),
            description: text::describe_row(schema, key),
            row: None,
            destination,
            cause,
        }
    }

    /// For the row of a batch that has this number.
    pub fn of_batch(batch: &ChangeBatch, row: usize, op: Op, destination: String, cause: String) -> Self {
        let columns = batch.schema.columns.iter().zip(batch.rows.columns());
        let members = columns.map(|(column, array)| {
            format!("{}:{}", serde_json::json!(column.name), text::json(&column.ty, array, row))
        });
        let json = format!("{{{}}}", Vec::from_iter(members).join(","));
        Self::new(&batch.schema, text::key(&batch.schema, &batch.rows, row), op, destination, cause).with_row(json)
    }

    pub fn with_row(self, json: String) -> Self {
        Self { row: Some(json).filter(|json| json.len() <= text::LONGEST_DEAD_LETTER_ROW), ..self }
    }

    pub fn error(&self) -> Error {
        let message = format!("{}, at {}: {}", self.description, self.destination, self.cause);
        Error::new(Code::BadValue, message).of_row(&self.table)
    }
}

/// Gathers the rows that the next commit leaves out, as far as the file's `on-error` allows that.
#[derive(Debug, Clone, Default)]
pub struct Rejections {
    dead_letter_table: Option<TableId>,
    rows: Vec<RejectedRow>,
    bytes: usize,
}

impl Rejections {
    pub fn new(dead_letter_table: Option<TableId>) -> Self {
        Self { dead_letter_table, ..Self::default() }
    }

    /// Whether the file has a dead-letter table.
    pub fn are_kept(&self) -> bool {
        self.dead_letter_table.is_some()
    }

    /// Fails if the row cannot go to a dead-letter table.
    pub fn push(&mut self, row: RejectedRow) -> Result<()> {
        match &self.dead_letter_table {
            None => return Err(row.error().with_fix(format!("change what refuses it there; or {DEAD_LETTER_FIX}"))),
            Some(table) if *table == row.table => return Err(row.error().with_fix("change what refuses it there")),
            Some(_) => {}
        }
        self.bytes += row.description.len() + row.cause.len() + row.row.as_ref().map_or(0, String::len);
        if self.bytes > MOST_BYTES {
            let fix = format!(
                "change what refuses it there. One commit can send {} MB of rejected rows to the dead-letter table, and \
                 this one has more",
                MOST_BYTES >> 20
            );
            return Err(row.error().with_fix(fix));
        }
        self.rows.push(row);
        Ok(())
    }

    /// Takes the rows for [`crate::Prepared::rejected`].
    pub fn take(&mut self) -> Vec<RejectedRow> {
        self.bytes = 0;
        std::mem::take(&mut self.rows)
    }
}
