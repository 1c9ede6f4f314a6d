//! Sorts rows by their partition and then by the sort key, on disk once they outgrow memory.
//!
//! **Invariant.** Rows with equal keys keep their order, and each comes out with the number that it had going in.
//!
//! **Crashes.** The runs lie in the cache folder, which the next start empties.

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::UInt64Type;
use arrow_array::{ArrayRef, BinaryArray, RecordBatch, UInt64Array};
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use arrow_select::interleave::interleave_record_batch;
use pipeline_api::{Error, Result};
use tempfile::TempPath;

use crate::table::Partitioner;

/// A merge holds one batch of about this size for each run.
const BATCH_BYTES: usize = 192 << 10;
const MOST_RUNS: usize = 64;

type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

pub struct Sorter {
    pub partitioner: Partitioner,
    order: Partitioner,
    schema: SchemaRef,
    /// The table's columns, and then each row's partition, its sort key and its number.
    run_schema: SchemaRef,
    folder: PathBuf,
    runs: Vec<TempPath>,
    /// How many rows the runs have.
    rows: u64,
}

/// Consecutive rows of one partition.
pub struct Piece {
    pub rows: RecordBatch,
    pub numbers: UInt64Array,
    /// The piece before had another partition, or there was none.
    pub starts_partition: bool,
}

impl Sorter {
    pub fn new(partitioner: Partitioner, order: Partitioner, schema: SchemaRef, folder: PathBuf) -> Self {
        let own = [("partition", DataType::Binary), ("order", DataType::Binary), ("number", DataType::UInt64)];
        let own = own.map(|(name, ty)| Arc::new(Field::new(name, ty, false)));
        let run_schema = Arc::new(Schema::new(schema.fields().iter().cloned().chain(own).collect::<Vec<_>>()));
        Self { partitioner, order, schema, run_schema, folder, runs: Vec::new(), rows: 0 }
    }

    pub fn has_runs(&self) -> bool {
        !self.runs.is_empty()
    }

    pub fn can_spill(&self) -> bool {
        self.runs.len() < MOST_RUNS
    }

    /// Moves the next rows to the disk.
    pub fn spill(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        let file = tempfile::NamedTempFile::new_in(&self.folder);
        let (file, path) = file.map_err(|cause| Error::io("create a file in", &self.folder, cause))?.into_parts();
        let failed = |cause| Error::io("write", &path, std::io::Error::other(cause));

        let mut writer = StreamWriter::try_new(BufWriter::new(file), &self.run_schema).map_err(failed)?;
        for batch in self.sort(batches)? {
            writer.write(&batch?).map_err(failed)?;
        }
        writer.finish().and_then(|()| writer.flush()).map_err(failed)?;
        self.runs.push(path);
        Ok(())
    }

    /// Takes the rows that have been spilled, and these after them.
    pub fn merge(&mut self, last: Vec<RecordBatch>) -> Result<Merge> {
        let mut runs = Vec::<Batches>::new();
        for path in std::mem::take(&mut self.runs) {
            let file = File::open(&path).map_err(|cause| Error::io("read", &path, cause))?;
            runs.push(Box::new(StreamReader::try_new(BufReader::new(file), None)?.map(|batch| Ok(batch?))));
        }
        runs.push(self.sort(last)?);
        self.rows = 0;

        let cursors = runs.into_iter().filter_map(|run| Cursor::open(run).transpose()).collect::<Result<_>>()?;
        Ok(Merge { schema: self.schema.clone(), cursors, partition: None })
    }

    pub fn clear(&mut self) {
        self.runs.clear();
        self.rows = 0;
    }

    fn sort(&mut self, batches: Vec<RecordBatch>) -> Result<Batches> {
        let mut keyed = Vec::new();
        for rows in batches {
            let first = self.rows;
            self.rows += rows.num_rows() as u64;
            let own: [ArrayRef; 3] = [
                Arc::new(self.partitioner.keys(&rows)?),
                Arc::new(self.order.keys(&rows)?),
                Arc::new(UInt64Array::from_iter_values(first..self.rows)),
            ];
            keyed.push(RecordBatch::try_new(self.run_schema.clone(), [rows.columns(), &own].concat())?);
        }

        let keys: Vec<Keys> = keyed.iter().map(Keys::of).collect();
        let mut places = Vec::new();
        for (index, batch) in keyed.iter().enumerate() {
            places.extend((0..batch.num_rows()).map(|row| (index, row)));
        }
        places.sort_by_key(|&(index, row)| keys[index].at(row));

        let bytes: usize = keyed.iter().map(RecordBatch::get_array_memory_size).sum();
        let batch_rows = (BATCH_BYTES * places.len() / bytes.max(1)).max(1);
        Ok(Box::new((0..places.len()).step_by(batch_rows).map(move |start| {
            let end = places.len().min(start + batch_rows);
            Ok(interleave_record_batch(&Vec::from_iter(&keyed), &places[start..end])?)
        })))
    }
}

/// The last three columns of a run's batch.
struct Keys {
    partitions: BinaryArray,
    orders: BinaryArray,
    numbers: UInt64Array,
}

