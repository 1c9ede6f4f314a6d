//! Partitioned tables: their spec, and the splitting of rows among their files.

use std::collections::HashMap;

use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_row::{RowConverter, SortField};
use arrow_select::interleave::interleave_record_batch;
use iceberg::arrow::arrow_primitive_to_literal;
use iceberg::spec::{
    PartitionSpec, PartitionSpecRef, Schema, SchemaRef, Struct, Transform, Type, UnboundPartitionSpec,
};
use pipeline_api::{Error, Result};

use crate::OrFatal;
use crate::keys::Digest;
use crate::removals::Removal;

/// `region`, `day(placed_at)` or `bucket[8](id)`.
fn parse(term: &str, schema: &Schema) -> Result<(String, String, Transform)> {
    let call =
        term.strip_suffix(')').and_then(|call| call.split_once('(')).filter(|_| schema.field_by_name(term).is_none());
    let Some((function, column)) = call else { return Ok((term.to_owned(), term.to_owned(), Transform::Identity)) };
    let function = function.trim().to_lowercase();
    let column = column.trim();
    let transform = function
        .parse()
        .ok()
        .filter(|transform| !matches!(transform, Transform::Unknown | Transform::Bucket(0) | Transform::Truncate(0)));
    let known = "identity, year, month, day, hour, bucket[N] and truncate[W]";
    let transform =
        transform.ok_or_else(|| Error::fatal(format!("`{term}` is no partition term; Iceberg has {known}")))?;
    let suffix = function.replace('[', "_").replace(']', "");
    Ok((
        column.to_owned(),
        if transform == Transform::Identity { column.to_owned() } else { format!("{column}_{suffix}") },
        transform,
    ))
}

pub fn spec(terms: &[String], schema: &Schema) -> Result<UnboundPartitionSpec> {
    let mut builder = PartitionSpec::builder(schema.clone());
    for term in terms {
        let (column, name, transform) = parse(term, schema)?;
        let refused =
            |cause: iceberg::Error| Error::fatal(format!("it cannot be partitioned by `{term}`: {}", cause.message()));
        builder = builder.add_partition_field(column, name, transform).map_err(refused)?;
    }
    // Without their ids, so that the table gives out ones that it has not used.
    let mut unbound = UnboundPartitionSpec::builder();
    for field in builder.build().or_fatal()?.fields() {
        unbound = unbound.add_partition_field(field.source_id, &field.name, field.transform).or_fatal()?;
    }
    Ok(unbound.build())
}

pub fn is_same(wanted: &UnboundPartitionSpec, found: &PartitionSpec) -> bool {
    let found = found.fields().iter().map(|field| (field.source_id, field.transform));
    wanted.fields().iter().map(|field| (field.source_id, field.transform)).eq(found)
}

pub struct Partitioner {
    fields: Vec<Field>,
}

struct Field {
    column: usize,
    transform: Transform,
    /// Of its values.
    ty: Type,
}

impl Partitioner {
    pub fn new(schema: &SchemaRef, spec: &PartitionSpecRef) -> Result<Self> {
        let mut fields = Vec::new();
        for (field, result) in spec.fields().iter().zip(spec.partition_type(schema).or_fatal()?.fields()) {
            let column = schema.as_struct().fields().iter().position(|column| column.id == field.source_id);
            let column = column.ok_or_else(|| Error::fatal(format!("partition field {} has no column", field.name)))?;
            fields.push(Field { column, transform: field.transform, ty: (*result.field_type).clone() });
        }
        Ok(Self { fields })
    }

    fn values(&self, rows: &RecordBatch) -> Result<Vec<ArrayRef>> {
        self.fields
            .iter()
            .map(|field| crate::partition_values::transform(field.transform, rows.column(field.column)))
            .collect()
    }

    fn partition_of_first(&self, rows: &RecordBatch) -> Result<Struct> {
        let values = self.values(&rows.slice(0, 1))?;
        let literal = |(field, values): (&Field, &ArrayRef)| {
            Ok(arrow_primitive_to_literal(values, &field.ty).or_fatal()?.pop().flatten())
        };
        self.fields.iter().zip(&values).map(literal).collect()
    }

    /// The rows of each partition, but for those that `is_kept` refuses by their number among all.
    pub fn split<'a>(
        &'a self,
        batches: &'a [RecordBatch],
        is_kept: impl Fn(usize) -> bool,
    ) -> Result<impl Iterator<Item = Result<(Struct, RecordBatch)>> + 'a> {
        let (mut partitions, mut numbers) = (HashMap::<Vec<u8>, Vec<(usize, usize)>>::new(), 0..);
        for (index, batch) in batches.iter().enumerate() {
            let values = self.values(batch)?;
            let converter =
                RowConverter::new(values.iter().map(|values| SortField::new(values.data_type().clone())).collect())?;
            let keys = converter.convert_columns(&values)?;
            for (row, key) in keys.iter().enumerate().filter(|_| numbers.next().is_some_and(&is_kept)) {
                match partitions.get_mut(key.data()) {
                    Some(rows) => rows.push((index, row)),
                    None => drop(partitions.insert(key.data().to_vec(), vec![(index, row)])),
                }
            }
        }
        let batches: Vec<&RecordBatch> = batches.iter().collect();
        Ok(partitions.into_values().map(move |rows| {
            let rows = interleave_record_batch(&batches, &rows)?;
            Ok((self.partition_of_first(&rows)?, rows))
        }))
    }
}

/// Applies removals to the rows that were buffered with them, since splitting those rows loses their order. A removal's
/// `rows_before` counts among `rows`. Returns whether each row is kept, and the removals that older rows must still face.
pub fn cancel(rows: &[Digest], removals: &[Removal], is_key: bool) -> (Vec<bool>, Vec<Digest>) {
    let mut is_kept = vec![true; rows.len()];
    let mut remaining = Vec::new();
    let (mut live, mut seen) = (HashMap::<Digest, Vec<usize>>::new(), 0);
    for removal in removals {
        while (seen as u64) < removal.rows_before {
            live.entry(rows[seen]).or_default().push(seen);
            seen += 1;
        }
        let alike = live.entry(removal.digest).or_default();
        let taken = alike.split_off(if is_key { 0 } else { alike.len().saturating_sub(1) });
        taken.iter().for_each(|&row| is_kept[row] = false);
        remaining.extend((is_key || taken.is_empty()).then_some(removal.digest));
    }
    (is_kept, remaining)
}
