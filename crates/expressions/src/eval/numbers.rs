//! Compares numbers exactly where no one type holds both: wide decimals, and numbers that the source gives as text.

use pipeline_core::ColumnType::{self, Bytes, Decimal, Int32};
use pipeline_core::special::DecimalValue;

use super::cast::cast;
use super::kernel::per_row;
use super::term::{Term, TermResult};
use crate::time::Zone;

const MOST_DIGITS: u8 = 38;

/// The type that two operands are brought to. Unlike [`ColumnType::widened`] it keeps every digit after the point, so a
/// value may be too large for it, which fails its row, but none is rounded.
pub fn operand_type(first: &ColumnType, second: &ColumnType) -> Option<ColumnType> {
    match (first.digits(), second.digits()) {
        (Some((_, first_scale)), Some((_, second_scale))) if is_too_wide(first, second) => {
            Some(Decimal { precision: MOST_DIGITS, scale: first_scale.max(second_scale) })
        }
        _ => first.widened(second),
    }
}

/// Whether both are exact numbers, and no decimal holds all values of both.
pub fn is_too_wide(first: &ColumnType, second: &ColumnType) -> bool {
    let digits = first.digits().zip(second.digits());
    digits.is_some_and(|(first, second)| first.0.max(second.0) + first.1.max(second.1) > MOST_DIGITS)
}

/// Gives -1, 0 or 1 as the first exact number is less than the second, equal to it or greater.
pub fn order_of(terms: [Term; 2]) -> TermResult {
    let digits = terms.each_ref().map(|term| term.ty.as_ref().and_then(ColumnType::digits).unwrap_or_default());
    let mut decimals = Vec::new();
    for (term, (whole, scale)) in terms.into_iter().zip(digits) {
        decimals.push(cast(term, &Decimal { precision: whole + scale, scale }, Zone::UTC)?);
    }
    let common_scale = digits[0].1.max(digits[1].1);
    let factors = digits.map(|(_, scale)| 10_i128.pow((common_scale - scale).into()));
    per_row(&decimals, Int32, move |row, out| {
        if [0, 1].iter().any(|&side| DecimalValue::from_cell(row.unscaled(side)).is_nan()) {
            return Err("a decimal is NaN");
        }
        // One factor is 1. So a product that saturates is beyond the other number, as the true product is.
        let [first, second] = [0, 1].map(|side| row.unscaled(side).saturating_mul(factors[side]));
        out.push_integer(first.cmp(&second) as i64)
    })
}

/// Gives bytes that sort as the numbers in the texts do, and are equal where those are.
pub fn number_key(text: Term) -> TermResult {
    per_row(&[text.or_type(&ColumnType::Text)?], Bytes, |row, out| out.buffer().map(|out| put_key(row.text(0), out)))
}

/// Removes the zeros that end a fraction. The result still counts as a number.
pub fn without_trailing_zeros(text: Term) -> TermResult {
    let comparison = text.comparison.clone();
    let mut trimmed = per_row(&[text], ColumnType::Text, |row, out| {
        let text = row.text(0);
        out.push_bytes(if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text })
    })?;
    trimmed.comparison = comparison;
    Ok(trimmed)
}

/// As in PostgreSQL, NaN is the greatest. A text that is no number comes after even that.
fn put_key(text: &str, out: &mut Vec<u8>) {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let is_number =
        whole.len() + fraction.len() > 0 && whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
    let whole = whole.trim_start_matches('0');
    let fraction = fraction.trim_end_matches('0');
    let length = (whole.len() as u32).to_be_bytes();
    let magnitude = length.into_iter().chain(whole.bytes()).chain(fraction.bytes()).chain([0]);
    match text {
        "-Infinity" => out.push(0),
        "Infinity" => out.push(4),
        "NaN" => out.push(5),
        _ if !is_number => out.extend([6].into_iter().chain(text.bytes())),
        _ if whole.is_empty() && fraction.is_empty() => out.push(2),
        _ if text.starts_with('-') => out.extend([1].into_iter().chain(magnitude.map(|byte| !byte))),
        _ => out.extend([3].into_iter().chain(magnitude)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_as_their_numbers() {
        let key = |text| {
            let mut key = Vec::new();
            put_key(text, &mut key);
            key
        };
        let ascending = "-Infinity -100 -9.51 -9.5 -9 -0.01 0 0.001 0.01 1 1.05 1.5 9 100 Infinity NaN x".split(' ');
        assert!(ascending.map(key).is_sorted_by(|first, second| first < second));
        for (first, second) in [("1", "1.00"), ("-0.0", "0"), (".5", "+00.50")] {
            assert_eq!(key(first), key(second));
        }
    }
}
