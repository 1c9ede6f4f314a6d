//! Reads a Parquet file in batches that are small once decoded.
//!
//! A dictionary stores a value once however many rows have it, so a file's size says little of its rows'. Text and
//! bytes are therefore read as views, which share the dictionary, and are copied out a few rows at a time.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::{DataType, FieldRef, Schema};
use async_trait::async_trait;
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use iceberg::arrow::ArrowFileReader;
use iceberg::io::{FileIO, FileMetadata, FileRead};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, RowSelection};
use parquet::arrow::{PARQUET_FIELD_ID_META_KEY, ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::Statistics;
use parquet::schema::types::ColumnDescPtr;
use pipeline_api::{Code, Error, Result, nested};
use roaring::RoaringTreemap;

use super::wanted_field::WantedField;
use crate::error::OrCode;

const BATCH_BYTES: usize = 1 << 20;
const MOST_BATCH_ROWS: i64 = 8192;

/// A file up to this size is fetched in one request, and not its footer and each column by themselves.
const SMALL_FILE_BYTES: u64 = 256 << 10;

/// A file as a manifest names it.
#[derive(Clone, Copy)]
pub struct SizedPath<'a> {
    pub path: &'a str,
    pub bytes: u64,
}

/// Some rows of a file, with the least and the greatest value that an integer field has in them, if those are known.
pub struct RowGroup {
    pub rows: Range<u64>,
    pub bounds: Option<(i64, i64)>,
}

/// Reads these fields of every row of a file.
pub async fn read_fields(
    io: &FileIO,
    file: SizedPath<'_>,
    fields: Vec<WantedField>,
) -> Result<impl Stream<Item = Result<Vec<ArrayRef>>> + Unpin + use<>> {
    read_rows(io, file, fields, None).await
}

/// Reads these fields of the rows at `positions`, in order. With no positions, it reads every row.
pub async fn read_rows(
    io: &FileIO,
    file: SizedPath<'_>,
    fields: Vec<WantedField>,
    positions: Option<&RoaringTreemap>,
) -> Result<impl Stream<Item = Result<Vec<ArrayRef>>> + Unpin + use<>> {
    let mut builder = open(io, file).await?;
    let columns = fields.iter().filter_map(|field| field.find(|id| index_of(builder.schema(), id)));
    let mask = ProjectionMask::roots(builder.parquet_schema(), columns.map(|(index, _)| index));
    let batch_rows = builder.metadata().row_groups().iter().map(rows_per_batch).min().unwrap_or(1);
    let file_rows = builder.metadata().file_metadata().num_rows() as u64;
    if let Some(positions) = positions.filter(|positions| positions.len() < file_rows) {
        let ranges = positions.iter().map(|row| row as usize..row as usize + 1);
        builder = builder.with_row_selection(RowSelection::from_consecutive_ranges(ranges, file_rows as usize));
    }
    let builder = builder.with_projection(mask).with_batch_size(batch_rows.clamp(1, MOST_BATCH_ROWS) as usize);
    let batches = builder.build().or_code(Code::DestinationDamaged)?;

    let fields = Arc::new(fields);
    Ok(batches.flat_map(move |batch| {
        let fields = fields.clone();
        let pieces = match batch.or_code(Code::DestinationDamaged) {
            Ok(batch) => split(&batch).into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        };
        stream::iter(pieces).map(move |piece| decode(&piece?, &fields))
    }))
}

/// The ids of the fields that a file has.
pub async fn field_ids(io: &FileIO, file: SizedPath<'_>) -> Result<Vec<i32>> {
    let id_of = |field: &FieldRef| field.metadata().get(PARQUET_FIELD_ID_META_KEY)?.parse().ok();
    Ok(open(io, file).await?.schema().fields().iter().filter_map(id_of).collect())
}

pub async fn row_groups(io: &FileIO, file: SizedPath<'_>, field: i32) -> Result<Vec<RowGroup>> {
    let builder = open(io, file).await?;
    let is_field = |column: &ColumnDescPtr| {
        let info = column.self_type().get_basic_info();
        info.has_id() && info.id() == field
    };
    let column = builder.parquet_schema().columns().iter().position(is_field);

    let mut groups = Vec::new();
    let mut start = 0;
    for group in builder.metadata().row_groups() {
        let bounds = match column.and_then(|column| group.column(column).statistics()) {
            Some(Statistics::Int32(values)) => {
                values.min_opt().zip(values.max_opt()).map(|(least, most)| (i64::from(*least), i64::from(*most)))
            }
            Some(Statistics::Int64(values)) => values.min_opt().copied().zip(values.max_opt().copied()),
            _ => None,
        };
        let end = start + group.num_rows() as u64;
        groups.push(RowGroup { rows: start..end, bounds });
        start = end;
    }
    Ok(groups)
}

struct WholeFile(Bytes);

