//! The text of an `_id`, which is the key of its row.
//!
//! **Invariant.** Two `_id`s that MongoDB tells apart have different texts, and each text reads back as a value that
//! MongoDB takes for the same. The snapshot stores its ranges as these texts, so they never change.

use std::collections::HashSet;

use mongodb::bson::oid::ObjectId;
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, Bson, RawBsonRef};
use pipeline_api::json::token;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Cause;
use super::json::{self, JsonMode};

pub const ID: &str = "_id";
const MAX_DEPTH: usize = 32;

/// Which BSON types a collection's `_id`s may have.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IdType {
    Any,
    String,
    Uuid,
    Integer,
}

impl IdType {
    pub fn write(self, id: RawBsonRef, out: &mut Vec<u8>) -> Result<(), Cause> {
        match (self, id) {
            (Self::Any, RawBsonRef::ObjectId(id)) => json::write_hex(id, out),
            (Self::Any, RawBsonRef::String(text)) if is_ambiguous(text) => token::string(text, out),
            (Self::Any | Self::String, RawBsonRef::String(text)) => out.extend_from_slice(text.as_bytes()),
            (Self::Any | Self::Integer, _) if let Some(number) = whole_number(id) => token::integer(number, out),
            (Self::Any, _) if !can_be_sent(id, 0) => return Err("the `_id` has a name twice, or over 32 levels"),
            (Self::Any, _) => json::write(id, JsonMode::Canonical, out)?,
            (Self::Uuid, _) if let Some(uuid) = as_uuid(id) => out.extend(uuid.to_string().bytes()),
            _ => return Err("the `_id` is not of the declared type. A STRING with no `id.type` takes any"),
        }
        Ok(())
    }

    pub fn to_text(self, id: RawBsonRef) -> Option<String> {
        let mut text = Vec::new();
        self.write(id, &mut text).ok()?;
        String::from_utf8(text).ok()
    }

    /// The reverse of [`Self::write`].
    pub fn parse(self, text: &str) -> Option<Bson> {
        match self {
            Self::Any if is_object_id(text) => ObjectId::parse_str(text).ok().map(Bson::ObjectId),
            Self::Any if is_ambiguous(text) => serde_json::from_str(text).ok(),
            Self::Any | Self::String => Some(text.into()),
            Self::Integer => text.parse().ok().map(Bson::Int64),
            Self::Uuid => {
                let bytes = Uuid::parse_str(text).ok()?.as_bytes().to_vec();
                Some(Binary { subtype: BinarySubtype::Uuid, bytes }.into())
            }
        }
    }
}

/// MongoDB takes 1 and 1.0 for one `_id`, and the shell has long written every number as a double.
pub fn whole_number(value: RawBsonRef) -> Option<i64> {
    match value {
        RawBsonRef::Int32(number) => Some(number.into()),
        RawBsonRef::Int64(number) => Some(number),
        RawBsonRef::Double(number) if number.fract() == 0.0 && number.abs() < i64::MAX as f64 => Some(number as i64),
        _ => None,
    }
}

pub fn as_uuid(value: RawBsonRef) -> Option<Uuid> {
    let binary = value.as_binary().filter(|binary| binary.subtype == BinarySubtype::Uuid)?;
    Uuid::from_slice(binary.bytes).ok()
}

/// Whether a value reads back from its text, and so can be the end of a range.
fn can_be_sent(value: RawBsonRef, depth: usize) -> bool {
    let mut names = HashSet::new();
    match value {
        _ if depth > MAX_DEPTH => false,
        RawBsonRef::Document(fields) => {
            fields.iter().flatten().all(|(name, value)| names.insert(name.as_str()) && can_be_sent(value, depth + 1))
        }
        RawBsonRef::Array(items) => items.into_iter().flatten().all(|item| can_be_sent(item, depth + 1)),
        _ => true,
    }
}

fn is_object_id(text: &str) -> bool {
    text.len() == 24 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether an `_id` of another type may have this text.
fn is_ambiguous(text: &str) -> bool {
    text.starts_with(['{', '"'])
        || is_object_id(text)
        || matches!(text, "true" | "false" | "null")
        || text.parse::<i64>().is_ok_and(|number| number.to_string() == text)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use mongodb::bson::{DateTime, RawDocumentBuf, Timestamp, bson, doc};

    use super::*;

    fn text_of(id: &Bson) -> String {
        let document = RawDocumentBuf::try_from(&doc! { ID: id }).unwrap();
        IdType::Any.to_text(document.get(ID).unwrap().unwrap()).unwrap()
    }

    #[test]
    fn ids_of_every_type_have_texts_of_their_own_that_read_back() {
        let mut ids = vec![
            Bson::ObjectId(ObjectId::parse_str("0123456789abcdef01234567").unwrap()),
            Bson::ObjectId(ObjectId::parse_str("123456789012345678901234").unwrap()),
            Bson::Int64(-7),
            Bson::Int64(i64::MAX),
            Bson::Double(0.5),
            Bson::Double(1e300),
            Bson::Double(f64::NEG_INFINITY),
            Bson::Decimal128("1.10".parse().unwrap()),
            Bson::Boolean(true),
            Bson::Null,
            Bson::MinKey,
            Bson::MaxKey,
            Bson::DateTime(DateTime::from_millis(-1)),
            Bson::Timestamp(Timestamp { time: u32::MAX, increment: 2 }),
            Binary { subtype: BinarySubtype::Uuid, bytes: vec![7; 16] }.into(),
            Binary { subtype: BinarySubtype::BinaryOld, bytes: vec![7; 16] }.into(),
            bson!({ "z": 1, "a": [2_i64, "x", { "b": 1.0 }] }),
            bson!({}),
            bson!(""),
            bson!("007"),
            bson!("é \" \0"),
        ];
        for _ in 0..2 {
            let lookalikes: Vec<Bson> =
                ids.iter().map(|id| text_of(id).into()).filter(|id| !ids.contains(id)).collect();
            ids.extend(lookalikes);
        }

        assert_eq!(ids.iter().map(text_of).collect::<BTreeSet<_>>().len(), ids.len());
        for id in ids {
            assert_eq!(IdType::Any.parse(&text_of(&id)), Some(id));
        }
    }
}
