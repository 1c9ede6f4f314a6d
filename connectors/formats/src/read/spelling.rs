//! Rewrites a value that its writer has spelt in a way of its own, such as a decimal as bytes, as plain JSON.
//!
//! Nothing is guessed: a value whose meaning neither a schema nor the file tells is refused.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use num_bigint::BigInt;
use pipeline_api::json::token;
use pipeline_api::{ColumnType, Options, text};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::members::Members;
use super::value::{Cause, unquote};
use crate::connect::{
    BINARY_MODE, BINARY_MODES, BinaryMode, DECIMAL_MODE, DECIMAL_MODES, DecimalMode, INFINITY_MILLIS,
    NEGATIVE_INFINITY_MILLIS, TIME_MODE, TIME_MODES, TimeMode,
};

pub const MILLIS: Spelling = Spelling::Ticks { nanos: 1_000_000 };
pub const MICROS: Spelling = Spelling::Ticks { nanos: 1000 };
pub const NANOS: Spelling = Spelling::Ticks { nanos: 1 };
pub const TOO_FINE: Cause = "it is finer than microseconds, which only a STRING or a BIGINT would keep";
/// This limits both a decimal's bytes and its scale.
const MAX_DECIMAL_LENGTH: usize = 4096;
const END_OF_YEAR_9999_MILLIS: i64 = 253_402_300_800_000;

#[derive(Debug, Clone, PartialEq)]
pub enum Spelling {
    Plain,
    /// A decimal's digits, as the base64 of a big-endian number. An object has its own scale beside them.
    Unscaled {
        scale: i64,
    },
    /// A decimal of which nothing tells whether a string holds its digits or its bytes.
    UnknownDecimal,
    /// A date as days since 1970.
    Days,
    /// A time or a timestamp in units of this many nanoseconds.
    Ticks {
        nanos: i64,
    },
    /// A timestamp in milliseconds, as far as the declared precision of its column tells.
    PresumedMillis,
    /// A time or a timestamp whose unit nothing tells. This has the advice.
    UnknownTicks(Cause),
    /// A time or a timestamp as text that may have nanoseconds.
    NanosText,
    Base64,
    Base64UrlSafe,
    Hex,
    /// Each byte is a character.
    Latin1,
    /// Base64 with the low byte first.
    Bits {
        length: Option<i64>,
    },
    /// JSON within a string.
    JsonText,
    /// The members of a SET, with commas between them.
    Labels,
    /// The spelling of an array's elements or a map's values.
    Each(Box<Spelling>),
    /// The fields that are not plain.
    Fields(Vec<(String, Spelling)>),
}

/// What the file says of the records that have no schema.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct DeclaredModes {
    decimal: Option<DecimalMode>,
    time: Option<TimeMode>,
    binary: Option<BinaryMode>,
}

impl DeclaredModes {
    pub fn read(options: &mut Options) -> Self {
        Self {
            decimal: options.choice(DECIMAL_MODE, DECIMAL_MODES),
            time: options.choice(TIME_MODE, TIME_MODES),
            binary: options.choice(BINARY_MODE, BINARY_MODES),
        }
    }

    /// The spelling of a column in a record with no schema. `is_debezium` says that the record is known to be Debezium's.
    pub fn spelling(self, ty: &ColumnType, fraction_digits: Option<u8>, is_debezium: bool) -> Spelling {
        match ty {
            ColumnType::Decimal { scale, .. } => self.decimal_spelling(*scale, is_debezium),
            ColumnType::Text if let Some(scale) = fraction_digits => self.decimal_spelling(scale, is_debezium),
            ColumnType::Bytes => self.binary_spelling(),
            ColumnType::Json if is_debezium => Spelling::JsonText,
            ColumnType::Date if is_debezium || self.time.is_some() => Spelling::Days,
            ColumnType::Time | ColumnType::Timestamp | ColumnType::TimestampTz => match self.time {
                Some(mode) => ticks(mode, ty, fraction_digits),
                None if is_debezium => Spelling::UnknownTicks(
                    "it is a number, and no schema tells its unit. Give the table Debezium's `time.precision.mode`, \
                     whose default is `adaptive`",
                ),
                None => Spelling::Plain,
            },
            ColumnType::Array(inner) | ColumnType::Map { value: inner, .. } => {
                Spelling::each(self.spelling(inner, fraction_digits, is_debezium))
            }
            ColumnType::Row(fields) => Spelling::fields(
                fields.iter().map(|field| (field.name.clone(), self.spelling(&field.ty, None, is_debezium))),
            ),
            _ => Spelling::Plain,
        }
    }

