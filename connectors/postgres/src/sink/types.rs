//! What each of PostgreSQL's types holds, and which of them is nearest to each of ours.

use std::collections::HashMap;

use pipeline_api::{Code, ColumnType, Error, LogicalType, Result};
use pipeline_sql::{Calendar, SqlType, Values};
use serde::Deserialize;
use tokio_postgres::types::Type;

use crate::client::{Session, Statement};
use crate::types::{NumericSize, declared_length};

const CALENDAR: Calendar = Calendar::Postgres;

/// Each declaration is as `format_type` writes it.
pub fn nearest(ty: &ColumnType, hint: Option<&LogicalType>) -> SqlType {
    let builtin = |declaration: &str, ty: Type| SqlType::new(declaration, builtin_values(&ty, -1));
    let numeric = |precision: i64, scale: i64| {
        SqlType::new(
            format!("numeric({precision},{scale})"),
            Values::Decimal { size: Some((precision, scale)), has_nan: true },
        )
    };
    match (ty, hint) {
        (ColumnType::Boolean, _) => builtin("boolean", Type::BOOL),
        (ColumnType::Int16, _) => builtin("smallint", Type::INT2),
        (ColumnType::Int32, _) => builtin("integer", Type::INT4),
        (ColumnType::Int64, _) => builtin("bigint", Type::INT8),
        (ColumnType::Float32, _) => builtin("real", Type::FLOAT4),
        (ColumnType::Float64, _) => builtin("double precision", Type::FLOAT8),
        (&ColumnType::Decimal { precision, scale }, _) => numeric(precision.into(), scale.into()),
        (ColumnType::Text, Some(LogicalType::Numeric(_))) => builtin("numeric", Type::NUMERIC),
        (ColumnType::Text, Some(LogicalType::Json)) => builtin("jsonb", Type::JSONB),
        (ColumnType::Text, Some(LogicalType::Uuid)) => builtin("uuid", Type::UUID),
        (ColumnType::Text, _) => builtin("text", Type::TEXT),
        (ColumnType::Bytes, _) => builtin("bytea", Type::BYTEA),
        (ColumnType::Date, _) => builtin("date", Type::DATE),
        (ColumnType::Time, _) => builtin("time without time zone", Type::TIME),
        (ColumnType::Timestamp, _) => builtin("timestamp without time zone", Type::TIMESTAMP),
        (ColumnType::TimestampTz, _) => builtin("timestamp with time zone", Type::TIMESTAMPTZ),
        (ColumnType::Array(element), _) if !element.is_nested() => {
            let element = nearest(element, hint);
            SqlType::new(format!("{}[]", element.declaration), Values::Array(Box::new(element.values)))
        }
        (ColumnType::Json | ColumnType::Array(_) | ColumnType::Map { .. } | ColumnType::Row(_), _) => {
            builtin("jsonb", Type::JSONB)
        }
    }
}

fn text(max_characters: Option<usize>, max_bytes: Option<usize>, is_padded: bool) -> Values {
    Values::Text { max_characters, max_bytes, is_padded, has_nul: false }
}

fn builtin_values(ty: &Type, typmod: i32) -> Values {
    let size = usize::try_from(typmod).ok();
    let digits = size.unwrap_or(6);
    let length = declared_length(typmod).map(|length| length as usize);
    match *ty {
        Type::BOOL => Values::Boolean,
        Type::INT2 => Values::integer(2, false),
        Type::INT4 => Values::integer(4, false),
        Type::INT8 => Values::integer(8, false),
        Type::OID => Values::integer(4, true),
        Type::FLOAT4 | Type::FLOAT8 => Values::Float { is_single: *ty == Type::FLOAT4, has_nan: true },
        Type::NUMERIC => Values::Decimal {
            size: NumericSize::of(typmod).map(|size| (size.precision.into(), size.scale.into())),
            has_nan: true,
        },
        Type::TEXT | Type::JSON => text(None, None, false),
        Type::VARCHAR => text(length, None, false),
        Type::BPCHAR => text(length, None, length.is_some()),
        Type::NAME => text(None, Some(63), false),
        Type::CHAR => text(None, Some(1), false),
        Type::BYTEA => Values::Bytes { max_length: None, is_fixed: false },
        Type::BIT if typmod > 0 => Values::Bits(digits),
        Type::DATE => Values::Date(CALENDAR),
        Type::TIME => Values::Time { digits, calendar: CALENDAR },
        Type::TIMESTAMP | Type::TIMESTAMPTZ => Values::Timestamp { digits, calendar: CALENDAR },
        Type::TIMETZ | Type::INTERVAL => Values::Other { digits: Some(digits.min(6)) },
        Type::JSONB => Values::Json { has_exact_numbers: true },
        Type::UUID => Values::Uuid,
        Type::MONEY => Values::Money,
        _ => Values::Other { digits: None },
    }
}

#[derive(Clone, Deserialize)]
struct Definition {
    /// The base type of a domain.
    base: Option<u32>,
    base_typmod: i32,
    base_declaration: String,
    /// The element type of an array, if commas separate its elements.
    element: Option<u32>,
    is_text: bool,
}

const DEFINITION: &str = "
    SELECT NULLIF(typbasetype, 0)::int8 AS base, typtypmod AS base_typmod, format_type(typbasetype, typtypmod) AS base_declaration,
           CASE WHEN typoutput = 'array_out'::regproc AND typdelim = ',' THEN typelem::int8 END AS element,
           typcategory = 'S' AS is_text
    FROM pg_type WHERE oid = $1";

/// The definitions that have been looked up, by oid. What they say of a type never changes.
#[derive(Default)]
pub struct TypeCache(HashMap<u32, Definition>);

/// A column's type.
pub struct Resolved {
    pub ty: SqlType,
    /// See [`pipeline_sql::TargetColumn::is_lossy`].
    pub is_lossy: bool,
}

impl TypeCache {
    pub async fn resolve(
        &mut self,
        session: &Session,
        mut oid: u32,
        mut typmod: i32,
        declaration: String,
    ) -> Result<Resolved> {
        let mut base = declaration.clone();
        let mut dimensions = 0;
        let definition = loop {
            let definition = self.definition(session, oid).await?;
            match (definition.base, definition.element) {
                (Some(inner), _) => {
                    oid = inner;
                    typmod = definition.base_typmod;
                    if dimensions == 0 {
                        base = definition.base_declaration;
                    }
                }
                (None, Some(element)) => {
                    oid = element;
                    dimensions += 1;
                }
                (None, None) => break definition,
            }
        };

        let scalar = match Type::from_oid(oid) {
            Some(builtin) => builtin_values(&builtin, typmod),
            None if definition.is_text => text(None, None, false),
            None => Values::Other { digits: None },
        };
        let values = match dimensions {
            0 => scalar,
            1 => Values::Array(Box::new(scalar)),
            _ => Values::Other { digits: None },
        };
        Ok(Resolved { ty: SqlType { declaration, base, values }, is_lossy: oid == Type::INTERVAL.oid() && typmod >= 0 })
    }

    async fn definition(&mut self, session: &Session, oid: u32) -> Result<Definition> {
        if let Some(known) = self.0.get(&oid) {
            return Ok(known.clone());
        }
        let found: Option<Definition> = session.select(Statement::frequent(DEFINITION), &[&oid]).await?.pop();
        let definition =
            found.ok_or_else(|| Error::new(Code::Conflict, "a type has been dropped while it was read"))?;
        self.0.insert(oid, definition.clone());
        Ok(definition)
    }
}
