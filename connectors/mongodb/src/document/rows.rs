//! Collects the documents of one collection as rows.
//!
//! **Invariant.** All columns are equally long. A document that fails leaves a row to which nothing may refer.

use std::sync::Arc;

use ahash::AHashMap;
use arrow_array::RecordBatch;
use mongodb::bson::{RawBsonRef, RawDocument};
use pipeline_api::{Change, ColumnBuilder, ColumnType, Result, RowsBuilder, TableSchema, UnreadableRecord};
use serde::{Deserialize, Serialize};

use super::id::{ID, IdType, whole_number};
use super::json::{self, JsonMode};
use super::{Cause, MALFORMED, value};

/// How documents become the rows of a schema whose key is [`ID`]. Checkpoints store this.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RowForm {
    pub id_type: IdType,
    /// The id of the column that holds the whole document.
    pub document_column: Option<u32>,
    pub json_mode: JsonMode,
}

/// Why a document is no row.
#[derive(Debug, Clone, Copy)]
pub struct Misfit {
    column: Option<usize>,
    cause: Cause,
}

pub struct RowDecoder {
    schema: Arc<TableSchema>,
    form: RowForm,
    /// The index of each column that is a field, by its name.
    fields: AHashMap<String, usize>,
    rows: RowsBuilder,
}

impl RowDecoder {
    pub fn new(schema: &Arc<TableSchema>, form: RowForm) -> Self {
        let fields = schema.columns.iter().enumerate().filter(|(_, column)| Some(column.id) != form.document_column);
        let fields = fields.map(|(index, column)| (column.name.clone(), index)).collect();
        Self { schema: schema.clone(), form, fields, rows: RowsBuilder::new(schema) }
    }

    /// Adds a row, and returns its number.
    pub fn push(&mut self, document: &RawDocument) -> Result<u32, Misfit> {
        match self.cells(document) {
            Ok(cells) => self.push_cells(&cells),
            Err(misfit) => {
                self.rows.columns.iter_mut().for_each(ColumnBuilder::push_null);
                Err(misfit)
            }
        }
    }

    /// The value of each column.
    fn cells<'a>(&self, document: &'a RawDocument) -> Result<Vec<Option<RawBsonRef<'a>>>, Misfit> {
        let mut cells = vec![None; self.schema.columns.len()];
        let mut missing = self.fields.len();
        let mut elements = document.iter_elements();
        while missing > 0
            && let Some(element) = elements.next()
        {
            let element = element.map_err(|_| Misfit { column: None, cause: MALFORMED })?;
            // Of two fields with one name, the server goes by the first.
            if let Some(&index) = self.fields.get(element.key().as_str())
                && cells[index].is_none()
            {
                cells[index] = Some(element.value().map_err(|_| Misfit { column: Some(index), cause: MALFORMED })?);
                missing -= 1;
            }
        }
        if let Some(index) = self.schema.columns.iter().position(|column| Some(column.id) == self.form.document_column)
        {
            cells[index] = Some(RawBsonRef::Document(document));
        }
        Ok(cells)
    }

    /// Adds a row that has only the document's key.
    pub fn push_key(&mut self, document: &RawDocument) -> Result<u32, Misfit> {
        let mut cells = vec![None; self.schema.columns.len()];
        cells[self.schema.key[0]] = document.get(ID).ok().flatten();
        self.push_cells(&cells)
    }

    fn push_cells(&mut self, cells: &[Option<RawBsonRef>]) -> Result<u32, Misfit> {
        let row = self.rows.rows() as u32;
        let mut misfit = None;
        for (index, builder) in self.rows.columns.iter_mut().enumerate() {
            let outcome = if index == self.schema.key[0] {
                push_id(builder, self.form.id_type, cells[index])
            } else {
                value::push(builder, &self.schema.columns[index].ty, cells[index], self.form.json_mode)
            };
            if let Err(cause) = outcome {
                builder.push_null();
                misfit.get_or_insert(Misfit { column: Some(index), cause });
            }
        }
        misfit.map_or(Ok(row), Err)
    }

    /// The text of a document's key, if it has one of the declared type.
    pub fn key_of(&self, document: &RawDocument) -> Option<String> {
        self.form.id_type.to_text(document.get(ID).ok()??)
    }

    /// The record has only the fields that the sinks would have got.
    pub fn describe(&self, document: &RawDocument, misfit: Misfit, change: Change) -> UnreadableRecord {
        let type_of = |name: &str| match self.form.document_column {
            Some(_) => Some(&ColumnType::Json),
            None => self.fields.get(name).map(|&index| &self.schema.columns[index].ty),
        };
        let mut record = Vec::new();
        if json::write_declared(document, type_of, self.form.json_mode, &mut record).is_err() {
            record.clear();
        }
        UnreadableRecord {
            table: self.schema.id.clone(),
            change,
            key: Vec::from_iter(self.key_of(document).or_else(|| IdType::Any.to_text(document.get(ID).ok()??))),
            column: misfit.column.map(|index| self.schema.columns[index].name.clone()),
            cause: misfit.cause.to_owned(),
            record: String::from_utf8_lossy(&record).into_owned(),
        }
    }

    /// Takes the rows so far, with those of the documents that have failed.
    pub fn finish(&mut self) -> Result<RecordBatch> {
        self.rows.finish()
    }
}

fn push_id(column: &mut ColumnBuilder, id_type: IdType, id: Option<RawBsonRef>) -> Result<(), Cause> {
    let id = id.ok_or("the document has no `_id`")?;
    column.push(|out| match id_type {
        IdType::Integer => out.push_integer(whole_number(id).ok_or("the `_id` is no whole number. Declare it STRING")?),
        _ => id_type.write(id, out.buffer()?),
    })
}
