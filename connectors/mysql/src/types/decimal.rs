//! The binary form of a DECIMAL, which row events and JSON documents share.
//!
//! The digits are stored in big-endian groups of nine, counted outwards from the decimal point, so the first and the last
//! group may be shorter. The first bit is set in a positive number, and a negative one has every bit flipped.

use super::bytes::{ByteReader, big_endian};
use super::result::{DAMAGED, DecodeResult};

const GROUP_DIGITS: u8 = 9;
const GROUP_BYTES: usize = 4;
/// The bytes that a shorter group takes, by its count of digits.
const SHORT_GROUP_BYTES: [usize; 9] = [0, 1, 1, 2, 2, 3, 3, 4, 4];

struct Group {
    value: u32,
    digits: u32,
}

/// The bytes that this many digits take, on one side of the decimal point.
pub fn stored_bytes(digits: u8) -> usize {
    usize::from(digits / GROUP_DIGITS) * GROUP_BYTES + SHORT_GROUP_BYTES[usize::from(digits % GROUP_DIGITS)]
}

/// The number without its decimal point. The precision must be at most 38.
#[inline]
pub fn unscaled(bytes: &[u8], precision: u8, scale: u8) -> DecodeResult<i128> {
    let mut magnitude = 0i128;
    for_each_group(bytes, precision, scale, |group| {
        magnitude = magnitude * 10i128.pow(group.digits) + i128::from(group.value);
    })?;
    Ok(if is_negative(bytes) { -magnitude } else { magnitude })
}

/// Appends the number as a query would show it.
pub fn write_text(bytes: &[u8], precision: u8, scale: u8, out: &mut Vec<u8>) -> DecodeResult {
    let mut digits = String::new();
    for_each_group(bytes, precision, scale, |group| {
        digits += &format!("{:0width$}", group.value, width = group.digits as usize);
    })?;
    let (whole, fraction) = digits.split_at(usize::from(precision - scale));
    let whole = whole.trim_start_matches('0');

    if is_negative(bytes) {
        out.push(b'-');
    }
    if whole.is_empty() {
        out.push(b'0');
    }
    out.extend_from_slice(whole.as_bytes());
    if scale > 0 {
        out.push(b'.');
        out.extend_from_slice(fraction.as_bytes());
    }
    Ok(())
}

#[inline]
fn is_negative(bytes: &[u8]) -> bool {
    bytes.first().is_some_and(|first| first & 0x80 == 0)
}

/// Visits the groups of the number's magnitude, from the left.
fn for_each_group(bytes: &[u8], precision: u8, scale: u8, mut visit: impl FnMut(Group)) -> DecodeResult {
    if bytes.is_empty() || scale > precision {
        return Err(DAMAGED);
    }
    let whole_digits = precision - scale;
    let full_groups = usize::from(whole_digits / GROUP_DIGITS + scale / GROUP_DIGITS);
    let group_sizes = std::iter::once(whole_digits % GROUP_DIGITS)
        .chain(std::iter::repeat_n(GROUP_DIGITS, full_groups))
        .chain([scale % GROUP_DIGITS]);

    let is_negative = is_negative(bytes);
    let mut reader = ByteReader::new(bytes);
    for (index, digits) in group_sizes.filter(|digits| *digits > 0).enumerate() {
        let stored = reader.take(stored_bytes(digits)).ok_or(DAMAGED)?;
        let bits = 8 * stored.len();
        let mut value = big_endian(stored);
        if is_negative {
            value ^= (1 << bits) - 1;
        }
        if index == 0 {
            value ^= 1 << (bits - 1);
        }

        if value >= 10u64.pow(digits.into()) {
            return Err(DAMAGED);
        }
        visit(Group { value: value as u32, digits: digits.into() });
    }
    Ok(())
}
