//! A column's [`Flavor`], from the catalog and from the log. The two agree where the type is the same.

use pipeline_api::Flavor;

use crate::layout::Storage;

fn numeric(precision: u32, scale: u32) -> Option<Flavor> {
    (precision > 38).then_some(Flavor::Numeric(Some((precision, scale as i32))))
}

/// From a type as the catalog spells it, such as `datetime(3)` or `enum('a','b')`.
pub fn of_sql(sql_type: &str) -> Option<Flavor> {
    let name = sql_type.split(['(', ' ']).next()?;
    let is_unsigned = sql_type.contains("unsigned");
    let arguments = sql_type.split_once('(').and_then(|(_, rest)| rest.rsplit_once(')')).map_or("", |(inner, _)| inner);
    let number =
        |place: usize| arguments.split(',').nth(place).and_then(|digits| digits.parse::<u32>().ok()).unwrap_or(0);
    let labels = || {
        arguments.get(1..arguments.len().saturating_sub(1)).unwrap_or_default().replace("','", ",").replace("''", "'")
    };
    match name {
        "datetime" | "timestamp" => Some(Flavor::Fraction(number(0) as u8)),
        "tinyint" => (!is_unsigned).then_some(Flavor::Tiny),
        "bigint" => is_unsigned.then_some(Flavor::UnsignedBig),
        "year" => Some(Flavor::Year),
        "decimal" => numeric(number(0), number(1)),
        "bit" => Some(Flavor::Bits(number(0))),
        "json" => Some(Flavor::Json),
        "enum" => Some(Flavor::Enum(labels())),
        "set" => Some(Flavor::Set(labels())),
        _ => None,
    }
}

pub fn of_storage(storage: &Storage) -> Option<Flavor> {
    let joined = |labels: &[Vec<u8>]| String::from_utf8_lossy(&labels.join(&b',')).into_owned();
    match storage {
        Storage::Datetime { digits } | Storage::Timestamp { digits } => Some(Flavor::Fraction(*digits)),
        Storage::Integer { bytes: 1, is_unsigned: false } => Some(Flavor::Tiny),
        Storage::Integer { bytes: 8, is_unsigned: true } => Some(Flavor::UnsignedBig),
        Storage::Year => Some(Flavor::Year),
        Storage::Decimal { precision, scale } => numeric((*precision).into(), (*scale).into()),
        Storage::Bit { bits } => Some(Flavor::Bits(*bits as u32)),
        Storage::Json { .. } => Some(Flavor::Json),
        Storage::Enum { labels, .. } => Some(Flavor::Enum(joined(labels))),
        Storage::Set { labels, .. } => Some(Flavor::Set(joined(labels))),
        _ => None,
    }
}

/// What to keep of the log's flavor until the catalog has been reviewed. Labels alone make no difference, since they may
/// be in another character set there.
pub fn news(sql_type: &str, storage: &Storage) -> Option<Option<Flavor>> {
    match (of_sql(sql_type), of_storage(storage)) {
        (Some(Flavor::Enum(_)), Some(Flavor::Enum(_))) | (Some(Flavor::Set(_)), Some(Flavor::Set(_))) => None,
        (known, logged) => (known != logged).then_some(logged),
    }
}
