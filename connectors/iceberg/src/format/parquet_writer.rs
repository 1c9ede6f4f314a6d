//! Writes a Parquet file, with statistics that stay short whatever its values are.

use std::collections::{HashMap, HashSet};

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_schema::DataType;
use iceberg::spec::{DataContentType, DataFile, Datum, NestedField, PrimitiveLiteral, SchemaRef, Type};
use iceberg::writer::CurrentFileStatus;
use iceberg::writer::file_writer::{FileWriter, FileWriterBuilder, ParquetWriter, ParquetWriterBuilder};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;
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

/// A dictionary and statistics each keep copies of a value, so a column with a longer one is written without them.
const LONGEST_COPIED_VALUE: usize = 4 << 20;

pub struct ParquetFile {
    home: Home,
    path: String,
    /// It is made for the first rows.
    writer: Option<ParquetWriter>,
    /// Those rows' columns with a value over [`LONGEST_COPIED_VALUE`].
    large_columns: Vec<usize>,
    schema: SchemaRef,
    /// The fields that have had a value too long for the footer. The crate leaves a row group with shortened statistics out
    /// of the file's bounds, which makes them wrong.
    unbounded: HashSet<i32>,
}

impl ParquetFile {
    pub fn new(home: &Home, path: &str, schema: SchemaRef) -> Self {
        let home = home.clone();
        let path = path.to_owned();
        Self { home, path, writer: None, large_columns: Vec::new(), schema, unbounded: HashSet::new() }
    }

    async fn open(&mut self, rows: &RecordBatch) -> Result<ParquetWriter> {
        let mut properties = WriterProperties::builder()
            .set_compression(self.home.compression)
            .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
            .set_dictionary_page_size_limit(256 << 10)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_statistics_truncate_length(Some(LONGEST_STATISTIC));
        self.large_columns = large_columns(rows).collect();
        for &index in &self.large_columns {
            let column = ColumnPath::new(vec![rows.schema().field(index).name().clone()]);
            properties = properties
                .set_column_dictionary_enabled(column.clone(), false)
                .set_column_statistics_enabled(column, EnabledStatistics::None);
        }
        let output = self.home.io.new_output(&self.path).or_fatal()?;
        ParquetWriterBuilder::new(properties.build(), self.schema.clone()).build(output).await.or_fatal()
    }

    /// Whether it can take these rows without copying large values.
    pub fn suits(&self, rows: &RecordBatch) -> bool {
        large_columns(rows).all(|index| self.large_columns.contains(&index))
    }

    pub async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        for (field, column) in self.schema.as_struct().fields().iter().zip(rows.columns()) {
            if has_value_over(column, LONGEST_STATISTIC) {
                self.unbounded.insert(leaf_id(field));
            }
        }
        let writer = match self.writer.take() {
            Some(writer) => writer,
            None => self.open(rows).await?,
        };
        self.writer.insert(writer).write(rows).await.or_fatal()
    }

    pub fn written_bytes(&self) -> u64 {
        self.writer.as_ref().map_or(0, |writer| writer.current_written_size() as u64)
    }

    /// `None` if no row was written.
    pub async fn close(self, content: DataContentType, partition: Partition) -> Result<Option<DataFile>> {
        let Some(writer) = self.writer else { return Ok(None) };
        let Some(mut builder) = writer.close().await.or_fatal()?.pop() else { return Ok(None) };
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

fn large_columns(rows: &RecordBatch) -> impl Iterator<Item = usize> {
    let is_large = |column: &dyn Array| {
        column.get_buffer_memory_size() > LONGEST_COPIED_VALUE && has_value_over(column, LONGEST_COPIED_VALUE)
    };
    (0..rows.num_columns()).filter(move |&index| is_large(rows.column(index)))
}

fn has_value_over(array: &dyn Array, bytes: usize) -> bool {
    let is_long = |length: usize| length > bytes;
    match array.data_type() {
        DataType::Utf8 => array.as_string::<i32>().offsets().lengths().any(is_long),
        DataType::Binary => array.as_binary::<i32>().offsets().lengths().any(is_long),
        DataType::LargeBinary => array.as_binary::<i64>().offsets().lengths().any(is_long),
        DataType::List(_) => has_value_over(array.as_list::<i32>().values(), bytes),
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
