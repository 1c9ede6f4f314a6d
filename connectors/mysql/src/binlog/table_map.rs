//! Parses a table map event, which describes a table's columns in full with `binlog_row_metadata=FULL`.

use pipeline_api::TableId;

use crate::client::Product;
use crate::types::bytes::ByteReader;
use crate::types::{Storage, type_code};

const DAMAGED: &str = "its table map is damaged";

// The fields of the optional metadata. Each has values for the columns of some types only.
const SIGNEDNESS: u8 = 1;
const STRING_DEFAULT_COLLATION: u8 = 2;
const STRING_COLLATIONS: u8 = 3;
const COLUMN_NAMES: u8 = 4;
const SET_LABELS: u8 = 5;
const ENUM_LABELS: u8 = 6;
const PRIMARY_KEY: u8 = 8;
const PRIMARY_KEY_WITH_PREFIXES: u8 = 9;
const LABEL_DEFAULT_COLLATION: u8 = 10;
const LABEL_COLLATIONS: u8 = 11;

/// A table as a table map shows it.
#[derive(Debug, Clone, PartialEq)]
pub struct LoggedTable {
    pub columns: Vec<LoggedColumn>,
    /// The indexes of the key's columns.
    pub key: Vec<usize>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct LoggedColumn {
    pub name: String,
    pub storage: Storage,
    pub nullable: bool,
}

impl LoggedColumn {
    /// MariaDB logs the hash behind a UNIQUE index on a long value as a column, which no query shows. MySQL has such
    /// columns for indexes on expressions.
    pub fn is_hidden(&self) -> bool {
        self.name.starts_with("DB_ROW_HASH_") || self.name.starts_with("!hidden!")
    }
}

/// The two parts of a table map's body.
pub struct TableMapParts<'a> {
    pub id: TableId,
    /// The description of the columns, for [`parse`].
    pub columns: &'a [u8],
}

/// Reads only the table's id, so that the columns of a table that is not captured need never be parsed.
pub fn split(body: &[u8]) -> Option<TableMapParts<'_>> {
    let mut reader = ByteReader::new(body);
    let database = read_name(&mut reader)?;
    let table = read_name(&mut reader)?;
    Some(TableMapParts { id: TableId::new([database, table]), columns: reader.rest() })
}

fn read_name(reader: &mut ByteReader) -> Option<String> {
    let name = reader.prefixed_bytes(1)?;
    let _terminator = reader.byte()?;
    Some(String::from_utf8_lossy(name).into_owned())
}

/// Parses the description of the columns. The error says why the table's rows cannot be read.
pub fn parse(columns: &[u8], product: Product) -> Result<LoggedTable, String> {
    let mut reader = ByteReader::new(columns);
    let codes = reader.packed_bytes().ok_or(DAMAGED)?;
    let mut type_metadata = ByteReader::new(reader.packed_bytes().ok_or(DAMAGED)?);
    let nullable = reader.bitmap(codes.len()).ok_or(DAMAGED)?;

    let mut table = LoggedTable { columns: Vec::new(), key: Vec::new() };
    for (index, &code) in codes.iter().enumerate() {
        let Some(storage) = read_storage(code, &mut type_metadata) else {
            return Err(format!(
                "column {} is stored in a form (type {code}) that this release cannot read",
                index + 1
            ));
        };
        table.columns.push(LoggedColumn { name: String::new(), storage, nullable: nullable.is_set(index) });
    }

    while !reader.is_empty() {
        let field = reader.byte().ok_or(DAMAGED)?;
        let value = reader.packed_bytes().ok_or(DAMAGED)?;
        table.read_field(field, ByteReader::new(value), product).ok_or(DAMAGED)?;
    }

    if table.columns.is_empty() || table.columns.iter().any(|column| column.name.is_empty()) {
        return Err("its rows were logged without column names. Set binlog_row_metadata = FULL".to_owned());
    }
    Ok(table)
}

