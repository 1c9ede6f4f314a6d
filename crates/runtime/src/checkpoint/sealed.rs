//! The file of a checkpoint or a savepoint: a line with the format's name, its version and the CRC-32 of the rest, which
//! is JSON.

use pipeline_api::{Code, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Version 2 only adds fields, so version 1 is read by the same types. A release that ignored them would lose rows.
const VERSION: u32 = 2;

pub fn encode(kind: &str, value: &impl Serialize) -> Result<Vec<u8>> {
    let body = serde_json::to_vec(value)?;
    Ok([format!("pipeline-{kind} {VERSION} {:08x}\n", crc32fast::hash(&body)).into_bytes(), body].concat())
}

/// `remedy` says what to do if the file is damaged.
pub fn decode<T: DeserializeOwned>(kind: &str, bytes: &[u8], remedy: &str) -> Result<T> {
    let header_length = bytes.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1);
    let (header, body) = bytes.split_at(header_length);
    let header = String::from_utf8_lossy(header);
    let fields = header.strip_prefix(&format!("pipeline-{kind} ")).unwrap_or_default();
    let fields: Vec<&str> = fields.split_whitespace().collect();
    match fields[..] {
        [version, ..] if version.parse().is_ok_and(|version: u32| version > VERSION) => Err(Error::new(
            Code::StateTooNew,
            format!("it has format version {version}, from a newer release. Run that release"),
        )),
        ["1" | "2", checksum] if checksum == format!("{:08x}", crc32fast::hash(body)) => {
            Ok(serde_json::from_slice(body)?)
        }
        _ => Err(Error::new(Code::StateDamaged, format!("it is damaged: its checksum does not match. {remedy}"))),
    }
}
