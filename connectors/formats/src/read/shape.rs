//! What a record's own schema says of its rows, whichever format it is in.

use pipeline_api::{ColumnType, RowField};

use super::spelling::Spelling;

#[derive(Debug, Clone)]
pub struct Shape {
    /// The type that a column gets if the file gives none.
    pub ty: ColumnType,
    pub spelling: Spelling,
}

#[derive(Debug, Clone, Default)]
pub struct RowShape {
    pub fields: Vec<(String, Shape)>,
}

/// A schema can name one type many times, so a short one can stand for any number of fields.
const MAX_FIELDS: usize = 10_000;

/// Bounds the walk of one schema. What lies beyond it is JSON.
pub struct Allowance(usize);

impl Allowance {
    pub fn new() -> Self {
        Self(MAX_FIELDS)
    }

    /// Whether a type at this depth may be taken apart. A column's own type has depth 0.
    pub fn admits(&mut self, depth: usize) -> bool {
        self.0 = self.0.saturating_sub(1);
        self.0 > 0 && depth < ColumnType::MAX_DEPTH
    }
}

impl Shape {
    pub fn plain(ty: ColumnType) -> Self {
        Self { ty, spelling: Spelling::Plain }
    }

    /// A decimal that has too many digits for a DECIMAL, or that states none, is text.
    pub fn decimal(precision: Option<i64>, scale: i64, spelling: Spelling) -> Self {
        let ty = match precision {
            Some(precision @ 1..=38) if (0..=precision).contains(&scale) => {
                ColumnType::Decimal { precision: precision as u8, scale: scale as u8 }
            }
            _ => ColumnType::Text,
        };
        Self { ty, spelling }
    }

    pub fn array(element: Self) -> Self {
        Self { ty: ColumnType::array(element.ty), spelling: Spelling::each(element.spelling) }
    }

    pub fn map(key: ColumnType, value: Self) -> Self {
        Self { ty: ColumnType::map(key, value.ty), spelling: Spelling::each(value.spelling) }
    }

    pub fn row(fields: Vec<(String, Self)>) -> Self {
        if fields.is_empty() {
            return Self::plain(ColumnType::Json);
        }
        let ty = ColumnType::Row(fields.iter().map(|(name, shape)| RowField::new(name, shape.ty.clone())).collect());
        Self { ty, spelling: Spelling::fields(fields.into_iter().map(|(name, shape)| (name, shape.spelling))) }
    }
}

impl RowShape {
    /// A name in another letter case counts where the exact one is missing.
    pub fn field(&self, name: &str) -> Option<&Shape> {
        let exact = self.fields.iter().find(|(own, _)| own == name);
        exact.or_else(|| self.fields.iter().find(|(own, _)| own.eq_ignore_ascii_case(name))).map(|(_, shape)| shape)
    }
}
