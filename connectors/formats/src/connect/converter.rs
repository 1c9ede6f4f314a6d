//! The Connect type that Debezium gives each column, and its values in that type.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use num_bigint::BigInt;
use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::special::{DateValue, TimestampValue};
use pipeline_api::{ColumnType, LogicalType, special, text};

use super::{Datum, Kind, Type, server_text};

pub const DECIMAL: &str = "org.apache.kafka.connect.data.Decimal";
pub const ZONED_TIMESTAMP: &str = "io.debezium.time.ZonedTimestamp";
/// What PostgreSQL's JDBC driver, and so Debezium, has for `-infinity` and `infinity`.
const INFINITIES: [i64; 2] = [-9_223_372_036_832_400_000, 9_223_372_036_825_200_000];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decimals {
    Precise,
    Double,
    String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Times {
    Adaptive,
    /// The same, but a time of day is always in microseconds.
    AdaptiveMicroseconds,
    Connect,
    IsoString,
    Microseconds,
    Nanoseconds,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Binary {
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Modes {
    pub decimals: Decimals,
    pub times: Times,
    pub binary: Binary,
    pub has_precise_unsigned: bool,
}

/// The error is why a value has no form in its type.
type Outcome<'a> = Result<Datum<'a>, &'static str>;
type Convert<'a> = Box<dyn Fn(usize) -> Outcome<'a> + Send + Sync + 'a>;

pub struct Converter<'a> {
    pub ty: Type,
    /// Whether any value can be without a form.
    pub may_fail: bool,
    array: &'a dyn Array,
    convert: Convert<'a>,
}

fn sure<'a>(ty: Type, convert: impl Fn(usize) -> Datum<'a> + Send + Sync + 'a) -> (Type, bool, Convert<'a>) {
    (ty, false, Box::new(move |row| Ok(convert(row))))
}

fn unsure<'a>(ty: Type, convert: impl Fn(usize) -> Outcome<'a> + Send + Sync + 'a) -> (Type, bool, Convert<'a>) {
    (ty, true, Box::new(convert))
}

fn data(kind: &'static str, name: &str) -> Type {
    Type::plain(kind).named(&format!("io.debezium.data.{name}"))
}

fn time(kind: &'static str, name: &str) -> Type {
    Type::plain(kind).named(&format!("io.debezium.time.{name}"))
}

fn connect(kind: &'static str, name: &str) -> Type {
    Type::plain(kind).named(&format!("org.apache.kafka.connect.data.{name}"))
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut out = Vec::new();
    write(&mut out);
    String::from_utf8_lossy(&out).into_owned()
}

impl<'a> Converter<'a> {
    pub fn new(ty: &ColumnType, flavor: Option<&LogicalType>, array: &'a dyn Array, modes: Modes) -> Self {
        let (ty, may_fail, convert) = match (ty, flavor) {
            (ColumnType::Boolean, Some(LogicalType::Tiny)) => {
                sure(Type::plain("int8"), move |row| Datum::Integer(array.as_boolean().value(row).into()))
            }
            (ColumnType::Boolean, _) => {
                sure(Type::plain("boolean"), move |row| Datum::Boolean(array.as_boolean().value(row)))
            }
            (ColumnType::Int16, _) => {
                let kind = if flavor == Some(&LogicalType::Tiny) { "int8" } else { "int16" };
                sure(Type::plain(kind), move |row| Datum::Integer(array.as_primitive::<Int16Type>().value(row).into()))
            }
            (ColumnType::Int32, _) => {
                let ty = if flavor == Some(&LogicalType::Year) { time("int32", "Year") } else { Type::plain("int32") };
                sure(ty, move |row| Datum::Integer(array.as_primitive::<Int32Type>().value(row).into()))
            }
            (ColumnType::Int64, _) => {
                sure(Type::plain("int64"), move |row| Datum::Integer(array.as_primitive::<Int64Type>().value(row)))
            }
            (ColumnType::Float32, _) => {
                sure(Type::plain("float"), move |row| Datum::Float(array.as_primitive::<Float32Type>().value(row)))
            }
            (ColumnType::Float64, _) => {
                sure(Type::plain("double"), move |row| Datum::Double(array.as_primitive::<Float64Type>().value(row)))
            }
            (ColumnType::Decimal { .. }, Some(LogicalType::UnsignedBig)) if !modes.has_precise_unsigned => {
                unsure(Type::plain("int64"), move |row| {
                    let number = array.as_primitive::<Decimal128Type>().value(row).try_into();
                    number
                        .map(Datum::Integer)
                        .map_err(|_| "it is past the largest int64; set `bigint.unsigned.handling.mode: precise`")
                })
            }
            (ColumnType::Decimal { precision, scale }, _) => {
                let mode = if flavor == Some(&LogicalType::UnsignedBig) { Decimals::Precise } else { modes.decimals };
                let scale = *scale;
                let spell = move |row| {
                    written(|out| text::decimal(array.as_primitive::<Decimal128Type>().value(row), scale, out))
                };
                decimal(Some(((*precision).into(), scale.into())), mode, spell)
            }
            (ColumnType::Text, _) => textual(flavor, array, modes),
            (ColumnType::Bytes, Some(LogicalType::Bits(length))) => {
                sure(data("bytes", "Bits").with("length", length), move |row| {
                    Datum::Bytes(array.as_binary::<i32>().value(row).iter().rev().copied().collect())
                })
            }
            (ColumnType::Bytes, _) => {
                sure(Type::plain(if modes.binary == Binary::Bytes { "bytes" } else { "string" }), move |row| {
                    let bytes = array.as_binary::<i32>().value(row);
                    match modes.binary {
                        Binary::Bytes => Datum::Bytes(bytes.into()),
                        Binary::Base64 => Datum::Text(STANDARD.encode(bytes).into()),
                        Binary::Base64UrlSafe => Datum::Text(URL_SAFE.encode(bytes).into()),
                        Binary::Hex => Datum::Text(hex::encode(bytes).into()),
                    }
                })
            }
            (ColumnType::Date | ColumnType::Time | ColumnType::Timestamp | ColumnType::TimestampTz, _) => {
                let digits = if let Some(LogicalType::Fraction(digits)) = flavor { *digits } else { 6 };
                temporal(ty, digits, array, modes.times)
            }
            (ColumnType::Array(_), Some(LogicalType::Set(labels))) => {
                sure(data("string", "EnumSet").with("allowed", labels), move |row| {
                    let members = special::array_parts(array).0.value(row);
                    Datum::Text(members.as_string::<i32>().iter().flatten().collect::<Vec<_>>().join(",").into())
                })
            }
            (ColumnType::Array(element), _) => {
                let (lists, spellings) = special::array_parts(array);
                let items = Self::new(element, flavor, lists.values(), modes);
                unsure(Type::of(Kind::Array(items.ty.clone().optional().into())), move |row| {
                    let span = lists.value_offsets()[row] as usize..lists.value_offsets()[row + 1] as usize;
                    let plain =
                        spellings.is_null(row).then(|| span.map(|item| items.value(item)).collect::<Result<_, _>>());
                    plain.ok_or("it has several dimensions, or does not start at 1")?.map(Datum::List)
                })
            }
        };
        Self { ty, may_fail, array, convert }
    }

