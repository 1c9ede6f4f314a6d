//! Chooses a column's converter by its type and its hint.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::{ArrowPrimitiveType, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use pipeline_api::{Column, ColumnType, LogicalType, RowField, cast, special};

use super::converter::{Converter, debezium_data, debezium_time};
use super::{decimal, server_text, temporal};
use crate::connect::format::{BinaryMode, DecimalMode, HandlingModes, UnsignedMode};
use crate::connect::schema::{Datum, Field, Schema, Type};

pub fn for_column<'a>(column: &Column, array: &'a dyn Array, modes: HandlingModes) -> Converter<'a> {
    let mut converter = for_type(&column.ty, column.hint.0.as_deref(), array, modes);
    converter.schema.is_optional = column.nullable;
    converter
}

fn for_type<'a>(
    ty: &ColumnType,
    hint: Option<&LogicalType>,
    array: &'a dyn Array,
    modes: HandlingModes,
) -> Converter<'a> {
    // A time that states no precision has microseconds.
    let fraction_digits = if let Some(LogicalType::Fraction(digits)) = hint { *digits } else { 6 };
    match (ty, hint) {
        (ColumnType::Boolean, Some(LogicalType::Tiny)) => {
            let convert = move |row| Datum::Integer(array.as_boolean().value(row).into());
            Converter::infallible(array, Schema::of(Type::Int8), convert)
        }
        (ColumnType::Boolean, _) => {
            let convert = move |row| Datum::Boolean(array.as_boolean().value(row));
            Converter::infallible(array, Schema::of(Type::Boolean), convert)
        }

        (ColumnType::Int16, Some(LogicalType::Tiny)) => integer::<Int16Type>(array, Schema::of(Type::Int8)),
        (ColumnType::Int16, _) => integer::<Int16Type>(array, Schema::of(Type::Int16)),
        (ColumnType::Int32, Some(LogicalType::Year)) => integer::<Int32Type>(array, debezium_time(Type::Int32, "Year")),
        (ColumnType::Int32, _) => integer::<Int32Type>(array, Schema::of(Type::Int32)),
        (ColumnType::Int64, _) => integer::<Int64Type>(array, Schema::of(Type::Int64)),

        (ColumnType::Float32, _) => {
            let convert = move |row| Datum::Float(array.as_primitive::<Float32Type>().value(row));
            Converter::infallible(array, Schema::of(Type::Float), convert)
        }
        (ColumnType::Float64, _) => {
            let convert = move |row| Datum::Double(array.as_primitive::<Float64Type>().value(row));
            Converter::infallible(array, Schema::of(Type::Double), convert)
        }

        (ColumnType::Decimal { precision, scale }, Some(LogicalType::UnsignedBig)) => match modes.unsigned {
            UnsignedMode::Long => decimal::unsigned_as_long(array),
            UnsignedMode::Precise => decimal::from_cells(array, *precision, *scale, DecimalMode::Precise),
        },
        (ColumnType::Decimal { precision, scale }, _) => decimal::from_cells(array, *precision, *scale, modes.decimal),

        (ColumnType::Text, _) => from_text(hint, array, modes),
        (ColumnType::Bytes, Some(LogicalType::Bits(length))) => {
            // Debezium has the low byte first.
            let convert = move |row| Datum::Bytes(array.as_binary::<i32>().value(row).iter().rev().copied().collect());
            Converter::infallible(array, bits_schema(*length), convert)
        }
        (ColumnType::Bytes, _) => binary(array, modes.binary),

        (ColumnType::Date, _) => temporal::date(array, modes.time),
        (ColumnType::Time, _) => temporal::time(array, fraction_digits, modes.time),
        (ColumnType::Timestamp, _) => temporal::timestamp(array, fraction_digits, modes.time),
        (ColumnType::TimestampTz, _) => temporal::zoned_timestamp(array, fraction_digits),

        (ColumnType::Array(_), Some(LogicalType::Set(labels))) => {
            let schema = debezium_data(Type::String, "EnumSet").with_parameter("allowed", labels);
            Converter::infallible(array, schema, move |row| Datum::Text(join_set(array, row).into()))
        }
        (ColumnType::Array(element), _) => list(element, hint, array, modes),
        (ColumnType::Json, _) => from_text(Some(&LogicalType::Json), array, modes),
        (ColumnType::Map { key, value }, _) => map(key, value, array, modes),
        (ColumnType::Row(fields), _) => structure(fields, array, modes),
    }
}

fn integer<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &dyn Array, schema: Schema) -> Converter<'_> {
    let numbers = array.as_primitive::<T>();
    Converter::infallible(array, schema, move |row| Datum::Integer(numbers.value(row).into()))
}

fn bits_schema(length: u32) -> Schema {
    debezium_data(Type::Bytes, "Bits").with_parameter("length", length)
}