/// Returns `None` for a type that is not known here. Signs, collations and labels come later, with the optional metadata.
fn read_storage(code: u8, metadata: &mut ByteReader) -> Option<Storage> {
    let integer = |bytes| Storage::Integer { bytes, is_unsigned: false };
    let mut byte_up_to = |limit| metadata.byte().filter(|byte| *byte <= limit);
    Some(match code {
        type_code::TINYINT => integer(1),
        type_code::SMALLINT => integer(2),
        type_code::MEDIUMINT => integer(3),
        type_code::INT => integer(4),
        type_code::BIGINT => integer(8),
        type_code::YEAR => Storage::Year,
        type_code::FLOAT | type_code::DOUBLE => {
            let _size = byte_up_to(8)?;
            if code == type_code::FLOAT { Storage::Float } else { Storage::Double }
        }
        type_code::DECIMAL => {
            let precision = byte_up_to(65).filter(|precision| *precision > 0)?;
            Storage::Decimal { precision, scale: byte_up_to(precision)? }
        }
        type_code::BIT => {
            let odd_bits = usize::from(byte_up_to(7)?);
            let whole_bytes = usize::from(byte_up_to(8)?);
            Storage::Bit { bits: 8 * whole_bytes + odd_bits }
        }
        type_code::DATE | type_code::NEW_DATE => Storage::Date,
        type_code::TIMESTAMP2 => Storage::Timestamp { digits: byte_up_to(6)? },
        type_code::DATETIME2 => Storage::Datetime { digits: byte_up_to(6)? },
        type_code::TIME2 => Storage::Time { digits: byte_up_to(6)? },
        type_code::JSON => Storage::Json { prefix_bytes: byte_up_to(4)?.into() },
        type_code::GEOMETRY => Storage::Geometry { prefix_bytes: byte_up_to(4)?.into() },
        type_code::BLOB | type_code::VECTOR => {
            Storage::String { prefix_bytes: byte_up_to(4)?.into(), fixed_length: None, max_length: None, collation: 0 }
        }
        type_code::VARCHAR => {
            let max_length = metadata.number(2)? as usize;
            Storage::String {
                prefix_bytes: prefix_bytes(max_length),
                fixed_length: None,
                max_length: Some(max_length),
                collation: 0,
            }
        }
        type_code::STRING => read_fixed_storage(metadata)?,
        _ => return None,
    })
}

/// Reads the metadata of a CHAR, a BINARY, an ENUM or a SET, which has the real type's code and then a length.
fn read_fixed_storage(metadata: &mut ByteReader) -> Option<Storage> {
    // These two bits of the code hold the high bits of a string's length, inverted.
    const LENGTH_BITS: u8 = 0x30;

    let code = metadata.byte()?;
    let bytes = usize::from(metadata.byte()?);
    match code {
        type_code::ENUM if (1..=2).contains(&bytes) => Some(Storage::Enum { bytes, labels: Vec::new(), collation: 0 }),
        type_code::SET if (1..=8).contains(&bytes) => Some(Storage::Set { bytes, labels: Vec::new(), collation: 0 }),
        _ if code | LENGTH_BITS == type_code::STRING => {
            let length = (usize::from(!code & LENGTH_BITS) << 4) | bytes;
            Some(Storage::String {
                prefix_bytes: prefix_bytes(length),
                fixed_length: Some(length),
                max_length: None,
                collation: 0,
            })
        }
        _ => None,
    }
}

/// How many bytes give the length of a string that has at most `max_length` bytes.
fn prefix_bytes(max_length: usize) -> usize {
    if max_length > 255 { 2 } else { 1 }
}

