//! A column's [`LogicalType`], from the catalog and from the log. The two agree where the type is the same.

use pipeline_api::LogicalType;

use crate::binlog::table_map::Storage;

fn numeric(precision: u32, scale: u32) -> Option<LogicalType> {
    (precision > 38).then_some(LogicalType::Numeric(Some((precision, scale as i32))))
}

/// From a type as the catalog spells it, such as `datetime(3)` or `enum('a','b')`.
pub fn of_sql(sql_type: &str) -> Option<LogicalType> {
    let name = sql_type.split(['(', ' ']).next()?;
    let is_unsigned = sql_type.contains("unsigned");
    let arguments = sql_type.split_once('(').and_then(|(_, rest)| rest.rsplit_once(')')).map_or("", |(inner, _)| inner);
    let number =
        |place: usize| arguments.split(',').nth(place).and_then(|digits| digits.parse::<u32>().ok()).unwrap_or(0);
    let labels = || {
        arguments.get(1..arguments.len().saturating_sub(1)).unwrap_or_default().replace("','", ",").replace("''", "'")
    };
    match name {
        "datetime" | "timestamp" => Some(LogicalType::Fraction(number(0) as u8)),
        "tinyint" => (!is_unsigned).then_some(LogicalType::Tiny),
        "bigint" => is_unsigned.then_some(LogicalType::UnsignedBig),
        "year" => Some(LogicalType::Year),
        "decimal" => numeric(number(0), number(1)),
        "bit" => Some(LogicalType::Bits(number(0))),
        "json" => Some(LogicalType::Json),
        "enum" => Some(LogicalType::Enum(labels())),
        "set" => Some(LogicalType::Set(labels())),
        _ => None,
    }
}

pub fn of_storage(storage: &Storage) -> Option<LogicalType> {
    let joined = |labels: &[Vec<u8>]| String::from_utf8_lossy(&labels.join(&b',')).into_owned();
    match storage {
        Storage::Datetime { digits } | Storage::Timestamp { digits } => Some(LogicalType::Fraction(*digits)),
        Storage::Integer { bytes: 1, is_unsigned: false } => Some(LogicalType::Tiny),
        Storage::Integer { bytes: 8, is_unsigned: true } => Some(LogicalType::UnsignedBig),
        Storage::Year => Some(LogicalType::Year),
        Storage::Decimal { precision, scale } => numeric((*precision).into(), (*scale).into()),
        Storage::Bit { bits } => Some(LogicalType::Bits(*bits as u32)),
        Storage::Json { .. } => Some(LogicalType::Json),
        Storage::Enum { labels, .. } => Some(LogicalType::Enum(joined(labels))),
        Storage::Set { labels, .. } => Some(LogicalType::Set(joined(labels))),
        _ => None,
    }
}

/// What to keep of the log's flavor until the catalog has been reviewed. Labels alone make no difference, since they may
/// be in another character set there.
pub fn news(sql_type: &str, storage: &Storage) -> Option<Option<LogicalType>> {
    match (of_sql(sql_type), of_storage(storage)) {
        (Some(LogicalType::Enum(_)), Some(LogicalType::Enum(_)))
        | (Some(LogicalType::Set(_)), Some(LogicalType::Set(_))) => None,
        (known, logged) => (known != logged).then_some(logged),
    }
}