    /// A schema calls bytes a string in every mode but the default, and does not say which mode that is.
    pub fn beside_schema(self, own: &Spelling, ty: &ColumnType) -> Spelling {
        match (own, ty) {
            (Spelling::Plain, ColumnType::Bytes) => self.binary_spelling(),
            (Spelling::Plain, ColumnType::Array(inner)) => Spelling::each(self.beside_schema(own, inner)),
            (Spelling::Base64, _) => Spelling::Plain,
            _ => own.clone(),
        }
    }

    fn decimal_spelling(self, scale: u8, is_debezium: bool) -> Spelling {
        match self.decimal {
            Some(DecimalMode::Precise) => Spelling::Unscaled { scale: scale.into() },
            None if is_debezium => Spelling::UnknownDecimal,
            _ => Spelling::Plain,
        }
    }

    fn binary_spelling(self) -> Spelling {
        match self.binary {
            Some(BinaryMode::Hex) => Spelling::Hex,
            Some(BinaryMode::Base64UrlSafe) => Spelling::Base64UrlSafe,
            Some(BinaryMode::Bytes | BinaryMode::Base64) | None => Spelling::Plain,
        }
    }
}

fn ticks(mode: TimeMode, ty: &ColumnType, fraction_digits: Option<u8>) -> Spelling {
    match (mode, fraction_digits) {
        (TimeMode::Connect, _) => MILLIS,
        (TimeMode::Microseconds, _) => MICROS,
        (TimeMode::Nanoseconds, _) => NANOS,
        (TimeMode::AdaptiveMicroseconds, _) if *ty == ColumnType::Time => MICROS,
        (TimeMode::IsoString, _) => Spelling::UnknownTicks("it is a number, which `isostring` never writes"),
        (_, Some(..=3)) => Spelling::PresumedMillis,
        (_, Some(4..=6)) => MICROS,
        (_, Some(_)) => NANOS,
        (_, None) => Spelling::UnknownTicks(
            "its unit follows from its precision. Declare the one that the source has, as in TIMESTAMP(6)",
        ),
    }
}

impl Spelling {
    pub fn each(inner: Self) -> Self {
        if inner == Self::Plain { inner } else { Self::Each(Box::new(inner)) }
    }

    pub fn fields(fields: impl Iterator<Item = (String, Self)>) -> Self {
        let fields: Vec<_> = fields.filter(|(_, spelling)| *spelling != Self::Plain).collect();
        if fields.is_empty() { Self::Plain } else { Self::Fields(fields) }
    }

