use crate::types::bytes::{ByteReader, big_endian};
use crate::types::result::{DAMAGED, Outcome};

/// The bytes that a decimal takes for this many digits, beyond its whole groups of nine.
const DIGIT_BYTES: [usize; 9] = [0, 1, 1, 2, 2, 3, 3, 4, 4];

pub fn decimal_bytes(digits: u8) -> usize {
    usize::from(digits / 9) * 4 + DIGIT_BYTES[usize::from(digits % 9)]
}

/// Gives each group of digits with its count of digits, from the left. Returns whether the number is negative.
pub fn decimal_groups(
    bytes: &[u8],
    precision: u8,
    scale: u8,
    mut take: impl FnMut(u32, u32),
) -> Result<bool, &'static str> {
    let whole = precision.checked_sub(scale).ok_or(DAMAGED)?;
    let counts =
        [whole % 9].into_iter().chain(std::iter::repeat_n(9, usize::from(whole / 9 + scale / 9))).chain([scale % 9]);
    // The first bit is set in a positive number, and a negative one has every bit flipped.
    let is_negative = bytes.first().ok_or(DAMAGED)? & 0x80 == 0;
    let mut reader = ByteReader(bytes);
    let mut is_first = true;
    for digits in counts.filter(|digits| *digits > 0) {
        let stored = reader.take(decimal_bytes(digits)).ok_or(DAMAGED)?;
        let bits = 8 * stored.len();
        let flips =
            if is_negative { (1 << bits) - 1 } else { 0 } ^ u64::from(std::mem::take(&mut is_first)) << (bits - 1);
        let group = Some(big_endian(stored) ^ flips).filter(|group| *group < 10u64.pow(digits.into()));
        take(group.ok_or(DAMAGED)? as u32, digits.into());
    }
    Ok(is_negative)
}

pub fn decimal_text(bytes: &[u8], precision: u8, scale: u8, out: &mut Vec<u8>) -> Outcome {
    let mut digits = String::new();
    let is_negative =
        decimal_groups(bytes, precision, scale, |group, count| digits += &format!("{group:00$}", count as usize))?;
    let (whole, fraction) = digits.split_at(usize::from(precision - scale));
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    out.extend_from_slice(
        [if is_negative { "-" } else { "" }, whole, if scale > 0 { "." } else { "" }, fraction].concat().as_bytes(),
    );
    Ok(())
}
