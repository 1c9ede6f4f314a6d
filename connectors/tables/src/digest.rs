//! A row's key as a number of fixed size, which is the same in a change and in any file that holds the row.
//!
//! Sinks store digests between a checkpoint and its commit, so the way in which they are computed never changes.

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef, Int64Array, ListArray, MapArray, StructArray};
use arrow_schema::DataType;
use pipeline_api::{Result, nested, special};
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use crate::changes::Matching;

/// Stands for the values of a row's [identity columns](crate::identity_columns). Digests sort by their `order` first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest {
    /// This never falls as the key's first column rises, so the bounds of that column in a file rule out most digests.
    /// It is zero in a table without a key, and for a first column that is not an integer, a date, a time or text.
    pub order: u64,
    /// With 128 bits, two of a trillion keys collide with a chance of about one in 10^15.
    hash: [u64; 2],
}

impl Digest {
    /// The size of the stored form.
    pub const BYTES: usize = 24;

    /// Appends the stored form.
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        for word in [self.order, self.hash[0], self.hash[1]] {
            out.extend_from_slice(&word.to_le_bytes());
        }
    }

    #[inline]
    pub fn read(bytes: &[u8; Self::BYTES]) -> Self {
        let (words, _) = bytes.as_chunks();
        let word = |index: usize| u64::from_le_bytes(words[index]);
        Self { order: word(0), hash: [word(1), word(2)] }
    }

    /// The `order` of a key that starts with this integer, or with a date or time that Arrow stores as this integer.
    #[inline]
    pub fn order_of_integer(number: i64) -> u64 {
        number as u64 ^ (1 << 63)
    }

    /// The inverse of [`Self::order_of_integer`].
    pub fn integer_of_order(order: u64) -> i64 {
        (order ^ (1 << 63)) as i64
    }

    /// The `order` of a key that starts with this text. Only the first eight bytes count.
    #[inline]
    pub fn order_of_text(text: &str) -> u64 {
        let bytes = text.as_bytes();
        u64::from_be_bytes(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
    }
}

/// Computes the digests of one table's rows.
#[derive(Debug, Clone, Copy)]
pub struct Digester {
    pub matching: Matching,
    /// This should differ from table to table, so that no choice of keys collides everywhere.
    pub seed: u64,
}

impl Digester {
    /// Returns a digest for each row, given an array for each identity column.
    ///
    /// A value keeps its digest when its column is widened: to a larger integer, from FLOAT to DOUBLE, or to a decimal with
    /// more digits and the same scale. NULL equals NULL. An array may be the pipeline's own or a plain Arrow list.
    pub fn digests(&self, columns: &[ArrayRef]) -> Result<Vec<Digest>> {
        let Some((first, others)) = columns.split_first() else { return Ok(Vec::new()) };

        let mut hashes = self.hashes(first)?;
        for column in others {
            for (hash, next) in hashes.iter_mut().zip(self.hashes(column)?) {
                *hash = chain(*hash, next);
            }
        }

        let orders = match self.matching {
            Matching::ByKey => orders(first)?,
            Matching::ByRow => vec![0; hashes.len()],
        };
        let digest = |(order, hash): (u64, u128)| Digest { order, hash: [hash as u64, (hash >> 64) as u64] };
        Ok(orders.into_iter().zip(hashes).map(digest).collect())
    }

    fn hashes(&self, array: &dyn Array) -> Result<Vec<u128>> {
        let hash = |bytes: &[u8]| xxh3_128_with_seed(bytes, self.seed);
        Ok(match array.data_type() {
            DataType::Utf8 => hash_each(array.as_string::<i32>().iter(), |text| hash(text.as_bytes())),
            DataType::Binary => hash_each(array.as_binary::<i32>().iter(), hash),
            DataType::LargeBinary => hash_each(array.as_binary::<i64>().iter(), hash),
            DataType::Decimal128(..) => {
                hash_each(array.as_primitive::<Decimal128Type>().iter(), |number| hash(&number.to_le_bytes()))
            }
            DataType::Float32 | DataType::Float64 => {
                let doubles = arrow_cast::cast(array, &DataType::Float64)?;
                hash_each(doubles.as_primitive::<Float64Type>().iter(), |number| hash(&number.to_le_bytes()))
            }
            ty if nested::is_wrapped_list(ty) => self.list_hashes(special::array_parts(array).0)?,
            DataType::Struct(_) => self.row_hashes(array.as_struct())?,
            DataType::Map(..) => self.map_hashes(array.as_map())?,
            DataType::List(_) => self.list_hashes(array.as_list())?,
            _ => hash_each(to_integers(array)?.iter(), |number| hash(&number.to_le_bytes())),
        })
    }

