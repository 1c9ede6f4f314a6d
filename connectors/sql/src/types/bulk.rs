//! Finds the arrays whose every value a column takes as it is. That spares most rows the check of each value.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::{
    ArrowPrimitiveType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type,
    Time64MicrosecondType, TimestampMicrosecondType,
};
use pipeline_api::ColumnType;
use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::special::DecimalValue;

use super::Values;

/// The days from 0001-01-01 to 9999-12-31, counted from 1970.
const COMMON_DAYS: std::ops::RangeInclusive<i64> = -719_162..=2_932_896;

/// The slots of NULLs are looked at too. They may only make the answer `false`.
fn all<T: ArrowPrimitiveType>(array: &dyn Array, is_fine: impl Fn(T::Native) -> bool) -> bool {
    array.as_primitive::<T>().values().iter().all(|value| is_fine(*value))
}

fn are_within(offsets: &[i32], most: Option<usize>) -> bool {
    most.is_none_or(|most| offsets.windows(2).all(|ends| (ends[1] - ends[0]) as usize <= most))
}

impl Values {
    /// An answer of `false` only means that each value must be checked.
    pub(crate) fn takes_all(&self, ty: &ColumnType, array: &dyn Array) -> bool {
        let has_digits = |micros: i64, digits: usize| digits >= 6 || micros % 10_i64.pow(6 - digits as u32) == 0;
        match (self, ty) {
            (Self::Boolean | Self::Integer { .. }, ColumnType::Boolean) => true,
            (Self::Integer { min, max }, ColumnType::Int16) => {
                all::<Int16Type>(array, |n| (*min..=*max).contains(&n.into()))
            }
            (Self::Integer { min, max }, ColumnType::Int32) => {
                all::<Int32Type>(array, |n| (*min..=*max).contains(&n.into()))
            }
            (Self::Integer { min, max }, ColumnType::Int64) => {
                all::<Int64Type>(array, |n| (*min..=*max).contains(&n.into()))
            }
            (Self::Decimal { has_nan, .. }, &ColumnType::Decimal { precision, scale }) => {
                self.holds(&Self::Decimal { size: Some((precision.into(), scale.into())), has_nan: true })
                    && (*has_nan || all::<Decimal128Type>(array, |cell| !DecimalValue::from_cell(cell).is_nan()))
            }
            (Self::Float { has_nan, .. }, ColumnType::Float32) => *has_nan || all::<Float32Type>(array, f32::is_finite),
            (Self::Float { is_single: false, has_nan }, ColumnType::Float64) => {
                *has_nan || all::<Float64Type>(array, f64::is_finite)
            }
            (
                Self::Text { max_characters, max_bytes, is_padded: false, has_nul },
                ColumnType::Text | ColumnType::Json,
            ) => {
                let texts = array.as_string::<i32>();
                are_within(texts.value_offsets(), *max_characters)
                    && are_within(texts.value_offsets(), *max_bytes)
                    && (*has_nul || memchr::memchr(0, texts.value_data()).is_none())
            }
            (Self::Other { digits: None }, ColumnType::Text) => true,
            (Self::Bytes { max_length, is_fixed: false }, ColumnType::Bytes) => {
                are_within(array.as_binary::<i32>().value_offsets(), *max_length)
            }
            (Self::Date(_), ColumnType::Date) => all::<Date32Type>(array, |days| COMMON_DAYS.contains(&days.into())),
            (Self::Time { digits, .. }, ColumnType::Time) => all::<Time64MicrosecondType>(array, |micros| {
                (0..MICROS_PER_DAY).contains(&micros) && has_digits(micros, *digits)
            }),
            (Self::Timestamp { digits, .. }, ColumnType::Timestamp | ColumnType::TimestampTz) => {
                all::<TimestampMicrosecondType>(array, |micros| {
                    COMMON_DAYS.contains(&micros.div_euclid(MICROS_PER_DAY)) && has_digits(micros, *digits)
                })
            }
            _ => false,
        }
    }
}
