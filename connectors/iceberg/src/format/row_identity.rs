//! A row's identity, as a fixed-size number that is the same in a change and in any data file.
//!
//! The digest is part of a stored format, since removals are kept as digests until their commit.

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use iceberg::spec::{Datum, PrimitiveLiteral};
use pipeline_api::{Error, Result, special};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

/// Which fields tell the rows of a table apart.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub fields: Vec<i32>,
    /// Otherwise they are all the fields, and several rows may be alike.
    pub is_key: bool,
    /// Differs from table to table, so that no choice of keys collides everywhere.
    pub seed: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest {
    /// Rises with the key's first column, so that a file's bounds rule out most keys.
    pub order: u64,
    /// 128 bits: two of a trillion keys collide with a chance of about one in 10^15.
    hash: [u64; 2],
}

impl Digest {
    pub const BYTES: usize = 24;

    pub fn write(&self, out: &mut Vec<u8>) {
        for word in [self.order, self.hash[0], self.hash[1]] {
            out.extend_from_slice(&word.to_le_bytes());
        }
    }

    pub fn read(bytes: &[u8; Self::BYTES]) -> Self {
        let [order, low, high] = [0, 1, 2].map(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
        Self { order, hash: [low, high] }
    }
}

impl Identity {
    /// `columns` has one array for each of the fields.
    pub fn digests(&self, columns: &[ArrayRef]) -> Result<Vec<Digest>> {
        let Some((first, rest)) = columns.split_first() else { return Ok(Vec::new()) };
        let mut hashes = self.hashes(first)?;
        for column in rest {
            hashes.iter_mut().zip(self.hashes(column)?).for_each(|(hash, next)| *hash = chain(*hash, next));
        }
        let orders = if self.is_key { orders(first)? } else { vec![0; hashes.len()] };
        Ok(orders
            .into_iter()
            .zip(hashes)
            .map(|(order, hash)| Digest { order, hash: [hash as u64, (hash >> 64) as u64] })
            .collect())
    }

    /// A value hashes alike in every type that Iceberg can promote it to.
    fn hashes(&self, array: &dyn Array) -> Result<Vec<u128>> {
        fn each<T>(values: impl Iterator<Item = Option<T>>, hash: impl Fn(T) -> u128) -> Vec<u128> {
            values.map(|value| value.map_or(0, &hash)).collect()
        }
        let hash = |bytes: &[u8]| xxh3_128_with_seed(bytes, self.seed);
        Ok(match array.data_type() {
            DataType::Utf8 => each(array.as_string::<i32>().iter(), |text| hash(text.as_bytes())),
            DataType::Binary => each(array.as_binary::<i32>().iter(), hash),
            DataType::LargeBinary => each(array.as_binary::<i64>().iter(), hash),
            DataType::Decimal128(..) => {
                each(array.as_primitive::<Decimal128Type>().iter(), |number| hash(&number.to_le_bytes()))
            }
            DataType::Float32 | DataType::Float64 => {
                let wide = arrow_cast::cast(array, &DataType::Float64)?;
                each(wide.as_primitive::<Float64Type>().iter(), |number| hash(&number.to_le_bytes()))
            }
            DataType::Struct(_) => self.hashes(special::array_parts(array).0)?,
            DataType::List(_) => {
                let lists = array.as_list::<i32>();
                let elements = self.hashes(lists.values())?;
                let spans =
                    lists.offsets().windows(2).enumerate().map(|(row, ends)| lists.is_valid(row).then_some(ends));
                each(spans, |ends| elements[ends[0] as usize..ends[1] as usize].iter().copied().fold(1, chain))
            }
            _ => each(integers(array)?.as_primitive::<Int64Type>().iter(), |number| hash(&number.to_le_bytes())),
        })
    }

    /// The orders that the rows of a file with these bounds on the first field can have.
    pub fn order_range(&self, lower: Option<&Datum>, upper: Option<&Datum>) -> (u64, u64) {
        let order = |bound: Option<&Datum>| match bound.filter(|_| self.is_key)?.literal() {
            PrimitiveLiteral::Int(number) => Some(integer_order((*number).into())),
            PrimitiveLiteral::Long(number) => Some(integer_order(*number)),
            PrimitiveLiteral::String(text) => Some(text_order(text.as_bytes())),
            _ => None,
        };
        (order(lower).unwrap_or(0), order(upper).unwrap_or(u64::MAX))
    }
}

fn chain(earlier: u128, next: u128) -> u128 {
    xxh3_128([earlier.to_le_bytes(), next.to_le_bytes()].as_flattened())
}

fn integers(array: &dyn Array) -> Result<ArrayRef> {
    arrow_cast::cast(array, &DataType::Int64).map_err(Error::from)
}

fn orders(array: &dyn Array) -> Result<Vec<u64>> {
    Ok(match array.data_type() {
        DataType::Utf8 => {
            array.as_string::<i32>().iter().map(|text| text_order(text.unwrap_or_default().as_bytes())).collect()
        }
        ty if ty.is_integer() || ty.is_temporal() => {
            integers(array)?.as_primitive::<Int64Type>().iter().map(|number| number.map_or(0, integer_order)).collect()
        }
        _ => vec![0; array.len()],
    })
}

fn integer_order(number: i64) -> u64 {
    number as u64 ^ (1 << 63)
}

fn text_order(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{Int16Array, Int64Array, StringArray};

    use super::*;

    const IDENTITY: Identity = Identity { fields: Vec::new(), is_key: true, seed: 7 };

    #[test]
    fn a_widened_key_keeps_its_digest() {
        let narrow = IDENTITY.digests(&[Arc::new(Int16Array::from(vec![-5, 9]))]).unwrap();
        assert_eq!(narrow, IDENTITY.digests(&[Arc::new(Int64Array::from(vec![-5, 9]))]).unwrap());
        assert_eq!(
            IDENTITY.order_range(Some(&Datum::int(-5)), Some(&Datum::long(9))),
            (narrow[0].order, narrow[1].order)
        );
    }

    #[test]
    fn null_empty_and_shifted_text_all_differ() {
        let left = StringArray::from(vec![Some("ab"), Some("a"), Some(""), None, Some("abc")]);
        let right = StringArray::from(vec![Some("c"), Some("bc"), Some("abc"), Some("abc"), Some("")]);
        let digests = IDENTITY.digests(&[Arc::new(left), Arc::new(right)]).unwrap();
        assert_eq!(digests.iter().map(|digest| digest.hash).collect::<std::collections::HashSet<_>>().len(), 5);
    }
}