    pub fn value(&self, row: usize) -> Outcome<'a> {
        if self.array.is_null(row) { Ok(Datum::Null) } else { (self.convert)(row) }
    }
}

fn decimal<'a>(
    size: Option<(u32, i32)>,
    mode: Decimals,
    spell: impl Fn(usize) -> String + Send + Sync + 'a,
) -> (Type, bool, Convert<'a>) {
    const NO_NUMBER: &str = "it is not a finite number; set `decimal.handling.mode` to string or double";
    let bytes = |digits: BigInt| Datum::Bytes(digits.to_signed_bytes_be().into());
    match (mode, size) {
        (Decimals::Double, _) => {
            sure(Type::plain("double"), move |row| Datum::Double(spell(row).parse().unwrap_or(f64::NAN)))
        }
        (Decimals::String, _) => sure(Type::plain("string"), move |row| {
            Datum::Text(match spell(row) {
                word if word == "NaN" => "NAN".into(),
                word if word == "Infinity" => "POSITIVE_INFINITY".into(),
                word if word == "-Infinity" => "NEGATIVE_INFINITY".into(),
                digits => digits.into(),
            })
        }),
        (Decimals::Precise, Some((precision, scale))) => {
            let ty = Type::plain("bytes")
                .named(DECIMAL)
                .with("scale", scale.max(0))
                .with("connect.decimal.precision", precision as i32 - scale.min(0));
            unsure(ty, move |row| server_text::numeric(&spell(row)).map(|(digits, _)| bytes(digits)).ok_or(NO_NUMBER))
        }
        (Decimals::Precise, None) => {
            let ty = Type::record("", [("scale", Type::plain("int32")), ("value", Type::plain("bytes"))])
                .named("io.debezium.data.VariableScaleDecimal");
            unsure(ty, move |row| {
                let (digits, scale) = server_text::stripped(spelt::numeric(&spell(row)).ok_or(NO_NUMBER)?);
                Ok(Datum::List(vec![Datum::Integer(scale.into()), bytes(digits)]))
            })
        }
    }
}