    /// Returns the JSON that a column of type `ty` takes for this value.
    pub fn to_plain<'a>(&self, ty: &ColumnType, json: &'a str) -> Result<Cow<'a, str>, Cause> {
        if json == "null" {
            return Ok(json.into());
        }
        let is_string = json.starts_with('"');
        let is_time =
            matches!(ty, ColumnType::Date | ColumnType::Time | ColumnType::Timestamp | ColumnType::TimestampTz);
        let mut out = Vec::new();
        match self {
            Self::Unscaled { .. } | Self::UnknownDecimal if json.starts_with('{') => variable_decimal(json, &mut out)?,
            Self::Unscaled { scale } if is_string && *ty != ColumnType::Bytes => {
                write_decimal(&decode_base64(json)?, *scale, &mut out)?;
            }
            Self::UnknownDecimal if is_string && STANDARD.decode(&*unquote(json)?).is_ok() => {
                return Err("it may be its bytes in base64, and no schema tells. Give the table Debezium's \
                            `decimal.handling.mode`, whose default is `precise`");
            }
            // A column that is declared as a number or as text gets a time as it was written.
            Self::Days | Self::Ticks { .. } | Self::PresumedMillis | Self::UnknownTicks(_) if is_time => {
                self.write_time(ty, json, &mut out)?;
            }
            Self::NanosText if is_time && json.rsplit_once('.').is_some_and(|(_, digits)| digits.len() > 7) => {
                return Err(TOO_FINE);
            }
            Self::Hex => write_bytes(&hex::decode(&*unquote(json)?).map_err(|_| "it is not hexadecimal")?, &mut out),
            Self::Base64UrlSafe => {
                let bytes = URL_SAFE_NO_PAD.decode(unquote(json)?.trim_end_matches('='));
                write_bytes(&bytes.map_err(|_| "it is not base64")?, &mut out);
            }
            Self::Latin1 => {
                let bytes: Result<Vec<u8>, _> = unquote(json)?.chars().map(u8::try_from).collect();
                write_bytes(&bytes.map_err(|_| "it is not bytes as Canal writes them")?, &mut out);
            }
            Self::Bits { length } => write_bits(decode_base64(json)?, *length, ty, &mut out),
            Self::JsonText if is_string && ty.is_nested() => {
                let inner = unquote(json)?;
                let parsed: &RawValue = serde_json::from_str(&inner).map_err(|_| "its text is not JSON")?;
                return Ok(parsed.get().to_owned().into());
            }
            Self::Labels if matches!(ty, ColumnType::Array(_)) => {
                token::array(unquote(json)?.split_terminator(','), &mut out, token::string);
            }
            Self::Each(_) | Self::Fields(_) => self.write_parts(ty, json, &mut out)?,
            _ => return Ok(json.into()),
        }
        String::from_utf8(out).map(Cow::Owned).map_err(|_| "it is not valid text")
    }

    fn write_time(&self, ty: &ColumnType, json: &str, out: &mut Vec<u8>) -> Result<(), Cause> {
        let Ok(number) = json.parse::<i64>() else {
            // `isostring` puts a Z after a date and a time too.
            let has_zone = matches!(ty, ColumnType::Date | ColumnType::Time) && json.ends_with("Z\"");
            out.extend_from_slice(if has_zone { json.replace("Z\"", "\"") } else { json.to_owned() }.as_bytes());
            return Ok(());
        };
        let is_day = *self == Self::Days;
        if is_day != (*ty == ColumnType::Date) {
            return Err("the record has another kind of time than the column");
        }
        let nanos = match self {
            Self::Days => {
                let days = i32::try_from(number).map_err(|_| "it is too large for a date")?;
                token::quoted(out, |out| text::date(days, out));
                return Ok(());
            }
            _ if number == INFINITY_MILLIS || number == NEGATIVE_INFINITY_MILLIS => {
                token::string(if number > 0 { "infinity" } else { "-infinity" }, out);
                return Ok(());
            }
            Self::PresumedMillis if number.unsigned_abs() >= END_OF_YEAR_9999_MILLIS as u64 => {
                return Err("it is too large for milliseconds. Declare the precision that the source has");
            }
            Self::UnknownTicks(advice) => return Err(advice),
            Self::Ticks { nanos } => i128::from(number) * i128::from(*nanos),
            _ => i128::from(number) * 1_000_000,
        };
        if nanos % 1000 != 0 {
            return Err(TOO_FINE);
        }
        let micros = i64::try_from(nanos / 1000).map_err(|_| "it is too far from 1970")?;
        token::quoted(out, |out| match ty {
            ColumnType::Time => text::time(micros, out),
            _ => text::timestamp(micros, false, out),
        });
        Ok(())
    }

    /// A column that is declared as text or as JSON gets a nested value as it was written.
    fn write_parts(&self, ty: &ColumnType, json: &str, out: &mut Vec<u8>) -> Result<(), Cause> {
        let mut members = Vec::new();
        match (self, ty) {
            (Self::Each(inner), ColumnType::Array(element)) => {
                let items: Vec<&RawValue> = serde_json::from_str(json).map_err(|_| "it is not an array")?;
                let items: Vec<_> =
                    items.iter().map(|item| inner.to_plain(element, item.get())).collect::<Result<_, _>>()?;
                token::array(items, out, |item, out| out.extend_from_slice(item.as_bytes()));
                return Ok(());
            }
            (Self::Each(inner), ColumnType::Map { value, .. }) => {
                for (name, json) in Members::parse(json)?.0 {
                    members.push((name.0, inner.to_plain(value, json.get())?));
                }
            }
            (Self::Fields(spellings), ColumnType::Row(fields)) => {
                let written = Members::parse(json)?;
                for field in fields {
                    let own = spellings.iter().find(|(name, _)| name.eq_ignore_ascii_case(&field.name));
                    let json = written.get(&field.name)?.unwrap_or("null");
                    let plain = own.map_or(&Self::Plain, |(_, spelling)| spelling).to_plain(&field.ty, json)?;
                    members.push((field.name.as_str().into(), plain));
                }
            }
            _ => {
                out.extend_from_slice(json.as_bytes());
                return Ok(());
            }
        }
        token::object(members, out, |(name, json), out| {
            token::label(&name, out);
            out.extend_from_slice(json.as_bytes());
        });
        Ok(())
    }
}

