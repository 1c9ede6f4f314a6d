//! The canonical text of types.

use sqlparser::ast::{
    ArrayElemTypeDef, BinaryLength, CharLengthUnits, CharacterLength, DataType, ExactNumberInfo, TimezoneInfo,
};

use super::token::object_name_text;

/// Writes a type under the name that it was written with, so INT and INTEGER differ.
pub fn type_text(ty: &DataType) -> String {
    match ty {
        DataType::Boolean => "BOOLEAN".to_owned(),
        DataType::Bool => "BOOL".to_owned(),
        DataType::TinyInt(width) => with_size("TINYINT", *width),
        DataType::SmallInt(width) => with_size("SMALLINT", *width),
        DataType::Int(width) => with_size("INT", *width),
        DataType::Integer(width) => with_size("INTEGER", *width),
        DataType::BigInt(width) => with_size("BIGINT", *width),
        DataType::Real => "REAL".to_owned(),
        DataType::Float(digits) => with_digits("FLOAT", digits),
        DataType::Double(digits) => with_digits("DOUBLE", digits),
        DataType::DoublePrecision => "DOUBLE PRECISION".to_owned(),
        DataType::Decimal(digits) => with_digits("DECIMAL", digits),
        DataType::Dec(digits) => with_digits("DEC", digits),
        DataType::Numeric(digits) => with_digits("NUMERIC", digits),

        DataType::Text => "TEXT".to_owned(),
        DataType::String(length) => with_size("STRING", *length),
        DataType::Char(length) => with_length("CHAR", length.as_ref()),
        DataType::Varchar(length) => with_length("VARCHAR", length.as_ref()),
        DataType::Bytes(length) => with_size("BYTES", *length),
        DataType::Binary(length) => with_size("BINARY", *length),
        DataType::Varbinary(None) => "VARBINARY".to_owned(),
        DataType::Varbinary(Some(BinaryLength::Max)) => "VARBINARY(MAX)".to_owned(),
        DataType::Varbinary(Some(BinaryLength::IntegerLength { length })) => format!("VARBINARY({length})"),

        DataType::JSON => "JSON".to_owned(),
        DataType::Date => "DATE".to_owned(),
        DataType::Time(precision, TimezoneInfo::None) => with_size("TIME", *precision),
        DataType::Timestamp(precision, zone) => match zone {
            TimezoneInfo::None => with_size("TIMESTAMP", *precision),
            TimezoneInfo::Tz => with_size("TIMESTAMPTZ", *precision),
            TimezoneInfo::WithTimeZone => with_size("TIMESTAMP", *precision) + " WITH TIME ZONE",
            TimezoneInfo::WithoutTimeZone => with_size("TIMESTAMP", *precision) + " WITHOUT TIME ZONE",
        },

        DataType::Array(ArrayElemTypeDef::AngleBracket(element)) => format!("ARRAY<{}>", type_text(element)),
        // The parser does not know TIMESTAMP_LTZ, so that name keeps the letter case that it was written in.
        DataType::Custom(name, sizes) if sizes.is_empty() => object_name_text(name),
        DataType::Custom(name, sizes) => format!("{}({})", object_name_text(name), sizes.join(", ")),
        refused => refused.to_string(),
    }
}

fn with_size(name: &str, size: Option<u64>) -> String {
    match size {
        Some(size) => format!("{name}({size})"),
        None => name.to_owned(),
    }
}

fn with_digits(name: &str, digits: &ExactNumberInfo) -> String {
    match digits {
        ExactNumberInfo::None => name.to_owned(),
        ExactNumberInfo::Precision(precision) => format!("{name}({precision})"),
        ExactNumberInfo::PrecisionAndScale(precision, scale) => format!("{name}({precision},{scale})"),
    }
}

fn with_length(name: &str, length: Option<&CharacterLength>) -> String {
    match length {
        None => name.to_owned(),
        Some(CharacterLength::Max) => format!("{name}(MAX)"),
        Some(CharacterLength::IntegerLength { length, unit }) => match unit {
            None => format!("{name}({length})"),
            Some(CharLengthUnits::Characters) => format!("{name}({length} CHARACTERS)"),
            Some(CharLengthUnits::Octets) => format!("{name}({length} OCTETS)"),
        },
    }
}
