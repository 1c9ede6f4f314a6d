//! What a source's type says beyond its [`crate::ColumnType`]. Debezium's formats tell these apart, and so do comparisons of text.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Column, ColumnType, TableSchema};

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
    fn affects_comparisons(&self) -> bool {
        matches!(self, Self::Padded(_) | Self::CaseInsensitive)
    }
}

/// It is no part of a schema's identity: it is not stored, and any two are equal.
#[derive(Debug, Clone, Default)]
pub struct TypeHint(pub Option<Arc<LogicalType>>);

impl PartialEq for TypeHint {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for TypeHint {}

impl Column {
    /// How the source compares its text, if not byte by byte.
    pub fn comparison(&self) -> Option<&LogicalType> {
        self.hint.0.as_deref().filter(|flavor| flavor.affects_comparisons() && self.ty == ColumnType::Text)
    }

    pub fn with_comparison(self, comparison: Option<&LogicalType>) -> Self {
        Self { hint: TypeHint(comparison.cloned().map(Arc::new)), ..self }
    }
}

impl TableSchema {
    /// `flavors` has an entry for each column.
    pub fn with_logical_types(self: &Arc<Self>, flavors: Vec<Option<LogicalType>>) -> Arc<Self> {
        if flavors.iter().all(Option::is_none) && self.columns.iter().all(|column| column.hint.0.is_none()) {
            return self.clone();
        }
        let hinted = |(column, flavor): (&Column, Option<LogicalType>)| Column {
            hint: TypeHint(flavor.map(Arc::new)),
            ..column.clone()
        };
        Arc::new(Self { columns: self.columns.iter().zip(flavors).map(hinted).collect(), ..(**self).clone() })
    }
}
