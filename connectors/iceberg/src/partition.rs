//! Partitioned tables: their spec, and the splitting of rows among their files.

use std::collections::HashMap;

use arrow_array::RecordBatch;
use arrow_row::{RowConverter, SortField};
use arrow_select::interleave::interleave_record_batch;
use iceberg::arrow::{PartitionValueCalculator, RecordBatchPartitionSplitter};
use iceberg::spec::{PartitionSpec, PartitionSpecRef, Schema, SchemaRef, Struct, Transform, UnboundPartitionSpec};
use pipeline_api::{Error, Result};

use crate::OrFatal;
use crate::keys::Digest;
use crate::removals::Removal;

/// `region`, `day(placed_at)` or `bucket[8](id)`.
fn parse(term: &str, schema: &Schema) -> Result<(String, String, Transform)> {
    let call =
        term.strip_suffix(')').and_then(|call| call.split_once('(')).filter(|_| schema.field_by_name(term).is_none());
    let Some((function, column)) = call else { return Ok((term.to_owned(), term.to_owned(), Transform::Identity)) };
    let (function, column) = (function.trim().to_lowercase(), column.trim());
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
    calculator: PartitionValueCalculator,
    /// It makes a pass over all rows for each partition, so it is only asked for the values of one row.
    splitter: RecordBatchPartitionSplitter,
}

impl Partitioner {
    pub fn new(schema: &SchemaRef, spec: &PartitionSpecRef) -> Result<Self> {
        let splitter =
            RecordBatchPartitionSplitter::try_new_with_computed_values(schema.clone(), spec.clone()).or_fatal()?;
        Ok(Self { calculator: PartitionValueCalculator::try_new(spec, schema).or_fatal()?, splitter })
    }

    /// The rows of each partition, but for those that `is_kept` refuses by their number among all.
    pub fn split<'a>(
        &'a self,
        batches: &'a [RecordBatch],
        is_kept: impl Fn(usize) -> bool,
    ) -> Result<impl Iterator<Item = Result<(Struct, RecordBatch)>> + 'a> {
        let converter = RowConverter::new(vec![SortField::new(self.calculator.partition_arrow_type().clone())])?;
        let (mut partitions, mut numbers) = (HashMap::<Vec<u8>, Vec<(usize, usize)>>::new(), 0..);
        for (index, batch) in batches.iter().enumerate() {
            let keys = converter.convert_columns(&[self.calculator.calculate(batch).or_fatal()?])?;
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
            let partition = self.splitter.split(&rows.slice(0, 1)).or_fatal()?.pop().map(|(key, _)| key.data().clone());
            Ok((partition.ok_or_else(|| Error::fatal("a row has no partition"))?, rows))
        }))
    }
}

/// Applies removals to the rows that were buffered with them, since splitting those rows loses their order. A removal's
/// `rows_before` counts among `rows`. Returns whether each row is kept, and the removals that older rows must still face.
pub fn cancel(rows: &[Digest], removals: &[Removal], is_key: bool) -> (Vec<bool>, Vec<Digest>) {
    let (mut is_kept, mut remaining) = (vec![true; rows.len()], Vec::new());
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
