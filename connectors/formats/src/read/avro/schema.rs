//! A writer's schema, with every reference to a named type resolved.

use serde_json::{Map, Value};

use super::columns;
use super::transcoder::{AvroField, NamedTypes, Transcoder};
use crate::read::shape::RowShape;

#[derive(Debug)]
pub struct AvroSchema {
    root: Value,
    named_types: NamedTypes,
    is_envelope: bool,
    shape: RowShape,
}

impl AvroSchema {
    /// `texts` are the schemas that it refers to, each after its own references, and then the schema itself. Returns
    /// `None` if one is not JSON. Any other fault shows when a record is read.
    pub fn parse<'a>(texts: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut root = Value::Null;
        let mut named_types = NamedTypes::new();
        for text in texts {
            root = serde_json::from_str(text).ok()?;
            resolve_names(&mut root, "", &mut named_types);
        }

        let field = |name: &str| root["fields"].as_array()?.iter().find(|field| field["name"] == name);
        let after = field("op").and(field("after"));
        let shape = columns::row_shape(after.map_or(&root, |field| &field["type"]), &named_types);
        Some(Self { is_envelope: after.is_some(), root, named_types, shape })
    }

    /// Whether its records are Debezium's changes, and not rows.
    pub(crate) fn is_envelope(&self) -> bool {
        self.is_envelope
    }

    pub(crate) fn is_of_connect(&self) -> bool {
        self.root["connect.name"].as_str().is_some_and(|name| name.ends_with(".Key"))
    }

    pub(crate) fn shape(&self) -> &RowShape {
        &self.shape
    }

    /// Gives any record as JSON. Returns `None` if it does not fit the schema.
    pub fn to_json(&self, record: &[u8]) -> Option<Vec<u8>> {
        Transcoder::record_to_json(&self.root, &self.named_types, record)
    }

    /// Gives `before` and `after`, if the record starts with those two as Debezium's envelope does.
    pub fn envelope_rows(&self, record: &[u8]) -> Option<[AvroField; 2]> {
        let field = |index: usize, name: &str, bytes: &[u8]| {
            let field = self.root["fields"].get(index).filter(|field| field["name"] == name)?;
            Transcoder::first_value(&field["type"], &self.named_types, bytes)
        };
        let before = field(0, "before", record)?;
        let after = field(1, "after", &record[before.encoded_bytes..])?;
        Some([before, after])
    }
}

/// The name of a record, an enum or a fixed type.
struct TypeName {
    namespace: String,
    /// The namespace, a dot and the short name. It starts with the dot if the namespace is empty.
    full: String,
}

impl TypeName {
    /// Returns `None` if the object defines no named type.
    fn of_definition(object: &Map<String, Value>, enclosing_namespace: &str) -> Option<Self> {
        let text = |key: &str| object.get(key).and_then(Value::as_str);
        if !matches!(text("type"), Some("record" | "enum" | "fixed")) {
            return None;
        }
        let name = text("name")?;
        let default_namespace = text("namespace").unwrap_or(enclosing_namespace);
        let (namespace, short_name) = name.rsplit_once('.').unwrap_or((default_namespace, name));
        Some(Self { namespace: namespace.to_owned(), full: format!("{namespace}.{short_name}") })
    }
}

/// Collects the named types, and gives each reference its full name. `namespace` is that of the enclosing type.
fn resolve_names(schema: &mut Value, namespace: &str, named_types: &mut NamedTypes) {
    match schema {
        Value::String(name) => resolve_reference(name, namespace, named_types),
        Value::Array(items) => {
            for item in items {
                resolve_names(item, namespace, named_types);
            }
        }
        Value::Object(object) => resolve_object(object, namespace, named_types),
        _ => {}
    }
}

fn resolve_reference(name: &mut String, namespace: &str, named_types: &NamedTypes) {
    if name.contains('.') {
        return;
    }
    // Java also finds a type that has no namespace from within one.
    let candidates = [format!("{namespace}.{name}"), format!(".{name}")];
    if let Some(full_name) = candidates.into_iter().find(|candidate| named_types.contains_key(candidate)) {
        *name = full_name;
    }
}

fn resolve_object(object: &mut Map<String, Value>, namespace: &str, named_types: &mut NamedTypes) {
    let Some(name) = TypeName::of_definition(object, namespace) else {
        return resolve_within(object, &["type", "fields", "items", "values"], namespace, named_types);
    };
    // The type is registered before its fields are resolved, since they may refer to it.
    named_types.insert(name.full.clone(), Value::Null);
    resolve_within(object, &["fields", "items", "values"], &name.namespace, named_types);
    named_types.insert(name.full, Value::Object(object.clone()));
}

fn resolve_within(object: &mut Map<String, Value>, keys: &[&str], namespace: &str, named_types: &mut NamedTypes) {
    for key in keys {
        if let Some(inner) = object.get_mut(*key) {
            resolve_names(inner, namespace, named_types);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_give_json_or_nothing() {
        let schema = r#"{"type":"record","name":"r","fields":[{"name":"next","type":["null","r"]},
            {"name":"at","type":{"type":"long","logicalType":"timestamp-micros"}},{"name":"t","type":{"type":"long","logicalType":"time-micros"}},
            {"name":"d","type":{"type":"array","items":{"type":"bytes","logicalType":"decimal","scale":2}}}]}"#;
        let schema = AvroSchema::parse([schema]).unwrap();
        let read = schema.to_json(&[0, 2, 0, 2, 2, 0xfb, 0]).unwrap();
        assert_eq!(
            String::from_utf8(read).unwrap(),
            r#"{"next":null,"at":"1970-01-01 00:00:00.000001","t":"00:00:00","d":["-0.05"]}"#
        );
        let extreme = [&[0xff; 9][..], &[1]].concat();
        for bytes in [vec![2; 500], vec![0xff; 50], vec![], [&[0][..], &extreme, &extreme, &[0]].concat()] {
            assert!(schema.to_json(&bytes).is_none_or(|json| serde_json::from_slice::<Value>(&json).is_ok()));
        }
    }
}
