//! One table's file of JSON Lines.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use pipeline_api::{Change, Error, Event, Output, Result, now_micros};
use pipeline_formats::{DeclaredTable, RecordReader};
use serde::{Deserialize, Serialize};

const LONGEST_LINE: u64 = 16 << 20;
const BATCH_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    pub bytes: u64,
    lines: u64,
}

pub struct Lines {
    path: PathBuf,
    file: BufReader<File>,
    records: RecordReader,
    pub position: Position,
    pub has_ended: bool,
}

impl Lines {
    pub fn open(table: &DeclaredTable, path: &Path, position: Position) -> Result<Self> {
        let mut file = File::open(path).map_err(|cause| Error::io("read", path, cause))?;
        // A pipe cannot seek, and need not unless the run has to recover.
        if position.bytes > 0 {
            file.seek(SeekFrom::Start(position.bytes)).map_err(|cause| Error::io("read again", path, cause))?;
        }
        let records = RecordReader::new(&table.schema, table.format);
        Ok(Self {
            path: path.to_owned(),
            file: BufReader::with_capacity(1 << 16, file),
            records,
            position,
            has_ended: false,
        })
    }

    /// Emits up to `most` lines. `sequence` counts those of all files.
    pub async fn emit(&mut self, most: usize, sequence: &mut u64, output: &mut dyn Output) -> Result<()> {
        let start = self.position;
        let time = now_micros();
        let mut line = Vec::new();
        while !self.has_ended
            && self.position.bytes < start.bytes + BATCH_BYTES
            && self.position.lines < start.lines.saturating_add(most as u64)
        {
            self.read_line(&mut line)?;
            let record = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            *sequence += 1;
            let origin = Change { position: self.position.lines, time, sequence: *sequence, ..Change::default() };
            if !record.is_empty()
                && let Err(unreadable) = self.records.push(record, origin)
            {
                output.reject(*unreadable).await?;
            }
        }
        if self.has_ended {
            self.records.name_unseen_columns();
        }
        let batch = self.records.finish()?;
        if batch.is_empty() { Ok(()) } else { output.emit(Event::Changes(batch)).await }
    }

    fn read_line(&mut self, line: &mut Vec<u8>) -> Result<()> {
        line.clear();
        let read = self.file.by_ref().take(LONGEST_LINE + 1).read_until(b'\n', line);
        let length = read.map_err(|cause| Error::io("read", &self.path, cause))? as u64;
        self.position = Position { bytes: self.position.bytes + length, lines: self.position.lines + 1 };
        self.has_ended = length == 0;
        let cause = match line[..] {
            _ if length > LONGEST_LINE => "the line is longer than the limit of 16 MiB",
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "the file is saved as UTF-16. Save it as UTF-8",
            [b'[', ..] if self.position.lines == 1 => "the file holds a JSON array. Write one object on each line",
            _ => return Ok(()),
        };
        Err(Error::new(
            pipeline_api::Code::BadValue,
            format!("{}:{}: {cause}", self.path.display(), self.position.lines),
        ))
    }
}
