//! Sorts a buffer's rows into files: one for each bucket of each partition, in the order of the key.

use std::collections::BTreeSet;
use std::sync::Arc;

use ahash::AHashMap;
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, Int8Array, Int64Array, RecordBatch};
use arrow_row::{RowConverter, Rows, SortField};
use arrow_schema::{Field, Schema as ArrowSchema, SchemaRef};
use arrow_select::interleave::interleave_record_batch;
use pipeline_api::{Code, Error, Result, TableSchema};
use uuid::Uuid;

use super::buffer::Buffer;
use crate::folder::TableFolder;
use crate::format::manifest::{Entry, NewFile};
use crate::format::{PartitionFolders, Schema, binary_row, data_file, fits_folder_name};
use crate::parallel;

/// Rows are put in order and encoded this many at a time.
const BATCH_ROWS: usize = 4096;

pub struct Layout {
    pub folder: TableFolder,
    pub partitions: PartitionFolders,
    /// The planned columns, in the types of a data file.
    pub columns: SchemaRef,
    file_schema: SchemaRef,
    /// The indexes of the partition columns, and those of the key's other columns. Both are in the table's order.
    partition_columns: Vec<usize>,
    key_columns: Vec<usize>,
    schema_id: i64,
    buckets: i32,
}

/// A row of a buffer.
#[derive(Clone, Copy)]
struct Place {
    batch: u32,
    row: u32,
    /// Its number among all the buffer's rows.
    number: u32,
}

/// The rows of one file, in the buffer's order.
struct Group {
    bucket: i32,
    places: Vec<Place>,
}

fn pick(batch: &RecordBatch, columns: &[usize]) -> Vec<ArrayRef> {
    columns.iter().map(|&index| batch.column(index).clone()).collect()
}

impl Layout {
    /// `schema` has a field for each planned column.
    pub fn new(folder: TableFolder, schema: &Schema, planned: &TableSchema) -> Result<Self> {
        let unfit = || Error::new(Code::Internal, "its schema lacks a planned column");
        let field =
            |name: &str| schema.field(name).and_then(|field| Some((field.id, field.arrow()?))).ok_or_else(unfit);
        let (ids, columns): (Vec<i32>, Vec<Field>) = planned.names().map(field).collect::<Result<_>>()?;
        let index_of = |name: &String| planned.position(name).ok_or_else(unfit);
        let key_names = schema.primary_keys.iter().filter(|name| !schema.partition_keys.contains(name));
        let key_columns: Vec<usize> = key_names.map(index_of).collect::<Result<_>>()?;

        let mut file_fields: Vec<Field> =
            key_columns.iter().map(|&index| data_file::key_field(ids[index], &columns[index])).collect();
        if !key_columns.is_empty() {
            file_fields.extend([data_file::sequence_field(), data_file::kind_field()]);
        }
        file_fields.extend(columns.iter().cloned());
        Ok(Self {
            folder,
            partitions: PartitionFolders::of(schema)?,
            columns: Arc::new(ArrowSchema::new(columns)),
            file_schema: Arc::new(ArrowSchema::new(file_fields)),
            partition_columns: schema.partition_keys.iter().map(index_of).collect::<Result<_>>()?,
            key_columns,
            schema_id: schema.id,
            buckets: schema.buckets(),
        })
    }

    /// The numbers of the rows whose partition cannot have a folder.
    pub fn overlong_partitions(&self, rows: &RecordBatch) -> BTreeSet<usize> {
        let mut overlong = BTreeSet::new();
        for &index in &self.partition_columns {
            let Some(texts) = rows.column(index).as_string_opt::<i32>() else { continue };
            let name = self.columns.field(index).name();
            overlong.extend((0..rows.num_rows()).filter(|&row| !fits_folder_name(name, texts.value(row))));
        }
        overlong
    }

    /// It blocks, and the files are durable when it returns.
    pub fn write_files(&self, buffer: &Buffer) -> Result<Vec<NewFile>> {
        let keys = self.sort_keys(buffer)?;
        // On local disk, more threads cost a quarter more memory, which the allocator holds after their encoders end.
        let threads = if self.folder.is_local() { 1 } else { parallel::THREADS };
        parallel::map_on(threads, self.groups(buffer)?, |mut group| {
            if let Some(keys) = &keys {
                let key_of = |place: &Place| keys.row(place.number as usize);
                // The sort is stable, so the last of a key's rows is its latest.
                group.places.sort_by(|one, other| key_of(one).cmp(&key_of(other)));
                group.places.dedup_by(|later, kept| {
                    let is_same = key_of(later) == key_of(kept);
                    if is_same {
                        *kept = *later;
                    }
                    is_same
                });
            }
            self.write_file(buffer, &group)
        })
    }

