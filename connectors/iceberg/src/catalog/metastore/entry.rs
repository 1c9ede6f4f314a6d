//! What a metastore's entry says about a table. Iceberg's readers go only by the metadata file that it points at. The
//! columns are for people and programs that browse the metastore.

use std::collections::{BTreeMap, HashSet};

use iceberg::spec::{PrimitiveType, TableMetadata, Type};

const TABLE_TYPE: &str = "table_type";
const METADATA_LOCATION: &str = "metadata_location";
const PREVIOUS_METADATA_LOCATION: &str = "previous_metadata_location";
/// Iceberg's Java library copies these from the metadata with each commit, so after one of ours they would mislead.
const COPIED_BY_JAVA: [&str; 6] = [
    "current-schema",
    "current-snapshot-id",
    "current-snapshot-summary",
    "current-snapshot-timestamp-ms",
    "default-partition-spec",
    "snapshot-count",
];

pub type Parameters = BTreeMap<String, String>;

pub struct Entry {
    pub metadata_location: String,
    /// The table's folder.
    pub folder: String,
    pub columns: Vec<Column>,
}

pub struct Column {
    /// The name is in lower case.
    pub name: String,
    /// The type as Hive writes it, such as `array<bigint>`.
    pub hive_type: String,
    pub field_id: i32,
    pub is_required: bool,
}

impl Entry {
    pub fn new(metadata: &TableMetadata, metadata_location: String) -> Self {
        let mut names = HashSet::new();
        let mut columns = Vec::new();
        for field in metadata.current_schema().as_struct().fields() {
            let name = field.name.to_lowercase();
            // A metastore refuses two columns whose names differ only in case.
            if names.insert(name.clone()) {
                let hive_type = hive_type(&field.field_type);
                columns.push(Column { name, hive_type, field_id: field.id, is_required: field.required });
            }
        }
        Self { metadata_location, folder: metadata.location().to_owned(), columns }
    }

    /// Turns the parameters that a table has into those that point at this entry's file. Other programs' stay.
    pub fn parameters(&self, mut parameters: Parameters) -> Parameters {
        parameters.retain(|name, _| !COPIED_BY_JAVA.contains(&name.as_str()));
        parameters.insert(TABLE_TYPE.to_owned(), "ICEBERG".to_owned());
        if let Some(previous) = parameters.insert(METADATA_LOCATION.to_owned(), self.metadata_location.clone()) {
            parameters.insert(PREVIOUS_METADATA_LOCATION.to_owned(), previous);
        }
        parameters
    }
}

pub fn is_iceberg(parameters: &Parameters) -> bool {
    parameters.get(TABLE_TYPE).is_some_and(|table_type| table_type.eq_ignore_ascii_case("iceberg"))
}

pub fn metadata_location(parameters: &Parameters) -> Option<&str> {
    parameters.get(METADATA_LOCATION).map(String::as_str)
}

/// A type that Hive lacks is shown as `string`.
fn hive_type(field_type: &Type) -> String {
    match field_type {
        Type::Primitive(primitive) => primitive_hive_type(primitive),
        Type::List(list) => format!("array<{}>", hive_type(&list.element_field.field_type)),
        _ => "string".to_owned(),
    }
}

fn primitive_hive_type(primitive: &PrimitiveType) -> String {
    let name = match primitive {
        PrimitiveType::Decimal { precision, scale } => return format!("decimal({precision},{scale})"),
        PrimitiveType::Boolean => "boolean",
        PrimitiveType::Int => "int",
        PrimitiveType::Long => "bigint",
        PrimitiveType::Float => "float",
        PrimitiveType::Double => "double",
        PrimitiveType::Date => "date",
        PrimitiveType::Timestamp
        | PrimitiveType::Timestamptz
        | PrimitiveType::TimestampNs
        | PrimitiveType::TimestamptzNs => "timestamp",
        PrimitiveType::Binary | PrimitiveType::Fixed(_) => "binary",
        PrimitiveType::String | PrimitiveType::Time | PrimitiveType::Uuid => "string",
    };
    name.to_owned()
}
