//! Which Iceberg fields tell a table's rows apart, and what a file's bounds say about the digests of its rows.

use arrow_array::ArrayRef;
use iceberg::spec::{DataFile, Datum, PrimitiveLiteral};
use pipeline_api::Result;
use pipeline_tables::{Digest, Digester, Matching};
use serde::{Deserialize, Serialize};

/// A checkpoint stores this beside the removals whose digests it has computed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RowIdentity {
    /// The ids of the fields.
    pub fields: Vec<i32>,
    /// The fields are the table's key. Otherwise the table has none, and several rows may be equal.
    pub is_key: bool,
    /// See [`Digester::seed`].
    pub seed: u64,
}

/// The bounds of [`Digest::order`] among the rows of a file. Both are inclusive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct OrderRange {
    pub least: u64,
    pub greatest: u64,
}

impl RowIdentity {
    pub fn matching(&self) -> Matching {
        if self.is_key { Matching::ByKey } else { Matching::ByRow }
    }

    /// Returns a digest for each row, given an array for each of the fields.
    pub fn digests(&self, columns: &[ArrayRef]) -> Result<Vec<Digest>> {
        Digester { matching: self.matching(), seed: self.seed }.digests(columns)
    }

    pub fn orders_in(&self, file: &DataFile) -> OrderRange {
        // Bounds leave out NULL, which the key of a window's group may be.
        let first = self.fields.first().filter(|id| file.null_value_counts().get(id) == Some(&0));
        let lower = first.and_then(|id| file.lower_bounds().get(id));
        let upper = first.and_then(|id| file.upper_bounds().get(id));
        self.order_range(lower, upper)
    }

    /// The orders that rows can have if their first field lies within these bounds.
    fn order_range(&self, lower: Option<&Datum>, upper: Option<&Datum>) -> OrderRange {
        let order = |bound: Option<&Datum>| match bound.filter(|_| self.is_key)?.literal() {
            PrimitiveLiteral::Int(number) => Some(Digest::order_of_integer((*number).into())),
            PrimitiveLiteral::Long(number) => Some(Digest::order_of_integer(*number)),
            PrimitiveLiteral::String(text) => Some(Digest::order_of_text(text)),
            _ => None,
        };
        OrderRange { least: order(lower).unwrap_or(0), greatest: order(upper).unwrap_or(u64::MAX) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::Int16Array;

    use super::*;

    #[test]
    fn the_bounds_of_a_file_give_the_orders_of_its_keys() {
        let identity = RowIdentity { fields: Vec::new(), is_key: true, seed: 7 };
        let digests = identity.digests(&[Arc::new(Int16Array::from(vec![-5, 9]))]).unwrap();
        assert_eq!(
            identity.order_range(Some(&Datum::int(-5)), Some(&Datum::long(9))),
            OrderRange { least: digests[0].order, greatest: digests[1].order }
        );
    }
}
