//! Reads a Parquet file in batches that are small once decoded.
//!
//! A dictionary stores a value once however many rows have it, so a file's size says little of its rows'. Text and bytes
//! are therefore read as views, which share the dictionary, and are copied out a few rows at a time.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, UInt32Array, new_null_array};
use arrow_schema::{DataType, FieldRef, Schema};
use futures::{Stream, StreamExt, stream};
use iceberg::arrow::ArrowFileReader;
use iceberg::io::FileIO;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::{PARQUET_FIELD_ID_META_KEY, ParquetRecordBatchStreamBuilder, ProjectionMask};
use pipeline_api::{Error, Result};

use crate::OrFatal;

const BATCH_BYTES: usize = 1 << 20;
const MOST_BATCH_ROWS: i64 = 8192;

/// These fields of every row of a Parquet file, in these types. A field that is newer than the file is NULL.
pub async fn read_fields(
    file_io: &FileIO,
    path: &str,
    fields: Vec<(i32, DataType)>,
) -> Result<impl Stream<Item = Result<Vec<ArrayRef>>> + Unpin + use<>> {
    let input = file_io.new_input(path).or_fatal()?;
    let mut reader = ArrowFileReader::new(input.metadata().await.or_fatal()?, input.reader().await.or_fatal()?);
    let plain = ArrowReaderMetadata::load_async(&mut reader, ArrowReaderOptions::new()).await.or_fatal()?;
    if !plain.schema().fields().iter().any(|field| field.metadata().contains_key(PARQUET_FIELD_ID_META_KEY)) {
        return Err(Error::fatal(format!("{path} has no field ids. Rewrite it with the engine that added it")));
    }
    let views = Schema::new(plain.schema().fields().iter().map(with_views).collect::<Vec<_>>());
    let options = ArrowReaderOptions::new().with_schema(views.into());
    let metadata = ArrowReaderMetadata::try_new(plain.metadata().clone(), options).or_fatal()?;
    let builder = ParquetRecordBatchStreamBuilder::new_with_metadata(reader, metadata);

    let wanted = fields.iter().filter_map(|(id, _)| index_of(builder.schema(), *id));
    let mask = ProjectionMask::roots(builder.parquet_schema(), wanted);
    let rows_per_batch = |group: &parquet::file::metadata::RowGroupMetaData| {
        group.num_rows().saturating_mul(BATCH_BYTES as i64) / group.total_byte_size().max(1)
    };
    let batch_rows = builder.metadata().row_groups().iter().map(rows_per_batch).min().unwrap_or(1);
    let builder = builder.with_projection(mask).with_batch_size(batch_rows.clamp(1, MOST_BATCH_ROWS) as usize);

    let fields = Arc::new(fields);
    Ok(builder.build().or_fatal()?.flat_map(move |batch| {
        let fields = fields.clone();
        let pieces = match batch.or_fatal() {
            Ok(batch) => split(&batch).into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        };
        stream::iter(pieces).map(move |piece| decode(&piece?, &fields))
    }))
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
        other => other.clone(),
    };
    Arc::new((**field).clone().with_data_type(data_type))
}

/// The bytes that one row's text and bytes take once they are copied.
fn decoded_bytes(array: &dyn Array, row: usize) -> usize {
    match array.data_type() {
        DataType::Utf8View => array.as_string_view().views()[row] as u32 as usize,
        DataType::BinaryView => array.as_binary_view().views()[row] as u32 as usize,
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            let elements = list.value_offsets()[row] as usize..list.value_offsets()[row + 1] as usize;
            elements.map(|element| 8 + decoded_bytes(list.values(), element)).sum()
        }
        _ => 0,
    }
}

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

fn decode(piece: &RecordBatch, fields: &[(i32, DataType)]) -> Result<Vec<ArrayRef>> {
    let column = |(id, ty): &(i32, DataType)| {
        let Some(index) = index_of(piece.schema_ref(), *id) else { return Ok(new_null_array(ty, piece.num_rows())) };
        let mut values = piece.column(index).clone();
        if matches!(values.data_type(), DataType::List(_)) {
            // A slice of a list still has every row's elements, which the cast would all copy.
            values = arrow_select::take::take(&values, &UInt32Array::from_iter_values(0..values.len() as u32), None)?;
        }
        Ok(arrow_cast::cast(&values, ty)?)
    };
    fields.iter().map(column).collect()
}