fn binary(array: &dyn Array, mode: BinaryMode) -> Converter<'_> {
    let ty = if mode == BinaryMode::Bytes { Type::Bytes } else { Type::String };
    Converter::infallible(array, Schema::of(ty), move |row| {
        let bytes = array.as_binary::<i32>().value(row);
        match mode {
            BinaryMode::Bytes => Datum::Bytes(bytes.into()),
            BinaryMode::Base64 => Datum::Text(STANDARD.encode(bytes).into()),
            BinaryMode::Base64UrlSafe => Datum::Text(URL_SAFE.encode(bytes).into()),
            BinaryMode::Hex => Datum::Text(hex::encode(bytes).into()),
        }
    })
}

/// A text column also holds the types that have no column type of their own. Its hint tells which.
fn from_text<'a>(hint: Option<&LogicalType>, array: &'a dyn Array, modes: HandlingModes) -> Converter<'a> {
    let text = move |row| array.as_string::<i32>().value(row);
    let unchanged = |schema| Converter::infallible(array, schema, move |row| Datum::Text(text(row).into()));
    match hint {
        Some(LogicalType::Numeric(size)) => {
            let size = size.map(|(precision, scale)| decimal::Size { precision, scale });
            decimal::from_text(array, size, modes.decimal, move |row| text(row).to_owned())
        }
        Some(LogicalType::Interval) => {
            let convert = move |row| server_text::interval(text(row)).map(Datum::Integer).ok_or("it is too long");
            Converter::fallible(array, debezium_time(Type::Int64, "MicroDuration"), convert)
        }
        Some(LogicalType::ZonedTime) => {
            Converter::fallible(array, debezium_time(Type::String, "ZonedTime"), move |row| {
                let time = server_text::zoned_time(text(row)).ok_or("it is no time")?;
                Ok(Datum::Text(time.into()))
            })
        }
        Some(LogicalType::Bits(1)) => {
            Converter::infallible(array, Schema::of(Type::Boolean), move |row| Datum::Boolean(text(row) == "1"))
        }
        Some(LogicalType::Bits(length)) => {
            let convert = move |row| Datum::Bytes(server_text::bits(text(row)).into());
            Converter::infallible(array, bits_schema(*length), convert)
        }
        Some(LogicalType::Json) => unchanged(debezium_data(Type::String, "Json")),
        Some(LogicalType::Uuid) => unchanged(debezium_data(Type::String, "Uuid")),
        Some(LogicalType::Xml) => unchanged(debezium_data(Type::String, "Xml")),
        Some(LogicalType::Enum(labels)) => {
            unchanged(debezium_data(Type::String, "Enum").with_parameter("allowed", labels))
        }
        _ => unchanged(Schema::of(Type::String)),
    }
}

/// Gives a value of MySQL's SET as its labels with commas between them.
fn join_set(array: &dyn Array, row: usize) -> String {
    let (lists, _) = special::array_parts(array);
    let members = lists.value(row);
    let labels: Vec<&str> = members.as_string::<i32>().iter().flatten().collect();
    labels.join(",")
}

/// The hint of an array column is about its elements.
fn list<'a>(
    element: &ColumnType,
    hint: Option<&LogicalType>,
    array: &'a dyn Array,
    modes: HandlingModes,
) -> Converter<'a> {
    let (lists, server_texts) = special::array_parts(array);
    let items = for_type(element, hint, lists.values(), modes);
    let schema = Schema::of(Type::Array(Box::new(items.schema.clone().optional())));
    Converter::fallible(array, schema, move |row| {
        if server_texts.is_valid(row) {
            return Err("it has several dimensions, or does not start at 1");
        }
        let start = lists.value_offsets()[row] as usize;
        let end = lists.value_offsets()[row + 1] as usize;
        let values = (start..end).map(|item| items.value(item)).collect::<Result<_, _>>()?;
        Ok(Datum::List(values))
    })
}

/// Avro's maps have only strings for keys, so any other key is written as its text.
fn map<'a>(key: &ColumnType, value: &ColumnType, array: &'a dyn Array, modes: HandlingModes) -> Converter<'a> {
    let maps = array.as_map();
    let keys = cast::to_text(key, maps.keys());
    let values = for_type(value, None, maps.values(), modes);
    let schema = Schema::of(Type::Map(Box::new(values.schema.clone().optional())));
    Converter::fallible(array, schema, move |row| {
        let entry = |index: usize| Ok((keys.as_string::<i32>().value(index).to_owned(), values.value(index)?));
        let indexes = maps.value_offsets()[row] as usize..maps.value_offsets()[row + 1] as usize;
        indexes.map(entry).collect::<Result<_, _>>().map(Datum::Map)
    })
}

fn structure<'a>(fields: &[RowField], array: &'a dyn Array, modes: HandlingModes) -> Converter<'a> {
    let mut converters = Vec::new();
    let mut schemas = Vec::new();
    for (field, values) in fields.iter().zip(array.as_struct().columns()) {
        let converter = for_type(&field.ty, None, values, modes);
        schemas.push(Field::new(&field.name, converter.schema.clone().optional()));
        converters.push(converter);
    }
    Converter::fallible(array, Schema::of(Type::Struct(schemas)), move |row| {
        converters.iter().map(|field| field.value(row)).collect::<Result<_, _>>().map(Datum::List)
    })
}
