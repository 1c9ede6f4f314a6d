//! An Avro record of a schema with every kind of type.
#![no_main]

use std::sync::LazyLock;

use pipeline_formats::AvroSchema;

const TEXT: &str = r#"{"type": "record", "name": "R", "fields": [{"name": "value", "type": [
    "null", "R", "boolean", "long", "float", "double", "string",
    {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
    {"type": "int", "logicalType": "date"},
    {"type": "enum", "name": "E", "symbols": ["A", "B"]},
    {"type": "fixed", "name": "F", "size": 2},
    {"type": "array", "items": "R"},
    {"type": "map", "values": {"type": "long", "logicalType": "timestamp-millis"}}
]}]}"#;
static SCHEMA: LazyLock<AvroSchema> = LazyLock::new(|| AvroSchema::parse([TEXT]).unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(json) = SCHEMA.to_json(bytes) {
        assert!(json.starts_with(b"{") && json.ends_with(b"}"));
    }
});
