//! Partition fields whose names Avro does not allow, such as `Order Date`.
//!
//! A manifest has those names twice: in its Avro schema, and in the partition spec in its header. Java rewrites only
//! the first. The Iceberg crate rewrites neither, and matches the two by name. So it is only ever shown names that Avro
//! allows.

use std::collections::HashMap;
use std::sync::LazyLock;

use apache_avro::types::Value as Avro;
use apache_avro::{Schema, from_avro_datum, to_avro_datum};
use bytes::Bytes;
use iceberg::spec::PartitionSpec;
use pipeline_api::Result;
use serde_json::Value;

const MAGIC: &[u8] = b"Obj\x01";
/// The id of the `partition` field of a manifest entry.
const PARTITION_FIELD_ID: i64 = 102;

static HEADER: LazyLock<Schema> = LazyLock::new(|| Schema::map(Schema::Bytes));

/// Rewrites a name as Java does. Letters beyond ASCII are rewritten too, since only Java's Avro accepts them.
fn sanitize(name: &str) -> String {
    let mut safe = String::new();
    for (index, character) in name.chars().enumerate() {
        match character {
            '0'..='9' if index == 0 => safe.extend(['_', character]),
            'a'..='z' | 'A'..='Z' | '0'..='9' | '_' => safe.push(character),
            _ => safe += &format!("_x{:X}", u32::from(character)),
        }
    }
    safe
}

/// Returns whether any name has changed.
fn sanitize_fields(fields: &mut Value) -> bool {
    let mut has_changed = false;
    for name in fields.as_array_mut().into_iter().flatten().filter_map(|field| field.get_mut("name")) {
        let safe = sanitize(name.as_str().unwrap_or_default());
        has_changed |= *name != safe;
        *name = safe.into();
    }
    has_changed
}

/// The same spec with safe names. Manifests are written with it, and those that were read are compared with it.
pub fn safe_spec(spec: &PartitionSpec) -> Result<PartitionSpec> {
    let mut json = serde_json::to_value(spec)?;
    if let Some(fields) = json.get_mut("fields") {
        sanitize_fields(fields);
    }
    Ok(serde_json::from_value(json)?)
}

/// Gives a manifest safe names in both places. Returns `None` if the file has them already, or is not a manifest.
pub fn repair_manifest(file: &[u8]) -> Option<Bytes> {
    let mut rest = file.strip_prefix(MAGIC)?;
    let Avro::Map(mut header) = from_avro_datum(&HEADER, &mut rest, None).ok()? else {
        return None;
    };
    let mut spec = header_json(&header, "partition-spec")?;
    let mut schema = header_json(&header, "avro.schema")?;
    let data_file = field_type(&mut schema, |field| field["name"] == "data_file")?;
    let partition = field_type(data_file, |field| field["field-id"] == PARTITION_FIELD_ID)?.get_mut("fields")?;

    let has_spec_changed = sanitize_fields(&mut spec);
    let has_schema_changed = sanitize_fields(partition);
    if !has_spec_changed && !has_schema_changed {
        return None;
    }

    for (field, named) in partition.as_array_mut()?.iter_mut().zip(spec.as_array()?) {
        field.as_object_mut()?.insert("name".to_owned(), named["name"].clone());
    }
    header.insert("partition-spec".to_owned(), Avro::Bytes(spec.to_string().into_bytes()));
    header.insert("avro.schema".to_owned(), Avro::Bytes(schema.to_string().into_bytes()));
    Some([MAGIC, &to_avro_datum(&HEADER, Avro::Map(header)).ok()?, rest].concat().into())
}

fn header_json(header: &HashMap<String, Avro>, key: &str) -> Option<Value> {
    match header.get(key) {
        Some(Avro::Bytes(bytes)) => serde_json::from_slice(bytes).ok(),
        _ => None,
    }
}

/// Finds a field of an Avro record, and returns its type.
fn field_type(record: &mut Value, is_wanted: impl Fn(&Value) -> bool) -> Option<&mut Value> {
    record.get_mut("fields")?.as_array_mut()?.iter_mut().find(|field| is_wanted(field))?.get_mut("type")
}
