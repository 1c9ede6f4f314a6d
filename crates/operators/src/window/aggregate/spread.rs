//! Variance and standard deviation, from exact sums of the values and of their squares.
//!
//! A slot has the count and the two sums. Nothing is rounded until the result, so taking a row out leaves no trace of it.

use super::wide_sum::WideSum;
use crate::cell;

const COUNT_BYTES: usize = size_of::<i64>();
const SQUARES: usize = COUNT_BYTES + WideSum::BYTES;
/// A sum is taken apart into at most this many doubles.
const MAX_PARTS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Spread {
    is_of_sample: bool,
    /// It is the standard deviation, and not the variance.
    is_root: bool,
}

impl Spread {
    pub const BYTES: usize = SQUARES + WideSum::BYTES;

    pub fn named(name: &str) -> Option<Self> {
        let is_root = name.starts_with("STDDEV");
        (is_root || name.starts_with("VAR")).then(|| Self { is_of_sample: !name.ends_with("_POP"), is_root })
    }

    pub fn add(number: f64, sign: i64, slot: &mut [u8]) {
        add_to_count(sign, slot);
        WideSum::of(number, sign).add_to(&mut slot[COUNT_BYTES..]);
        add_product(number, number, sign, &mut slot[SQUARES..]);
    }

    pub fn merge(other: &[u8], slot: &mut [u8]) {
        add_to_count(count(other), slot);
        for start in [COUNT_BYTES, SQUARES] {
            WideSum::read(&other[start..]).add_to(&mut slot[start..]);
        }
    }

    /// A sample of one value has no spread, and gives NULL.
    pub fn put(self, slot: &[u8], out: &mut Vec<u8>) {
        let count = count(slot) as f64;
        let divisor = count * if self.is_of_sample { count - 1.0 } else { count };
        if divisor <= 0.0 {
            return out.push(cell::NULL);
        }

        // This is count × the sum of squares − the square of the sum, in which nearly all digits may cancel.
        let mut numerator = [0; WideSum::BYTES];
        parts(&slot[SQUARES..]).for_each(|part| add_product(count, part, 1, &mut numerator));
        let sum: Vec<f64> = parts(&slot[COUNT_BYTES..]).collect();
        for a in &sum {
            sum.iter().for_each(|b| add_product(-a, *b, 1, &mut numerator));
        }
        let variance = total(&numerator) / divisor;
        let variance = if variance < 0.0 { 0.0 } else { variance };
        cell::put_float(if self.is_root { variance.sqrt() } else { variance }, out);
    }
}

fn count(slot: &[u8]) -> i64 {
    slot.first_chunk().copied().map_or(0, i64::from_le_bytes)
}

fn add_to_count(change: i64, slot: &mut [u8]) {
    let count = count(slot) + change;
    slot[..COUNT_BYTES].copy_from_slice(&count.to_le_bytes());
}

/// Adds the rounded product, and what rounding has cut from it.
fn add_product(a: f64, b: f64, sign: i64, slot: &mut [u8]) {
    let product = a * b;
    WideSum::of(product, sign).add_to(slot);
    if product.is_finite() {
        WideSum::of(a.mul_add(b, -product), sign).add_to(slot);
    }
}

fn total(slot: &[u8]) -> f64 {
    let mut total = Vec::new();
    WideSum::read(slot).put(false, &mut total);
    if total == [cell::NULL] { 0.0 } else { cell::as_float(&total) }
}

/// Doubles that add up to a sum, the largest first.
fn parts(slot: &[u8]) -> impl Iterator<Item = f64> {
    let mut rest = slot[..WideSum::BYTES].to_vec();
    let take_part = move || {
        let part = total(&rest);
        WideSum::of(-part, 1).add_to(&mut rest);
        (part != 0.0).then_some(part)
    };
    std::iter::from_fn(take_part).take(MAX_PARTS)
}
