//! Reads one table's file of JSON Lines.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pipeline_api::{Change, Code, Error, Event, Output, Result, TableSchema, now_micros};
use pipeline_formats::{DeclaredTable, RecordReader};
use serde::{Deserialize, Serialize};

const MAX_LINE_BYTES: u64 = 16 << 20;
/// A batch ends with the line that takes it to this size.
const BATCH_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// How much of a file has been read.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    pub bytes: u64,
    lines: u64,
}

pub struct LineReader {
    pub schema: Arc<TableSchema>,
    pub position: Position,
    pub has_ended: bool,
    path: PathBuf,
    file: BufReader<File>,
    records: RecordReader,
}

impl LineReader {
    pub fn open(table: &DeclaredTable, path: &Path, position: Position) -> Result<Self> {
        tracing::debug!("reading {} from {}, after line {}", table.id(), path.display(), position.lines);
        let mut file = File::open(path).map_err(|cause| Error::io("read", path, cause))?;
        // A pipe cannot seek, and need not unless the run has to recover.
        if position.bytes > 0 {
            file.seek(SeekFrom::Start(position.bytes)).map_err(|cause| Error::io("read again", path, cause))?;
        }
        Ok(Self {
            schema: table.schema.clone(),
            position,
            has_ended: false,
            path: path.to_owned(),
            file: BufReader::with_capacity(BUFFER_BYTES, file),
            records: RecordReader::new(&table.schema, table.input_format()),
        })
    }

    /// Emits up to `max_lines` lines as one batch, and raises `sequence` by one for each.
    pub async fn emit(&mut self, max_lines: usize, sequence: &mut u64, output: &mut dyn Output) -> Result<()> {
        let byte_limit = self.position.bytes + BATCH_BYTES;
        let line_limit = self.position.lines.saturating_add(max_lines as u64);
        let time = now_micros();
        let mut line = Vec::new();
        while !self.has_ended && self.position.bytes < byte_limit && self.position.lines < line_limit {
            self.read_line(&mut line)?;
            *sequence += 1;
            let record = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line).trim_ascii();
            if record.is_empty() {
                continue;
            }
            let metadata = Change { position: self.position.lines, time, sequence: *sequence, ..Change::default() };
            if let Err(unreadable) = self.records.push(record, metadata) {
                output.reject(*unreadable).await?;
            }
        }
        if self.has_ended {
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

    /// Fails for a line which shows that the file as a whole is not JSON Lines, since dead letters would not help then.
    fn read_line(&mut self, line: &mut Vec<u8>) -> Result<()> {
        line.clear();
        let read = self.file.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', line);
        let length = read.map_err(|cause| Error::io("read", &self.path, cause))? as u64;
        self.position.bytes += length;
        self.position.lines += 1;
        self.has_ended = length == 0;

        if length > MAX_LINE_BYTES {
            return Err(self.error(Code::TooLarge, "the line is longer than the limit of 16 MiB"));
        }
        let cause = match line[..] {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "the file is saved as UTF-16. Save it as UTF-8",
            [b'[', ..] if self.position.lines == 1 => "the file holds a JSON array. Write one object on each line",
            _ => return Ok(()),
        };
        Err(self.error(Code::InvalidFile, cause))
    }

    fn error(&self, code: Code, cause: &str) -> Error {
        Error::new(code, format!("{}:{}: {cause}", self.path.display(), self.position.lines)).of_table(&self.schema.id)
    }
}
