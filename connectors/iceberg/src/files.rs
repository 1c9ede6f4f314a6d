//! Naming, writing and reading a table's files.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use arrow_schema::DataType;
use futures::{Stream, StreamExt};
use iceberg::arrow::ArrowFileReader;
use iceberg::io::FileIO;
use iceberg::spec::{DataContentType, DataFile, Datum, PrimitiveLiteral, SchemaRef, Struct};
use iceberg::writer::file_writer::{FileWriter, FileWriterBuilder, ParquetWriter, ParquetWriterBuilder};
use parquet::arrow::{PARQUET_FIELD_ID_META_KEY, ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use pipeline_api::{Error, Result};
use uuid::Uuid;

use crate::catalog::Table;
use crate::{OrFatal, settings, storage};

/// A writer holds one row group in memory.
const ROW_GROUP_BYTES: usize = 16 << 20;
/// A longer bound of a data file's column is not stored.
const LONGEST_BOUND: usize = 64;
/// Tells our data files from those that another engine's compaction wrote.
const OWN_PREFIX: &str = "pipeline-";
const TAG_PREFIX: &str = "from-";
const TARGET_BYTES: u64 = 256 << 20;
pub const CODECS: [&str; 4] = ["zstd", "snappy", "gzip", "uncompressed"];

/// Where and how a table's new files are written.
pub struct Home {
    pub io: FileIO,
    pub location: String,
    /// What their names start with. It differs for a table that took the place of another.
    pub prefix: String,
    pub target_bytes: u64,
    compression: Compression,
}

impl Home {
    pub fn of(table: &Table) -> Self {
        let compression = match table.property(settings::CODEC).unwrap_or_default().to_lowercase().as_str() {
            "snappy" => Compression::SNAPPY,
            "gzip" => Compression::GZIP(Default::default()),
            "uncompressed" => Compression::UNCOMPRESSED,
            _ => Compression::ZSTD(Default::default()),
        };
        Self {
            io: table.inner.file_io().clone(),
            location: table.metadata().location().trim_end_matches('/').to_owned(),
            prefix: format!("{OWN_PREFIX}t{:012x}-", table.metadata().uuid().as_u64_pair().1 & 0xffff_ffff_ffff),
            target_bytes: table.number(settings::TARGET_SIZE).unwrap_or(TARGET_BYTES),
            compression,
        }
    }

    pub fn new_path(&self, folder: &str, extension: &str) -> String {
        format!("{}/{folder}/{}{}.{extension}", self.location, self.prefix, Uuid::new_v4())
    }

    /// For a file of rows or of deletes. `tag` names its share of a merged table.
    pub fn new_data_path(&self, tag: Option<&str>, extension: &str) -> String {
        let tag = tag.map(|tag| format!("{TAG_PREFIX}{tag}.")).unwrap_or_default();
        self.new_path("data", &format!("{tag}{extension}"))
    }
}

pub fn tag(path: &str) -> Option<&str> {
    path.rsplit('/').next()?.split('.').nth(1)?.strip_prefix(TAG_PREFIX)
}

pub fn is_own(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with(OWN_PREFIX))
}

/// Makes a local file outlast a power cut, with its name in this many folders above it.
pub fn sync_with_folders(location: &str, folders: usize) -> Result<()> {
    if pipeline_s3::split(location).is_some() {
        return Ok(());
    }
    let path = storage::local(location);
    let sync = |path: &Path| {
        File::open(path).and_then(|file| file.sync_all()).map_err(|cause| Error::io("write", path, cause))
    };
    path.ancestors().take(folders + 1).try_for_each(sync)
}

/// Deletes a file that nothing refers to. Leaving it does no harm.
pub async fn discard(file_io: &FileIO, path: &str) {
    if let Err(cause) = file_io.delete(path).await {
        tracing::warn!("cannot delete the unused file {path}: {cause}");
    }
}

pub async fn create_parquet(home: &Home, path: &str, schema: SchemaRef) -> Result<ParquetWriter> {
    let properties = WriterProperties::builder()
        .set_compression(home.compression)
        .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
        .set_dictionary_page_size_limit(256 << 10)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        // The crate leaves a row group with shortened statistics out of the file's bounds, which makes them wrong.
        .set_statistics_truncate_length(None)
        .build();
    ParquetWriterBuilder::new(properties, schema).build(home.io.new_output(path).or_fatal()?).await.or_fatal()
}

/// `None` if no row was written.
pub async fn close_parquet(
    writer: ParquetWriter,
    content: DataContentType,
    (spec, partition): (i32, Struct),
) -> Result<Option<DataFile>> {
    let Some(mut builder) = writer.close().await.or_fatal()?.pop() else { return Ok(None) };
    let file = builder.content(content).partition_spec_id(spec).partition(partition).build().or_fatal()?;
    sync_with_folders(file.file_path(), 2)?;
    if content != DataContentType::Data {
        return Ok(Some(file));
    }
    builder.lower_bounds(short_bounds(file.lower_bounds())).upper_bounds(short_bounds(file.upper_bounds()));
    builder.build().map(Some).or_fatal()
}

fn short_bounds(bounds: &HashMap<i32, Datum>) -> HashMap<i32, Datum> {
    let is_short = |bound: &Datum| match bound.literal() {
        PrimitiveLiteral::String(text) => text.len() <= LONGEST_BOUND,
        PrimitiveLiteral::Binary(bytes) => bytes.len() <= LONGEST_BOUND,
        _ => true,
    };
    bounds.iter().filter(|(_, bound)| is_short(bound)).map(|(field, bound)| (*field, bound.clone())).collect()
}

/// These fields of every row of a Parquet file, in these types. A field that is newer than the file is NULL.
pub async fn read_fields(
    file_io: &FileIO,
    path: &str,
    fields: Vec<(i32, DataType)>,
) -> Result<impl Stream<Item = Result<Vec<ArrayRef>>> + Unpin + use<>> {
    let input = file_io.new_input(path).or_fatal()?;
    let reader = ArrowFileReader::new(input.metadata().await.or_fatal()?, input.reader().await.or_fatal()?);
    let builder = ParquetRecordBatchStreamBuilder::new(reader).await.or_fatal()?;
    let index_of = |schema: &arrow_schema::Schema, id: i32| {
        schema
            .fields()
            .iter()
            .position(|field| field.metadata().get(PARQUET_FIELD_ID_META_KEY) == Some(&id.to_string()))
    };
    if !builder.schema().fields().iter().any(|field| field.metadata().contains_key(PARQUET_FIELD_ID_META_KEY)) {
        return Err(Error::fatal(format!("{path} has no field ids. Rewrite it with the engine that added it")));
    }
    let mask = ProjectionMask::roots(
        builder.parquet_schema(),
        fields.iter().filter_map(|(id, _)| index_of(builder.schema(), *id)),
    );
    // Batches of about a megabyte, however wide the rows are.
    let bytes: i64 = builder.metadata().row_groups().iter().map(|group| group.total_byte_size()).sum();
    let batch_rows = ((builder.metadata().file_metadata().num_rows() << 20) / bytes.max(1)).clamp(1, 8192);
    let batches = builder.with_projection(mask).with_batch_size(batch_rows as usize).build().or_fatal()?;
    Ok(batches.map(move |batch| {
        let batch: RecordBatch = batch.or_fatal()?;
        let column = |(id, ty): &(i32, DataType)| match index_of(batch.schema_ref(), *id) {
            Some(index) => Ok(arrow_cast::cast(batch.column(index), ty)?),
            None => Ok(new_null_array(ty, batch.num_rows())),
        };
        fields.iter().map(column).collect()
    }))
}
