//! The column types of an Avro schema's fields.

use pipeline_api::ColumnType::{self, Date, Text, Time, Timestamp, TimestampTz};
use serde_json::Value;

use super::transcoder::NamedTypes;
use crate::read::connect_schema::logical_shape;
use crate::read::shape::{Allowance, RowShape, Shape};
use crate::read::spelling::Spelling;

/// `schema` is that of a record, or of a union of one with null. Any other has no fields.
pub fn row_shape(schema: &Value, named_types: &NamedTypes) -> RowShape {
    let mut walk = Walk { named_types, outer: Vec::new(), allowance: Allowance::new() };
    RowShape { fields: walk.resolve(schema).map(|record| walk.fields(record, 0)).unwrap_or_default() }
}

struct Walk<'a> {
    named_types: &'a NamedTypes,
    /// The names of the records that the walk is in. One that stands in itself is JSON there.
    outer: Vec<&'a Value>,
    allowance: Allowance,
}

impl<'a> Walk<'a> {
    /// Returns `None` for a union of several types beside null.
    fn resolve(&self, schema: &'a Value) -> Option<&'a Value> {
        let schema = match schema.as_array() {
            Some(union) => match Vec::from_iter(union.iter().filter(|branch| *branch != "null"))[..] {
                [only] => only,
                _ => return None,
            },
            None => schema,
        };
        Some(schema.as_str().and_then(|name| self.named_types.get(name)).unwrap_or(schema))
    }

    fn fields(&mut self, record: &'a Value, depth: usize) -> Vec<(String, Shape)> {
        self.outer.push(&record["name"]);
        let named = |field: &'a Value| Some((field["name"].as_str()?.to_owned(), self.shape(&field["type"], depth)));
        let fields = record["fields"].as_array().into_iter().flatten().filter_map(named).collect();
        self.outer.pop();
        fields
    }

    fn shape(&mut self, schema: &'a Value, depth: usize) -> Shape {
        let Some(schema) = self.resolve(schema) else { return Shape::plain(ColumnType::Json) };
        if let Some(shape) = logical(schema) {
            return shape;
        }
        Shape::plain(match schema.as_str().or(schema["type"].as_str()).unwrap_or_default() {
            "boolean" => ColumnType::Boolean,
            "int" if schema["connect.type"].is_string() => ColumnType::Int16,
            "int" => ColumnType::Int32,
            "long" => ColumnType::Int64,
            "float" => ColumnType::Float32,
            "double" => ColumnType::Float64,
            "string" | "enum" => Text,
            "bytes" | "fixed" => return Shape { ty: ColumnType::Bytes, spelling: Spelling::Base64 },
            _ if !self.allowance.admits(depth) => ColumnType::Json,
            "array" => return Shape::array(self.shape(&schema["items"], depth + 1)),
            "map" => return Shape::map(Text, self.shape(&schema["values"], depth + 1)),
            "record" if !self.outer.contains(&&schema["name"]) => return Shape::row(self.fields(schema, depth + 1)),
            _ => ColumnType::Json,
        })
    }
}

/// The transcoder writes decimals and times as text, so those need no spelling of their own.
fn logical(schema: &Value) -> Option<Shape> {
    let length = schema["connect.parameters"]["length"].as_str().and_then(|length| length.parse().ok());
    let of_connect = schema["connect.name"].as_str().and_then(|name| logical_shape(name, length));
    let ty = match (of_connect, schema["logicalType"].as_str().unwrap_or_default()) {
        (_, "decimal") => {
            return Some(Shape::decimal(
                schema["precision"].as_i64(),
                schema["scale"].as_i64().unwrap_or(0),
                Spelling::Plain,
            ));
        }
        (Some(Shape { ty, spelling: Spelling::Unscaled { .. } }), _) => return Some(Shape::plain(ty)),
        (Some(Shape { ty, spelling: Spelling::Ticks { nanos: 1 } }), _) => {
            return Some(Shape { ty, spelling: Spelling::NanosText });
        }
        (Some(shape), _) => return Some(shape),
        (None, "date") => Date,
        (None, "time-millis" | "time-micros") => Time,
        (None, "timestamp-millis" | "timestamp-micros") => TimestampTz,
        (None, "local-timestamp-millis" | "local-timestamp-micros") => Timestamp,
        (None, "timestamp-nanos") => return Some(Shape { ty: TimestampTz, spelling: Spelling::NanosText }),
        (None, "local-timestamp-nanos") => return Some(Shape { ty: Timestamp, spelling: Spelling::NanosText }),
        (None, _) => return None,
    };
    Some(Shape::plain(ty))
}
