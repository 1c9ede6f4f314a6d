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
use pipeline_api::{Code, Result};

use super::file_factory::FileFactory;
use super::partition::Partition;
use crate::error::OrCode;
use crate::storage::{discard_on_drop, sync_with_folders};

/// A writer holds one row group in memory.
const ROW_GROUP_BYTES: usize = 16 << 20;
const DICTIONARY_PAGE_BYTES: usize = 256 << 10;
/// Longer values are shortened in the footer. This is more than a path takes, which a delete file's bounds must hold
/// whole.
const LONGEST_STATISTIC: usize = 2048;
/// A longer bound of a data file's column is not stored in the manifest.
const LONGEST_BOUND: usize = 64;

/// A dictionary and statistics each keep copies of a value, so a column with a longer one is written without them.
const LONGEST_COPIED_VALUE: usize = 4 << 20;

pub struct ParquetFile {
    factory: FileFactory,
    path: String,
    schema: SchemaRef,
    /// The writer is made when the first rows come.
    writer: Option<ParquetWriter>,
    /// The columns in which those first rows had a value over [`LONGEST_COPIED_VALUE`].
    large_columns: Vec<usize>,
    /// The fields that have had a value too long for the footer. The Iceberg crate leaves a row group with shortened
    /// statistics out of the file's bounds, which makes those bounds wrong.
    unbounded_fields: HashSet<i32>,
}

impl ParquetFile {
    pub fn new(factory: &FileFactory, path: String, schema: SchemaRef) -> Self {
        Self {
            factory: factory.clone(),
            path,
            schema,
            writer: None,
            large_columns: Vec::new(),
            unbounded_fields: HashSet::new(),
        }
    }

    async fn open(&mut self, rows: &RecordBatch) -> Result<ParquetWriter> {
        let mut properties = WriterProperties::builder()
            .set_compression(self.factory.compression)
            .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
            .set_dictionary_page_size_limit(DICTIONARY_PAGE_BYTES)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_statistics_truncate_length(Some(LONGEST_STATISTIC));

        self.large_columns = large_columns(rows).collect();
        for &index in &self.large_columns {
            let column = ColumnPath::new(vec![rows.schema().field(index).name().clone()]);
            properties = properties
                .set_column_dictionary_enabled(column.clone(), false)
                .set_column_statistics_enabled(column, EnabledStatistics::None);
        }

        let output = self.factory.io.new_output(&self.path).or_code(Code::Io)?;
        ParquetWriterBuilder::new(properties.build(), self.schema.clone()).build(output).await.or_code(Code::Io)
    }

    /// Whether the file can take these rows without copying large values.
    pub fn can_take(&self, rows: &RecordBatch) -> bool {
        large_columns(rows).all(|index| self.large_columns.contains(&index))
    }

    pub async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        for (field, column) in self.schema.as_struct().fields().iter().zip(rows.columns()) {
            if has_value_over(column, LONGEST_STATISTIC) {
                self.unbounded_fields.extend(leaf_ids(field));
            }
        }

        let writer = match self.writer.take() {
            Some(writer) => writer,
            None => self.open(rows).await?,
        };
        self.writer.insert(writer).write(rows).await.or_code(Code::Io)
    }

    pub fn written_bytes(&self) -> u64 {
        self.writer.as_ref().map_or(0, |writer| writer.current_written_size() as u64)
    }

    /// Makes the file durable, and returns its entry for a manifest. Returns `None` if no row was written.
    pub async fn close(mut self, content: DataContentType, partition: Partition) -> Result<Option<DataFile>> {
        let Some(writer) = self.writer.take() else {
            return Ok(None);
        };
        let Some(mut builder) = writer.close().await.or_code(Code::Io)?.pop() else {
            return Ok(None);
        };
        builder.content(content).partition_spec_id(partition.spec_id).partition(partition.values);
        let file = builder.build().or_code(Code::Internal)?;
        sync_with_folders(file.file_path(), 2)?;

        builder.lower_bounds(self.usable_bounds(file.lower_bounds(), content));
        builder.upper_bounds(self.usable_bounds(file.upper_bounds(), content));
        builder.build().map(Some).or_code(Code::Internal)
    }

    fn usable_bounds(&self, bounds: &HashMap<i32, Datum>, content: DataContentType) -> HashMap<i32, Datum> {
        let mut usable = HashMap::new();
        for (field, bound) in bounds {
            if !self.unbounded_fields.contains(field) && (content != DataContentType::Data || is_short(bound)) {
                usable.insert(*field, bound.clone());
            }
        }
        usable
    }
}

/// A run that fails at each start would otherwise leave a file each time.
impl Drop for ParquetFile {
    fn drop(&mut self) {
        if self.writer.take().is_some() {
            discard_on_drop(&self.factory.io, &self.path);
        }
    }
}

/// The ids under which a field's bounds are stored. For a nested field, those are of the fields within it.
fn leaf_ids(field: &NestedField) -> Vec<i32> {
    match &*field.field_type {
        Type::List(list) => leaf_ids(&list.element_field),
        Type::Map(map) => [leaf_ids(&map.key_field), leaf_ids(&map.value_field)].concat(),
        Type::Struct(fields) => fields.fields().iter().flat_map(|field| leaf_ids(field)).collect(),
        _ => vec![field.id],
    }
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
        DataType::Map(..) => has_value_over(array.as_map().entries(), bytes),
        DataType::Struct(_) => array.as_struct().columns().iter().any(|field| has_value_over(field, bytes)),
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