impl Keys {
    fn of(batch: &RecordBatch) -> Self {
        let own = &batch.columns()[batch.num_columns() - 3..];
        Self {
            partitions: own[0].as_binary().clone(),
            orders: own[1].as_binary().clone(),
            numbers: own[2].as_primitive::<UInt64Type>().clone(),
        }
    }

    #[inline]
    fn at(&self, row: usize) -> (&[u8], &[u8], u64) {
        (self.partitions.value(row), self.orders.value(row), self.numbers.value(row))
    }
}

/// The next row of one run.
struct Cursor {
    rest: Batches,
    batch: RecordBatch,
    keys: Keys,
    row: usize,
}

impl Cursor {
    /// Returns `None` if the run has no more rows.
    fn open(mut rest: Batches) -> Result<Option<Self>> {
        Ok(rest.next().transpose()?.map(|batch| Self { rest, keys: Keys::of(&batch), batch, row: 0 }))
    }

    fn is_past_batch(&self) -> bool {
        self.row == self.keys.numbers.len()
    }

    #[inline]
    fn key(&self) -> (&[u8], &[u8], u64) {
        self.keys.at(self.row)
    }
}

pub struct Merge {
    schema: SchemaRef,
    cursors: Vec<Cursor>,
    /// The key of the last piece's partition.
    partition: Option<Vec<u8>>,
}

impl Merge {
    pub fn next_piece(&mut self) -> Result<Option<Piece>> {
        self.cursors.sort_by(|left, right| left.key().cmp(&right.key()));
        let Some(first) = self.cursors.first() else { return Ok(None) };
        let partition = first.key().0.to_vec();

        // A piece ends with any cursor's batch, since the next batch may have the next row.
        let mut by_key: Vec<usize> = (0..self.cursors.len()).collect();
        let mut places = Vec::new();
        let ended = loop {
            let least = by_key[0];
            if self.cursors[least].key().0 != partition {
                break None;
            }
            places.push((least, self.cursors[least].row));
            self.cursors[least].row += 1;
            if self.cursors[least].is_past_batch() {
                break Some(least);
            }
            let key = self.cursors[least].key();
            let passed = by_key[1..].iter().take_while(|other| self.cursors[**other].key() < key).count();
            by_key[..=passed].rotate_left(1);
        };

        let batches: Vec<&RecordBatch> = self.cursors.iter().map(|cursor| &cursor.batch).collect();
        let merged = interleave_record_batch(&batches, &places)?;
        if let Some(index) = ended {
            let rest = self.cursors.swap_remove(index).rest;
            self.cursors.extend(Cursor::open(rest)?);
        }

        let starts_partition = self.partition.as_ref() != Some(&partition);
        self.partition = Some(partition);
        let rows = RecordBatch::try_new(self.schema.clone(), merged.columns()[..self.schema.fields().len()].to_vec())?;
        Ok(Some(Piece { rows, numbers: Keys::of(&merged).numbers, starts_partition }))
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::Int32Array;
    use arrow_array::types::Int32Type;
    use iceberg::spec::{NestedField, PrimitiveType, Type};

    use super::*;

    #[test]
    fn spilled_rows_come_back_by_partition_then_by_key_then_in_their_order() {
        let field = |id, name| NestedField::required(id, name, Type::Primitive(PrimitiveType::Int)).into();
        let schema = iceberg::spec::Schema::builder().with_fields([field(1, "day"), field(2, "rank")]).build().unwrap();
        let arrow = Arc::new(iceberg::arrow::schema_to_arrow_schema(&schema).unwrap());
        let by = |term: &str| Partitioner::for_sorting(&schema, &[term.to_owned()]).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let mut sorter = Sorter::new(by("day"), by("rank"), arrow.clone(), folder.path().to_owned());

        let all: Vec<(i32, i32, u64)> = (0..60_000).map(|n| (n * 31 % 7 - 3, n * 17 % 101 - 50, n as u64)).collect();
        let batch = |rows: &[(i32, i32, u64)]| {
            let days = Int32Array::from_iter_values(rows.iter().map(|row| row.0));
            let ranks = Int32Array::from_iter_values(rows.iter().map(|row| row.1));
            RecordBatch::try_new(arrow.clone(), vec![Arc::new(days), Arc::new(ranks)]).unwrap()
        };
        sorter.spill(all[..30_000].chunks(999).map(batch).collect()).unwrap();
        sorter.spill(vec![batch(&all[30_000..30_001])]).unwrap();
        let mut merge = sorter.merge(vec![batch(&all[30_001..])]).unwrap();

        let mut found = Vec::<(i32, i32, u64)>::new();
        while let Some(Piece { rows, numbers, starts_partition }) = merge.next_piece().unwrap() {
            let value = |column: usize, row| rows.column(column).as_primitive::<Int32Type>().value(row);
            assert_eq!(starts_partition, found.last().is_none_or(|last| last.0 != value(0, 0)));
            assert_eq!(value(0, 0), value(0, rows.num_rows() - 1));
            found.extend((0..rows.num_rows()).map(|row| (value(0, row), value(1, row), numbers.value(row))));
        }
        let mut expected = all;
        expected.sort();
        assert_eq!(found, expected);
    }
}
