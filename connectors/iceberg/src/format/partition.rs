//! The partition that a file belongs to.

use iceberg::spec::{Literal, PrimitiveLiteral, Struct};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Partition {
    pub spec_id: i32,
    pub values: Struct,
    /// Whether each floating-point value is negative. Readers take -0.0 and 0.0 for two partitions, while the Iceberg
    /// crate takes them for equal.
    signs: Vec<bool>,
}

impl Partition {
    pub fn new(spec_id: i32, values: Struct) -> Self {
        let sign = |value: Option<&Literal>| match value? {
            Literal::Primitive(PrimitiveLiteral::Float(number)) => Some(number.is_sign_negative()),
            Literal::Primitive(PrimitiveLiteral::Double(number)) => Some(number.is_sign_negative()),
            _ => None,
        };
        Self { spec_id, signs: values.iter().filter_map(sign).collect(), values }
    }
}
