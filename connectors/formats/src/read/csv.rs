//! Reads records of CSV, as RFC 4180 has it.

use pipeline_api::{ColumnType, KeyKind, Options, TableSchema};

use super::fields::RecordError;
use super::metadata::write_text;

#[derive(Debug, Clone)]
pub struct CsvFormat {
    delimiter: u8,
    null_literal: Option<String>,
    /// The first record names the fields. Otherwise they are in the order of the columns.
    pub has_header: bool,
}

impl Default for CsvFormat {
    fn default() -> Self {
        Self { delimiter: b',', null_literal: None, has_header: false }
    }
}

impl CsvFormat {
    pub(crate) fn read(options: &mut Options) -> Self {
        let delimiter = options.parsed("csv.field-delimiter", KeyKind::Text, |text| match text.as_bytes() {
            br"\t" => Ok(b'\t'),
            [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
            _ => Err(r"write one character, such as ';' or '\t'".to_owned()),
        });
        Self { delimiter: delimiter.unwrap_or(b','), null_literal: options.text("csv.null-literal"), has_header: false }
    }

    /// Whether a quoted field is open at the end of a line, so that the record goes on in the next one.
    pub fn ends_in_quotes(&self, line: &[u8], starts_in_quotes: bool) -> bool {
        let mut is_open = starts_in_quotes;
        // A quote opens a field only at its start, or after the quote that it doubles.
        let mut may_open = !starts_in_quotes;
        for &byte in line {
            let is_mark = byte == b'"' && (is_open || may_open);
            is_open ^= is_mark;
            may_open = is_mark || [self.delimiter, b'\r', b'\n'].contains(&byte);
        }
        is_open
    }
}

/// The JSON of each column of a row, or `None` where the record has no such field.
pub type CsvRow = Vec<Option<String>>;

pub struct CsvReader {
    format: CsvFormat,
    /// For each field, its column if it has one. This is `None` until the header has been read.
    columns: Option<Vec<Option<usize>>>,
    parser: csv_core::Reader,
}

impl CsvReader {
    pub fn new(format: &CsvFormat, value_columns: impl Iterator<Item = usize>) -> Self {
        Self {
            columns: (!format.has_header).then(|| value_columns.map(Some).collect()),
            parser: csv_core::ReaderBuilder::new().delimiter(format.delimiter).build(),
            format: format.clone(),
        }
    }

    pub fn rows(&mut self, text: &[u8], schema: &TableSchema) -> Result<Vec<CsvRow>, RecordError> {
        if self.format.ends_in_quotes(text, false) {
            return Err(RecordError::new("a quote is not closed"));
        }
        let mut rows = Vec::new();
        for fields in self.split(text) {
            match &self.columns {
                Some(columns) => rows.push(self.row(&fields, columns, schema)?),
                None => self.columns = Some(match_header(&fields, schema)?),
            }
        }
        Ok(rows)
    }

    /// The fields of each record in the text.
    fn split(&mut self, mut text: &[u8]) -> Vec<Vec<Vec<u8>>> {
        self.parser.reset();
        let mut records = Vec::new();
        let mut fields = Vec::new();
        let mut buffer = vec![0; text.len() + 1];
        let mut length = 0;
        loop {
            let (result, read, written) = self.parser.read_field(text, &mut buffer[length..]);
            text = &text[read..];
            length += written;
            match result {
                csv_core::ReadFieldResult::InputEmpty => {}
                csv_core::ReadFieldResult::OutputFull | csv_core::ReadFieldResult::End => return records,
                csv_core::ReadFieldResult::Field { record_end } => {
                    fields.push(buffer[..std::mem::take(&mut length)].to_vec());
                    records.extend(record_end.then(|| std::mem::take(&mut fields)));
                }
            }
        }
    }

    fn row(&self, fields: &[Vec<u8>], columns: &[Option<usize>], schema: &TableSchema) -> Result<CsvRow, RecordError> {
        if fields.len() != columns.len() {
            return Err(RecordError::new(format!("the record has {} fields, and not {}", fields.len(), columns.len())));
        }
        let mut row = vec![None; schema.columns.len()];
        for (field, index) in fields.iter().zip(columns).filter_map(|(field, column)| Some((field, (*column)?))) {
            let ty = &schema.columns[index].ty;
            let is_null = self.format.null_literal.as_ref().is_some_and(|literal| literal.as_bytes() == field)
                || (*ty != ColumnType::Text && field.trim_ascii().is_empty());
            // A field is text, so bytes are in base64 as they are in JSON.
            let written_as = if ty.is_nested() { ty } else { &ColumnType::Text };
            let mut json = Vec::new();
            write_text((!is_null).then_some(field), written_as, &mut json)
                .map_err(|cause| RecordError::in_column(index, cause))?;
            row[index] = Some(String::from_utf8_lossy(&json).into_owned());
        }
        Ok(row)
    }
}

/// A name in another letter case counts where the exact one is missing.
fn match_header(header: &[Vec<u8>], schema: &TableSchema) -> Result<Vec<Option<usize>>, RecordError> {
    let mut columns = vec![None; header.len()];
    for (index, name) in schema.names().enumerate() {
        let matching = |is_same: fn(&[u8], &[u8]) -> bool| {
            Vec::from_iter((0..header.len()).filter(|&field| is_same(header[field].trim_ascii(), name.as_bytes())))
        };
        let exact = matching(|field, name| field == name);
        match (if exact.is_empty() { matching(<[u8]>::eq_ignore_ascii_case) } else { exact })[..] {
            [] => {}
            [field] => columns[field] = Some(index),
            _ => return Err(RecordError::in_column(index, "the header names it twice")),
        }
    }
    if columns.iter().all(Option::is_none) {
        let cause = "the first line names none of the columns. Set `csv.field-delimiter`, or `csv.header: false`";
        return Err(RecordError::new(cause));
    }
    Ok(columns)
}
