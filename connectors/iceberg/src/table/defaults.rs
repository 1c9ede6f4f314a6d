//! A column's constant default, as Arrow has it and as Iceberg's metadata has it.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float64Type, Int64Type};
use arrow_array::{ArrayRef, BooleanArray, Decimal128Array, Float64Array, Int32Array, Int64Array, StringArray};
use arrow_schema::DataType;
use iceberg::spec::{Literal, PrimitiveLiteral};
use pipeline_api::ColumnType;
use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::special::DecimalValue;

use super::types;

/// The days from 0001-01-01 to 9999-12-31, which every reader can parse. Special values such as infinity lie outside.
const DAYS: std::ops::Range<i64> = -719_162..2_932_897;

/// The first of `values`. Returns `None` unless Iceberg's JSON holds it exactly.
pub fn to_literal(ty: &ColumnType, values: &ArrayRef) -> Option<Literal> {
    let integer = || Some(arrow_cast::cast(values, &DataType::Int64).ok()?.as_primitive::<Int64Type>().value(0));
    let micros = || integer().filter(|micros| DAYS.contains(&micros.div_euclid(MICROS_PER_DAY)));
    let literal = match ty {
        ColumnType::Boolean => Literal::bool(values.as_boolean().value(0)),
        ColumnType::Int16 | ColumnType::Int32 => Literal::int(integer()? as i32),
        ColumnType::Int64 => Literal::long(integer()?),
        ColumnType::Float64 => {
            Literal::double(Some(values.as_primitive::<Float64Type>().value(0)).filter(|number| number.is_finite())?)
        }
        ColumnType::Decimal { .. } => {
            let cell = values.as_primitive::<Decimal128Type>().value(0);
            Literal::decimal(Some(cell).filter(|cell| !DecimalValue::from_cell(*cell).is_nan())?)
        }
        ColumnType::Text => Literal::string(values.as_string::<i32>().value(0)),
        ColumnType::Date => Literal::date(integer().filter(|day| DAYS.contains(day))? as i32),
        ColumnType::Timestamp => Literal::timestamp(micros()?),
        ColumnType::TimestampTz => Literal::timestamptz(micros()?),
        ColumnType::Float32 | ColumnType::Bytes | ColumnType::Time => return None,
        ColumnType::Json | ColumnType::Array(_) | ColumnType::Map { .. } | ColumnType::Row(_) => return None,
    };

    let field_type = types::field_type(ty, &mut 0);
    let stored = literal.clone().try_into_json(&field_type).ok()?.to_string();
    Literal::try_from_json(serde_json::from_str(&stored).ok()?, &field_type).ok()?.filter(|read| *read == literal)
}

/// An array of that one value. Returns `None` for a literal that [`to_literal`] never gives.
pub fn to_array(ty: &ColumnType, literal: &Literal) -> Option<ArrayRef> {
    let value: ArrayRef = match literal.as_primitive_literal()? {
        PrimitiveLiteral::Boolean(value) => Arc::new(BooleanArray::from(vec![value])),
        PrimitiveLiteral::Int(value) => Arc::new(Int32Array::from(vec![value])),
        PrimitiveLiteral::Long(value) => Arc::new(Int64Array::from(vec![value])),
        PrimitiveLiteral::Double(value) => Arc::new(Float64Array::from(vec![value.0])),
        PrimitiveLiteral::String(value) => Arc::new(StringArray::from(vec![value])),
        PrimitiveLiteral::Int128(cell) if matches!(ty, ColumnType::Decimal { .. }) => {
            Arc::new(Decimal128Array::from(vec![cell]).with_data_type(ty.arrow()))
        }
        _ => return None,
    };
    arrow_cast::cast(&value, &ty.arrow()).ok()
}
