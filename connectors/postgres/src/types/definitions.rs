//! Reads from the catalog what domains, arrays, enums, composite types and ranges are made of.

use std::collections::HashMap;

use pipeline_api::{ColumnType, LogicalType, Result};
use serde::Deserialize;
use tokio_postgres::types::Type;

use super::mapping;
use crate::client::{Session, Statement};

#[derive(Deserialize)]
struct Definition {
    oid: u32,
    name: String,
    /// The base type of a domain.
    base: Option<u32>,
    base_typmod: i32,
    /// The element type of an array, if commas separate its elements.
    element: Option<u32>,
    /// The labels of an enum, each in the form `OID:LABEL`.
    labels: Vec<String>,
    /// The types of a composite type's attributes, or a range's subtype.
    parts: Vec<u32>,
    /// The `attnum`s of a composite type's attributes, with commas between them.
    attributes: Option<String>,
}

impl Definition {
    /// The type that a domain or an array wraps.
    fn inner(&self) -> Option<u32> {
        self.base.or(self.element)
    }
}

/// Finds the types with the oids in `$1`, and all that they are made of.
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

/// Gives [`Definition::parts`] for the row `t` of `pg_type`.
const PARTS: &str =
    "ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
                           UNION SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid) ORDER BY 1)";

/// The definitions of some types, by oid.
pub struct Types(HashMap<u32, Definition>);

impl Types {
    pub async fn load(session: &Session, oids: impl Iterator<Item = u32>) -> Result<Self> {
        let oids: Vec<u32> = oids.collect();
        let query = Statement::frequent(DEFINITIONS.replace("/* parts */", PARTS));
        let definitions: Vec<Definition> = session.select(query, &[&oids]).await?;
        Ok(Self(definitions.into_iter().map(|definition| (definition.oid, definition)).collect()))
    }

    /// The column type that a type becomes.
    pub fn resolve(&self, oid: u32, typmod: i32) -> ColumnType {
        match self.0.get(&oid) {
            Some(Definition { base: Some(base), base_typmod, .. }) => self.resolve(*base, *base_typmod),
            Some(Definition { element: Some(element), .. }) => match self.resolve(*element, typmod) {
                // The elements are of a domain over an array. Our arrays do not nest, so each element stays text.
                ColumnType::Array(_) => ColumnType::Array(Box::new(ColumnType::Text)),
                element => ColumnType::Array(Box::new(element)),
            },
            _ => mapping::scalar_type(oid, typmod),
        }
    }

    /// What the text of the type's values depends on: the attributes of each composite type in it, and the labels of the
    /// enums in those. If an entry disappears, old values have another text than they had.
    pub fn members(&self, oid: u32) -> Vec<String> {
        let Some(definition) = self.0.get(&oid) else { return Vec::new() };
        let mut members = Vec::new();
        if let Some(numbers) = &definition.attributes {
            members.push(format!("{oid}({numbers})"));
        }
        for &part in &definition.parts {
            members.extend(self.labels(part));
            members.extend(self.members(part));
        }
        if let Some(inner) = definition.inner() {
            members.extend(self.members(inner));
        }
        members
    }

    /// How the type's text is compared, if it is a domain over `char(n)` or is `citext`. The oid alone tells neither.
    pub fn comparison(&self, oid: u32) -> Option<LogicalType> {
        let definition = self.0.get(&oid)?;
        match definition.base {
            Some(base) if base == Type::BPCHAR.oid() => Some(mapping::padded_type(definition.base_typmod)),
            Some(base) => self.comparison(base),
            None if definition.name == "citext" => Some(LogicalType::CaseInsensitive),
            None => None,
        }
    }

    /// The labels of the enum that the type is or wraps, each in the form `OID:LABEL`.
    pub fn labels(&self, oid: u32) -> Vec<String> {
        let Some(definition) = self.0.get(&oid) else { return Vec::new() };
        match definition.inner() {
            Some(inner) => self.labels(inner),
            None => definition.labels.clone(),
        }
    }
}

/// The [`Types::labels`] as rows spell them.
pub fn label_names(labels: &[String]) -> impl Iterator<Item = &str> {
    labels.iter().filter_map(|label| label.split_once(':')).map(|(_oid, name)| name)
}

/// The logical type of an enum that has these [`Types::labels`].
pub fn enum_type(labels: &[String]) -> LogicalType {
    let names: Vec<&str> = label_names(labels).collect();
    LogicalType::Enum(names.join(","))
}
