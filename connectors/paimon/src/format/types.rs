//! Paimon's types, beside ours and beside those of its Parquet files.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::{DataType as ArrowType, Field as ArrowField, TimeUnit};
use pipeline_api::nested::FIELD_ID;
use pipeline_api::{ColumnType, RowField};
use pipeline_tables::values::TableFormat;
use serde::{Deserialize, Serialize};

/// Paimon stores a TIME in milliseconds, whatever its precision.
pub const PAIMON: TableFormat = TableFormat { name: "Paimon", time_unit: 1000 };

const NOT_NULL: &str = " NOT NULL";
const NAMES: &[(&str, ColumnType)] = &[
    ("BOOLEAN", ColumnType::Boolean),
    ("SMALLINT", ColumnType::Int16),
    ("INT", ColumnType::Int32),
    ("BIGINT", ColumnType::Int64),
    ("FLOAT", ColumnType::Float32),
    ("DOUBLE", ColumnType::Float64),
    ("STRING", ColumnType::Text),
    ("STRING", ColumnType::Json),
    ("VARCHAR(2147483647)", ColumnType::Text),
    ("BYTES", ColumnType::Bytes),
    ("VARBINARY(2147483647)", ColumnType::Bytes),
    ("DATE", ColumnType::Date),
    ("TIME(3)", ColumnType::Time),
    ("TIMESTAMP(6)", ColumnType::Timestamp),
    ("TIMESTAMP(6) WITH LOCAL TIME ZONE", ColumnType::TimestampTz),
];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub id: i32,
    pub name: String,
    #[serde(rename = "type")]
    pub ty: DataType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    #[serde(default, rename = "defaultValue", skip_serializing_if = "Option::is_none")]
    pub default_value: Option<String>,
}

/// Each has a name such as `INT NOT NULL` or `ARRAY`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum DataType {
    Plain(String),
    Row {
        r#type: String,
        fields: Vec<Field>,
    },
    Map {
        r#type: String,
        key: Box<DataType>,
        value: Box<DataType>,
    },
    /// A MULTISET and a VECTOR have this form too. The latter has its length in `rest`.
    Array {
        r#type: String,
        element: Box<DataType>,
        #[serde(flatten)]
        rest: serde_json::Map<String, serde_json::Value>,
    },
}

/// Gives out the ids of new fields.
pub struct FieldIds {
    pub highest: i32,
}

impl Field {
    pub fn new(name: &str, ty: &ColumnType, ids: &mut FieldIds) -> Self {
        ids.highest += 1;
        let id = ids.highest;
        Self { id, name: name.to_owned(), ty: DataType::new(ty, ids), description: None, default_value: None }
    }

    /// `None` for a type that we do not have.
    pub fn arrow(&self) -> Option<ArrowField> {
        Some(arrow_field(self.id, &self.name, self.ty.arrow()?))
    }
}

pub fn arrow_field(id: i32, name: &str, ty: ArrowType) -> ArrowField {
    ArrowField::new(name, ty, true).with_metadata(HashMap::from([(FIELD_ID.to_owned(), id.to_string())]))
}

impl DataType {
    pub fn new(ty: &ColumnType, ids: &mut FieldIds) -> Self {
        match ty {
            ColumnType::Decimal { .. } => Self::Plain(ty.to_string()),
            ColumnType::Array(element) => Self::array(Self::new(element, ids)),
            ColumnType::Map { key, value } => Self::map(Self::new(key, ids).with_nulls(false), Self::new(value, ids)),
            ColumnType::Row(fields) => {
                Self::row(fields.iter().map(|field| Field::new(&field.name, &field.ty, ids)).collect())
            }
            _ => Self::Plain(NAMES.iter().find(|(_, own)| own == ty).map_or("STRING", |(name, _)| name).to_owned()),
        }
    }

