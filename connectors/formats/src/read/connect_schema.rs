//! Reads the schema that Kafka Connect's JSON converter puts in front of each payload.

use pipeline_api::ColumnType::{self, Bytes, Date, Text, Time, Timestamp, TimestampTz};
use serde_json::Value;

use super::shape::{Allowance, RowShape, Shape};
use super::spelling::{MICROS, MILLIS, NANOS, Spelling};

/// The rows of an envelope, or else the payload itself.
pub fn row_shape(schema: &Value) -> RowShape {
    let field = |name: &str| schema["fields"].as_array()?.iter().find(|field| field["field"] == name);
    let row = field("op").and(field("after")).unwrap_or(schema);
    RowShape { fields: fields(row, 0, &mut Allowance::new()) }
}

fn fields(schema: &Value, depth: usize, allowance: &mut Allowance) -> Vec<(String, Shape)> {
    let named = |field: &Value| Some((field["field"].as_str()?.to_owned(), shape(field, depth, allowance)));
    schema["fields"].as_array().into_iter().flatten().filter_map(named).collect()
}

fn shape(schema: &Value, depth: usize, allowance: &mut Allowance) -> Shape {
    let parameter = |name: &str| schema["parameters"][name].as_str()?.parse::<i64>().ok();
    let name = schema["name"].as_str().unwrap_or_default();
    if name == "org.apache.kafka.connect.data.Decimal" {
        let scale = parameter("scale").unwrap_or(0);
        return Shape::decimal(parameter("connect.decimal.precision"), scale, Spelling::Unscaled { scale });
    }
    if let Some(shape) = logical_shape(name, parameter("length")) {
        return shape;
    }

    Shape::plain(match schema["type"].as_str().unwrap_or_default() {
        "boolean" => ColumnType::Boolean,
        "int8" | "int16" => ColumnType::Int16,
        "int32" => ColumnType::Int32,
        "int64" => ColumnType::Int64,
        "float" => ColumnType::Float32,
        "double" => ColumnType::Float64,
        "string" => Text,
        "bytes" => return Shape { ty: Bytes, spelling: Spelling::Base64 },
        _ if !allowance.admits(depth) => ColumnType::Json,
        "array" => return Shape::array(shape(&schema["items"], depth + 1, allowance)),
        // The converter writes a map with any other keys as an array of pairs.
        "map" if schema["keys"]["type"] == "string" => {
            return Shape::map(Text, shape(&schema["values"], depth + 1, allowance));
        }
        "struct" => return Shape::row(fields(schema, depth + 1, allowance)),
        _ => ColumnType::Json,
    })
}

/// The shape of a type that Connect or Debezium has named. Avro's schemas have the same names.
pub fn logical_shape(name: &str, bits: Option<i64>) -> Option<Shape> {
    let packages = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."];
    let (ty, spelling) = match packages.iter().find_map(|package| name.strip_prefix(package))? {
        "Date" | "IsoDate" => (Date, Spelling::Days),
        "Time" | "IsoTime" => (Time, MILLIS),
        "MicroTime" => (Time, MICROS),
        "NanoTime" => (Time, NANOS),
        "Timestamp" | "IsoTimestamp" => (Timestamp, MILLIS),
        "MicroTimestamp" => (Timestamp, MICROS),
        "NanoTimestamp" => (Timestamp, NANOS),
        "ZonedTimestamp" => (TimestampTz, Spelling::Plain),
        "VariableScaleDecimal" => (Text, Spelling::Unscaled { scale: 0 }),
        "Bits" => (Bytes, Spelling::Bits { length: bits }),
        "EnumSet" => (Text, Spelling::Labels),
        "Json" => (Text, Spelling::JsonText),
        _ => return None,
    };
    Some(Shape { ty, spelling })
}
