//! Paimon's BinaryRow. A key's bucket is a hash of these bytes, so they must be exactly Java's.
//!
//! A row is a header with a null bit for each field, a slot of eight bytes for each, and then the values that do not
//! fit their slots. All is little-endian.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Int16Type, Int32Type, Int64Type, Time32MillisecondType, TimestampMicrosecondType,
};
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use pipeline_api::{Code, Error, Result};

const SLOT: usize = 8;
/// The header's first byte is the row's kind.
const FIRST_NULL_BIT: usize = 8;
/// In a slot's last byte, this says that the value is in the slot.
const INLINE: u8 = 0x80;
const MOST_COMPACT_DIGITS: u8 = 18;
const HASH_SEED: u32 = 42;
/// In a manifest, a row follows the number of its fields.
const ARITY_BYTES: usize = 4;

fn header_bytes(fields: usize) -> usize {
    (fields + FIRST_NULL_BIT).div_ceil(64) * 8
}

/// Replaces `out` by one row of these columns, which have the types of a data file.
pub fn write(columns: &[ArrayRef], row: usize, out: &mut Vec<u8>) -> Result<()> {
    let header = header_bytes(columns.len());
    out.clear();
    out.resize(header + columns.len() * SLOT, 0);
    for (index, column) in columns.iter().enumerate() {
        if column.is_null(row) {
            set_null(out, index);
        } else {
            let slot = slot_of(column, row, out)?;
            out[header + index * SLOT..][..SLOT].copy_from_slice(&slot.to_le_bytes());
        }
    }
    Ok(())
}

fn set_null(row: &mut [u8], field: usize) {
    let bit = field + FIRST_NULL_BIT;
    row[bit / 8] |= 1 << (bit % 8);
}

/// A narrow number's sign does not extend into the rest of its slot.
fn slot_of(column: &ArrayRef, row: usize, out: &mut Vec<u8>) -> Result<u64> {
    Ok(match column.data_type() {
        DataType::Boolean => column.as_boolean().value(row).into(),
        DataType::Int16 => (column.as_primitive::<Int16Type>().value(row) as u16).into(),
        DataType::Int32 => (column.as_primitive::<Int32Type>().value(row) as u32).into(),
        DataType::Date32 => (column.as_primitive::<Date32Type>().value(row) as u32).into(),
        DataType::Time32(_) => (column.as_primitive::<Time32MillisecondType>().value(row) as u32).into(),
        DataType::Int64 => column.as_primitive::<Int64Type>().value(row) as u64,
        DataType::Utf8 => bytes_slot(column.as_string::<i32>().value(row).as_bytes(), out),
        DataType::Binary => bytes_slot(column.as_binary::<i32>().value(row), out),
        DataType::Decimal128(precision, _) => {
            let unscaled = column.as_primitive::<Decimal128Type>().value(row);
            if *precision <= MOST_COMPACT_DIGITS { unscaled as u64 } else { wide_decimal_slot(unscaled, out) }
        }
        DataType::Timestamp(..) => {
            let micros = column.as_primitive::<TimestampMicrosecondType>().value(row);
            append(&micros.div_euclid(1000).to_le_bytes(), SLOT, out) | (micros.rem_euclid(1000) * 1000) as u64
        }
        other => return Err(Error::new(Code::Internal, format!("a key of the type {other} has passed the checks"))),
    })
}

/// Appends a value that takes `room` bytes, and returns its offset in the upper half of a slot.
fn append(bytes: &[u8], room: usize, out: &mut Vec<u8>) -> u64 {
    let offset = out.len();
    out.extend_from_slice(bytes);
    out.resize(offset + room, 0);
    (offset as u64) << 32
}

fn bytes_slot(bytes: &[u8], out: &mut Vec<u8>) -> u64 {
    if bytes.len() >= SLOT {
        return append(bytes, bytes.len().next_multiple_of(SLOT), out) | bytes.len() as u64;
    }
    let mut slot = [0; SLOT];
    slot[..bytes.len()].copy_from_slice(bytes);
    slot[SLOT - 1] = INLINE | bytes.len() as u8;
    u64::from_le_bytes(slot)
}

