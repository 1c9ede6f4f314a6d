//! A column's type as a table map gives it.

use super::bytes::ByteReader;
use super::decimal;

/// The id of the collation of bytes that are not text.
pub const BINARY_COLLATION: usize = 63;

/// How a value is stored in a row event.
///
/// `digits` counts those of a fraction of a second. A value with `prefix_bytes` follows its length, which takes that many
/// bytes.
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
    /// A BINARY(n) is logged without its trailing zeros, and `fixed_length` is that n. Only a VARCHAR and a VARBINARY have
    /// a `max_length`. Both lengths are in bytes.
    String {
        prefix_bytes: usize,
        fixed_length: Option<usize>,
        max_length: Option<usize>,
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
        prefix_bytes: usize,
    },
    Geometry {
        prefix_bytes: usize,
    },
}

impl Storage {
    /// Takes the bytes of one value from the front of a row.
    #[inline]
    pub fn take_value<'a>(&self, row: &mut ByteReader<'a>) -> Option<&'a [u8]> {
        let fraction_bytes = |digits: u8| usize::from(digits.div_ceil(2));
        let length = match *self {
            Self::Integer { bytes, .. } | Self::Enum { bytes, .. } | Self::Set { bytes, .. } => bytes,
            Self::Year => 1,
            Self::Float => 4,
            Self::Double => 8,
            Self::Decimal { precision, scale } => {
                decimal::stored_bytes(precision - scale) + decimal::stored_bytes(scale)
            }
            Self::Bit { bits } => bits.div_ceil(8),
            Self::Date => 3,
            Self::Time { digits } => 3 + fraction_bytes(digits),
            Self::Timestamp { digits } => 4 + fraction_bytes(digits),
            Self::Datetime { digits } => 5 + fraction_bytes(digits),
            Self::String { prefix_bytes, .. } | Self::Json { prefix_bytes } | Self::Geometry { prefix_bytes } => {
                return row.prefixed_bytes(prefix_bytes);
            }
        };
        row.take(length)
    }
}
