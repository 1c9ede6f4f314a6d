//! Columns as a WebAssembly function gets and gives them. docs/reference/functions.md specifies these bytes.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use pipeline_core::{ColumnBuilder, ColumnType, Values};

use crate::error::Cause;

pub const TYPES: [ColumnType; 5] =
    [ColumnType::Boolean, ColumnType::Int64, ColumnType::Float64, ColumnType::Text, ColumnType::Bytes];
const MALFORMED: Cause = "the function has not returned a column of its type";

/// A NULL has zeros for its value, so that no function sees what Arrow has left there.
pub fn write(ty: &ColumnType, array: &dyn Array, out: &mut Vec<u8>) {
    out.extend((0..array.len()).map(|row| u8::from(array.is_valid(row))));
    let mut write_sized = |values: Vec<&[u8]>| {
        out.extend(values.iter().flat_map(|value| (value.len() as u32).to_le_bytes()));
        values.iter().for_each(|value| out.extend_from_slice(value));
    };
    match ty {
        ColumnType::Text => {
            write_sized(array.as_string::<i32>().iter().map(|text| text.unwrap_or("").as_bytes()).collect())
        }
        ColumnType::Bytes => write_sized(array.as_binary::<i32>().iter().map(Option::unwrap_or_default).collect()),
        ColumnType::Boolean => out.extend(array.as_boolean().iter().map(|value| u8::from(value == Some(true)))),
        ColumnType::Int64 => {
            out.extend(array.as_primitive::<Int64Type>().iter().flat_map(|number| number.unwrap_or(0).to_le_bytes()));
        }
        _ => out
            .extend(array.as_primitive::<Float64Type>().iter().flat_map(|number| number.unwrap_or(0.0).to_le_bytes())),
    }
}

/// Reads the column that `memory` starts with.
pub fn read(ty: &ColumnType, rows: usize, mut memory: &[u8]) -> Result<ArrayRef, Cause> {
    let width = match ty {
        ColumnType::Boolean => 1,
        ColumnType::Text | ColumnType::Bytes => 4,
        _ => 8,
    };
    let validity = memory.split_off(..rows).ok_or(MALFORMED)?;
    let slots = memory.split_off(..rows * width).ok_or(MALFORMED)?;

    let mut column = ColumnBuilder::new(ty);
    for (is_valid, slot) in validity.iter().zip(slots.chunks(width)) {
        let number = slot.iter().rfold(0u64, |number, byte| number << 8 | u64::from(*byte));
        let bytes = if width == 4 { memory.split_off(..number as usize).ok_or(MALFORMED)? } else { &[] };
        if *is_valid == 0 {
            column.push_null();
            continue;
        }
        column.push(|out| match out {
            Values::Boolean(_) => out.push_boolean(number != 0),
            Values::Float64(values) => {
                values.push(f64::from_bits(number));
                Ok(())
            }
            Values::Text(_) | Values::Bytes(_) => out.push_bytes(bytes),
            _ => out.push_integer(number as i64),
        })?;
    }
    column.finish().map_err(|_| "the function has returned text that is not UTF-8")
}