/// The value is the shortest big-endian two's complement.
fn wide_decimal_slot(unscaled: i128, out: &mut Vec<u8>) -> u64 {
    let sign_bits = if unscaled < 0 { unscaled.leading_ones() } else { unscaled.leading_zeros() };
    let bytes = &unscaled.to_be_bytes()[(sign_bits as usize - 1) / 8..];
    append(bytes, size_of::<i128>(), out) | bytes.len() as u64
}

pub fn bucket_of(mut row: &[u8], buckets: i32) -> i32 {
    let hash = murmur3::murmur3_32(&mut row, HASH_SEED).expect("reading from memory cannot fail");
    (hash as i32 % buckets).abs()
}

/// One row of these columns, as a manifest has it.
pub fn serialize(columns: &[ArrayRef], row: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    write(columns, row, &mut bytes)?;
    Ok([&(columns.len() as u32).to_be_bytes()[..], &bytes].concat())
}

/// How many fields a serialized row has.
pub fn arity(serialized: &[u8]) -> usize {
    serialized.first_chunk().map_or(0, |arity| u32::from_be_bytes(*arity) as usize)
}

/// A serialized row in which every field is NULL. In statistics, that stands for a bound which is not known.
pub fn nulls(fields: usize) -> Vec<u8> {
    let mut row = vec![0; header_bytes(fields) + fields * SLOT];
    (0..fields).for_each(|field| set_null(&mut row, field));
    [&(fields as u32).to_be_bytes()[..], &row].concat()
}

/// A field of a serialized row.
pub struct Cell<'a> {
    row: &'a [u8],
    slot: &'a [u8; SLOT],
    pub is_null: bool,
}

impl<'a> Cell<'a> {
    /// `None` if the row is too short.
    pub fn of(serialized: &'a [u8], field: usize) -> Option<Self> {
        let row = serialized.get(ARITY_BYTES..)?;
        let slot = row.get(header_bytes(arity(serialized)) + field * SLOT..)?.first_chunk()?;
        let bit = field + FIRST_NULL_BIT;
        Some(Self { row, slot, is_null: row.get(bit / 8)? & (1 << (bit % 8)) != 0 })
    }

    /// The caller cuts it to the field's width.
    pub fn number(&self) -> i64 {
        i64::from_le_bytes(*self.slot)
    }

    pub fn bytes(&self) -> Option<&'a [u8]> {
        match self.slot[SLOT - 1] {
            last if last & INLINE != 0 => self.slot.get(..usize::from(last & !INLINE)),
            _ => self.row.get((self.number() >> 32) as usize..)?.get(..self.number() as u32 as usize),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{Date32Array, Decimal128Array, Int16Array, Int32Array, StringArray, TimestampMicrosecondArray};

    use super::*;

    /// The bytes and the buckets of seven are those that Paimon's Java library gives.
    #[test]
    fn rows_and_their_buckets_are_those_of_the_java_library() {
        let decimal = |unscaled: i128| -> ArrayRef {
            Arc::new(Decimal128Array::from(vec![unscaled]).with_precision_and_scale(38, 2).unwrap())
        };
        let text = |text: &str| -> ArrayRef { Arc::new(StringArray::from(vec![text])) };
        let composite: Vec<ArrayRef> = vec![
            Arc::new(TimestampMicrosecondArray::from(vec![-1])),
            decimal(-129),
            text("12345678"),
            Arc::new(Date32Array::from(vec![19000])),
        ];
        let cases: [(Vec<ArrayRef>, &str, i32); 7] = [
            (vec![Arc::new(Int16Array::from(vec![-300]))], "d4fe000000000000", 2),
            (vec![Arc::new(Int32Array::from(vec![-1]))], "ffffffff00000000", 6),
            (vec![text("1234567")], "3132333435363787", 3),
            (vec![decimal(0)], "010000001000000000000000000000000000000000000000", 0),
            (vec![decimal(128)], "020000001000000000800000000000000000000000000000", 5),
            (vec![decimal(-128)], "010000001000000080000000000000000000000000000000", 1),
            (
                composite,
                "583e0f002800000002000000300000000800000040000000384a000000000000ffffffffffffffff\
                 ff7f00000000000000000000000000003132333435363738",
                1,
            ),
        ];
        for (columns, after_header, bucket) in cases {
            let mut row = Vec::new();
            write(&columns, 0, &mut row).unwrap();
            assert_eq!(hex::encode(&row), format!("0000000000000000{after_header}"));
            assert_eq!(bucket_of(&row, 7), bucket);
        }
    }
}
