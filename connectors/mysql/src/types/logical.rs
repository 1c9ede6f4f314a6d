//! A column's [`LogicalType`], from the catalog and from the log. The two agree where the type is the same.

use pipeline_api::LogicalType;

use super::mapping::MAX_DECIMAL_PRECISION;
use super::sql_type::SqlType;
use super::storage::Storage;

/// The logical type of a type as the catalog writes it, such as `datetime(3)` or `enum('a','b')`.
pub fn of_sql(sql_type: &str) -> Option<LogicalType> {
    let sql_type = SqlType::parse(sql_type);
    match sql_type.name {
        "datetime" | "timestamp" => Some(LogicalType::Fraction(sql_type.argument(0) as u8)),
        "tinyint" if !sql_type.is_unsigned => Some(LogicalType::Tiny),
        "bigint" if sql_type.is_unsigned => Some(LogicalType::UnsignedBig),
        "year" => Some(LogicalType::Year),
        "decimal" => of_decimal(sql_type.argument(0), sql_type.argument(1)),
        "bit" => Some(LogicalType::Bits(sql_type.argument(0))),
        "json" => Some(LogicalType::Json),
        "enum" => Some(LogicalType::Enum(unquote_labels(sql_type.arguments))),
        "set" => Some(LogicalType::Set(unquote_labels(sql_type.arguments))),
        _ => None,
    }
}

/// The logical type of a column of a table map.
pub fn of_storage(storage: &Storage) -> Option<LogicalType> {
    match storage {
        Storage::Datetime { digits } | Storage::Timestamp { digits } => Some(LogicalType::Fraction(*digits)),
        Storage::Integer { bytes: 1, is_unsigned: false } => Some(LogicalType::Tiny),
        Storage::Integer { bytes: 8, is_unsigned: true } => Some(LogicalType::UnsignedBig),
        Storage::Year => Some(LogicalType::Year),
        Storage::Decimal { precision, scale } => of_decimal((*precision).into(), (*scale).into()),
        Storage::Bit { bits } => Some(LogicalType::Bits(*bits as u32)),
        Storage::Json { .. } => Some(LogicalType::Json),
        Storage::Enum { labels, .. } => Some(LogicalType::Enum(join_labels(labels))),
        Storage::Set { labels, .. } => Some(LogicalType::Set(join_labels(labels))),
        _ => None,
    }
}

/// Whether the log shows another logical type than the catalog did. Labels alone make no difference, since the log may
/// have them in another character set.
pub fn has_changed(sql_type: &str, storage: &Storage) -> bool {
    match (of_sql(sql_type), of_storage(storage)) {
        (Some(LogicalType::Enum(_)), Some(LogicalType::Enum(_))) => false,
        (Some(LogicalType::Set(_)), Some(LogicalType::Set(_))) => false,
        (known, logged) => known != logged,
    }
}

/// Only a decimal that is delivered as text needs a logical type.
fn of_decimal(precision: u32, scale: u32) -> Option<LogicalType> {
    let is_text = precision > u32::from(MAX_DECIMAL_PRECISION);
    is_text.then_some(LogicalType::Numeric(Some((precision, scale as i32))))
}

/// Turns `'a','b'` into `a,b`.
fn unquote_labels(arguments: &str) -> String {
    let inner = arguments.get(1..arguments.len().saturating_sub(1)).unwrap_or_default();
    inner.replace("','", ",").replace("''", "'")
}

fn join_labels(labels: &[Vec<u8>]) -> String {
    String::from_utf8_lossy(&labels.join(&b',')).into_owned()
}
