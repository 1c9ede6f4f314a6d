//! Finds the keys whose current row is old, so that each can be deleted. It blocks.
//!
//! A table's files overlap, and may be too many to merge at once. So one pass notes each key's highest sequence number
//! in a store that outgrows memory, and a second visits the old rows that have it.

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int64Type};
use arrow_array::{ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow_schema::Field;
use arrow_select::filter::filter;
use pipeline_api::{Error, Result, Scalar, Sweep, TableSchema};
use pipeline_state::{StateConfig, StateStore};

use super::layout::Layout;
use super::table::Scratch;
use crate::format::manifest::Entry;
use crate::format::{binary_row, data_file};

pub struct OldRows<'a> {
    pub layout: &'a Layout,
    pub planned: &'a TableSchema,
    pub files: Vec<Entry>,
    pub sweep: Sweep,
    /// The rows with a lower sequence number are old.
    pub mark: i64,
}

impl OldRows<'_> {
    /// Gives batches with the layout's columns, in which only the key has values.
    pub fn visit(&self, scratch: Scratch, mut visit: impl FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let old_files: Vec<&Entry> = self.files.iter().filter(|entry| entry.min_sequence() < self.mark).collect();
        if old_files.is_empty() {
            return Ok(());
        }
        let folder = tempfile::tempdir_in(scratch.folder)
            .map_err(|cause| Error::io("create a folder in", scratch.folder, cause))?;
        let mut latest = StateStore::open(StateConfig::scratch(folder.path(), scratch.bytes), None, None)?;
        for entry in &self.files {
            self.read(entry, &self.planned.key, |rows| rows.note_sequences(&mut latest))?;
        }

        let tested = self.sweep.read.conditions().chain(self.sweep.kept.conditions());
        let tested =
            tested.filter_map(|condition| self.planned.columns.iter().position(|column| column.id == condition.column));
        let columns: Vec<usize> = self.planned.key.iter().copied().chain(tested).collect();
        for entry in old_files {
            self.read(entry, &columns, |rows| {
                let is_taken = self.taken_rows(&rows, &columns, &latest)?;
                if is_taken.true_count() == 0 { Ok(()) } else { visit(self.keys_of(&rows, &is_taken)?) }
            })?;
        }
        Ok(())
    }

    /// `columns` starts with the key's.
    fn read(&self, entry: &Entry, columns: &[usize], mut visit: impl FnMut(FileRows) -> Result<()>) -> Result<()> {
        let mut wanted = vec![data_file::sequence_field(), data_file::kind_field()];
        wanted.extend(columns.iter().map(|&index| self.layout.columns.field(index).clone()));
        let file = self.layout.folder.data_file(&self.layout.partitions, entry)?;
        data_file::read(file, entry.bytes() as u64, &wanted, |arrays| {
            visit(FileRows {
                sequences: arrays[0].as_primitive::<Int64Type>().values(),
                kinds: arrays[1].as_primitive::<Int8Type>().values(),
                key: &arrays[2..][..self.planned.key.len()],
                columns: &arrays[2..],
            })?;
            Ok(true)
        })
    }

    fn taken_rows(&self, rows: &FileRows, columns: &[usize], latest: &StateStore) -> Result<BooleanArray> {
        let mut key = Vec::new();
        let mut is_taken = vec![false; rows.sequences.len()];
        for (row, &sequence) in rows.sequences.iter().enumerate() {
            let value_of = |id| match columns.iter().position(|&index| self.planned.columns[index].id == id) {
                Some(index) => Scalar::of(&rows.columns[index], row),
                None => Scalar::Unknown,
            };
            if sequence < self.mark && !data_file::is_removal(rows.kinds[row]) && self.sweep.takes(value_of) {
                binary_row::write(rows.key, row, &mut key)?;
                is_taken[row] = latest.get(&key)?[..] == sequence.to_be_bytes();
            }
        }
        Ok(is_taken.into())
    }

    fn keys_of(&self, rows: &FileRows, is_taken: &BooleanArray) -> Result<RecordBatch> {
        let column = |(index, field): (usize, &Field)| match self.planned.key.iter().position(|own| *own == index) {
            Some(position) => Ok(filter(&rows.key[position], is_taken)?),
            None => Ok(new_null_array(field.data_type(), is_taken.true_count())),
        };
        let columns =
            self.layout.columns.fields().iter().map(AsRef::as_ref).enumerate().map(column).collect::<Result<_>>()?;
        Ok(RecordBatch::try_new(self.layout.columns.clone(), columns)?)
    }
}

struct FileRows<'a> {
    sequences: &'a [i64],
    kinds: &'a [i8],
    key: &'a [ArrayRef],
    columns: &'a [ArrayRef],
}

impl FileRows<'_> {
    fn note_sequences(&self, latest: &mut StateStore) -> Result<()> {
        let mut key = Vec::new();
        for (row, sequence) in self.sequences.iter().enumerate() {
            binary_row::write(self.key, row, &mut key)?;
            // No sequence number is negative, so their bytes compare as they do.
            let sequence = sequence.to_be_bytes();
            latest.update(&key, |known| {
                if known[..] < sequence[..] {
                    *known = sequence[..].into();
                }
            })?;
        }
        Ok(())
    }
}