/// These methods read the fields of the optional metadata. `None` means that a field is damaged.
impl LoggedTable {
    fn read_field(&mut self, field: u8, value: ByteReader, product: Product) -> Option<()> {
        match field {
            SIGNEDNESS => self.read_signedness(value.rest()),
            STRING_DEFAULT_COLLATION | STRING_COLLATIONS => {
                self.read_collations(field, value, |storage| match storage {
                    Storage::String { .. } => true,
                    Storage::Geometry { .. } => product == Product::Mariadb,
                    _ => false,
                })
            }
            LABEL_DEFAULT_COLLATION | LABEL_COLLATIONS => self
                .read_collations(field, value, |storage| matches!(storage, Storage::Enum { .. } | Storage::Set { .. })),
            COLUMN_NAMES => self.read_names(value),
            SET_LABELS | ENUM_LABELS => self.read_labels(field, value),
            PRIMARY_KEY | PRIMARY_KEY_WITH_PREFIXES => self.read_key(field, value),
            _ => Some(()),
        }
    }

    fn storages(&mut self) -> impl Iterator<Item = &mut Storage> {
        self.columns.iter_mut().map(|column| &mut column.storage)
    }

    /// The field has one bit for each numeric column, from the highest bit of the first byte on.
    fn read_signedness(&mut self, bits: &[u8]) -> Option<()> {
        use Storage::{Decimal, Double, Float, Integer, Year};
        let numbers = self
            .storages()
            .filter(|storage| matches!(storage, Integer { .. } | Year | Float | Double | Decimal { .. }));
        for (index, storage) in numbers.enumerate() {
            if let Integer { is_unsigned, .. } = storage {
                *is_unsigned = bits.get(index / 8)? & (0x80 >> (index % 8)) != 0;
            }
        }
        Some(())
    }

    /// `is_listed` tells which columns the field has a collation for.
    fn read_collations(
        &mut self,
        field: u8,
        mut value: ByteReader,
        is_listed: impl Fn(&Storage) -> bool,
    ) -> Option<()> {
        let storages: Vec<&mut Storage> = self.storages().filter(|storage| is_listed(storage)).collect();
        let collations = match field {
            STRING_DEFAULT_COLLATION | LABEL_DEFAULT_COLLATION => read_default_and_exceptions(value, storages.len())?,
            _ => (0..storages.len()).map(|_| value.packed_number()).collect::<Option<_>>()?,
        };

        for (storage, id) in storages.into_iter().zip(collations) {
            if let Storage::String { collation, .. }
            | Storage::Enum { collation, .. }
            | Storage::Set { collation, .. } = storage
            {
                *collation = id;
            }
        }
        Some(())
    }

    fn read_names(&mut self, mut value: ByteReader) -> Option<()> {
        for column in &mut self.columns {
            column.name = String::from_utf8_lossy(value.packed_bytes()?).into_owned();
        }
        Some(())
    }

    fn read_labels(&mut self, field: u8, mut value: ByteReader) -> Option<()> {
        for storage in self.storages() {
            let labels = match storage {
                Storage::Set { labels, .. } if field == SET_LABELS => labels,
                Storage::Enum { labels, .. } if field == ENUM_LABELS => labels,
                _ => continue,
            };
            let count = value.packed_number()?;
            *labels = (0..count).map(|_| value.packed_bytes().map(<[u8]>::to_vec)).collect::<Option<_>>()?;
        }
        Some(())
    }

    fn read_key(&mut self, field: u8, mut value: ByteReader) -> Option<()> {
        while !value.is_empty() {
            let column = value.packed_number().filter(|column| *column < self.columns.len())?;
            self.key.push(column);
            if field == PRIMARY_KEY_WITH_PREFIXES {
                let _prefix_length = value.packed_number()?;
            }
        }
        Some(())
    }
}

/// Reads the collations of `count` columns, which are given as a default and then the columns that have another.
fn read_default_and_exceptions(mut value: ByteReader, count: usize) -> Option<Vec<usize>> {
    let mut collations = vec![value.packed_number()?; count];
    while !value.is_empty() {
        let index = value.packed_number()?;
        let collation = value.packed_number()?;
        *collations.get_mut(index)? = collation;
    }
    Some(collations)
}