fn decode_base64(json: &str) -> Result<Vec<u8>, Cause> {
    STANDARD.decode(&*unquote(json)?).map_err(|_| "it is not base64")
}

pub fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    token::string(&STANDARD.encode(bytes), out);
}

/// Text gets a digit for each bit, and any other type the bytes with the high one first.
fn write_bits(mut bytes: Vec<u8>, length: Option<i64>, ty: &ColumnType, out: &mut Vec<u8>) {
    // Debezium leaves out high bytes that are zero. A `varbit` has the greatest length, and so is not padded.
    let length = length.and_then(|bits| usize::try_from(bits).ok()).filter(|bits| *bits <= 1 << 16);
    bytes.resize(bytes.len().max(length.unwrap_or(0).div_ceil(8)), 0);
    bytes.reverse();
    if *ty != ColumnType::Text {
        return write_bytes(&bytes, out);
    }
    let digits: String = bytes.iter().map(|byte| format!("{byte:08b}")).collect();
    let padding = length.map_or(0, |length| digits.len() - length);
    token::string(&digits[padding.min(digits.find('1').unwrap_or(padding))..], out);
}

fn variable_decimal(json: &str, out: &mut Vec<u8>) -> Result<(), Cause> {
    #[derive(Deserialize)]
    struct VariableScale<'a> {
        scale: i64,
        #[serde(borrow)]
        value: &'a RawValue,
    }
    let decimal: VariableScale = serde_json::from_str(json).map_err(|_| "it is not a number")?;
    write_decimal(&decode_base64(decimal.value.get())?, decimal.scale, out)
}

/// `bytes` hold the digits without their point, as a big-endian number in two's complement.
pub fn write_decimal(bytes: &[u8], scale: i64, out: &mut Vec<u8>) -> Result<(), Cause> {
    let places = scale.unsigned_abs().min(u32::MAX.into()) as usize;
    if bytes.is_empty() || bytes.len() > MAX_DECIMAL_LENGTH || places > MAX_DECIMAL_LENGTH {
        return Err("it is not a number that fits");
    }

    let unscaled = BigInt::from_signed_bytes_be(bytes);
    let sign = if unscaled < BigInt::ZERO { "-" } else { "" };
    let digits = unscaled.magnitude().to_string();
    let number = if scale > 0 {
        let padded = format!("{digits:0>width$}", width = places + 1);
        let (whole, fraction) = padded.split_at(padded.len() - places);
        format!("{sign}{whole}.{fraction}")
    } else {
        format!("{sign}{digits}{}", "0".repeat(places))
    };
    token::string(&number, out);
    Ok(())
}
