//! Suggests columns for a sample of a collection, for `init`. They must read every document of the sample whole.

use mongodb::bson::{RawBsonRef, RawDocument};
use pipeline_api::number::parse_scaled;
use pipeline_api::{ColumnType, RowField};

use super::id::{ID, as_uuid, whole_number};
use super::value::timestamp_micros;

/// A document with more names than this has data in its names, and stays JSON.
const MOST_FIELDS: usize = 200;
/// A DOUBLE holds every whole number up to this one.
const MAX_EXACT_INTEGER: u64 = 1 << 53;
const DECIMAL_SCALE: u8 = 9;

#[derive(Default)]
pub struct Inference {
    document: Guess,
    ids: Option<IdKind>,
}

#[derive(Clone, Copy, PartialEq)]
enum IdKind {
    Integer,
    String,
    Uuid,
    Any,
}

impl Inference {
    pub fn add(&mut self, document: &RawDocument) {
        self.document.add(RawBsonRef::Document(document), 0);
        let kind = match document.get(ID) {
            Ok(Some(RawBsonRef::String(_))) => IdKind::String,
            Ok(Some(id)) if whole_number(id).is_some() => IdKind::Integer,
            Ok(Some(id)) if as_uuid(id).is_some() => IdKind::Uuid,
            _ => IdKind::Any,
        };
        self.ids = Some(if self.ids.is_none_or(|earlier| earlier == kind) { kind } else { IdKind::Any });
    }

    /// The keys of a block of `tables`, with their values. There are none if the default columns suit best.
    pub fn options(&self) -> Vec<(&'static str, String)> {
        let Guess::Row(fields) = &self.document else { return Vec::new() };
        let id_type = if self.ids == Some(IdKind::Integer) { ColumnType::Int64 } else { ColumnType::Text };
        let declare = |(name, guess): &(String, Guess)| {
            RowField::new(name, if name == ID { id_type.clone() } else { guess.ty() }).to_string()
        };
        let mut options = vec![("columns", Vec::from_iter(fields.iter().map(declare)).join(", "))];
        match self.ids {
            Some(IdKind::String) => options.push(("id.type", "string".to_owned())),
            Some(IdKind::Uuid) => options.push(("id.type", "uuid".to_owned())),
            _ => {}
        }
        options
    }
}

/// What the values of one field have been so far.
#[derive(Default)]
enum Guess {
    /// They have all been NULL.
    #[default]
    Unknown,
    Integer {
        fits_double: bool,
    },
    Scalar(ColumnType),
    Array(Box<Guess>),
    Row(Vec<(String, Guess)>),
    /// Only JSON holds them all.
    Mixed,
}

impl Guess {
    fn add(&mut self, value: RawBsonRef, depth: usize) {
        if matches!(value, RawBsonRef::Null | RawBsonRef::Undefined) {
            return;
        }
        let earlier = std::mem::take(self);
        *self = match (earlier, value) {
            (_, RawBsonRef::Document(_) | RawBsonRef::Array(_)) if depth > ColumnType::MAX_DEPTH => Self::Mixed,
            (Self::Unknown, RawBsonRef::Document(document)) => Self::row(Vec::new(), document, depth),
            (Self::Row(fields), RawBsonRef::Document(document)) => Self::row(fields, document, depth),
            (earlier @ (Self::Unknown | Self::Array(_)), RawBsonRef::Array(items)) => {
                let mut element = if let Self::Array(element) = earlier { element } else { Box::default() };
                items.into_iter().flatten().for_each(|item| element.add(item, depth + 1));
                Self::Array(element)
            }
            (Self::Unknown, scalar) => Self::of_scalar(scalar),
            (earlier, scalar) => earlier.and(Self::of_scalar(scalar)),
        };
    }

    fn row(mut fields: Vec<(String, Self)>, document: &RawDocument, depth: usize) -> Self {
        for field in document {
            let Ok((name, value)) = field else { return Self::Mixed };
            let name = name.as_str();
            let index = match fields.iter().position(|(own, _)| own == name) {
                Some(index) => index,
                None => {
                    // Expressions and most sinks cannot tell such names apart.
                    let is_taken = fields.iter().any(|(own, _)| own.to_lowercase() == name.to_lowercase());
                    if is_taken || name.is_empty() || fields.len() == MOST_FIELDS {
                        return Self::Mixed;
                    }
                    fields.push((name.to_owned(), Self::Unknown));
                    fields.len() - 1
                }
            };
            fields[index].1.add(value, depth + 1);
        }
        Self::Row(fields)
    }

    fn of_scalar(value: RawBsonRef) -> Self {
        Self::Scalar(match value {
            RawBsonRef::Int32(_) => return Self::Integer { fits_double: true },
            RawBsonRef::Int64(number) => {
                return Self::Integer { fits_double: number.unsigned_abs() <= MAX_EXACT_INTEGER };
            }
            RawBsonRef::Double(_) => ColumnType::Float64,
            RawBsonRef::Decimal128(number) => match parse_scaled(&number.to_string(), DECIMAL_SCALE) {
                Some(scaled) if scaled.is_exact => ColumnType::Decimal { precision: 38, scale: DECIMAL_SCALE },
                _ => ColumnType::Text,
            },
            RawBsonRef::Boolean(_) => ColumnType::Boolean,
            RawBsonRef::DateTime(time) if timestamp_micros(time).is_some() => ColumnType::TimestampTz,
            RawBsonRef::String(_) | RawBsonRef::ObjectId(_) => ColumnType::Text,
            RawBsonRef::Binary(_) if as_uuid(value).is_some() => ColumnType::Text,
            RawBsonRef::Binary(_) => ColumnType::Bytes,
            _ => return Self::Mixed,
        })
    }

    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Integer { fits_double: first }, Self::Integer { fits_double: second }) => {
                Self::Integer { fits_double: first && second }
            }
            (Self::Integer { fits_double }, Self::Scalar(ty)) | (Self::Scalar(ty), Self::Integer { fits_double })
                if ty.is_number() && (fits_double || !ty.is_float()) =>
            {
                Self::Scalar(ty)
            }
            (Self::Scalar(first), Self::Scalar(second)) if first == second => Self::Scalar(first),
            _ => Self::Mixed,
        }
    }

    fn ty(&self) -> ColumnType {
        match self {
            Self::Integer { .. } => ColumnType::Int64,
            Self::Scalar(ty) => ty.clone(),
            Self::Array(element) => ColumnType::array(element.ty()),
            Self::Row(fields) if !fields.is_empty() => {
                ColumnType::Row(fields.iter().map(|(name, guess)| RowField::new(name, guess.ty())).collect())
            }
            Self::Unknown | Self::Row(_) | Self::Mixed => ColumnType::Json,
        }
    }
}
