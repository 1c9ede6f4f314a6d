//! Splits the rows of a partitioned table among its partitions.

use std::collections::HashMap;

use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_row::{RowConverter, SortField};
use arrow_select::interleave::interleave_record_batch;
use iceberg::arrow::arrow_primitive_to_literal;
use iceberg::spec::{PartitionSpec, Schema, Transform, Type};
use pipeline_api::{Code, Error, Result};

use super::partition_values;
use crate::error::OrCode;
use crate::format::Partition;

pub struct Partitioner {
    spec_id: i32,
    fields: Vec<PartitionField>,
}

struct PartitionField {
    column: usize,
    transform: Transform,
    /// The type of the transform's results.
    result_type: Type,
}

pub struct PartitionRows {
    pub partition: Partition,
    pub rows: RecordBatch,
}

impl Partitioner {
    pub fn new(schema: &Schema, spec: &PartitionSpec) -> Result<Self> {
        let results = spec.partition_type(schema).or_code(Code::UnsupportedTable)?;
        let mut fields = Vec::new();
        for (field, result) in spec.fields().iter().zip(results.fields()) {
            let Some(column) = schema.as_struct().fields().iter().position(|column| column.id == field.source_id)
            else {
                return Err(Error::new(
                    Code::UnsupportedTable,
                    format!("partition field {} has no column", field.name),
                ));
            };
            fields.push(PartitionField {
                column,
                transform: field.transform,
                result_type: (*result.field_type).clone(),
            });
        }
        Ok(Self { spec_id: spec.spec_id(), fields })
    }

    /// Gives the rows of one partition at a time. `is_kept` gets each row's number among all, and may leave the row
    /// out.
    pub fn split<'a>(
        &'a self,
        batches: &'a [RecordBatch],
        is_kept: impl Fn(usize) -> bool,
    ) -> Result<impl Iterator<Item = Result<PartitionRows>> + 'a> {
        // For each partition's encoded values, this has the batch and the row of each member, as `interleave` takes
        // them.
        let mut partitions = HashMap::<Vec<u8>, Vec<(usize, usize)>>::new();
        let mut rows_before = 0;
        for (index, batch) in batches.iter().enumerate() {
            let values = self.values(batch)?;
            let types = values.iter().map(|values| SortField::new(values.data_type().clone())).collect();
            let keys = RowConverter::new(types)?.convert_columns(&values)?;

            for (row, key) in keys.iter().enumerate() {
                if !is_kept(rows_before + row) {
                    continue;
                }
                // The lookup comes first so that a key is copied only once for each partition.
                if let Some(members) = partitions.get_mut(key.data()) {
                    members.push((index, row));
                } else {
                    partitions.insert(key.data().to_vec(), vec![(index, row)]);
                }
            }
            rows_before += batch.num_rows();
        }

        let batches: Vec<&RecordBatch> = batches.iter().collect();
        Ok(partitions.into_values().map(move |members| {
            let rows = interleave_record_batch(&batches, &members)?;
            Ok(PartitionRows { partition: self.partition_of_first(&rows)?, rows })
        }))
    }

    fn values(&self, rows: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let transform =
            |field: &PartitionField| partition_values::transform(field.transform, rows.column(field.column));
        self.fields.iter().map(transform).collect()
    }

    fn partition_of_first(&self, rows: &RecordBatch) -> Result<Partition> {
        let mut literals = Vec::new();
        for (field, values) in self.fields.iter().zip(self.values(&rows.slice(0, 1))?) {
            let mut converted =
                arrow_primitive_to_literal(&values, &field.result_type).or_code(Code::UnsupportedTable)?;
            literals.push(converted.pop().flatten());
        }
        Ok(Partition::new(self.spec_id, literals.into_iter().collect()))
    }
}
