//! A table's columns as a table map event describes them, with `binlog_row_metadata=FULL`.

use pipeline_api::{ColumnType, TableId};

use crate::types::bytes::ByteReader;

pub const BINARY_COLLATION: usize = 63;

/// How a value is stored in a row event.
#[derive(Debug, Clone, PartialEq)]
pub enum Storage {
    Integer {
        bytes: usize,
        is_unsigned: bool,
    },
    Year,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Bit {
        bits: usize,
    },
    Date,
    Time {
        digits: u8,
    },
    Datetime {
        digits: u8,
    },
    Timestamp {
        digits: u8,
    },
    /// Its length comes first, in `width` bytes. BINARY(n) has lost its trailing zeros, and `fixed` is that n.
    String {
        width: usize,
        fixed: Option<usize>,
        collation: usize,
    },
    Enum {
        bytes: usize,
        labels: Vec<Vec<u8>>,
        collation: usize,
    },
    Set {
        bytes: usize,
        labels: Vec<Vec<u8>>,
        collation: usize,
    },
    Json {
        width: usize,
    },
    Geometry {
        width: usize,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct LoggedColumn {
    pub name: String,
    pub storage: Storage,
    pub nullable: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct LoggedTable {
    pub columns: Vec<LoggedColumn>,
    pub key: Vec<usize>,
}

impl LoggedColumn {
    /// MariaDB logs the hash behind a UNIQUE index on a long value as a column, which no query shows.
    pub fn is_hidden(&self) -> bool {
        self.name.starts_with("DB_ROW_HASH_") || self.name.starts_with("!hidden!")
    }
}

pub fn integer_type(bytes: usize, is_unsigned: bool) -> ColumnType {
    match (bytes, is_unsigned) {
        (1, _) | (2, false) => ColumnType::Int16,
        (2 | 3, _) | (4, false) => ColumnType::Int32,
        (4, true) | (_, false) => ColumnType::Int64,
        (_, true) => ColumnType::Decimal { precision: 20, scale: 0 },
    }
}

pub fn decimal_type(precision: u8, scale: u8) -> ColumnType {
    if precision <= 38 { ColumnType::Decimal { precision, scale } } else { ColumnType::Text }
}

impl Storage {
    pub fn column_type(&self) -> ColumnType {
        match self {
            Self::Integer { bytes, is_unsigned } => integer_type(*bytes, *is_unsigned),
            Self::Year => ColumnType::Int32,
            Self::Float => ColumnType::Float32,
            Self::Double => ColumnType::Float64,
            Self::Decimal { precision, scale } => decimal_type(*precision, *scale),
            Self::Bit { bits: 1 } => ColumnType::Boolean,
            Self::Bit { .. } | Self::Geometry { .. } | Self::String { collation: BINARY_COLLATION, .. } => {
                ColumnType::Bytes
            }
            Self::Date => ColumnType::Date,
            Self::Time { .. } => ColumnType::Time,
            Self::Datetime { .. } => ColumnType::Timestamp,
            Self::Timestamp { .. } => ColumnType::TimestampTz,
            Self::String { .. } | Self::Enum { .. } | Self::Json { .. } => ColumnType::Text,
            Self::Set { .. } => ColumnType::Array(Box::new(ColumnType::Text)),
        }
    }

    /// `None` for a type that is not known here.
    fn read(code: u8, metadata: &mut ByteReader) -> Option<Self> {
        let integer = |bytes| Self::Integer { bytes, is_unsigned: false };
        let string = |most: usize, is_fixed: bool| Self::String {
            width: 1 + usize::from(most > 255),
            fixed: is_fixed.then_some(most),
            collation: 0,
        };
        let mut small = |most| metadata.byte().filter(|byte| *byte <= most);
        Some(match code {
            1 => integer(1),
            2 => integer(2),
            9 => integer(3),
            3 => integer(4),
            8 => integer(8),
            13 => Self::Year,
            4 => small(8).map(|_| Self::Float)?,
            5 => small(8).map(|_| Self::Double)?,
            246 => {
                let precision = small(65).filter(|precision| *precision > 0)?;
                Self::Decimal { precision, scale: small(precision)? }
            }
            16 => Self::Bit { bits: usize::from(small(7)?) + 8 * usize::from(small(8)?) },
            10 | 14 => Self::Date,
            17 => Self::Timestamp { digits: small(6)? },
            18 => Self::Datetime { digits: small(6)? },
            19 => Self::Time { digits: small(6)? },
            245 => Self::Json { width: small(4)?.into() },
            255 => Self::Geometry { width: small(4)?.into() },
            252 => Self::String { width: small(4)?.into(), fixed: None, collation: 0 },
            15 => string(metadata.number(2)? as usize, false),
            254 => match (metadata.byte()?, usize::from(metadata.byte()?)) {
                (247, bytes @ 1..=2) => Self::Enum { bytes, labels: Vec::new(), collation: 0 },
                (248, bytes @ 1..=8) => Self::Set { bytes, labels: Vec::new(), collation: 0 },
                // Two bits of the type's code hold the high bits of the length.
                (code, low) if code | 0x30 == 254 => string(usize::from(code & 0x30 ^ 0x30) << 4 | low, true),
                _ => return None,
            },
            _ => return None,
        })
    }
}

/// The table's id, and the rest of the event's body.
pub fn table_of(body: &[u8]) -> Option<(TableId, &[u8])> {
    let mut reader = ByteReader(body);
    let mut name =
        || Some(String::from_utf8_lossy(reader.counted(1)?).into_owned()).filter(|_| reader.byte().is_some());
    let id = TableId::new([name()?, name()?]);
    Some((id, reader.0))
}

const DAMAGED: &str = "its table map is damaged";

/// Reads what follows the table's id.
pub fn parse(body: &[u8], is_mariadb: bool) -> Result<LoggedTable, String> {
    let mut reader = ByteReader(body);
    let codes = reader.packed_bytes().ok_or(DAMAGED)?;
    let mut metadata = ByteReader(reader.packed_bytes().ok_or(DAMAGED)?);
    let nullable = reader.take(codes.len().div_ceil(8)).ok_or(DAMAGED)?;
    let mut layout = LoggedTable { columns: Vec::new(), key: Vec::new() };
    for (index, &code) in codes.iter().enumerate() {
        let unknown =
            || format!("column {} is stored in a form (type {code}) that this release cannot read", index + 1);
        let storage = Storage::read(code, &mut metadata).ok_or_else(unknown)?;
        layout.columns.push(LoggedColumn {
            name: String::new(),
            storage,
            nullable: nullable[index / 8] >> (index % 8) & 1 == 1,
        });
    }
    while !reader.is_empty() {
        let (field, value) = reader.byte().zip(reader.packed_bytes()).ok_or(DAMAGED)?;
        layout.describe(field, ByteReader(value), is_mariadb).ok_or(DAMAGED)?;
    }
    if layout.columns.is_empty() || layout.columns.iter().any(|column| column.name.is_empty()) {
        return Err("its rows were logged without column names. Set binlog_row_metadata = FULL".to_owned());
    }
    Ok(layout)
}

impl LoggedTable {
    /// Takes one field of the optional metadata. Each lists its values for the columns of some kinds only.
    fn describe(&mut self, field: u8, mut value: ByteReader, is_mariadb: bool) -> Option<()> {
        let count = self.columns.len();
        let storages = self.columns.iter_mut().map(|column| &mut column.storage);
        match field {
            1 => {
                use Storage::{Decimal, Double, Float, Integer, Year};
                let numbers = storages
                    .filter(|storage| matches!(storage, Integer { .. } | Year | Float | Double | Decimal { .. }));
                for (index, storage) in numbers.enumerate() {
                    if let Integer { is_unsigned, .. } = storage {
                        *is_unsigned = value.0.get(index / 8)? << (index % 8) & 0x80 != 0;
                    }
                }
            }
            2 | 3 | 10 | 11 => {
                let has_collation = |storage: &&mut Storage| match storage {
                    Storage::String { .. } => field < 10,
                    Storage::Geometry { .. } => field < 10 && is_mariadb,
                    Storage::Enum { .. } | Storage::Set { .. } => field >= 10,
                    _ => false,
                };
                let storages: Vec<_> = storages.filter(has_collation).collect();
                let collations = collations(value, storages.len(), matches!(field, 2 | 10))?;
                for (storage, own) in storages.into_iter().zip(collations) {
                    if let Storage::String { collation, .. }
                    | Storage::Enum { collation, .. }
                    | Storage::Set { collation, .. } = storage
                    {
                        *collation = own;
                    }
                }
            }
            4 => {
                for column in &mut self.columns {
                    column.name = String::from_utf8_lossy(value.packed_bytes()?).into_owned();
                }
            }
            5 | 6 => {
                for storage in storages {
                    if let (5, Storage::Set { labels, .. }) | (6, Storage::Enum { labels, .. }) = (field, storage) {
                        *labels = (0..value.packed()?)
                            .map(|_| value.packed_bytes().map(<[u8]>::to_vec))
                            .collect::<Option<_>>()?;
                    }
                }
            }
            8 | 9 => {
                while !value.is_empty() {
                    self.key.push(value.packed().filter(|index| *index < count)?);
                    // The length of a prefix.
                    if field == 9 {
                        value.packed()?;
                    }
                }
            }
            _ => {}
        }
        Some(())
    }
}

/// Either one for each column, or a default and then the exceptions.
fn collations(mut value: ByteReader, count: usize, has_default: bool) -> Option<Vec<usize>> {
    if !has_default {
        return (0..count).map(|_| value.packed()).collect();
    }
    let mut collations = vec![value.packed()?; count];
    while !value.is_empty() {
        let index = value.packed()?;
        let collation = value.packed()?;
        *collations.get_mut(index)? = collation;
    }
    Some(collations)
}
