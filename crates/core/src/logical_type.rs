//! What a source's type says beyond its [`crate::ColumnType`]. Debezium's formats tell these apart, and so do comparisons of text.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogicalType {
    /// The digits of a second that a time or a timestamp has.
    Fraction(u8),
    /// Eight bits with a sign. It may be delivered as a boolean.
    Tiny,
    UnsignedBig,
    Year,
    /// A number in text, with its precision and scale if it has any.
    Numeric(Option<(u32, i32)>),
    Bits(u32),
    Json,
    Uuid,
    Xml,
    Interval,
    ZonedTime,
    /// These have their labels, with commas between them.
    Enum(String),
    Set(String),
    /// Text whose trailing spaces do not count when it is compared, with the length that it is padded to.
    Padded(Option<u32>),
    /// Text that the source compares without regard to letter case.
    CaseInsensitive,
}

impl LogicalType {
    pub(crate) fn affects_comparisons(&self) -> bool {
        matches!(self, Self::Padded(_) | Self::CaseInsensitive | Self::Numeric(_) | Self::Enum(_) | Self::Interval)
    }
}

/// A column's logical type, if it has one. A hint is no part of a schema's identity: it is not stored, and any two are equal.
#[derive(Debug, Clone, Default)]
pub struct TypeHint(pub Option<Arc<LogicalType>>);

impl PartialEq for TypeHint {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for TypeHint {}