    /// A field that is NULL adds nothing, so a row keeps its hash when its type gains a field.
    fn row_hashes(&self, rows: &StructArray) -> Result<Vec<u128>> {
        let mut sums = vec![1u128; rows.len()];
        for (field, values) in rows.fields().iter().zip(rows.columns()) {
            let name = xxh3_128(field.name().as_bytes());
            for (sum, hash) in sums.iter_mut().zip(self.hashes(values)?).filter(|(_, hash)| *hash != 0) {
                *sum = sum.wrapping_add(chain(name, hash));
            }
        }
        Ok(hash_each((0..rows.len()).map(|row| rows.is_valid(row).then_some(row)), |row| sums[row]))
    }

    /// The order of the entries does not count.
    fn map_hashes(&self, maps: &MapArray) -> Result<Vec<u128>> {
        let keys = self.hashes(maps.keys())?;
        let values = self.hashes(maps.values())?;
        let offsets = maps.offsets();
        let ranges =
            (0..maps.len()).map(|row| maps.is_valid(row).then(|| offsets[row] as usize..offsets[row + 1] as usize));
        Ok(hash_each(ranges, |range| range.map(|entry| chain(keys[entry], values[entry])).fold(1, u128::wrapping_add)))
    }

    fn list_hashes(&self, lists: &ListArray) -> Result<Vec<u128>> {
        let elements = self.hashes(lists.values())?;
        let offsets = lists.offsets();
        let ranges =
            (0..lists.len()).map(|row| lists.is_valid(row).then(|| offsets[row] as usize..offsets[row + 1] as usize));
        Ok(hash_each(ranges, |range| elements[range].iter().copied().fold(1, chain)))
    }
}

/// The hash of NULL is zero.
fn hash_each<T>(values: impl Iterator<Item = Option<T>>, hash: impl Fn(T) -> u128) -> Vec<u128> {
    values.map(|value| value.map_or(0, &hash)).collect()
}

fn chain(earlier: u128, next: u128) -> u128 {
    xxh3_128([earlier.to_le_bytes(), next.to_le_bytes()].as_flattened())
}

fn to_integers(array: &dyn Array) -> Result<Int64Array> {
    Ok(arrow_cast::cast(array, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

fn orders(array: &dyn Array) -> Result<Vec<u64>> {
    Ok(match array.data_type() {
        DataType::Utf8 => array.as_string::<i32>().iter().map(|text| text.map_or(0, Digest::order_of_text)).collect(),
        ty if ty.is_integer() || ty.is_temporal() => {
            to_integers(array)?.iter().map(|number| number.map_or(0, Digest::order_of_integer)).collect()
        }
        _ => vec![0; array.len()],
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Arc;

    use arrow_array::{Int16Array, StringArray};

    use super::*;

    const DIGESTER: Digester = Digester { matching: Matching::ByKey, seed: 7 };

    #[test]
    fn a_widened_key_keeps_its_digest_and_its_order() {
        let narrow = DIGESTER.digests(&[Arc::new(Int16Array::from(vec![-5, 9]))]).unwrap();
        let wide = DIGESTER.digests(&[Arc::new(Int64Array::from(vec![-5, 9]))]).unwrap();
        assert_eq!(narrow, wide);
        assert!(narrow[0].order < narrow[1].order);
    }

    #[test]
    fn null_empty_and_shifted_text_all_differ() {
        let left = StringArray::from(vec![Some("ab"), Some("a"), Some(""), None, Some("abc")]);
        let right = StringArray::from(vec![Some("c"), Some("bc"), Some("abc"), Some("abc"), Some("")]);
        let digests = DIGESTER.digests(&[Arc::new(left), Arc::new(right)]).unwrap();
        let hashes: HashSet<_> = digests.iter().map(|digest| digest.hash).collect();
        assert_eq!(hashes.len(), 5);
    }
}
