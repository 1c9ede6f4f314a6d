//! What each of MySQL's types holds, and which of them is nearest to each of ours.
//!
//! A declaration is always written from its parsed parts, so it has one spelling, and no text of a source gets into DDL.

use pipeline_api::{Column, ColumnType, LogicalType};
use pipeline_sql::{Calendar, KeyShare, SqlType, Values};

use crate::ddl::labels;
use crate::types::SqlType as TypeText;
use crate::types::declaration::{is_spatial, quote_label, with_collation};

/// It tells any two texts apart, even by the spaces at their ends. Declarations use MySQL's name for it.
pub const EXACT_COLLATION: &str = "utf8mb4_0900_bin";
pub const MARIADB_EXACT_COLLATION: &str = "utf8mb4_nopad_bin";
pub const LONG_TEXT: &str = "longtext COLLATE utf8mb4_0900_bin";

/// A key may have 3,072 bytes. This leaves room for its other columns.
const KEY_BYTES: usize = 2800;
const CALENDAR: Calendar = Calendar::Mysql;
const LOB_SIZES: [(&str, usize); 4] = [("tiny", 0xff), ("", 0xffff), ("medium", 0xff_ffff), ("long", 0xffff_ffff)];

pub fn nearest(column: &Column, key: KeyShare) -> SqlType {
    let declaration = match (&column.ty, column.hint.0.as_deref(), key) {
        (ColumnType::Boolean, ..) => "tinyint(1)".to_owned(),
        (ColumnType::Int16, ..) => "smallint".to_owned(),
        (ColumnType::Int32, ..) => "int".to_owned(),
        (ColumnType::Int64, ..) => "bigint".to_owned(),
        (ColumnType::Float32, ..) => "float".to_owned(),
        (ColumnType::Float64, ..) => "double".to_owned(),
        (ColumnType::Decimal { precision, scale }, ..) if *scale <= 30 => format!("decimal({precision},{scale})"),
        (ColumnType::Text, Some(LogicalType::Numeric(Some((precision @ ..=65, scale @ 0..=30)))), _) => {
            format!("decimal({precision},{scale})")
        }
        (ColumnType::Date, ..) => "date".to_owned(),
        (ColumnType::Time, ..) => "time(6)".to_owned(),
        // A TIMESTAMP ends in 2038.
        (ColumnType::Timestamp | ColumnType::TimestampTz, ..) => "datetime(6)".to_owned(),
        (ColumnType::Bytes, _, KeyShare::OneOf(columns)) => format!("varbinary({})", KEY_BYTES / columns),
        (ColumnType::Bytes, ..) => "longblob".to_owned(),
        (ColumnType::Text, Some(LogicalType::Uuid), _) | (ColumnType::Decimal { .. }, ..) => {
            format!("varchar(41) COLLATE {EXACT_COLLATION}")
        }
        (_, _, KeyShare::OneOf(columns)) => format!("varchar({}) COLLATE {EXACT_COLLATION}", KEY_BYTES / 4 / columns),
        (ColumnType::Text, hint, _) if hint != Some(&LogicalType::Json) => LONG_TEXT.to_owned(),
        _ => "json".to_owned(),
    };
    parse(&declaration).unwrap_or_else(|| SqlType::new(declaration, Values::Other { digits: None }))
}

/// Splits a declaration into its type and its collation.
pub fn split(declaration: &str) -> (&str, Option<&str>) {
    match declaration.rsplit_once(" COLLATE ") {
        Some((ty, collation)) if collation.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') => {
            (ty, Some(collation))
        }
        _ => (declaration, None),
    }
}

/// Whether an index can take only the start of such a value.
pub fn is_long(declaration: &str) -> bool {
    let name = TypeText::parse(declaration).name;
    name.ends_with("text") || name.ends_with("blob") || name == "json" || is_spatial(name)
}

/// Returns `None` for a type that is not known here.
pub fn parse(declaration: &str) -> Option<SqlType> {
    let (text, collation) = split(declaration);
    let collation = collation.map(|name| if name == MARIADB_EXACT_COLLATION { EXACT_COLLATION } else { name });
    let ty = TypeText::parse(text);
    let name = ty.name;
    let size = ty.argument(0) as usize;
    let sign = if ty.is_unsigned { " unsigned" } else { "" };
    let sized = format!("{name}({size})");
    let with_fraction = if size == 0 { name.to_owned() } else { sized.clone() };
    let string = |max_characters, max_bytes| Values::Text {
        max_characters,
        max_bytes,
        is_padded: name == "char",
        has_nul: true,
    };
    let lob_bytes =
        |kind: &str| LOB_SIZES.iter().find(|(size, _)| name.strip_suffix(kind) == Some(size)).map(|(_, bytes)| *bytes);

    let (written, values) = match name {
        "tinyint" if size == 1 => (format!("{sized}{sign}"), Values::integer(1, ty.is_unsigned)),
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => {
            let bytes = ["tinyint", "smallint", "mediumint", "int"]
                .iter()
                .position(|own| *own == name)
                .map_or(8, |index| index + 1);
            (format!("{name}{sign}"), Values::integer(bytes as u32, ty.is_unsigned))
        }
        "decimal" => {
            let scale = ty.argument(1);
            (
                format!("decimal({size},{scale}){sign}"),
                Values::Decimal { size: Some((size as i64, scale.into())), has_nan: false },
            )
        }
        "float" | "double" => {
            let digits = if size == 0 { String::new() } else { format!("({size},{})", ty.argument(1)) };
            (format!("{name}{digits}{sign}"), Values::Float { is_single: name == "float", has_nan: false })
        }
        "year" => (name.to_owned(), Values::Year),
        "bit" => (sized, Values::Bits(size)),
        "date" => (name.to_owned(), Values::Date(CALENDAR)),
        "time" => (with_fraction, Values::Time { digits: size, calendar: CALENDAR }),
        "datetime" | "timestamp" => (with_fraction, Values::Timestamp { digits: size, calendar: CALENDAR }),
        "char" | "varchar" => (sized, string(Some(size), None)),
        "binary" | "varbinary" => (sized, Values::Bytes { max_length: Some(size), is_fixed: name == "binary" }),
        "enum" | "set" => {
            let labels = labels(text);
            let written =
                format!("{name}({})", Vec::from_iter(labels.iter().map(|label| quote_label(label))).join(","));
            (written, if name == "enum" { Values::Enum(labels) } else { Values::Set(labels) })
        }
        "json" => (name.to_owned(), Values::Json { has_exact_numbers: false }),
        "uuid" => (name.to_owned(), Values::Uuid),
        "inet4" | "inet6" => (name.to_owned(), Values::Other { digits: None }),
        _ if is_spatial(name) && name.chars().all(|c| c.is_ascii_lowercase()) => {
            (name.to_owned(), Values::Bytes { max_length: None, is_fixed: false })
        }
        _ => match (lob_bytes("text"), lob_bytes("blob")) {
            // In any other character set, a text has other bytes than ours.
            (Some(bytes), _) => (
                name.to_owned(),
                string(None, Some(bytes).filter(|_| collation.is_some_and(|name| name.starts_with("utf8")))),
            ),
            (_, Some(bytes)) => (name.to_owned(), Values::Bytes { max_length: Some(bytes), is_fixed: false }),
            _ => return None,
        },
    };
    Some(SqlType::new(with_collation(&written, collation), values))
}
