//! A column's [`ColumnType`], from the catalog and from the log. The two agree where the type is the same.

use pipeline_api::ColumnType;

use super::sql_type::SqlType;
use super::storage::{BINARY_COLLATION, Storage};

/// A decimal with more digits than this is delivered as text.
pub(super) const MAX_DECIMAL_PRECISION: u8 = 38;

/// A type as the columns of `information_schema.COLUMNS` describe it.
pub struct CatalogType<'a> {
    pub name: &'a str,
    pub is_unsigned: bool,
    pub precision: u8,
    pub scale: u8,
}

/// The type that the column's table map will give, or `None` if the type is not known here.
pub fn of_catalog(catalog_type: &CatalogType) -> Option<ColumnType> {
    let &CatalogType { name, is_unsigned, precision, scale } = catalog_type;
    let integer = |bytes| of_storage(&Storage::Integer { bytes, is_unsigned });
    Some(match name {
        "tinyint" => integer(1),
        "smallint" => integer(2),
        "mediumint" => integer(3),
        "int" => integer(4),
        "bigint" => integer(8),
        "year" => ColumnType::Int32,
        "float" => ColumnType::Float32,
        "double" => ColumnType::Float64,
        "decimal" => of_storage(&Storage::Decimal { precision, scale }),
        "bit" => of_storage(&Storage::Bit { bits: precision.into() }),
        "date" => ColumnType::Date,
        "time" => ColumnType::Time,
        "datetime" => ColumnType::Timestamp,
        "timestamp" => ColumnType::TimestampTz,
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" | "enum" | "json" => ColumnType::Text,
        "set" => ColumnType::Array(Box::new(ColumnType::Text)),
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => ColumnType::Bytes,
        "uuid" | "inet4" | "inet6" | "vector" => ColumnType::Bytes,
        "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring" | "multipolygon"
        | "geomcollection" | "geometrycollection" => ColumnType::Bytes,
        _ => return None,
    })
}

/// The type of a column of a table map.
pub fn of_storage(storage: &Storage) -> ColumnType {
    match *storage {
        // An integer gets the smallest type that can hold all its values.
        Storage::Integer { bytes, is_unsigned } => match (bytes, is_unsigned) {
            (1, _) | (2, false) => ColumnType::Int16,
            (2 | 3, _) | (4, false) => ColumnType::Int32,
            (4, true) | (_, false) => ColumnType::Int64,
            (_, true) => ColumnType::Decimal { precision: 20, scale: 0 },
        },
        Storage::Year => ColumnType::Int32,
        Storage::Float => ColumnType::Float32,
        Storage::Double => ColumnType::Float64,
        Storage::Decimal { precision, .. } if precision > MAX_DECIMAL_PRECISION => ColumnType::Text,
        Storage::Decimal { precision, scale } => ColumnType::Decimal { precision, scale },
        Storage::Bit { bits: 1 } => ColumnType::Boolean,
        Storage::Bit { .. } | Storage::Geometry { .. } => ColumnType::Bytes,
        Storage::Date => ColumnType::Date,
        Storage::Time { .. } => ColumnType::Time,
        Storage::Datetime { .. } => ColumnType::Timestamp,
        Storage::Timestamp { .. } => ColumnType::TimestampTz,
        Storage::String { collation: BINARY_COLLATION, .. } => ColumnType::Bytes,
        Storage::String { .. } | Storage::Enum { .. } | Storage::Json { .. } => ColumnType::Text,
        Storage::Set { .. } => ColumnType::Array(Box::new(ColumnType::Text)),
    }
}

/// How the catalog will write the type of a number or a time in a table map, unless `known` is that type.
pub fn changed_sql_type(known: &str, storage: &Storage) -> Option<String> {
    let with_digits = |name: &str, digits: u8| if digits == 0 { name.to_owned() } else { format!("{name}({digits})") };
    let logged = match *storage {
        Storage::Integer { bytes, is_unsigned } => {
            let name = ["tinyint", "smallint", "mediumint", "int"].get(bytes - 1).unwrap_or(&"bigint");
            format!("{name}{}", if is_unsigned { " unsigned" } else { "" })
        }
        Storage::Year => "year".to_owned(),
        Storage::Float => "float".to_owned(),
        Storage::Double => "double".to_owned(),
        Storage::Decimal { precision, scale } => format!("decimal({precision},{scale})"),
        Storage::Date => "date".to_owned(),
        Storage::Time { digits } => with_digits("time", digits),
        Storage::Datetime { digits } => with_digits("datetime", digits),
        Storage::Timestamp { digits } => with_digits("timestamp", digits),
        _ => return None,
    };

    let [known, now] = [known, &logged].map(SqlType::parse);
    let is_same = match storage {
        // Their arguments only say how a client should show them.
        Storage::Integer { .. } => known.is_unsigned == now.is_unsigned,
        Storage::Year | Storage::Float | Storage::Double => true,
        _ => known.arguments == now.arguments,
    };
    (known.name != now.name || !is_same).then(|| logged.clone())
}
