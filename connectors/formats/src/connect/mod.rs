//! Debezium's own records: Kafka Connect's schemas and values, written as JSON or as Confluent's Avro.

mod avro;
mod converter;
mod envelope;
mod json;
mod server_text;

use std::borrow::Cow;

pub use converter::{Binary, Decimals, Modes, Times};
pub use envelope::{Origin, Records};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Json { has_schemas: bool },
    Avro,
}

#[derive(Debug, Clone)]
enum Kind {
    /// By Connect's name for it, such as `int32`.
    Plain(&'static str),
    Array(Box<Type>),
    Struct(Vec<(String, Type)>),
}

/// A Connect schema.
#[derive(Debug, Clone)]
struct Type {
    kind: Kind,
    is_optional: bool,
    name: Option<String>,
    version: Option<u32>,
    parameters: Vec<(&'static str, String)>,
}

#[derive(Debug, Clone, PartialEq)]
enum Datum<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f32),
    Double(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// An array's items, or a struct's fields.
    List(Vec<Datum<'a>>),
}

impl Type {
    fn of(kind: Kind) -> Self {
        Self { kind, is_optional: false, name: None, version: None, parameters: Vec::new() }
    }

    fn plain(kind: &'static str) -> Self {
        Self::of(Kind::Plain(kind))
    }

    fn record(name: impl Into<String>, fields: impl IntoIterator<Item = (impl Into<String>, Self)>) -> Self {
        Self {
            name: Some(name.into()),
            ..Self::of(Kind::Struct(fields.into_iter().map(|(name, ty)| (name.into(), ty)).collect()))
        }
    }

    fn named(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), version: Some(1), ..self }
    }

    fn with(mut self, parameter: &'static str, value: impl ToString) -> Self {
        self.parameters.push((parameter, value.to_string()));
        self
    }

    fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// What stands in a field that is required, where an old row holds its key alone.
    fn zero(&self) -> Datum<'static> {
        match &self.kind {
            Kind::Plain("boolean") => Datum::Boolean(false),
            Kind::Plain("float") => Datum::Float(0.0),
            Kind::Plain("double") => Datum::Double(0.0),
            Kind::Plain("string") if self.name.as_deref() == Some(converter::ZONED_TIMESTAMP) => {
                Datum::Text("1970-01-01T00:00:00.000000Z".into())
            }
            Kind::Plain("string") => Datum::Text("".into()),
            Kind::Plain("bytes") => {
                Datum::Bytes(if self.name.as_deref() == Some(converter::DECIMAL) { &[0][..] } else { &[] }.into())
            }
            Kind::Plain(_) => Datum::Integer(0),
            Kind::Array(_) => Datum::List(Vec::new()),
            Kind::Struct(_) => Datum::List(vec![Datum::Integer(0), Datum::Bytes(vec![0].into())]),
        }
    }
}
