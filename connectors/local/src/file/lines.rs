//! Reads one table's file, which has a record on each line.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pipeline_api::{Change, Code, Error, Event, Output, Result, TableSchema, now_micros};
use pipeline_formats::{DeclaredFormat, DeclaredTable, Record, RecordReader, Rejection};
use serde::{Deserialize, Serialize};

const MAX_LINE_BYTES: u64 = 16 << 20;
/// A batch ends with the line that takes it to this size.
const BATCH_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// How much of a file has been read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub bytes: u64,
    lines: u64,
    /// The CRC-32 of those bytes.
    checksum: u32,
    pub has_ended: bool,
}

pub struct LineReader {
    pub schema: Arc<TableSchema>,
    pub position: Position,
    path: PathBuf,
    file: BufReader<File>,
    records: RecordReader,
    /// The table that the file's change records have named.
    origin: Option<String>,
}

impl LineReader {
    pub fn open(table: &DeclaredTable, path: &Path, position: Position) -> Result<Self> {
        tracing::debug!("reading {} from {}, after line {}", table.id(), path.display(), position.lines);
        let file = File::open(path).map_err(|cause| Error::io("read", path, cause))?;
        let mut reader = Self {
            schema: table.schema.clone(),
            position: Position::default(),
            path: path.to_owned(),
            file: BufReader::with_capacity(BUFFER_BYTES, file),
            records: RecordReader::new(table),
            origin: None,
        };
        if table.format == DeclaredFormat::Csv && table.csv.has_header {
            reader.read_header()?;
        }
        if position.lines > 0 {
            reader.records.finish()?;
            reader.pass_to(position)?;
        }
        Ok(reader)
    }

    /// Passes over the lines that have been emitted. It fails if they are no longer the same, or no longer the last.
    fn pass_to(&mut self, position: Position) -> Result<()> {
        let mut line = Vec::new();
        while self.position.lines < position.lines && !self.position.has_ended {
            line.clear();
            self.read_line(&mut line)?;
        }
        if self.position == position {
            return Ok(());
        }
        let id = &self.schema.id;
        let error = Error::new(Code::StateMismatch, format!("{} has changed since it was read", self.path.display()));
        let fix =
            format!("put it back; or `pipeline resnapshot FILE {id}` reads it again, with all that is joined to it");
        Err(error.with_fix(fix).of_table(id))
    }

    /// No row can be read without the header, so a fault in it is the file's.
    fn read_header(&mut self) -> Result<()> {
        let mut line = Vec::new();
        while !self.position.has_ended && line.trim_ascii().is_empty() {
            self.read_record(&mut line)?;
        }
        self.records.push_value(&line, Change::default()).map_err(|unreadable| {
            let column = unreadable.column.map(|name| format!("column {name}: ")).unwrap_or_default();
            self.error(Code::InvalidFile, &(column + &unreadable.cause))
        })
    }

    /// Emits up to `max_lines` lines as one batch, and raises `sequence` by one for each.
    pub async fn emit(&mut self, max_lines: usize, sequence: &mut u64, output: &mut dyn Output) -> Result<()> {
        let byte_limit = self.position.bytes + BATCH_BYTES;
        let line_limit = self.position.lines.saturating_add(max_lines as u64);
        let time = now_micros();
        let mut line = Vec::new();
        while !self.position.has_ended && self.position.bytes < byte_limit && self.position.lines < line_limit {
            let position = self.position.lines + 1;
            self.read_record(&mut line)?;
            *sequence += 1;
            if !self.is_blank(&line) {
                self.add_record(&line, Change { position, time, sequence: *sequence, ..Change::default() }, output)
                    .await?;
            }
        }
        if self.position.has_ended {
            tracing::debug!("{} has ended after {} bytes", self.path.display(), self.position.bytes);
            self.records.warn_of_unseen_columns();
        }

        let batch = self.records.finish()?;
        if batch.is_empty() {
            return Ok(());
        }
        tracing::trace!("read {} changes of {}, up to byte {}", batch.len(), self.schema.id, self.position.bytes);
        output.emit(Event::Changes(batch)).await
    }

    /// Whether a line is no record. In CSV, white space may be delimiters or a row's only value.
    fn is_blank(&self, line: &[u8]) -> bool {
        match self.records.table().format {
            DeclaredFormat::Raw => self.position.has_ended && line.is_empty(),
            DeclaredFormat::Csv if self.schema.columns.len() == 1 => line.is_empty(),
            DeclaredFormat::Csv => line.iter().all(|byte| *byte == b' '),
            _ => line.trim_ascii().is_empty(),
        }
    }

    async fn add_record(&mut self, line: &[u8], change: Change, output: &mut dyn Output) -> Result<()> {
        loop {
            let origin = self.origin.as_deref();
            let outcome = self.records.push(&Record { value: Some(line), origin, change, ..Record::default() });
            match outcome {
                Ok(()) | Err(Rejection::Schema(_)) => return Ok(()),
                Err(Rejection::Unreadable(unreadable)) => return output.reject(*unreadable).await,
                Err(Rejection::Origin(name)) if self.origin.is_none() => self.origin = Some(name),
                Err(Rejection::Origin(name)) => {
                    let cause = format!("the file also has the changes of {name}. Say which to read with `origin`");
                    return Err(self.error(Code::UnsupportedTable, &cause));
                }
            }
        }
    }

    /// Reads a line without its end. In CSV, a quoted field takes the following lines along.
    fn read_record(&mut self, record: &mut Vec<u8>) -> Result<()> {
        record.clear();
        let mut is_in_quotes = false;
        loop {
            let start = record.len();
            self.read_line(record)?;
            let table = self.records.table();
            is_in_quotes =
                table.format == DeclaredFormat::Csv && table.csv.ends_in_quotes(&record[start..], is_in_quotes);
            if !is_in_quotes || self.position.has_ended {
                break;
            }
        }
        record.pop_if(|last| *last == b'\n');
        record.pop_if(|last| *last == b'\r');
        Ok(())
    }

    /// Appends a line. It fails for one which shows that the whole file is wrong, since dead letters would not help then.
    fn read_line(&mut self, record: &mut Vec<u8>) -> Result<()> {
        let start = record.len();
        let read = self.file.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', record);
        let length = read.map_err(|cause| Error::io("read", &self.path, cause))? as u64;
        let mut checksum = crc32fast::Hasher::new_with_initial(self.position.checksum);
        checksum.update(&record[start..]);
        self.position.checksum = checksum.finalize();
        self.position.bytes += length;
        self.position.lines += 1;
        self.position.has_ended = length == 0;
        if start == 0 && record.starts_with(BYTE_ORDER_MARK) {
            record.drain(..BYTE_ORDER_MARK.len());
        }

        if length.max(record.len() as u64) > MAX_LINE_BYTES {
            let what = if start == 0 { "the line" } else { "a quote is not closed, or its record" };
            return Err(self.error(Code::TooLarge, &format!("{what} is longer than the limit of 16 MiB")));
        }
        let is_json = ![DeclaredFormat::Csv, DeclaredFormat::Raw].contains(&self.records.table().format);
        let cause = match record[..] {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "the file is saved as UTF-16. Save it as UTF-8",
            [b'[', ..] if is_json && self.position.lines == 1 => {
                "the file holds a JSON array. Write one object on each line"
            }
            _ => return Ok(()),
        };
        Err(self.error(Code::InvalidFile, cause))
    }

    fn error(&self, code: Code, cause: &str) -> Error {
        Error::new(code, format!("{}:{}: {cause}", self.path.display(), self.position.lines)).of_table(&self.schema.id)
    }
}
