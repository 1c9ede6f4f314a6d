//! Writes a Parquet file, with statistics that stay short whatever its values are.

use std::collections::{HashMap, HashSet};

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_schema::DataType;
use iceberg::spec::{DataContentType, DataFile, Datum, NestedField, PrimitiveLiteral, SchemaRef, Type};
use iceberg::writer::CurrentFileStatus;
use iceberg::writer::file_writer::{FileWriter, FileWriterBuilder, ParquetWriter, ParquetWriterBuilder};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use pipeline_api::Result;

use crate::OrFatal;
use crate::files::{Home, sync_with_folders};
use crate::listing::Partition;

/// A writer holds one row group in memory.
const ROW_GROUP_BYTES: usize = 16 << 20;
/// Longer values are shortened in the footer. It is more than a path takes, which a delete file's bounds must hold whole.
const LONGEST_STATISTIC: usize = 2048;
/// A longer bound of a data file's column is not stored in the manifest.
const LONGEST_BOUND: usize = 64;

pub struct ParquetFile {
    writer: ParquetWriter,
    schema: SchemaRef,
    /// The fields that have had a value too long for the footer. The crate leaves a row group with shortened statistics out
    /// of the file's bounds, which makes them wrong.
    unbounded: HashSet<i32>,
}

impl ParquetFile {
    pub async fn create(home: &Home, path: &str, schema: SchemaRef) -> Result<Self> {
        let properties = WriterProperties::builder()
            .set_compression(home.compression)
            .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
            .set_dictionary_page_size_limit(256 << 10)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_statistics_truncate_length(Some(LONGEST_STATISTIC))
            .build();
        let output = home.io.new_output(path).or_fatal()?;
        let writer = ParquetWriterBuilder::new(properties, schema.clone()).build(output).await.or_fatal()?;
        Ok(Self { writer, schema, unbounded: HashSet::new() })
    }

    pub async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        for (field, column) in self.schema.as_struct().fields().iter().zip(rows.columns()) {
            if has_long_value(column) {
                self.unbounded.insert(leaf_id(field));
            }
        }
        self.writer.write(rows).await.or_fatal()
    }

    pub fn written_bytes(&self) -> u64 {
        self.writer.current_written_size() as u64
    }

    /// `None` if no row was written.
    pub async fn close(self, content: DataContentType, partition: Partition) -> Result<Option<DataFile>> {
        let Some(mut builder) = self.writer.close().await.or_fatal()?.pop() else { return Ok(None) };
        let file = builder
            .content(content)
            .partition_spec_id(partition.spec)
            .partition(partition.values)
            .build()
            .or_fatal()?;
        sync_with_folders(file.file_path(), 2)?;
        let is_kept = |field: i32, bound: &Datum| {
            !self.unbounded.contains(&field) && (content != DataContentType::Data || is_short(bound))
        };
        let kept = |bounds: &HashMap<i32, Datum>| {
            let kept = bounds.iter().filter(|(field, bound)| is_kept(**field, bound));
            kept.map(|(field, bound)| (*field, bound.clone())).collect()
        };
        builder.lower_bounds(kept(file.lower_bounds())).upper_bounds(kept(file.upper_bounds()));
        builder.build().map(Some).or_fatal()
    }
}

fn leaf_id(field: &NestedField) -> i32 {
    if let Type::List(list) = &*field.field_type { leaf_id(&list.element_field) } else { field.id }
}

fn has_long_value(array: &dyn Array) -> bool {
    let is_long = |length: usize| length > LONGEST_STATISTIC;
    match array.data_type() {
        DataType::Utf8 => array.as_string::<i32>().offsets().lengths().any(is_long),
        DataType::Binary => array.as_binary::<i32>().offsets().lengths().any(is_long),
        DataType::LargeBinary => array.as_binary::<i64>().offsets().lengths().any(is_long),
        DataType::List(_) => has_long_value(array.as_list::<i32>().values()),
        _ => false,
    }
}

fn is_short(bound: &Datum) -> bool {
    match bound.literal() {
        PrimitiveLiteral::String(text) => text.len() <= LONGEST_BOUND,
        PrimitiveLiteral::Binary(bytes) => bytes.len() <= LONGEST_BOUND,
        _ => true,
    }
}
