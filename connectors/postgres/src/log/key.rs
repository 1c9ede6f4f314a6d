//! Digests that tell a logged row's key from the other keys of its table. Checkpoints store them, so they never change.

use pipeline_api::TableSchema;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::pgoutput::Tuple;

pub fn key_digest(schema: &TableSchema, tuple: Option<Tuple>) -> u64 {
    let values = tuple.map(Tuple::values).unwrap_or_default();
    values_key_digest(schema, &values)
}

/// The same digest as [`key_digest`], from a value for each column.
pub fn values_key_digest(schema: &TableSchema, values: &[Option<&[u8]>]) -> u64 {
    let mut digest = 0;
    for &index in &schema.key {
        let value = values.get(index).copied().flatten();
        digest = xxh3_64_with_seed(value.unwrap_or_default(), digest);
    }
    digest
}
