//! The aggregates that are read from a window's counted values, which come in their order: lists and percentiles.

use super::counted_values::ValueCount;
use crate::cell;

/// A longer list fails its row.
pub const MAX_LIST_BYTES: usize = 16 << 20;
/// A percentile's values keep this many bits after their first, and so are off by at most 1 in 512.
const PRECISION_BITS: u32 = 8;

/// ARRAY_AGG, whose argument ends with the element, or LISTAGG, whose argument ends with the text and the separator.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct List {
    pub is_text: bool,
    pub is_distinct: bool,
    pub is_descending: bool,
}

impl List {
    /// `values` is `None` if there are too many.
    pub fn put(self, values: Option<Vec<ValueCount>>, out: &mut Vec<u8>) {
        let Some(mut values) = values else { return out.push(cell::OVERFLOW) };
        if values.is_empty() {
            return out.push(cell::NULL);
        }
        if self.is_descending {
            values.reverse();
        }

        let mut list = Vec::new();
        let mut is_first = true;
        for ValueCount { value, count } in &values {
            let fields: Vec<&[u8]> = cell::items(value).collect();
            for _ in 0..if self.is_distinct { 1 } else { *count } {
                match fields[..] {
                    [.., text, separator] if self.is_text => {
                        if !std::mem::take(&mut is_first) {
                            cell::unescape_text(separator, &mut list);
                        }
                        cell::unescape_text(text, &mut list);
                    }
                    _ => list.extend_from_slice(fields.last().copied().unwrap_or_default()),
                }
                if list.len() > MAX_LIST_BYTES {
                    return out.push(cell::OVERFLOW);
                }
            }
        }
        if self.is_text {
            return cell::put_text(&list, out);
        }
        out.push(cell::LIST);
        out.append(&mut list);
        out.push(cell::END_OF_LIST);
    }
}

/// The cell that a percentile counts in place of a value's. Few are needed for any number of rows, and a row that is taken
/// out finds the one that it was counted in.
pub fn bucket(value: &[u8]) -> Vec<u8> {
    const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - 1 - PRECISION_BITS;
    let number = cell::as_float(value);
    let rounded =
        f64::from_bits(number.to_bits().saturating_add(1 << (DROPPED_BITS - 1)) >> DROPPED_BITS << DROPPED_BITS);
    let mut bucket = Vec::new();
    cell::put_float(if rounded.is_finite() { rounded } else { number }, &mut bucket);
    bucket
}

/// Adds the least bucket that has at least this fraction of the values at or below it.
pub fn put_percentile(buckets: Option<Vec<ValueCount>>, fraction: f64, out: &mut Vec<u8>) {
    let buckets = buckets.unwrap_or_default();
    let total: i64 = buckets.iter().map(|bucket| bucket.count).sum();
    let mut below = 0;
    let found = buckets.iter().find(|bucket| {
        below += bucket.count;
        below as f64 / total as f64 >= fraction
    });
    out.extend_from_slice(found.map_or(&[cell::NULL], |bucket| &bucket.value));
}
