//! A Parquet file of a table. With a key, its rows are sorted by that key, and each has a sequence number and a kind.
//! Of all the rows with one key, that with the highest number counts.

use std::io::{self, BufReader, Read};

use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use arrow_schema::{DataType, Field, SchemaRef};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::{ChunkReader, Length};
use pipeline_api::nested::{self, FIELD_ID};
use pipeline_api::{Code, Error, Result, find_cause};
use pipeline_storage::Location;

use super::damaged;
use super::types::arrow_field;

pub const INSERT: i8 = 0;
const UPDATE_BEFORE: i8 = 1;
pub const UPDATE_AFTER: i8 = 2;
pub const DELETE: i8 = 3;

const KEY_PREFIX: &str = "_KEY_";
const FIRST_KEY_ID: i32 = i32::MAX / 2;
const SEQUENCE: &str = "_SEQUENCE_NUMBER";
const KIND: &str = "_VALUE_KIND";
const DICTIONARY_PAGE_BYTES: usize = 128 << 10;
/// A page's header is read through a buffer of this size.
const HEADER_BUFFER_BYTES: usize = 4 << 10;

pub fn is_removal(kind: i8) -> bool {
    kind == DELETE || kind == UPDATE_BEFORE
}

/// Whether Paimon keeps this column name for itself.
pub fn is_reserved(name: &str) -> bool {
    name.starts_with(KEY_PREFIX) || [SEQUENCE, KIND, "_LEVEL", "_ROW_ID", "rowkind"].contains(&name)
}

pub fn sequence_field() -> Field {
    arrow_field(i32::MAX - 1, SEQUENCE, DataType::Int64).with_nullable(false)
}

pub fn kind_field() -> Field {
    arrow_field(i32::MAX - 2, KIND, DataType::Int8).with_nullable(false)
}

/// The copy of a key's column with which a file starts.
pub fn key_field(id: i32, column: &Field) -> Field {
    arrow_field(FIRST_KEY_ID + id, &format!("{KEY_PREFIX}{}", column.name()), column.data_type().clone())
        .with_nullable(false)
}

pub fn encode(schema: &SchemaRef, batches: impl Iterator<Item = Result<RecordBatch>>) -> Result<Vec<u8>> {
    let failed = |cause: ParquetError| Error::new(Code::Internal, format!("cannot write Parquet: {cause}"));
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_dictionary_page_size_limit(DICTIONARY_PAGE_BYTES)
        .set_statistics_enabled(EnabledStatistics::Chunk);
    // No two rows of a file share these values.
    for field in schema.fields().iter().filter(|field| field.name() == SEQUENCE || field.name().starts_with(KEY_PREFIX))
    {
        properties = properties.set_column_dictionary_enabled(field.name().as_str().into(), false);
    }

    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options).map_err(failed)?;
    for batch in batches {
        writer.write(&batch?).map_err(failed)?;
    }
    writer.into_inner().map_err(failed)
}

/// Gives `visit` the wanted columns of each batch, until it returns `false`. They are found by their ids, and cast to
/// their present types. One that the file lacks is NULL.
pub fn read(
    location: Location,
    bytes: u64,
    wanted: &[Field],
    mut visit: impl FnMut(Vec<ArrayRef>) -> Result<bool>,
) -> Result<()> {
    let name = location.to_string();
    let failed = |cause: &(dyn std::error::Error + 'static)| match find_cause::<Error>(cause) {
        Some(error) => error.clone(),
        None => damaged(&name, cause),
    };
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(StoredFile { location, bytes }, options);
    let builder = builder.map_err(|cause| failed(&cause))?;

    let stored = builder.schema().fields();
    if stored.iter().any(|field| !field.metadata().contains_key(FIELD_ID)) {
        return Err(damaged(&name, "its columns have no ids"));
    }
    let is_same = |one: &Field, other: &Field| one.metadata().get(FIELD_ID) == other.metadata().get(FIELD_ID);
    let roots = (0..stored.len()).filter(|&index| wanted.iter().any(|field| is_same(field, &stored[index])));
    let projection = ProjectionMask::roots(builder.parquet_schema(), roots);

    for batch in builder.with_projection(projection).build().map_err(|cause| failed(&cause))? {
        let batch = batch.map_err(|cause| failed(&cause))?;
        let column = |field: &Field| match batch.schema_ref().fields().iter().position(|stored| is_same(stored, field))
        {
            Some(index) => nested::reshape(batch.column(index), field.data_type()),
            None => Ok(new_null_array(field.data_type(), batch.num_rows())),
        };
        if !visit(wanted.iter().map(column).collect::<Result<_>>()?)? {
            break;
        }
    }
    Ok(())
}

/// A file that is read a page at a time, since a compaction makes files of any size.
#[derive(Clone)]
struct StoredFile {
    location: Location,
    bytes: u64,
}

impl StoredFile {
    fn read(&self, start: u64, length: usize) -> Result<Vec<u8>> {
        let end = start.saturating_add(length as u64).min(self.bytes);
        if start >= end {
            return Ok(Vec::new());
        }
        let expired = || Error::new(Code::Conflict, format!("{} has been removed while it was read", self.location));
        self.location.read_range(start..end)?.ok_or_else(expired)
    }
}

impl Length for StoredFile {
    fn len(&self) -> u64 {
        self.bytes
    }
}

impl ChunkReader for StoredFile {
    type T = BufReader<Tail>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::with_capacity(HEADER_BUFFER_BYTES, Tail { file: self.clone(), start }))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        self.read(start, length).map(Bytes::from).map_err(|error| ParquetError::External(Box::new(error)))
    }
}

/// The bytes of a file from `start` on.
struct Tail {
    file: StoredFile,
    start: u64,
}

impl Read for Tail {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(self.start, buffer.len()).map_err(io::Error::other)?.as_slice().read(buffer)?;
        self.start += length as u64;
        Ok(length)
    }
}
