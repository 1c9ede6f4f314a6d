//! The bytes of a cell. No cell is the start of another, and its first byte tells how to find its end.
//!
//! Checkpoints hold cells, so none of this may change.

use memchr::memchr_iter;
use pipeline_api::ColumnType;
use pipeline_state::bytes::{Cursor, ordered};

pub const END_OF_LIST: u8 = 0;
pub const NULL: u8 = 1;
const EIGHT_BYTES: u8 = 2;
const SIXTEEN_BYTES: u8 = 3;
/// Within a text, each zero byte is followed by a one. Two zeros end it.
pub(super) const TEXT: u8 = 4;
/// The cells of an array's elements, a row's fields, or a map's keys and values follow, and then [`END_OF_LIST`].
pub const LIST: u8 = 5;
/// This stands for a result that does not fit its type.
pub const OVERFLOW: u8 = 6;

/// Types of one class have the same cells, so state outlasts a change of type within its class.
pub fn class(ty: &ColumnType) -> String {
    match ty {
        ty if ty.is_integer() => "a whole number".to_owned(),
        ty if ty.is_float() => "a floating-point number".to_owned(),
        ColumnType::Decimal { scale, .. } => format!("a decimal of scale {scale}"),
        ColumnType::Array(element) => format!("an array of {}", class(element)),
        ColumnType::Map { key, value } => format!("a map from {} to {}", class(key), class(value)),
        ColumnType::Row(fields) => {
            let fields = fields.iter().map(|field| format!("{}: {}", field.name, class(&field.ty)));
            format!("a row of ({})", Vec::from_iter(fields).join(", "))
        }
        ty => ty.to_string(),
    }
}

#[inline]
pub fn put_integer(number: i64, out: &mut Vec<u8>) {
    out.push(EIGHT_BYTES);
    out.extend_from_slice(&ordered(number));
}

pub fn put_float(number: f64, out: &mut Vec<u8>) {
    // All NaNs get the same bits, so that they are one value.
    let number = if number.is_nan() { f64::NAN } else { number };
    put_integer(flip_if_negative(number.to_bits() as i64), out);
}

/// The bits of negative doubles sort the wrong way round. This turns them, and turns them back.
fn flip_if_negative(bits: i64) -> i64 {
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

/// Adds the cell of an unscaled decimal, or of any other number of 128 bits.
#[inline]
pub fn put_wide(number: i128, out: &mut Vec<u8>) {
    out.push(SIXTEEN_BYTES);
    out.extend_from_slice(&(number ^ i128::MIN).to_be_bytes());
}

#[inline]
pub fn put_text(bytes: &[u8], out: &mut Vec<u8>) {
    out.push(TEXT);
    // A fold has no early exit, so the compiler can vectorise it.
    let has_zero = bytes.iter().fold(false, |found, byte| found | (*byte == 0));
    if has_zero {
        for part in bytes.split_inclusive(|byte| *byte == 0) {
            out.extend_from_slice(part);
            if part.ends_with(&[0]) {
                out.push(1);
            }
        }
    } else {
        out.extend_from_slice(bytes);
    }
    out.extend_from_slice(&[0, 0]);
}

/// Adds the bytes that [`put_text`] made this cell of.
pub fn unescape_text(cell: &[u8], out: &mut Vec<u8>) {
    let escaped = cell.get(1..cell.len().saturating_sub(2)).unwrap_or_default();
    let mut start = 0;
    for zero in memchr_iter(0, escaped) {
        out.extend_from_slice(escaped.get(start..=zero).unwrap_or_default());
        start = zero + 2;
    }
    out.extend_from_slice(escaped.get(start..).unwrap_or_default());
}

/// Reads the cell of an integer or of an unscaled decimal.
#[inline]
pub fn as_exact(cell: &[u8]) -> i128 {
    let mut cell = Cursor::new(cell);
    if cell.byte() == EIGHT_BYTES { cell.ordered().into() } else { i128::from_be_bytes(cell.array()) ^ i128::MIN }
}

pub fn as_float(cell: &[u8]) -> f64 {
    f64::from_bits(flip_if_negative(as_exact(cell) as i64) as u64)
}

/// Takes the next cell. It is empty if there is none.
#[inline]
pub fn next<'a>(cells: &mut Cursor<'a>) -> &'a [u8] {
    let rest = cells.rest();
    let length = match rest.first() {
        Some(&EIGHT_BYTES) => 9,
        Some(&SIXTEEN_BYTES) => 17,
        Some(&TEXT) => text_length(rest),
        Some(&LIST) => list_length(rest),
        _ => 1,
    };
    cells.take(length)
}

fn text_length(cells: &[u8]) -> usize {
    memchr_iter(0, cells).find(|zero| cells.get(zero + 1) == Some(&0)).map_or(usize::MAX, |end| end + 2)
}

fn list_length(cells: &[u8]) -> usize {
    let mut items = Cursor::new(&cells[1..]);
    while !matches!(next(&mut items), [] | [END_OF_LIST]) {}
    cells.len() - items.rest().len()
}

/// The cells within a list's cell.
pub fn items(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut items = Cursor::new(list.get(1..).unwrap_or_default());
    std::iter::from_fn(move || Some(next(&mut items)).filter(|item| !matches!(item, [] | [END_OF_LIST])))
}

/// Splits bytes after their first `count` cells.
pub fn split_after(bytes: &[u8], count: usize) -> (&[u8], &[u8]) {
    let mut cells = Cursor::new(bytes);
    for _ in 0..count {
        next(&mut cells);
    }
    bytes.split_at(bytes.len() - cells.rest().len())
}

/// Whether one of these cells is NULL.
pub fn has_null(cells: &[u8]) -> bool {
    let mut cells = Cursor::new(cells);
    while !cells.is_empty() {
        if next(&mut cells) == [NULL] {
            return true;
        }
    }
    false
}
