//! The schema that a binary record was written with.

use super::avro::AvroSchema;
use super::protobuf::ProtobufSchema;
use super::shape::RowShape;
use super::value::Cause;

/// A schema as a registry has it.
#[derive(Clone)]
pub struct SchemaText {
    /// The name by which another schema refers to it.
    pub name: String,
    pub text: String,
}

#[derive(Debug)]
pub enum WriterSchema {
    Avro(AvroSchema),
    Protobuf(ProtobufSchema),
}

impl From<ProtobufSchema> for WriterSchema {
    fn from(schema: ProtobufSchema) -> Self {
        Self::Protobuf(schema)
    }
}

impl WriterSchema {
    /// Splits a record in Confluent's framing into its schema's id and the rest.
    pub fn split_frame(record: &[u8]) -> Option<(u32, &[u8])> {
        let ([0, id @ ..], rest) = record.split_first_chunk::<5>()? else { return None };
        Some((u32::from_be_bytes(*id), rest))
    }

    pub fn as_avro(&self) -> Option<&AvroSchema> {
        if let Self::Avro(schema) = self { Some(schema) } else { None }
    }

    pub(crate) fn shape(&self) -> &RowShape {
        match self {
            Self::Avro(schema) => schema.shape(),
            Self::Protobuf(schema) => schema.shape(),
        }
    }

    /// Whether its records are Debezium's changes, and not rows.
    pub(crate) fn is_envelope(&self) -> bool {
        matches!(self, Self::Avro(schema) if schema.is_envelope())
    }

    /// Whether it is that of a key which Kafka Connect's converter has written.
    pub(crate) fn is_of_debezium(&self) -> bool {
        matches!(self, Self::Avro(schema) if schema.is_of_connect())
    }

    /// Takes a whole record, with its framing.
    pub fn to_json(&self, record: &[u8]) -> Result<String, Cause> {
        let json = match self {
            Self::Avro(schema) => Self::split_frame(record)
                .and_then(|(_, body)| schema.to_json(body))
                .ok_or("the record does not fit its Avro schema, has over 64 levels, or expands to over 64 MiB")?,
            Self::Protobuf(schema) => schema.to_json(record)?,
        };
        String::from_utf8(json).map_err(|_| "the record is not UTF-8")
    }
}
