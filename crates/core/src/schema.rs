//! Tables: their ids, their columns and the columns' types.

use std::fmt;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit};
use serde::{Deserialize, Serialize};

use crate::{LogicalType, TypeHint};

/// A table's name as a list of parts, such as `public` and `orders`. A part may itself hold dots.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableId(Vec<String>);

impl TableId {
    pub fn new<S: Into<String>>(parts: impl IntoIterator<Item = S>) -> Self {
        Self(parts.into_iter().map(Into::into).collect())
    }

    /// Reads one to three names with dots between them.
    pub fn parse(text: &str) -> Option<Self> {
        let id = Self::new(text.split('.').map(str::trim));
        (id.0.len() <= 3 && !id.0.iter().any(String::is_empty)).then_some(id)
    }

    pub fn parts(&self) -> &[String] {
        &self.0
    }

    /// The last part.
    pub fn name(&self) -> &str {
        self.0.last().map_or("", String::as_str)
    }

    /// Every part but the last.
    pub fn namespace(&self) -> &[String] {
        self.0.split_last().map_or(&[], |(_, namespace)| namespace)
    }
}

impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.join("."))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    Boolean,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Text,
    Bytes,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    /// Any JSON value, as its text without white space between its tokens.
    Json,
    /// [`crate::special::array_parts`] says how Arrow holds one.
    Array(Box<ColumnType>),
    /// Keys are never NULL, nested or JSON, and no key comes twice in one value.
    Map {
        key: Box<ColumnType>,
        value: Box<ColumnType>,
    },
    /// It has at least one field.
    Row(Vec<RowField>),
}

/// A field of a ROW. It is known by its name, and may always be NULL.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowField {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: ColumnType,
}

impl RowField {
    pub fn new(name: &str, ty: ColumnType) -> Self {
        Self { name: name.to_owned(), ty }
    }
}

impl ColumnType {
    /// How many levels of ROW, MAP and ARRAY a type may have.
    pub const MAX_DEPTH: usize = 16;

    pub fn array(element: Self) -> Self {
        Self::Array(Box::new(element))
    }

    pub fn map(key: Self, value: Self) -> Self {
        Self::Map { key: Box::new(key), value: Box::new(value) }
    }

    pub fn arrow(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int16 => DataType::Int16,
            Self::Int32 => DataType::Int32,
            Self::Int64 => DataType::Int64,
            Self::Float32 => DataType::Float32,
            Self::Float64 => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
            Self::Text | Self::Json => DataType::Utf8,
            Self::Bytes => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            Self::Array(element) => {
                let items = Field::new("items", DataType::new_list(element.arrow(), true), true);
                DataType::Struct([items, Field::new("spelling", DataType::Utf8, true)].into_iter().collect())
            }
            Self::Map { key, value } => {
                let parts = vec![Field::new("key", key.arrow(), false), Field::new("value", value.arrow(), true)];
                DataType::Map(Arc::new(Field::new_struct("entries", parts, false)), false)
            }
            Self::Row(fields) => {
                DataType::Struct(fields.iter().map(|field| Field::new(&field.name, field.ty.arrow(), true)).collect())
            }
        }
    }

    /// Whether its values have parts, which is so for JSON too.
    pub fn is_nested(&self) -> bool {
        matches!(self, Self::Json | Self::Array(_) | Self::Map { .. } | Self::Row(_))
    }

    /// How many levels of ROW, MAP and ARRAY it has.
    pub fn depth(&self) -> usize {
        match self {
            Self::Array(inner) | Self::Map { value: inner, .. } => 1 + inner.depth(),
            Self::Row(fields) => 1 + fields.iter().map(|field| field.ty.depth()).max().unwrap_or(0),
            _ => 0,
        }
    }

    pub fn is_integer(&self) -> bool {
        matches!(self, Self::Int16 | Self::Int32 | Self::Int64)
    }

    pub fn is_float(&self) -> bool {
        matches!(self, Self::Float32 | Self::Float64)
    }

    pub fn is_number(&self) -> bool {
        self.is_float() || self.digits().is_some()
    }

    /// How many digits an exact number can have before and after its point.
    pub fn digits(&self) -> Option<(u8, u8)> {
        match *self {
            Self::Int16 => Some((5, 0)),
            Self::Int32 => Some((10, 0)),
            Self::Int64 => Some((19, 0)),
            Self::Decimal { precision, scale } => Some((precision.saturating_sub(scale), scale)),
            _ => None,
        }
    }

    /// The type of the same family that holds the values of both, as nearly as any does.
    pub fn widened(&self, other: &Self) -> Option<Self> {
        use ColumnType::{Date, Float32, Float64, Int16, Timestamp, TimestampTz};
        Some(match (self, other) {
            (a, b) if a == b => a.clone(),
            (a, b) if a.is_integer() && b.is_integer() => std::cmp::max_by_key(a, b, |ty| ty.digits()).clone(),
            (Int16, Float32) | (Float32, Int16) => Float32,
            (a, b) if a.is_number() && b.is_number() && (a.is_float() || b.is_float()) => Float64,
            (Date | Timestamp, TimestampTz) | (TimestampTz, Date | Timestamp) => TimestampTz,
            (Date, Timestamp) | (Timestamp, Date) => Timestamp,
            (Self::Array(a), Self::Array(b)) if a.is_nested() => Self::array(a.widened(b)?),
            (Self::Map { key, value }, Self::Map { key: other_key, value: other_value }) if key == other_key => {
                Self::map((**key).clone(), value.widened(other_value)?)
            }
            (Self::Row(fields), Self::Row(others)) => {
                let mut fields = fields.clone();
                for other in others {
                    match fields.iter_mut().find(|field| field.name == other.name) {
                        Some(field) => field.ty = field.ty.widened(&other.ty)?,
                        None => fields.push(other.clone()),
                    }
                }
                Self::Row(fields)
            }
            (a, b) => {
                let (a_whole, a_scale) = a.digits()?;
                let (b_whole, b_scale) = b.digits()?;
                let whole = a_whole.max(b_whole);
                let scale = a_scale.max(b_scale).min(38 - whole);
                Self::Decimal { precision: whole + scale, scale }
            }
        })
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Boolean => "BOOLEAN",
            Self::Int16 => "SMALLINT",
            Self::Int32 => "INT",
            Self::Int64 => "BIGINT",
            Self::Float32 => "FLOAT",
            Self::Float64 => "DOUBLE",
            Self::Decimal { precision, scale } => return write!(f, "DECIMAL({precision}, {scale})"),
            Self::Text => "STRING",
            Self::Bytes => "BYTES",
            Self::Date => "DATE",
            Self::Time => "TIME",
            Self::Timestamp => "TIMESTAMP",
            Self::TimestampTz => "TIMESTAMP_LTZ",
            Self::Json => "JSON",
            Self::Array(element) => return write!(f, "ARRAY<{element}>"),
            Self::Map { key, value } => return write!(f, "MAP<{key}, {value}>"),
            Self::Row(fields) => {
                let fields: Vec<String> = fields.iter().map(RowField::to_string).collect();
                return write!(f, "ROW<{}>", fields.join(", "));
            }
        })
    }
}

