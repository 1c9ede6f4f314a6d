//! Remembers how the records of each schema are read, since a topic has few schemas and many records.

use std::sync::Arc;

use pipeline_api::{ColumnType, TableSchema};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::connect_schema;
use super::fields::RecordError;
use super::shape::RowShape;
use super::spelling::Spelling;
use super::writer_schema::WriterSchema;
use crate::DeclaredTable;

/// Kafka Connect's JSON converter starts each record so, unless its schemas are off.
const WRAPPER_START: &str = r#"{"schema":"#;
const MAX_REMEMBERED: usize = 64;

/// How the records of one schema are read.
#[derive(Default)]
pub struct Layout {
    /// There is one for each column, or none if all are plain.
    pub spellings: Vec<Spelling>,
    /// The columns that the table needs for such records, if it follows them and lacks some.
    pub needed_schema: Option<Arc<TableSchema>>,
}

impl Layout {
    fn new(spellings: impl Iterator<Item = Spelling>) -> Self {
        let mut spellings = Vec::from_iter(spellings);
        if spellings.iter().all(|spelling| *spelling == Spelling::Plain) {
            spellings.clear();
        }
        Self { spellings, needed_schema: None }
    }

    /// For records that have no schema.
    pub fn declared(table: &DeclaredTable, is_debezium: bool) -> Self {
        Self::of_values(table, |index, ty| {
            table.modes.spelling(ty, table.fraction_digits.get(index).copied().flatten(), is_debezium)
        })
    }

    /// Canal has every value as text.
    pub fn canal(table: &DeclaredTable) -> Self {
        Self::of_values(table, |_, ty| match ty {
            ColumnType::Bytes => Spelling::Latin1,
            _ if ty.is_nested() => Spelling::JsonText,
            _ => Spelling::Plain,
        })
    }

    fn of_shape(table: &DeclaredTable, shape: &RowShape) -> Self {
        let spelling = |index: usize, ty: &ColumnType| match shape.field(&table.schema.columns[index].name) {
            Some(field) => table.modes.beside_schema(&field.spelling, ty),
            None => Spelling::Plain,
        };
        let needed = table.follows_records.then(|| table.with_fields(&shape.fields, &[]).ok()).flatten();
        Self { needed_schema: needed.filter(|needed| *needed != table.schema), ..Self::of_values(table, spelling) }
    }

    /// Metadata is always plain.
    fn of_values(table: &DeclaredTable, spelling: impl Fn(usize, &ColumnType) -> Spelling) -> Self {
        let mut spellings = vec![Spelling::Plain; table.schema.columns.len()];
        table.value_columns().for_each(|index| spellings[index] = spelling(index, &table.schema.columns[index].ty));
        Self::new(spellings.into_iter())
    }
}

/// A record of Kafka Connect's JSON converter, with its schemas on.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wrapper<'a> {
    #[serde(borrow)]
    schema: &'a RawValue,
    pub payload: &'a RawValue,
}

impl<'a> Wrapper<'a> {
    #[inline]
    pub fn parse(text: &'a str) -> Option<Self> {
        let wrapper: Self = text.starts_with(WRAPPER_START).then(|| serde_json::from_str(text).ok())??;
        let schema = wrapper.schema.get();
        let is_connects = ["\"optional\"", "\"struct\""].iter().any(|word| schema.contains(word));
        (is_connects && schema.contains("\"type\"")).then_some(wrapper)
    }

    pub fn shape(&self) -> Result<RowShape, RecordError> {
        Ok(connect_schema::row_shape(&serde_json::from_str(self.schema.get())?))
    }
}

#[derive(Default)]
pub struct Layouts {
    by_text: Vec<(String, Arc<Layout>)>,
    by_writer: Vec<(Arc<WriterSchema>, Arc<Layout>)>,
}

impl Layouts {
    pub fn of_wrapper(&mut self, table: &DeclaredTable, wrapper: &Wrapper) -> Result<Arc<Layout>, RecordError> {
        let text = wrapper.schema.get();
        if let Some((_, layout)) = self.by_text.iter().rfind(|(known, _)| known == text) {
            return Ok(layout.clone());
        }
        Ok(remember(&mut self.by_text, text.to_owned(), Layout::of_shape(table, &wrapper.shape()?)))
    }

    pub fn of_writer(&mut self, table: &DeclaredTable, writer: &Arc<WriterSchema>) -> Arc<Layout> {
        match self.by_writer.iter().rfind(|(known, _)| Arc::ptr_eq(known, writer)) {
            Some((_, layout)) => layout.clone(),
            None => remember(&mut self.by_writer, writer.clone(), Layout::of_shape(table, writer.shape())),
        }
    }
}

fn remember<K>(known: &mut Vec<(K, Arc<Layout>)>, key: K, layout: Layout) -> Arc<Layout> {
    if known.len() == MAX_REMEMBERED {
        known.remove(0);
    }
    let layout = Arc::new(layout);
    known.push((key, layout.clone()));
    layout
}
