//! Computes the terms that rows are partitioned or sorted by.

use arrow_array::{Array, ArrayRef, BinaryArray, RecordBatch};
use arrow_row::{RowConverter, SortField};
use iceberg::arrow::arrow_primitive_to_literal;
use iceberg::spec::{PartitionSpec, Schema, Transform, Type};
use pipeline_api::{Code, Error, Result};

use super::{partition_spec, partition_values};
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

    /// For a sort key. Terms that do not fit the schema sort nothing.
    pub fn for_sorting(schema: &Schema, terms: &[String]) -> Result<Self> {
        let spec = partition_spec::from_terms(terms, schema).ok().and_then(|spec| spec.bind(schema.clone()).ok());
        Self::new(schema, &spec.unwrap_or_else(PartitionSpec::unpartition_spec))
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// Each row's terms, as bytes that compare as those terms do.
    pub fn keys(&self, rows: &RecordBatch) -> Result<BinaryArray> {
        if self.is_empty() {
            return Ok(BinaryArray::from_iter_values(std::iter::repeat_n([], rows.num_rows())));
        }
        let values = self.values(rows)?;
        let types = values.iter().map(|values| SortField::new(values.data_type().clone())).collect();
        Ok(RowConverter::new(types)?.convert_columns(&values)?.try_into_binary()?)
    }

    fn values(&self, rows: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let transform =
            |field: &PartitionField| partition_values::transform(field.transform, rows.column(field.column));
        self.fields.iter().map(transform).collect()
    }

    pub fn partition_of_first(&self, rows: &RecordBatch) -> Result<Partition> {
        let mut literals = Vec::new();
        for (field, values) in self.fields.iter().zip(self.values(&rows.slice(0, 1))?) {
            let mut converted =
                arrow_primitive_to_literal(&values, &field.result_type).or_code(Code::UnsupportedTable)?;
            literals.push(converted.pop().flatten());
        }
        Ok(Partition::new(self.spec_id, literals.into_iter().collect()))
    }
}
