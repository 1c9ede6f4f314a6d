//! Which values a column of the database can hold, and the text in which it gets them.
//!
//! A server refuses most values that do not fit. It rounds, cuts or pads some others without a word, and those must be
//! found here. `convert` checks one value. `bulk` finds whole arrays that need no such check. `number`, `moment`, `json`
//! and `list` read the texts of their kinds.

mod bulk;
mod convert;
mod json;
mod list;
mod moment;
mod number;

use pipeline_api::ColumnType;

#[derive(Debug, Clone, PartialEq)]
pub struct SqlType {
    /// The type as DDL and the catalog write it.
    pub declaration: String,
    /// The type beneath any domain. A stage has this one, since a domain may refuse the NULLs of a delete.
    pub base: String,
    pub values: Values,
}

impl SqlType {
    pub fn new(declaration: impl Into<String>, values: Values) -> Self {
        let declaration = declaration.into();
        Self { base: declaration.clone(), declaration, values }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Values {
    Boolean,
    Integer {
        min: i128,
        max: i128,
    },
    /// MySQL's YEAR.
    Year,
    Decimal {
        /// The precision and the scale, if the type has any.
        size: Option<(i64, i64)>,
        has_nan: bool,
    },
    Float {
        is_single: bool,
        has_nan: bool,
    },
    Text {
        max_characters: Option<usize>,
        max_bytes: Option<usize>,
        /// Spaces at the end of a value are not kept.
        is_padded: bool,
        has_nul: bool,
    },
    Bytes {
        max_length: Option<usize>,
        /// A shorter value would be filled up with zeros.
        is_fixed: bool,
    },
    /// A string of exactly this many bits.
    Bits(usize),
    Date(Calendar),
    /// `digits` counts those of a fraction of a second.
    Time {
        digits: usize,
        calendar: Calendar,
    },
    /// The session's time zone is UTC, so a type with a zone takes the same text as one without.
    Timestamp {
        digits: usize,
        calendar: Calendar,
    },
    /// JSON that the server parses and stores in a form of its own.
    Json {
        /// Otherwise each number becomes an integer of 64 bits or a double.
        has_exact_numbers: bool,
    },
    Uuid,
    Money,
    Enum(Vec<String>),
    Set(Vec<String>),
    Array(Box<Values>),
    /// The server reads the text, and refuses what it cannot hold. It may only round a fraction of a second to `digits`.
    Other {
        digits: Option<usize>,
    },
}

/// The dates and times that a database has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Calendar {
    /// It has infinities and years outside 1 to 9999, and a time lies within one day.
    Postgres,
    /// It has dates such as 0000-00-00, and a time may be negative or longer than a day.
    Mysql,
}

impl Values {
    /// An integer of this many bytes.
    pub fn integer(bytes: u32, is_unsigned: bool) -> Self {
        let count = 1_i128 << (8 * bytes);
        if is_unsigned {
            Self::Integer { min: 0, max: count - 1 }
        } else {
            Self::Integer { min: -count / 2, max: count / 2 - 1 }
        }
    }

    /// Whether it is sure to hold every value of `other` as it is.
    pub fn holds(&self, other: &Self) -> bool {
        let is_within =
            |own: &Option<usize>, other: &Option<usize>| own.is_none_or(|own| other.is_some_and(|other| other <= own));
        match (self, other) {
            (Self::Other { .. }, _) => false,
            (Self::Integer { min, max }, Self::Integer { min: least, max: greatest }) => {
                min <= least && greatest <= max
            }
            (Self::Decimal { size: None, .. }, Self::Integer { .. } | Self::Decimal { .. }) => true,
            (Self::Decimal { size: Some((precision, scale)), .. }, Self::Integer { max, .. }) => {
                *scale >= 0 && precision - scale > i64::from(max.ilog10())
            }
            (Self::Decimal { size: Some((precision, scale)), .. }, Self::Decimal { size: Some(other), .. }) => {
                *scale >= other.1 && precision - scale >= other.0 - other.1
            }
            (
                Self::Text { max_characters, max_bytes, is_padded, .. },
                Self::Text { max_characters: characters, max_bytes: bytes, is_padded: was_padded, .. },
            ) => {
                let bytes = bytes.or(characters.map(|characters| 4 * characters));
                is_within(max_characters, characters) && is_within(max_bytes, &bytes) && (*was_padded || !is_padded)
            }
            (Self::Bytes { max_length, is_fixed: false }, Self::Bytes { max_length: length, .. }) => {
                is_within(max_length, length)
            }
            (Self::Time { digits, .. }, Self::Time { digits: other, .. })
            | (Self::Timestamp { digits, .. }, Self::Timestamp { digits: other, .. }) => digits >= other,
            (Self::Enum(labels), Self::Enum(others)) => others.iter().all(|label| labels.contains(label)),
            (Self::Set(labels), Self::Set(others)) => labels.starts_with(others),
            (Self::Array(element), Self::Array(other)) => element.holds(other),
            _ => self == other,
        }
    }

    /// Whether a source gives the values of such a column in this type, unless the file asks for another.
    pub(crate) fn is_delivered_as(&self, ty: &ColumnType) -> bool {
        match (self, ty) {
            (Self::Integer { max, .. }, ColumnType::Decimal { precision: 20, scale: 0 }) => *max > i64::MAX.into(),
            (Self::Integer { max, .. }, ColumnType::Boolean) => *max <= u8::MAX.into(),
            (Self::Integer { max, .. }, _) => ty.is_integer() && *max <= i64::MAX.into(),
            (Self::Year, _) => ty.is_integer(),
            (Self::Decimal { size: Some((_, own)), .. }, ColumnType::Decimal { scale, .. }) => {
                *own.max(&0) == i64::from(*scale)
            }
            (Self::Decimal { size, .. }, ColumnType::Text) => {
                size.is_none_or(|(precision, scale)| precision.max(scale) > 38)
            }
            (Self::Float { is_single, .. }, _) => {
                *ty == if *is_single { ColumnType::Float32 } else { ColumnType::Float64 }
            }
            (Self::Array(element), ColumnType::Array(own)) => element.is_delivered_as(own),
            (Self::Boolean | Self::Bits(1), ColumnType::Boolean)
            | (Self::Bytes { .. } | Self::Bits(_), ColumnType::Bytes)
            | (Self::Date(_), ColumnType::Date)
            | (Self::Time { .. }, ColumnType::Time)
            | (Self::Timestamp { .. }, ColumnType::Timestamp | ColumnType::TimestampTz)
            | (Self::Set(_), ColumnType::Array(_))
            | (Self::Json { .. } | Self::Text { .. }, ColumnType::Text | ColumnType::Json) => true,
            (
                Self::Bits(_) | Self::Uuid | Self::Money | Self::Enum(_) | Self::Array(_) | Self::Other { .. },
                ColumnType::Text,
            ) => true,
            _ => false,
        }
    }

    /// Whether `=` is true only for values with the same text. It is not for `a` and `A` in some collations, or for 1.0 and 1.00.
    pub(crate) fn compares_exactly(&self) -> bool {
        !matches!(
            self,
            Self::Decimal { size: None, .. }
                | Self::Float { .. }
                | Self::Text { .. }
                | Self::Json { .. }
                | Self::Array(_)
                | Self::Other { .. }
        )
    }
}