    /// Arrow's rows sort as Paimon's keys do, for every type that a key may have here.
    fn sort_keys(&self, buffer: &Buffer) -> Result<Option<Rows>> {
        if self.key_columns.is_empty() {
            return Ok(None);
        }
        let fields =
            self.key_columns.iter().map(|&index| SortField::new(self.columns.field(index).data_type().clone()));
        let converter = RowConverter::new(fields.collect())?;
        let mut keys = converter.empty_rows(buffer.kinds.len(), 0);
        for batch in &buffer.batches {
            converter.append(&mut keys, &pick(batch, &self.key_columns))?;
        }
        Ok(Some(keys))
    }

    fn groups(&self, buffer: &Buffer) -> Result<Vec<Group>> {
        let mut partition_numbers: AHashMap<Vec<u8>, usize> = AHashMap::new();
        let mut groups: AHashMap<(usize, i32), Vec<Place>> = AHashMap::new();
        let mut bytes = Vec::new();
        let mut number = 0;
        for (batch, rows) in (0..).zip(&buffer.batches) {
            let partition_columns = pick(rows, &self.partition_columns);
            let key_columns = pick(rows, &self.key_columns);
            for row in 0..rows.num_rows() {
                let mut partition = 0;
                if !partition_columns.is_empty() {
                    binary_row::write(&partition_columns, row, &mut bytes)?;
                    let next = partition_numbers.len();
                    partition = match partition_numbers.get(&bytes) {
                        Some(known) => *known,
                        None => *partition_numbers.entry(bytes.clone()).or_insert(next),
                    };
                }
                let mut bucket = 0;
                if self.buckets > 1 {
                    binary_row::write(&key_columns, row, &mut bytes)?;
                    bucket = binary_row::bucket_of(&bytes, self.buckets);
                }
                groups.entry((partition, bucket)).or_default().push(Place { batch, row: row as u32, number });
                number += 1;
            }
        }
        Ok(groups.into_iter().map(|((_, bucket), places)| Group { bucket, places }).collect())
    }

    fn write_file(&self, buffer: &Buffer, Group { bucket, places }: &Group) -> Result<NewFile> {
        let batches: Vec<&RecordBatch> = buffer.batches.iter().collect();
        let sequence = |place: &Place| buffer.first_sequence + i64::from(place.number);
        let kind = |place: &Place| buffer.kinds[place.number as usize];
        let file_rows = |places: &[Place]| {
            let indexes: Vec<_> = places.iter().map(|place| (place.batch as usize, place.row as usize)).collect();
            let rows = interleave_record_batch(&batches, &indexes)?;
            let mut columns = pick(&rows, &self.key_columns);
            if !columns.is_empty() {
                columns.push(Arc::new(Int64Array::from_iter_values(places.iter().map(sequence))));
                columns.push(Arc::new(Int8Array::from_iter_values(places.iter().map(kind))));
            }
            columns.extend_from_slice(rows.columns());
            Ok(RecordBatch::try_new(self.file_schema.clone(), columns)?)
        };
        let bytes = data_file::encode(&self.file_schema, places.chunks(BATCH_ROWS).map(file_rows))?;

        let serialize = |columns: &[usize], place: Place| {
            binary_row::serialize(&pick(batches[place.batch as usize], columns), place.row as usize)
        };
        let file = NewFile {
            name: format!("data-{}-0.parquet", Uuid::new_v4()),
            partition: serialize(&self.partition_columns, places[0])?,
            bucket: *bucket,
            total_buckets: self.buckets,
            schema_id: self.schema_id,
            bytes: bytes.len() as i64,
            rows: places.len() as i64,
            deletes: places.iter().filter(|place| data_file::is_removal(kind(place))).count() as i64,
            min_key: serialize(&self.key_columns, places[0])?,
            max_key: serialize(&self.key_columns, places[places.len() - 1])?,
            min_sequence: places.iter().map(sequence).min().unwrap_or_default(),
            max_sequence: places.iter().map(sequence).max().unwrap_or_default(),
        };
        self.folder.data_file(&self.partitions, &Entry::adding(&file))?.create(&bytes)?;
        Ok(file)
    }
}