    fn array(element: Self) -> Self {
        Self::Array { r#type: "ARRAY".to_owned(), element: Box::new(element), rest: serde_json::Map::new() }
    }

    fn map(key: Self, value: Self) -> Self {
        Self::Map { r#type: "MAP".to_owned(), key: Box::new(key), value: Box::new(value) }
    }

    fn row(fields: Vec<Field>) -> Self {
        Self::Row { r#type: "ROW".to_owned(), fields }
    }

    fn full_name(&self) -> &str {
        let (Self::Plain(name)
        | Self::Row { r#type: name, .. }
        | Self::Map { r#type: name, .. }
        | Self::Array { r#type: name, .. }) = self;
        name
    }

    pub fn name(&self) -> &str {
        self.full_name().trim_end_matches(NOT_NULL)
    }

    pub fn with_nulls(mut self, is_nullable: bool) -> Self {
        let full_name = format!("{}{}", self.name(), if is_nullable { "" } else { NOT_NULL });
        let (Self::Plain(name)
        | Self::Row { r#type: name, .. }
        | Self::Map { r#type: name, .. }
        | Self::Array { r#type: name, .. }) = &mut self;
        *name = full_name;
        self
    }

    /// `None` for a type that we do not have, such as VARCHAR(10).
    pub fn column_type(&self) -> Option<ColumnType> {
        match self {
            Self::Plain(_) if self.name().starts_with("DECIMAL") => pipeline_api::parse_type(self.name()).ok(),
            Self::Plain(_) => NAMES.iter().find(|(name, _)| *name == self.name()).map(|(_, ty)| ty.clone()),
            Self::Array { element, .. } if self.name() == "ARRAY" => Some(ColumnType::array(element.column_type()?)),
            Self::Array { .. } => None,
            Self::Map { key, value, .. } => Some(ColumnType::map(key.column_type()?, value.column_type()?)),
            Self::Row { fields, .. } => {
                let fields = fields.iter().map(|field| Some(RowField::new(&field.name, field.ty.column_type()?)));
                fields.collect::<Option<_>>().map(ColumnType::Row)
            }
        }
    }

    /// The type that its values have in a data file.
    fn arrow(&self) -> Option<ArrowType> {
        Some(match self {
            Self::Plain(_) => match self.column_type()? {
                ColumnType::Time => ArrowType::Time32(TimeUnit::Millisecond),
                ty => ty.arrow(),
            },
            Self::Array { element, .. } => {
                ArrowType::List(Arc::new(ArrowField::new("element", element.arrow()?, true)))
            }
            Self::Map { key, value, .. } => {
                let parts =
                    vec![ArrowField::new("key", key.arrow()?, false), ArrowField::new("value", value.arrow()?, true)];
                ArrowType::Map(Arc::new(ArrowField::new_struct("key_value", parts, false)), false)
            }
            Self::Row { fields, .. } => ArrowType::Struct(fields.iter().map(Field::arrow).collect::<Option<_>>()?),
        })
    }

    /// The nullable type that holds `planned`, and that readers give the old values without loss. It is this one if
    /// that will do.
    pub fn evolved(&self, planned: &ColumnType, ids: &mut FieldIds) -> Option<Self> {
        match (self, planned) {
            (Self::Plain(_), _) => {
                let own = self.column_type()?;
                let planned = if *planned == ColumnType::Json { &ColumnType::Text } else { planned };
                if holds(&own, planned) {
                    Some(self.clone().with_nulls(true))
                } else {
                    holds(planned, &own).then(|| Self::new(planned, ids))
                }
            }
            (Self::Array { element, .. }, ColumnType::Array(planned)) if self.name() == "ARRAY" => {
                Some(Self::array(element.evolved(planned, ids)?))
            }
            (Self::Map { key, value, .. }, ColumnType::Map { key: planned_key, value: planned }) => {
                (key.column_type()? == **planned_key).then_some(())?;
                Some(Self::map((**key).clone(), value.evolved(planned, ids)?))
            }
            (Self::Row { fields, .. }, ColumnType::Row(planned)) => {
                let evolve = |planned: &RowField| match fields.iter().find(|field| field.name == planned.name) {
                    Some(field) => Some(Field { ty: field.ty.evolved(&planned.ty, ids)?, ..field.clone() }),
                    None => Some(Field::new(&planned.name, &planned.ty, ids)),
                };
                planned.iter().map(evolve).collect::<Option<_>>().map(Self::row)
            }
            _ => None,
        }
    }
}

/// Whether `wide` has every value of `narrow`, and Paimon's readers cast one to the other.
fn holds(wide: &ColumnType, narrow: &ColumnType) -> bool {
    match (wide.digits(), narrow.digits()) {
        (Some(wide_digits), Some(narrow_digits)) if narrow.is_integer() || !wide.is_integer() => {
            wide_digits.0 >= narrow_digits.0 && wide_digits.1 >= narrow_digits.1
        }
        _ => wide == narrow || (*wide == ColumnType::Float64 && *narrow == ColumnType::Float32),
    }
}

pub fn can_retype(from: &ColumnType, to: &ColumnType) -> bool {
    let ids = &mut FieldIds { highest: 0 };
    DataType::new(from, ids).evolved(to, ids).is_some()
}
