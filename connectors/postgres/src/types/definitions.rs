//! Which column type each of PostgreSQL's types becomes. Any that is not named here arrives as its text.

use std::collections::HashMap;

use pipeline_api::{ColumnType, LogicalType, Result};
use serde::Deserialize;
use tokio_postgres::types::Type;

use crate::catalog::Attribute;
use crate::client::Session;

#[derive(Deserialize)]
struct Definition {
    oid: u32,
    name: String,
    /// For a domain.
    base: Option<u32>,
    base_typmod: i32,
    /// For an array whose elements have commas between them.
    element: Option<u32>,
    /// For an enum.
    labels: Vec<String>,
    /// The types of a composite type's attributes, or a range's subtype.
    parts: Vec<u32>,
    /// For a composite type, the numbers of its attributes.
    attributes: Option<String>,
}

const DEFINITIONS: &str = "
    WITH RECURSIVE wanted(oid) AS (
        SELECT unnest($1::oid[])
        UNION SELECT unnest(ARRAY[typbasetype, typelem] || /* parts */) FROM pg_type t JOIN wanted USING (oid))
    SELECT oid::int8, typname AS name, NULLIF(typbasetype, 0)::int8 AS base, typtypmod AS base_typmod,
           CASE WHEN typoutput = 'array_out'::regproc AND typdelim = ',' THEN NULLIF(typelem, 0)::int8 END AS element,
           ARRAY(SELECT e.oid || ':' || enumlabel FROM pg_enum e WHERE enumtypid = t.oid ORDER BY e.oid) AS labels,
           (/* parts */)::int8[] AS parts,
           (SELECT string_agg(attnum::text, ',' ORDER BY attnum) FROM pg_attribute
            WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped) AS attributes
    FROM pg_type t JOIN wanted USING (oid)";

const PARTS: &str =
    "ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
                           UNION SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid) ORDER BY 1)";

/// Whether the old values read the same after a column has gone from one type to the other with no rewrite.
pub fn keeps_spelling(old: u32, new: u32) -> bool {
    let families = [[Type::TEXT, Type::VARCHAR], [Type::BIT, Type::VARBIT]];
    old == new || families.iter().any(|family| [old, new].iter().all(|oid| family.iter().any(|ty| ty.oid() == *oid)))
}

pub struct Types(HashMap<u32, Definition>);

impl Types {
    pub async fn load(session: &Session, oids: impl Iterator<Item = u32>) -> Result<Self> {
        let definitions: Vec<Definition> =
            session.select(&DEFINITIONS.replace("/* parts */", PARTS), &[&oids.collect::<Vec<_>>()]).await?;
        Ok(Self(definitions.into_iter().map(|definition| (definition.oid, definition)).collect()))
    }

    pub fn resolve(&self, oid: u32, typmod: i32) -> ColumnType {
        match self.0.get(&oid) {
            Some(Definition { base: Some(base), base_typmod, .. }) => self.resolve(*base, *base_typmod),
            Some(Definition { element: Some(element), .. }) => {
                match self.resolve(*element, typmod) {
                    // A domain over an array.
                    ColumnType::Array(_) => ColumnType::Array(Box::new(ColumnType::Text)),
                    element => ColumnType::Array(Box::new(element)),
                }
            }
            _ => scalar(oid, typmod),
        }
    }

    /// What the text of its values depends on: each composite type's attributes, and the labels of the enums in those.
    /// If an entry goes, old values read differently.
    pub fn members(&self, oid: u32) -> Vec<String> {
        let Some(definition) = self.0.get(&oid) else { return Vec::new() };
        let mut members = Vec::from_iter(definition.attributes.iter().map(|numbers| format!("{oid}({numbers})")));
        for &part in &definition.parts {
            members.extend(self.labels(part));
            members.extend(self.members(part));
        }
        members.extend(definition.base.or(definition.element).into_iter().flat_map(|inner| self.members(inner)));
        members
    }

