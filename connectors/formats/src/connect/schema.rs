//! Kafka Connect's data model: schemas, and the values that they describe.

use std::borrow::Cow;

pub const DECIMAL: &str = "org.apache.kafka.connect.data.Decimal";
pub const VARIABLE_SCALE_DECIMAL: &str = "io.debezium.data.VariableScaleDecimal";
pub const ZONED_TIMESTAMP: &str = "io.debezium.time.ZonedTimestamp";

#[derive(Debug, Clone)]
pub struct Schema {
    pub ty: Type,
    pub is_optional: bool,
    pub name: Option<String>,
    pub version: Option<u32>,
    pub parameters: Vec<Parameter>,
}

#[derive(Debug, Clone)]
pub enum Type {
    Boolean,
    Int8,
    Int16,
    Int32,
    Int64,
    Float,
    Double,
    String,
    Bytes,
    Array(Box<Schema>),
    /// It has the schema of its values. Its keys are strings.
    Map(Box<Schema>),
    Struct(Vec<Field>),
}

#[derive(Debug, Clone)]
pub struct Field {
    pub name: String,
    pub schema: Schema,
}

#[derive(Debug, Clone)]
pub struct Parameter {
    pub name: &'static str,
    pub value: String,
}

/// A value. It can be written only together with its [`Schema`].
#[derive(Debug, Clone, PartialEq)]
pub enum Datum<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f32),
    Double(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// An array's items, or a struct's fields.
    List(Vec<Datum<'a>>),
    Map(Vec<(String, Datum<'a>)>),
}

impl Type {
    /// The type's name in the schemas of Connect's JSON converter.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Boolean => "boolean",
            Self::Int8 => "int8",
            Self::Int16 => "int16",
            Self::Int32 => "int32",
            Self::Int64 => "int64",
            Self::Float => "float",
            Self::Double => "double",
            Self::String => "string",
            Self::Bytes => "bytes",
            Self::Array(_) => "array",
            Self::Map(_) => "map",
            Self::Struct(_) => "struct",
        }
    }
}

impl Field {
    pub fn new(name: &str, schema: Schema) -> Self {
        Self { name: name.to_owned(), schema }
    }
}

impl Schema {
    /// A required schema that has no name.
    pub fn of(ty: Type) -> Self {
        Self { ty, is_optional: false, name: None, version: None, parameters: Vec::new() }
    }

    /// A struct that has a name and no version.
    pub fn named_struct(name: String, fields: Vec<Field>) -> Self {
        Self { name: Some(name), ..Self::of(Type::Struct(fields)) }
    }

    /// Version 1 of a type that Connect or Debezium defines.
    pub fn logical(ty: Type, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), version: Some(1), ..Self::of(ty) }
    }

    pub fn with_parameter(mut self, name: &'static str, value: impl ToString) -> Self {
        self.parameters.push(Parameter { name, value: value.to_string() });
        self
    }

    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        let parameter = self.parameters.iter().find(|parameter| parameter.name == name)?;
        Some(&parameter.value)
    }

    /// Names each struct within that has no name, after its path from `name`. Avro needs a name for each.
    pub fn name_structs(&mut self, name: &str) {
        match &mut self.ty {
            Type::Array(inner) | Type::Map(inner) => inner.name_structs(name),
            Type::Struct(fields) => {
                self.name.get_or_insert_with(|| name.to_owned());
                for field in fields {
                    field.schema.name_structs(&format!("{name}.{}", super::avro::adjust_name(&field.name)));
                }
            }
            _ => {}
        }
    }

    /// The value that fills a required field where an old row holds its key alone.
    pub fn placeholder(&self) -> Datum<'static> {
        let name = self.name.as_deref();
        match &self.ty {
            Type::Boolean => Datum::Boolean(false),
            Type::Int8 | Type::Int16 | Type::Int32 | Type::Int64 => Datum::Integer(0),
            Type::Float => Datum::Float(0.0),
            Type::Double => Datum::Double(0.0),
            Type::String if name == Some(ZONED_TIMESTAMP) => Datum::Text("1970-01-01T00:00:00.000000Z".into()),
            Type::String => Datum::Text("".into()),
            Type::Bytes if name == Some(DECIMAL) => Datum::Bytes(Cow::Borrowed(&[0])),
            Type::Bytes => Datum::Bytes(Cow::Borrowed(&[])),
            Type::Array(_) => Datum::List(Vec::new()),
            Type::Map(_) => Datum::Map(Vec::new()),
            Type::Struct(_) if name == Some(VARIABLE_SCALE_DECIMAL) => {
                Datum::List(vec![Datum::Integer(0), Datum::Bytes(Cow::Borrowed(&[0]))])
            }
            Type::Struct(fields) => Datum::List(vec![Datum::Null; fields.len()]),
        }
    }
}
