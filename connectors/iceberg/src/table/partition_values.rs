//! Iceberg's partition transforms. Those of the Iceberg crate go through a calendar with a narrower range than a column
//! has, round some times before 1970 the wrong way, and overflow at the least integers.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Int32Type, Int64Type, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef, Date32Array, LargeBinaryArray};
use arrow_schema::DataType;
use iceberg::spec::Transform;
use iceberg::transform::create_transform_function;
use pipeline_api::calendar::{MICROS_PER_DAY, civil_from_days};
use pipeline_api::{Code, Result};

use crate::error::OrCode;

const MICROS_PER_HOUR: i64 = MICROS_PER_DAY / 24;

pub fn transform(transform: Transform, values: &ArrayRef) -> Result<ArrayRef> {
    Ok(match (transform, values.data_type()) {
        (Transform::Year, _) => Arc::new(days(values)?.unary::<_, Int32Type>(|day| months(day).div_euclid(12))),
        (Transform::Month, _) => Arc::new(days(values)?.unary::<_, Int32Type>(months)),
        (Transform::Day, _) => Arc::new(days(values)?),
        // The least integers wrap around, as in Java.
        (Transform::Truncate(width), DataType::Int32) => {
            let truncate = |number: i32| (i64::from(number) - i64::from(number).rem_euclid(width.into())) as i32;
            Arc::new(values.as_primitive::<Int32Type>().unary::<_, Int32Type>(truncate))
        }
        (Transform::Truncate(width), DataType::Int64) => {
            let truncate = |number: i64| number.wrapping_sub(number.rem_euclid(width.into()));
            Arc::new(values.as_primitive::<Int64Type>().unary::<_, Int64Type>(truncate))
        }
        (Transform::Truncate(width), DataType::LargeBinary) => {
            let whole = values.as_binary::<i64>().iter();
            let prefixes = whole.map(|bytes| bytes.map(|bytes| &bytes[..bytes.len().min(width as usize)]));
            Arc::new(prefixes.collect::<LargeBinaryArray>())
        }
        (Transform::Hour, _) if let Some(times) = values.as_primitive_opt::<TimestampMicrosecondType>() => {
            Arc::new(times.unary::<_, Int32Type>(|micros| micros.div_euclid(MICROS_PER_HOUR) as i32))
        }
        _ => {
            let function = create_transform_function(&transform).or_code(Code::UnsupportedTable)?;
            function.transform(values.clone()).or_code(Code::UnsupportedTable)?
        }
    })
}

/// The months from January 1970 to this day.
fn months(day: i32) -> i32 {
    let (year, month, _) = civil_from_days(day.into());
    ((year - 1970) * 12 + month - 1) as i32
}

fn days(values: &ArrayRef) -> Result<Date32Array> {
    match values.as_primitive_opt::<TimestampMicrosecondType>() {
        Some(times) => Ok(times.unary(|micros| micros.div_euclid(MICROS_PER_DAY) as i32)),
        None => Ok(arrow_cast::cast(values, &DataType::Date32)?.as_primitive::<Date32Type>().clone()),
    }
}
