//! The columns that hold something about a record, and not a field of it.

use pipeline_api::json::token;
use pipeline_api::{ColumnType, Problem, did_you_mean, text};
use serde_json::value::RawValue;

use super::record::Record;
use super::spelling::write_bytes;
use super::value::Cause;

#[derive(Debug, Clone, PartialEq)]
pub enum Metadata {
    Key,
    Timestamp,
    Topic,
    Partition,
    Offset,
    Header(String),
}

impl Metadata {
    pub fn parse(name: &str, ty: &ColumnType) -> Result<Self, Problem> {
        let is_time = matches!(ty, ColumnType::Timestamp | ColumnType::TimestampTz | ColumnType::Int64);
        let (metadata, fits, fitting_type) = match name {
            "key" => (Self::Key, true, ""),
            "timestamp" => (Self::Timestamp, is_time, "TIMESTAMP_LTZ"),
            "topic" => (Self::Topic, *ty == ColumnType::Text, "STRING"),
            "partition" => (Self::Partition, ty.is_integer(), "INT"),
            "offset" => (Self::Offset, *ty == ColumnType::Int64, "BIGINT"),
            _ if let Some(header) = name.strip_prefix("headers.") => (Self::Header(header.to_owned()), true, ""),
            _ => {
                let names = ["key", "timestamp", "topic", "partition", "offset", "headers.NAME"];
                return Err(Problem::error(format!("unknown METADATA `{name}`"))
                    .about(name)
                    .fix(did_you_mean(name, names)));
            }
        };
        let misfit =
            || Problem::error(format!("METADATA `{name}` is no {ty}")).fix(format!("declare it {fitting_type}"));
        if fits { Ok(metadata) } else { Err(misfit()) }
    }

    /// The JSON of its value. `decoded_key` is the JSON of a key that has a schema or is binary.
    pub fn json(&self, ty: &ColumnType, record: &Record, decoded_key: Option<&str>) -> Result<String, Cause> {
        let mut out = Vec::new();
        match self {
            Self::Key if let Some(json) = decoded_key.filter(|_| *ty != ColumnType::Bytes) => {
                return Ok(json.to_owned());
            }
            Self::Key => write_text(record.key, ty, &mut out)?,
            Self::Header(name) => write_text(record.headers.and_then(|find| find(name)), ty, &mut out)?,
            Self::Topic => token::string(record.topic, &mut out),
            Self::Partition => token::integer(record.partition, &mut out),
            Self::Offset => token::integer(record.change.position, &mut out),
            Self::Timestamp => match record.timestamp {
                None => token::null(&mut out),
                Some(millis) if ty.is_integer() => token::integer(millis, &mut out),
                Some(millis) => token::quoted(&mut out, |out| text::timestamp(millis.saturating_mul(1000), true, out)),
            },
        }
        String::from_utf8(out).map_err(|_| "it is not UTF-8")
    }
}

/// Bytes stay as they are. For any other type they are its text.
pub fn write_text(bytes: Option<&[u8]>, ty: &ColumnType, out: &mut Vec<u8>) -> Result<(), Cause> {
    let as_text = |bytes| std::str::from_utf8(bytes).map_err(|_| "it is not UTF-8, and so must be declared BYTES");
    match bytes {
        None => token::null(out),
        Some(bytes) if *ty == ColumnType::Bytes => write_bytes(bytes, out),
        Some(bytes) if ty.is_nested() => {
            let json: &RawValue = serde_json::from_str(as_text(bytes)?).map_err(|_| "it is not JSON")?;
            out.extend_from_slice(json.get().as_bytes());
        }
        Some(bytes) => token::string(as_text(bytes)?, out),
    }
    Ok(())
}