#[async_trait]
impl FileRead for WholeFile {
    async fn read(&self, range: Range<u64>) -> iceberg::Result<Bytes> {
        let part = self.0.get(range.start as usize..range.end as usize);
        let cut_short = || iceberg::Error::new(iceberg::ErrorKind::DataInvalid, "a Parquet file has been cut short");
        Ok(self.0.slice_ref(part.ok_or_else(cut_short)?))
    }
}

/// Reads the footer, and asks for text and bytes as views.
async fn open(io: &FileIO, file: SizedPath<'_>) -> Result<ParquetRecordBatchStreamBuilder<ArrowFileReader>> {
    let SizedPath { path, bytes } = file;
    let mut input = io.new_input(path).or_code(Code::Io)?.reader().await.or_code(Code::Io)?;
    if bytes <= SMALL_FILE_BYTES {
        input = Box::new(WholeFile(input.read(0..bytes).await.or_code(Code::DestinationDamaged)?));
    }
    let mut reader = ArrowFileReader::new(FileMetadata { size: bytes }, input);

    let footer = ArrowReaderMetadata::load_async(&mut reader, ArrowReaderOptions::new()).await;
    let footer = footer.or_code(Code::DestinationDamaged)?;
    if !footer.schema().fields().iter().any(|field| field.metadata().contains_key(PARQUET_FIELD_ID_META_KEY)) {
        let message = format!("{path} has no field ids. Rewrite it with the engine that added it");
        return Err(Error::new(Code::DestinationDamaged, message));
    }

    let views = Schema::new(footer.schema().fields().iter().map(with_views).collect::<Vec<_>>());
    let options = ArrowReaderOptions::new().with_schema(views.into());
    let metadata =
        ArrowReaderMetadata::try_new(footer.metadata().clone(), options).or_code(Code::DestinationDamaged)?;
    Ok(ParquetRecordBatchStreamBuilder::new_with_metadata(reader, metadata))
}

fn rows_per_batch(group: &RowGroupMetaData) -> i64 {
    group.num_rows().saturating_mul(BATCH_BYTES as i64) / group.total_byte_size().max(1)
}

fn index_of(schema: &Schema, id: i32) -> Option<usize> {
    let id = id.to_string();
    schema.fields().iter().position(|field| field.metadata().get(PARQUET_FIELD_ID_META_KEY) == Some(&id))
}

fn with_views(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
        DataType::List(element) => DataType::List(with_views(element)),
        DataType::LargeList(element) => DataType::List(with_views(element)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(with_views).collect()),
        DataType::Map(entries, is_sorted) => DataType::Map(with_views(entries), *is_sorted),
        other => other.clone(),
    };
    Arc::new((**field).clone().with_data_type(data_type))
}

/// The bytes that one row's text and bytes take once they are copied.
fn decoded_bytes(array: &dyn Array, row: usize) -> usize {
    match array.data_type() {
        // The low 32 bits of a view are the value's length.
        DataType::Utf8View => array.as_string_view().views()[row] as u32 as usize,
        DataType::BinaryView => array.as_binary_view().views()[row] as u32 as usize,
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            let elements = list.value_offsets()[row] as usize..list.value_offsets()[row + 1] as usize;
            elements.map(|element| 8 + decoded_bytes(list.values(), element)).sum()
        }
        DataType::Map(..) => {
            let map = array.as_map();
            let entries = map.value_offsets()[row] as usize..map.value_offsets()[row + 1] as usize;
            entries.map(|entry| decoded_bytes(map.entries(), entry)).sum()
        }
        DataType::Struct(_) => array.as_struct().columns().iter().map(|field| 8 + decoded_bytes(field, row)).sum(),
        _ => 0,
    }
}

/// Cuts a batch into pieces that each take about [`BATCH_BYTES`] once they are decoded.
fn split(batch: &RecordBatch) -> Vec<RecordBatch> {
    let varying: Vec<&ArrayRef> = batch.columns().iter().filter(|column| !column.data_type().is_primitive()).collect();
    let mut pieces = Vec::new();
    let mut start = 0;
    let mut bytes = 0;
    for row in 0..batch.num_rows() {
        bytes += varying.iter().map(|column| decoded_bytes(column, row)).sum::<usize>();
        if bytes >= BATCH_BYTES || row + 1 == batch.num_rows() {
            pieces.push(batch.slice(start, row + 1 - start));
            start = row + 1;
            bytes = 0;
        }
    }
    pieces
}

fn decode(piece: &RecordBatch, fields: &[WantedField]) -> Result<Vec<ArrayRef>> {
    fields.iter().map(|field| decode_column(piece, field)).collect()
}

fn decode_column(piece: &RecordBatch, field: &WantedField) -> Result<ArrayRef> {
    let Some((index, former)) = field.find(|id| index_of(piece.schema_ref(), id)) else {
        return field.absent(piece.num_rows());
    };

    let mut values = piece.column(index).clone();
    if values.data_type().is_nested() {
        values = nested::compact(&values)?;
    }
    match former {
        Some(former) => field.convert(former, &values),
        None => nested::reshape(&values, &field.ty),
    }
}