fn textual<'a>(flavor: Option<&LogicalType>, array: &'a dyn Array, modes: Modes) -> (Type, bool, Convert<'a>) {
    let text = move |row| array.as_string::<i32>().value(row);
    let ty = match flavor {
        Some(LogicalType::Numeric(size)) => return decimal(*size, modes.decimals, move |row| text(row).to_owned()),
        Some(LogicalType::Interval) => {
            return unsure(time("int64", "MicroDuration"), move |row| {
                server_text::interval(text(row)).map(Datum::Integer).ok_or("it is too long")
            });
        }
        Some(LogicalType::ZonedTime) => {
            return unsure(time("string", "ZonedTime"), move |row| {
                server_text::zoned_time(text(row)).map(|time| Datum::Text(time.into())).ok_or("it is no time")
            });
        }
        Some(LogicalType::Bits(1)) => return sure(Type::plain("boolean"), move |row| Datum::Boolean(text(row) == "1")),
        Some(LogicalType::Bits(length)) => {
            return sure(data("bytes", "Bits").with("length", length), move |row| {
                Datum::Bytes(server_text::bits(text(row)).into())
            });
        }
        Some(LogicalType::Json) => data("string", "Json"),
        Some(LogicalType::Uuid) => data("string", "Uuid"),
        Some(LogicalType::Xml) => data("string", "Xml"),
        Some(LogicalType::Enum(labels)) => data("string", "Enum").with("allowed", labels),
        _ => Type::plain("string"),
    };
    sure(ty, move |row| Datum::Text(text(row).into()))
}

/// `2024-03-05T10:20:30.5Z`, with at least `digits` of a second.
fn iso(micros: i64, digits: usize) -> Outcome<'static> {
    let plain = written(|out| text::timestamp(micros, false, out));
    if plain.ends_with("BC") {
        return Err("it is before the year 1");
    }
    let (whole, fraction) = plain.split_once('.').unwrap_or((&plain, ""));
    let sign = if whole.len() > 19 { "+" } else { "" };
    let point = if digits.max(fraction.len()) > 0 { "." } else { "" };
    Ok(Datum::Text(format!("{sign}{}{point}{fraction:0<digits$}Z", whole.replace(' ', "T")).into()))
}

fn temporal<'a>(ty: &ColumnType, digits: u8, array: &'a dyn Array, mode: Times) -> (Type, bool, Convert<'a>) {
    const NO_DATE: &str = "it is in no calendar";
    let in_unit = |unit: Times, micros: i64| match unit {
        Times::Connect => Ok(Datum::Integer(micros.div_euclid(1000))),
        Times::Nanoseconds => micros.checked_mul(1000).map(Datum::Integer).ok_or("it has too many nanoseconds"),
        _ => Ok(Datum::Integer(micros)),
    };
    let has_millis =
        digits <= 3 && (mode == Times::Adaptive || (mode == Times::AdaptiveMicroseconds && *ty != ColumnType::Time));
    let unit = if has_millis { Times::Connect } else { mode };
    let named = |noun: &str, millis: &'static str| match mode {
        Times::Connect => connect(millis, noun),
        Times::IsoString => time("string", &format!("Iso{noun}")),
        _ if has_millis || noun == "Date" => time(millis, noun),
        Times::Nanoseconds => time("int64", &format!("Nano{noun}")),
        _ => time("int64", &format!("Micro{noun}")),
    };
    match ty {
        ColumnType::Date => {
            unsure(named("Date", "int32"), move |row| match array.as_primitive::<Date32Type>().value(row) {
                days if DateValue::from_cell(days).is_invalid() => Err(NO_DATE),
                days if mode == Times::IsoString => {
                    Ok(Datum::Text((written(|out| text::date(days, out)) + "Z").into()))
                }
                days => Ok(Datum::Integer(days.into())),
            })
        }
        ColumnType::Time => {
            unsure(named("Time", "int32"), move |row| match array.as_primitive::<Time64MicrosecondType>().value(row) {
                micros if mode == Times::Connect && !(0..=MICROS_PER_DAY).contains(&micros) => {
                    Err("it is no time of day")
                }
                micros if mode == Times::IsoString => {
                    Ok(Datum::Text((written(|out| text::time(micros, out)) + "Z").into()))
                }
                micros => in_unit(unit, micros),
            })
        }
        _ => {
            let is_instant = *ty == ColumnType::TimestampTz;
            let ty =
                if is_instant { Type::plain("string").named(ZONED_TIMESTAMP) } else { named("Timestamp", "int64") };
            let infinity = move |text: &'static str, number: i64| {
                Ok(if is_instant || mode == Times::IsoString {
                    Datum::Text(text.into())
                } else {
                    Datum::Integer(number)
                })
            };
            unsure(ty, move |row| {
                match TimestampValue::from_cell(array.as_primitive::<TimestampMicrosecondType>().value(row)) {
                    TimestampValue::NegativeInfinity => infinity("-infinity", INFINITIES[0]),
                    TimestampValue::Infinity => infinity("infinity", INFINITIES[1]),
                    TimestampValue::Far { .. } => Err("it is too far ahead"),
                    TimestampValue::Invalid { .. } => Err(NO_DATE),
                    TimestampValue::Micros(micros) if is_instant => iso(micros, digits.into()),
                    TimestampValue::Micros(micros) if mode == Times::IsoString => iso(micros, 0),
                    TimestampValue::Micros(micros) => in_unit(unit, micros),
                }
            })
        }
    }
}
