//! Gives values another type. A value that does not fit is refused, and never becomes NULL or another value.

use std::mem::discriminant;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, Decimal128Array, Float32Array, Float64Array, StringArray};
use arrow_cast::CastOptions;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::value::RawValue;

use crate::json::{ValueWriter, token};
use crate::special::DecimalValue;
use crate::{ColumnType, nested, text};

/// Whether [`convert`] can succeed for a value that is not NULL.
pub fn is_convertible(from: &ColumnType, to: &ColumnType) -> bool {
    use ColumnType::{Boolean, Date, Text, Timestamp, TimestampTz};
    let is_number = |ty: &ColumnType| ty.is_number() || *ty == Boolean;
    let is_day = |ty: &ColumnType| matches!(ty, Date | Timestamp | TimestampTz);
    from == to
        || *to == Text
        || (is_number(from) && is_number(to))
        || (*from == Text && (to.is_number() || *to == ColumnType::Json))
        || (is_day(from) && is_day(to))
}

/// Returns `None` unless every value fits. A FLOAT or a DOUBLE takes the nearest number that it has, and a time with no
/// zone counts as UTC.
pub fn convert(values: &ArrayRef, from: &ColumnType, to: &ColumnType) -> Option<ArrayRef> {
    let is_spelt = matches!(from, ColumnType::Text | ColumnType::Decimal { .. });
    match to {
        _ if from == to => Some(values.clone()),
        ColumnType::Text => Some(to_text(from, values)),
        ColumnType::Json if *from == ColumnType::Text => {
            Some(Arc::new(StringArray::from(parse_each(values, from, parse_json)?)))
        }
        ColumnType::Json => Some(to_json(from, values)),
        _ if from.is_nested() || to.is_nested() => {
            let is_same_kind = discriminant(from) == discriminant(to);
            is_same_kind.then(|| nested::convert(values, from, to, &convert))?
        }
        ColumnType::Float32 if *from != ColumnType::Boolean => {
            Some(Arc::new(Float32Array::from(parse_each(values, from, parse_float)?)))
        }
        ColumnType::Float64 if is_spelt || from.is_integer() => {
            Some(Arc::new(Float64Array::from(parse_each(values, from, parse_float)?)))
        }
        &ColumnType::Decimal { precision, scale } if is_spelt || from.is_float() => {
            let cells = parse_each(values, from, |text| parse_decimal(text, precision, scale))?;
            Some(Arc::new(Decimal128Array::from(cells).with_data_type(to.arrow())))
        }
        _ if *from == ColumnType::Text && to.is_integer() => {
            exactly(&convert(values, from, &ColumnType::Decimal { precision: 19, scale: 0 })?, to)
        }
        _ => exactly(values, to),
    }
}

pub fn to_text(ty: &ColumnType, values: &ArrayRef) -> ArrayRef {
    let text_of = |row| match ty {
        ColumnType::Bytes => BASE64_STANDARD.encode(values.as_binary::<i32>().value(row)),
        ty => text::value(ty, values, row),
    };
    let texts: StringArray = (0..values.len()).map(|row| values.is_valid(row).then(|| text_of(row))).collect();
    Arc::new(texts)
}

/// NULL stays NULL, and text becomes a JSON string.
pub fn to_json(ty: &ColumnType, values: &ArrayRef) -> ArrayRef {
    let writer = ValueWriter::new(ty, values);
    let json_of = |row| {
        let mut out = Vec::new();
        writer.write(row, &mut out);
        String::from_utf8_lossy(&out).into_owned()
    };
    let texts: StringArray = (0..values.len()).map(|row| values.is_valid(row).then(|| json_of(row))).collect();
    Arc::new(texts)
}

/// Returns `None` unless every value comes back the same from the other type, because Arrow's casts round and truncate.
pub fn exactly(values: &ArrayRef, ty: &ColumnType) -> Option<ArrayRef> {
    let options = CastOptions { safe: false, ..CastOptions::default() };
    let cast = arrow_cast::cast_with_options(values, &ty.arrow(), &options).ok()?;
    if cast.data_type() == values.data_type() {
        return Some(cast);
    }
    let cast_back = arrow_cast::cast_with_options(&cast, values.data_type(), &options).ok()?;
    (cast_back == values.clone()).then_some(cast)
}

fn parse_each<T>(values: &ArrayRef, ty: &ColumnType, parse: impl Fn(&str) -> Option<T>) -> Option<Vec<Option<T>>> {
    let texts = if *ty == ColumnType::Text { values.clone() } else { to_text(ty, values) };
    texts.as_string::<i32>().iter().map(|text| text.map_or(Some(None), |text| parse(text).map(Some))).collect()
}

/// A number that is too large for the type would parse as infinity.
fn parse_float<T: std::str::FromStr + Into<f64> + Copy>(text: &str) -> Option<T> {
    text.parse().ok().filter(|number: &T| (*number).into().is_finite() || !text.contains(|c: char| c.is_ascii_digit()))
}

fn parse_json(text: &str) -> Option<String> {
    let mut json = Vec::new();
    token::compact(serde_json::from_str::<&RawValue>(text).ok()?.get(), &mut json);
    String::from_utf8(json).ok()
}

fn parse_decimal(text: &str, precision: u8, scale: u8) -> Option<i128> {
    if text == "NaN" {
        return Some(DecimalValue::NaN.to_cell());
    }
    let has_fraction = text.contains('.') && !text.contains(['e', 'E']);
    let digits = if has_fraction { text.trim_end_matches('0').trim_end_matches('.') } else { text };
    text::parse_decimal(digits.as_bytes(), scale).filter(|cell| cell.unsigned_abs() < 10u128.pow(precision.into()))
}

#[cfg(test)]
mod tests {
    use arrow_array::Int64Array;

    use super::*;

    #[test]
    fn a_cast_that_would_alter_a_value_fails() {
        let cast = |values: ArrayRef| exactly(&values, &ColumnType::Int32).is_some();
        assert!(cast(Arc::new(Int64Array::from(vec![Some(7), None]))));
        assert!(!cast(Arc::new(Int64Array::from(vec![1 << 40]))));
        assert!(!cast(Arc::new(Float64Array::from(vec![2.5]))));
    }

    #[test]
    fn a_number_in_text_fits_if_no_digit_is_lost() {
        let converted = |number: &str, to: &ColumnType| {
            let values: ArrayRef = Arc::new(StringArray::from(vec![number]));
            convert(&values, &ColumnType::Text, to).map(|values| text::value(to, &values, 0))
        };
        let decimal = ColumnType::Decimal { precision: 4, scale: 2 };
        assert_eq!(converted("-10.5000", &decimal).as_deref(), Some("-10.50"));
        assert_eq!(converted("0.00", &decimal).as_deref(), Some("0.00"));
        assert_eq!(converted("700.0", &ColumnType::Int16).as_deref(), Some("700"));
        for refused in ["1.005", "100", "Infinity", ""] {
            assert_eq!(converted(refused, &decimal), None);
        }
        assert_eq!(converted("NaN", &ColumnType::Int64), None);
        assert_eq!(converted("1e400", &ColumnType::Float64), None);
    }
}