/// Writes the field as `columns` would declare it.
impl fmt::Display for RowField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = self.name.starts_with(|first: char| first.is_alphabetic() || first == '_')
            && self.name.chars().all(|character| character.is_alphanumeric() || character == '_');
        if is_plain {
            write!(f, "{} {}", self.name, self.ty)
        } else {
            write!(f, "`{}` {}", self.name.replace('`', "``"), self.ty)
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// The id stays through a rename, and is never given to another column of the table.
    pub id: u32,
    pub name: String,
    #[serde(rename = "type")]
    pub ty: ColumnType,
    pub nullable: bool,
    /// The source has dropped it and a sink keeps it: old rows have values there, and every new one has NULL.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_leftover: bool,
    /// The source cannot tell whether it is new, or an earlier column under another name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_untraced: bool,
    #[serde(skip)]
    pub hint: TypeHint,
}

impl Column {
    /// A source's ids lie below this, and those of the columns that a plan makes from it on.
    pub const FIRST_DERIVED_ID: u32 = 1 << 30;

    /// An id from `first` on that none of `others` has, and that an edit of the list around it does not change.
    pub fn id_by_name(first: u32, name: &str, others: &[Self]) -> u32 {
        let start = first + (crc32fast::hash(name.as_bytes()) >> 3);
        (start..).find(|id| others.iter().all(|other| other.id != *id)).unwrap_or(start)
    }

    pub fn new(id: u32, name: &str, ty: ColumnType, nullable: bool) -> Self {
        Self {
            id,
            name: name.to_owned(),
            ty,
            nullable,
            is_leftover: false,
            is_untraced: false,
            hint: TypeHint::default(),
        }
    }

    /// How the source compares the column's text, if not byte by byte.
    pub fn comparison(&self) -> Option<&LogicalType> {
        self.hint.0.as_deref().filter(|logical_type| logical_type.affects_comparisons() && self.ty == ColumnType::Text)
    }

    pub fn with_comparison(self, comparison: Option<&LogicalType>) -> Self {
        Self { hint: TypeHint(comparison.cloned().map(Arc::new)), ..self }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSchema {
    pub id: TableId,
    pub columns: Vec<Column>,
    /// The indexes of the key's columns, in the key's order. It is empty for a table with no key.
    pub key: Vec<usize>,
}

impl TableSchema {
    /// Every field is nullable, because an old row may hold its key alone.
    pub fn arrow(&self) -> SchemaRef {
        let fields = self.columns.iter().map(|column| Field::new(&column.name, column.ty.arrow(), true));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// The schema with these hints, of which there is one for each column.
    pub fn with_logical_types(self: &Arc<Self>, logical_types: Vec<Option<LogicalType>>) -> Arc<Self> {
        let has_hints = self.columns.iter().any(|column| column.hint.0.is_some());
        if !has_hints && logical_types.iter().all(Option::is_none) {
            return self.clone();
        }

        let mut schema = (**self).clone();
        for (column, logical_type) in schema.columns.iter_mut().zip(logical_types) {
            column.hint = TypeHint(logical_type.map(Arc::new));
        }
        Arc::new(schema)
    }

    /// Marks the columns that `earlier` lacks as untraced. This is for a table that has not been followed since then, so
    /// that nothing tells what its new columns were called meanwhile.
    pub fn with_untraced_additions(&self, earlier: &Self) -> Arc<Self> {
        let mut schema = self.clone();
        for column in &mut schema.columns {
            column.is_untraced |= earlier.columns.iter().all(|known| known.id != column.id);
        }
        Arc::new(schema)
    }

    pub fn position(&self, column: &str) -> Option<usize> {
        self.columns.iter().position(|found| found.name == column)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|column| column.name.as_str())
    }

    pub fn key_ids(&self) -> Vec<u32> {
        self.key_columns().map(|column| column.id).collect()
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &Column> {
        self.key.iter().map(|&index| &self.columns[index])
    }
}