    /// See [`Attribute::comparison`].
    pub fn comparison(&self, oid: u32) -> Option<LogicalType> {
        let definition = self.0.get(&oid)?;
        match definition.base {
            Some(base) if base == Type::BPCHAR.oid() => Some(padded(definition.base_typmod)),
            Some(base) => self.comparison(base),
            None => (definition.name == "citext").then_some(LogicalType::CaseInsensitive),
        }
    }

    /// The labels of the enum that the type is made of, each with its oid.
    pub fn labels(&self, oid: u32) -> Vec<String> {
        let Some(definition) = self.0.get(&oid) else { return Vec::new() };
        definition.base.or(definition.element).map_or_else(|| definition.labels.clone(), |inner| self.labels(inner))
    }
}

fn scalar(oid: u32, typmod: i32) -> ColumnType {
    match Type::from_oid(oid) {
        Some(Type::BOOL) => ColumnType::Boolean,
        Some(Type::INT2) => ColumnType::Int16,
        Some(Type::INT4) => ColumnType::Int32,
        Some(Type::INT8 | Type::OID) => ColumnType::Int64,
        Some(Type::FLOAT4) => ColumnType::Float32,
        Some(Type::FLOAT8) => ColumnType::Float64,
        Some(Type::NUMERIC) => decimal(typmod).unwrap_or(ColumnType::Text),
        Some(Type::BYTEA) => ColumnType::Bytes,
        Some(Type::DATE) => ColumnType::Date,
        Some(Type::TIME) => ColumnType::Time,
        Some(Type::TIMESTAMP) => ColumnType::Timestamp,
        Some(Type::TIMESTAMPTZ) => ColumnType::TimestampTz,
        _ => ColumnType::Text,
    }
}

fn padded(typmod: i32) -> LogicalType {
    LogicalType::Padded(u32::try_from(typmod - 4).ok())
}

/// That of an array is its elements'.
pub fn flavor(Attribute { type_oid, typmod, labels, comparison, .. }: &Attribute) -> Option<LogicalType> {
    if comparison.is_some() {
        return comparison.clone();
    }
    if !labels.is_empty() {
        return Some(LogicalType::Enum(
            labels.iter().filter_map(|label| Some(label.split_once(':')?.1)).collect::<Vec<_>>().join(","),
        ));
    }
    let own = Type::from_oid(*type_oid)?;
    let ty = if let tokio_postgres::types::Kind::Array(element) = own.kind() { element.clone() } else { own };
    Some(match ty {
        Type::TIME | Type::TIMESTAMP | Type::TIMESTAMPTZ => LogicalType::Fraction(u8::try_from(*typmod).unwrap_or(6)),
        Type::NUMERIC => LogicalType::Numeric(
            (*typmod >= 4).then(|| (((typmod - 4) >> 16) as u32, (((typmod - 4) & 0x7ff) ^ 1024) - 1024)),
        ),
        Type::BIT | Type::VARBIT => LogicalType::Bits(u32::try_from(*typmod).unwrap_or(i32::MAX as u32)),
        Type::JSON | Type::JSONB => LogicalType::Json,
        Type::UUID => LogicalType::Uuid,
        Type::BPCHAR => padded(*typmod),
        Type::XML => LogicalType::Xml,
        Type::INTERVAL => LogicalType::Interval,
        Type::TIMETZ => LogicalType::ZonedTime,
        _ => return None,
    })
}

/// `None` for a `numeric` that has no precision, or more than 38 digits.
fn decimal(typmod: i32) -> Option<ColumnType> {
    let packed = typmod.checked_sub(4).filter(|packed| *packed >= 0)?;
    // The scale is 11 bits with a sign. It may be negative, or greater than the precision.
    let precision = packed >> 16;
    let scale = ((packed & 0x7ff) ^ 1024) - 1024;
    let precision = (precision - scale.min(0)).max(scale);
    let scale = scale.max(0);
    (1..=38).contains(&precision).then_some(ColumnType::Decimal { precision: precision as u8, scale: scale as u8 })
}
