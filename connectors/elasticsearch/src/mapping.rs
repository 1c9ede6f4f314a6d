//! The fields that an index needs for a table's columns, and how they follow a change of those.

use std::collections::BTreeMap;

use pipeline_api::{Column, ColumnType, TableSchema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub type Properties = Map<String, Value>;

/// The names that a document's top level cannot have.
const RESERVED: &[&str] = &[
    "_id",
    "_index",
    "_source",
    "_routing",
    "_version",
    "_seq_no",
    "_primary_term",
    "_field_names",
    "_ignored",
    "_doc_count",
    "_data_stream_timestamp",
    "_nested_path",
    "_tier",
    "_feature",
];

/// Why no field can have this column's name or that of one of its parts, if that is so.
pub fn check_names(column: &Column) -> Option<String> {
    fn check(name: &str, ty: &ColumnType) -> Option<String> {
        if name.contains('.') || name.trim().is_empty() {
            return Some(format!("`{name}` is blank, or has a dot, which would make it a path"));
        }
        match ty {
            ColumnType::Array(element) => check(name, element),
            ColumnType::Row(fields) => fields.iter().find_map(|field| check(&field.name, &field.ty)),
            _ => None,
        }
    }
    if RESERVED.contains(&column.name.as_str()) {
        Some(format!("`{}` is a field of the server's own", column.name))
    } else {
        check(&column.name, &column.ty)
    }
}

fn field(ty: &ColumnType, is_key: bool) -> Value {
    let named = |name: &str| json!({"type": name});
    match ty {
        ColumnType::Boolean => named("boolean"),
        ColumnType::Int16 | ColumnType::Int32 | ColumnType::Int64 => named("long"),
        ColumnType::Float32 | ColumnType::Float64 | ColumnType::Decimal { .. } => named("double"),
        ColumnType::Text if !is_key => {
            json!({"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 256}}})
        }
        ColumnType::Text | ColumnType::Time => named("keyword"),
        ColumnType::Bytes => named("binary"),
        ColumnType::Date | ColumnType::Timestamp | ColumnType::TimestampTz => named("date"),
        // Each new key in these would add a field, until the index refuses every document that has one.
        ColumnType::Json | ColumnType::Map { .. } => json!({"type": "object", "enabled": false}),
        ColumnType::Array(element) => field(element, false),
        ColumnType::Row(fields) => {
            json!({"properties": Properties::from_iter(fields.iter().map(|own| (own.name.clone(), field(&own.ty, false))))})
        }
    }
}

pub fn properties(schema: &TableSchema) -> Properties {
    let columns = schema.columns.iter().enumerate();
    columns.map(|(index, column)| (column.name.clone(), field(&column.ty, schema.key.contains(&index)))).collect()
}

/// Whether a document with a value of the first type is right, as it is, for the second.
pub fn can_retype(from: &ColumnType, to: &ColumnType) -> bool {
    match (from, to) {
        (ColumnType::Array(from), ColumnType::Array(to))
        | (ColumnType::Map { value: from, .. }, ColumnType::Map { value: to, .. }) => can_retype(from, to),
        (ColumnType::Row(old), ColumnType::Row(new)) => {
            old.iter().all(|old| new.iter().any(|new| new.name == old.name && can_retype(&old.ty, &new.ty)))
        }
        (ColumnType::Decimal { .. }, ColumnType::Decimal { .. }) => true,
        _ => from == to || (from.is_integer() && to.is_integer()),
    }
}

/// The wanted fields that a mapping lacks. It gets none where its owner has said how new fields are to be treated.
pub fn missing(mapping: &Value, wanted: &Properties) -> Properties {
    let is_dynamic = mapping.get("dynamic").is_none_or(|dynamic| dynamic == true || dynamic == "true");
    if !is_dynamic || mapping.get("dynamic_templates").is_some() || mapping.get("enabled") == Some(&json!(false)) {
        return Properties::new();
    }
    let mut missing_fields = Properties::new();
    for (name, field) in wanted {
        let own = &mapping["properties"][name];
        let is_object = own["type"].is_null() || own["type"] == "object" || own["type"] == "nested";
        if own.is_null() {
            missing_fields.insert(name.clone(), field.clone());
        } else if let Some(inner) = field["properties"].as_object().filter(|_| is_object) {
            let inner = missing(own, inner);
            if !inner.is_empty() {
                missing_fields.insert(
                    name.clone(),
                    json!({"type": own["type"].as_str().unwrap_or("object"), "properties": inner}),
                );
            }
        }
    }
    missing_fields
}

/// How the documents and the mapping of an index must change for new columns. A journal stores this.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Edits {
    pub dropped: Vec<String>,
    /// Each has its old and its new name.
    pub renamed: Vec<(String, String)>,
    /// Each has its old name, and the field that its old type called for.
    retyped: Vec<(String, Value)>,
}

impl Edits {
    pub fn between(old: &TableSchema, new: &TableSchema) -> Self {
        let mut edits = Self::default();
        let mut old_fields = properties(old);
        for column in &old.columns {
            let Some(now) = new.columns.iter().find(|now| now.id == column.id) else {
                edits.dropped.push(column.name.clone());
                continue;
            };
            if now.name != column.name {
                edits.renamed.push((column.name.clone(), now.name.clone()));
            }
            if !can_retype(&column.ty, &now.ty) {
                edits.retyped.push((column.name.clone(), old_fields.remove(&column.name).unwrap_or_default()));
            }
        }
        edits
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Moves the members of a document, or the fields of a mapping.
    pub fn apply<T>(&self, members: &mut BTreeMap<String, T>) {
        for name in &self.dropped {
            members.remove(name);
        }
        let moved =
            Vec::from_iter(self.renamed.iter().filter_map(|(old, new)| Some((new.clone(), members.remove(old)?))));
        members.extend(moved);
    }

    /// The mapping of an index that takes another's place. A field that the user has given another type keeps it.
    pub fn carry_over(&self, mut mapping: Value, wanted: &Properties) -> Value {
        let mut fields: BTreeMap<String, Value> =
            serde_json::from_value(mapping["properties"].take()).unwrap_or_default();
        for (name, former) in &self.retyped {
            if fields.get(name).is_some_and(|own| own["type"] == former["type"]) {
                fields.remove(name);
            }
        }
        self.apply(&mut fields);
        mapping["properties"] = json!(fields);
        for (name, field) in missing(&mapping, wanted) {
            if mapping["properties"][&name].is_null() {
                mapping["properties"][&name] = field;
            }
        }
        mapping
    }
}

/// Whether each row keeps the id that it has had.
pub fn keeps_ids(old: &TableSchema, new: &TableSchema) -> bool {
    let has_same_text =
        |(old, new): (&Column, &Column)| old.ty == new.ty || (old.ty.is_integer() && new.ty.is_integer());
    old.key_ids() == new.key_ids() && old.key_columns().zip(new.key_columns()).all(has_same_text)
}
