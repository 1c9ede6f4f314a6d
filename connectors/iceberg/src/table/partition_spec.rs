//! Makes a partition spec from terms such as `region`, `day(placed_at)` and `bucket[8](id)`.

use iceberg::spec::{PartitionSpec, Schema, Transform, UnboundPartitionSpec};
use pipeline_api::{Code, Error, Result};

use crate::error::OrCode;

struct Term<'a> {
    column: &'a str,
    /// The name of the partition field.
    name: String,
    transform: Transform,
}

pub fn from_terms(terms: &[String], schema: &Schema) -> Result<UnboundPartitionSpec> {
    let mut builder = PartitionSpec::builder(schema.clone());
    for term in terms {
        let Term { column, name, transform } = parse(term, schema)?;
        builder = builder.add_partition_field(column, name, transform).map_err(|cause| {
            Error::new(Code::InvalidFile, format!("it cannot be partitioned by `{term}`: {}", cause.message()))
        })?;
    }

    // The fields lose their ids here, so that the table gives out ids that it has not used.
    let mut unbound = UnboundPartitionSpec::builder();
    for field in builder.build().or_code(Code::InvalidFile)?.fields() {
        unbound =
            unbound.add_partition_field(field.source_id, &field.name, field.transform).or_code(Code::InvalidFile)?;
    }
    Ok(unbound.build())
}

/// Whether two specs split rows alike, whatever the names of their fields.
pub fn is_same(wanted: &UnboundPartitionSpec, found: &PartitionSpec) -> bool {
    let found = found.fields().iter().map(|field| (field.source_id, field.transform));
    wanted.fields().iter().map(|field| (field.source_id, field.transform)).eq(found)
}

fn parse<'a>(term: &'a str, schema: &Schema) -> Result<Term<'a>> {
    let call = term.strip_suffix(')').and_then(|call| call.split_once('('));
    // A column's own name may look like a call.
    let Some((function, column)) = call.filter(|_| schema.field_by_name(term).is_none()) else {
        return Ok(Term { column: term, name: term.to_owned(), transform: Transform::Identity });
    };

    let function = function.trim().to_lowercase();
    let column = column.trim();
    match function.parse() {
        Err(_) | Ok(Transform::Unknown | Transform::Bucket(0) | Transform::Truncate(0)) => {
            let known = "identity, year, month, day, hour, bucket[N] and truncate[W]";
            Err(Error::new(Code::InvalidFile, format!("`{term}` is no partition term; Iceberg has {known}")))
        }
        Ok(Transform::Identity) => Ok(Term { column, name: column.to_owned(), transform: Transform::Identity }),
        Ok(transform) => {
            let suffix = function.replace('[', "_").replace(']', "");
            Ok(Term { column, name: format!("{column}_{suffix}"), transform })
        }
    }
}
